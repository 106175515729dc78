// What a program has asked of the cards, and how long an RTX 4090 would take by a roofline.
#pragma once

#include <string>

namespace simulator {

// clang-format off
#define SIMULATOR_COUNTERS(X)                                                     \
  /* Totals. */                                                                   \
  X(kernels) X(products) X(collectives) X(stream_waits) X(refusals)               \
  X(flops_16) X(flops_32) X(seconds_products) X(seconds_kernels)                  \
  X(bytes_up) X(bytes_down) X(bytes_within) X(bytes_pageable)                     \
  /* Levels. Resources are streams, events, registrations and allocations. */     \
  X(bytes_pinned) X(bytes_allocated) X(resources) X(copies_under_way)
// clang-format on

enum class Counter {
#define SIMULATOR_ENUMERATE(name) name,
  SIMULATOR_COUNTERS(SIMULATOR_ENUMERATE)
#undef SIMULATOR_ENUMERATE
};

void Count(Counter counter, double amount = 1);
double Counted(Counter counter);

// Of tensor cores in cuBLAS and in other kernels, and of float32. No card has checked these.
inline constexpr double kLibraryFlops = 155e12, kKernelFlops = 130e12, kFloat32Flops = 75e12;

inline constexpr double kMemoryRate = 0.9e12, kLinkRate = 25e9;  // In bytes a second.

// Adds and returns the time of one launch, which is bound by its bytes or by its arithmetic.
double Charge(const std::string& name, Counter seconds, double bytes, double arithmetic_seconds);

// The latest copies across the link, 'u' for up and 'd' for down. Taking the log empties it.
void LogCopy(char direction);
std::string TakeCopyLog();

}  // namespace simulator

extern "C" double simulator_count(const char* name);

// A line for each name that has been charged since the last call: launches, seconds, and the name.
extern "C" const char* simulator_take_profile();
