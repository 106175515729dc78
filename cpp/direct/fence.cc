#include "direct/fence.h"

#include <stdexcept>

namespace jaxoffload::direct {

void Fence::Close() { Reset(false, std::nullopt); }
void Fence::Open() { Reset(true, std::nullopt); }
void Fence::Fail(std::string reason) { Reset(false, std::move(reason)); }

void Fence::Release(int leaf, int64_t begin, int64_t end) {
  const std::lock_guard lock(mutex_);
  auto& ranges = released_[leaf];
  if (const auto next = ranges.extract(end)) end = next.mapped();
  const auto after = ranges.lower_bound(begin);
  if (after != ranges.begin() && std::prev(after)->second == begin) begin = std::prev(after)->first;
  ranges[begin] = end;
  changed_.notify_all();
}

bool Fence::Admits(int leaf, const Region& region) {
  const std::lock_guard lock(mutex_);
  return IsReleased(leaf, region);
}

void Fence::Wait(int leaf, const Region& region) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return failure_ || IsReleased(leaf, region); });
  if (failure_) throw std::runtime_error(*failure_);
}

void Fence::Reset(bool is_open, std::optional<std::string> failure) {
  const std::lock_guard lock(mutex_);
  is_open_ = is_open;
  failure_ = std::move(failure);
  released_.clear();
  handover_.Clear();
  changed_.notify_all();
}

bool Fence::IsReleased(int leaf, const Region& region) {
  if (is_open_) return true;
  const auto& ranges = released_[leaf];
  const auto after = ranges.upper_bound(region.first);
  return after != ranges.begin() && std::prev(after)->second >= region.end();
}

}  // namespace jaxoffload::direct
