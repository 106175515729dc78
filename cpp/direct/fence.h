// Keeps transfers away from the elements that an update has yet to reach.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "direct/handover.h"
#include "direct/transfer.h"

namespace jaxoffload::direct {

// It starts open. Any thread may call it, and only `Wait` blocks.
class Fence {
 public:
  explicit Fence(int64_t handover_bytes = 0) : handover_(handover_bytes) {}

  void Close();
  void Release(int leaf, int64_t begin, int64_t end);  // Each element at most once.
  void Open();
  void Fail(std::string reason);  // Holds until the next `Close` or `Open`.

  bool Admits(int leaf, const Region& region);
  void Wait(int leaf, const Region& region);  // Throws std::runtime_error after `Fail`.

  // It is emptied as the fence closes and opens, so it never holds old weights.
  Handover& handover() { return handover_; }

 private:
  void Reset(bool is_open, std::optional<std::string> failure);
  bool IsReleased(int leaf, const Region& region);

  Handover handover_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_open_ = true;
  std::optional<std::string> failure_;
  std::map<int, std::map<int64_t, int64_t>> released_;  // By leaf: begin to end, merged.
};

}  // namespace jaxoffload::direct
