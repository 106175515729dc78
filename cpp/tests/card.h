// The simulated card, as the tests drive it when they play XLA's part.
#pragma once

#include <string>

#include "card/memory.h"
#include "card/meter.h"
#include "card/settings.h"
#include "card/stream.h"
#include "cuda/driver.h"
#include "driver/call.h"

namespace jaxoffload::testing::card {

using simulator::Counted;
using simulator::Counter;
using simulator::Enqueue;
using simulator::HasContext;
using simulator::settings;
using simulator::TakeCopyLog;

// Two cards, whose streams run at once, and which refuse a copy through pageable memory.
inline void SetUp() {
  settings().devices = 2;
  settings().late_streams = false;
  settings().allows_pageable = false;
}

inline cuda::Stream NewStream(int gpu) { return simulator::NewStream(simulator::ContextOf(gpu)); }
inline void Synchronize(cuda::Stream stream) { simulator::EndOf(stream).Wait(); }

inline void* Allocate(size_t bytes) {
  const simulator::Address address = simulator::Reserve(bytes + 1);
  simulator::Map(address, bytes ? bytes : 1, 0);
  return reinterpret_cast<void*>(address);
}

// The memory behind a device pointer, or the pointer itself if it is the host's.
inline char* Backing(void* pointer) {
  const simulator::Address address = simulator::AddressOf(pointer);
  return simulator::IsReserved(address) ? simulator::Bytes(address, 1)
                                        : static_cast<char*>(pointer);
}

inline bool IsIdle() { return Counted(Counter::copies_under_way) == 0; }
inline bool HasAllBack() { return Counted(Counter::resources) == 0; }
inline bool HasRefused() { return Counted(Counter::refusals) > 0; }

// Makes the driver call after the next `calls` fail. Returns whether a failure was still to come.
inline bool FailAfter(int calls) { return settings().calls_until_failure.exchange(calls) >= 0; }

template <typename Action>
std::string ErrorOf(Action action) try {
  action();
  return "";
} catch (const std::exception& error) {
  return error.what();
}

}  // namespace jaxoffload::testing::card
