// What kind of card it is, and how unkind. A test may change these at any time.
#pragma once

#include <atomic>
#include <cstdint>

namespace simulator {

inline constexpr int kMostDevices = 8;

struct Settings {
  using Value = std::atomic<int64_t>;

  Value devices;
  Value total_bytes;          // Of each card.
  Value taken_bytes;          // What the context and a display hold of that.
  Value most_pinned_bytes;    // As under WSL2.
  Value late_streams = true;  // For new streams. See stream.h.
  Value allows_pageable = true;
  Value skips = false;     // Arithmetic and large copies, so that a real step can be counted.
  Value time_percent = 0;  // Of its modelled time, that work takes. Streams are then never late.
  Value calls_until_failure = -1;
};

Settings& settings();

// While skipping, a copy of up to this size is still made: a loop's bounds may depend on it.
inline constexpr int64_t kSmallBytes = 1'200'000;
inline bool Skips(int64_t bytes) { return settings().skips && bytes > kSmallBytes; }

}  // namespace simulator

// Returns the value from before.
extern "C" int64_t simulator_set(const char* name, int64_t value);
