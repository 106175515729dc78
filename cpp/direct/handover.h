// The newest weights that an update has written to the disk. The forward pass that follows it takes
// them from here, and reads from the disk only what it comes too late for.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <shared_mutex>
#include <span>

namespace jaxoffload::direct {

// Positions are bytes within a leaf. Any thread may call it.
class Handover {
 public:
  explicit Handover(int64_t capacity);

  // In the place of the oldest. Each byte at most once between two calls of `Clear`.
  void Put(int leaf, int64_t begin, std::span<const char> bytes);
  bool Take(int leaf, int64_t begin, std::span<char> bytes);  // All of them, or none.
  void Clear();

 private:
  struct Entry {
    int leaf;
    int64_t begin, size, place;
  };

  const int64_t capacity_;
  const std::unique_ptr<char[]> ring_;
  std::shared_mutex mutex_;
  std::deque<Entry> entries_;
  int64_t head_ = 0;
};

}  // namespace jaxoffload::direct
