#include "card/meter.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <string_view>
#include <utility>

#include "card/errors.h"

namespace simulator {
namespace {

#define SIMULATOR_NAME(name) #name,
constexpr std::string_view kNames[] = {SIMULATOR_COUNTERS(SIMULATOR_NAME)};
#undef SIMULATOR_NAME

constexpr double kLaunchSeconds = 2e-6;
constexpr double kMemoryRate = 0.9e12, kCacheRate = 3e12;
constexpr double kCachedBytes = 36 << 20;  // Half of the second-level cache.
constexpr size_t kLongestLog = 1000;

std::atomic<double> counts[std::size(kNames)];
std::mutex log_mutex;
std::string& copy_log = *new std::string;  // Streams may still run at exit.

}  // namespace

// Relaxed, or ThreadSanitizer would take each count for a wait that orders two threads.
void Count(Counter counter, double amount) {
  counts[static_cast<int>(counter)].fetch_add(amount, std::memory_order_relaxed);
}

double Counted(Counter counter) {
  return counts[static_cast<int>(counter)].load(std::memory_order_relaxed);
}

void Charge(Counter seconds, double bytes, double arithmetic_seconds) {
  const double rate = bytes < kCachedBytes ? kCacheRate : kMemoryRate;
  Count(seconds, kLaunchSeconds + std::max(bytes / rate, arithmetic_seconds));
}

void LogCopy(char direction) {
  const std::lock_guard lock(log_mutex);
  if (copy_log.size() == kLongestLog) copy_log.clear();
  copy_log += direction;
}

std::string TakeCopyLog() {
  const std::lock_guard lock(log_mutex);
  return std::exchange(copy_log, "");
}

}  // namespace simulator

double simulator_count(const char* name) {
  using namespace simulator;
  const auto* const found = std::ranges::find(kNames, name);
  if (found == std::end(kNames)) Die(std::string("there is no counter ") + name);
  return Counted(static_cast<Counter>(found - kNames));
}
