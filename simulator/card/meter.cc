#include "card/meter.h"

#include <algorithm>
#include <atomic>
#include <map>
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
constexpr double kCacheRate = 3e12;
constexpr double kCachedBytes = 36 << 20;  // Half of the second-level cache.
constexpr size_t kLongestLog = 1000;

std::atomic<double> counts[std::size(kNames)];
std::mutex log_mutex;
std::string& copy_log = *new std::string;  // Streams may still run at exit.

struct Tally {
  int64_t launches = 0;
  double seconds = 0;
};
std::mutex profile_mutex;
auto& profile = *new std::map<std::string, Tally>;

}  // namespace

// Relaxed, or ThreadSanitizer would take each count for a wait that orders two threads.
void Count(Counter counter, double amount) {
  counts[static_cast<int>(counter)].fetch_add(amount, std::memory_order_relaxed);
}

double Counted(Counter counter) {
  return counts[static_cast<int>(counter)].load(std::memory_order_relaxed);
}

double Charge(const std::string& name, Counter seconds, double bytes, double arithmetic_seconds) {
  const double rate = bytes < kCachedBytes ? kCacheRate : kMemoryRate;
  const double time = kLaunchSeconds + std::max(bytes / rate, arithmetic_seconds);
  Count(seconds, time);
  const std::lock_guard lock(profile_mutex);
  ++profile[name].launches;
  profile[name].seconds += time;
  return time;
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

const char* simulator_take_profile() {
  using namespace simulator;
  static std::string text;
  const std::lock_guard lock(profile_mutex);
  text.clear();
  for (const auto& [name, tally] : std::exchange(profile, {})) {
    text +=
        std::to_string(tally.launches) + " " + std::to_string(tally.seconds) + " " + name + "\n";
  }
  return text.c_str();
}
