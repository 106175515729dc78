#include "direct/handover.h"

#include <algorithm>
#include <cstring>
#include <mutex>

namespace jaxoffload::direct {

Handover::Handover(int64_t capacity) : capacity_(capacity), ring_(new char[capacity]) {}

void Handover::Put(int leaf, int64_t begin, std::span<const char> bytes) {
  const int64_t size = std::ssize(bytes);
  if (size == 0 || size > capacity_) return;
  const std::lock_guard lock(mutex_);
  if (head_ + size > capacity_) head_ = 0;
  std::erase_if(entries_, [&](const Entry& entry) {
    return entry.place < head_ + size && head_ < entry.place + entry.size;
  });
  std::memcpy(&ring_[head_], bytes.data(), size);
  entries_.push_back({leaf, begin, size, head_});
  head_ += size;
}

bool Handover::Take(int leaf, int64_t begin, std::span<char> bytes) {
  const std::shared_lock lock(mutex_);
  const auto overlap = [&](const Entry& entry) -> int64_t {
    const int64_t end = std::min(begin + std::ssize(bytes), entry.begin + entry.size);
    return entry.leaf == leaf ? std::max<int64_t>(end - std::max(begin, entry.begin), 0) : 0;
  };
  int64_t found = 0;
  for (const Entry& entry : entries_) found += overlap(entry);
  if (found != std::ssize(bytes)) return false;
  for (const Entry& entry : entries_) {
    if (const int64_t size = overlap(entry), from = std::max(begin, entry.begin); size) {
      std::memcpy(&bytes[from - begin], &ring_[entry.place + from - entry.begin], size);
    }
  }
  return true;
}

void Handover::Clear() {
  const std::lock_guard lock(mutex_);
  entries_.clear();
}

}  // namespace jaxoffload::direct
