// The few calls of the CUDA driver that the pipeline makes. The driver is loaded at run time, so
// building needs no CUDA toolkit. tests/cuda_abi_test.cc holds these declarations to cuda.h.
#pragma once

#include <cstddef>

struct CUctx_st;
struct CUevent_st;
struct CUstream_st;

namespace jaxoffload::cuda {

using Context = CUctx_st*;
using Event = CUevent_st*;
using Stream = CUstream_st*;
using Address = unsigned long long;
using Status = unsigned;  // Zero is success.

inline constexpr unsigned kMemoryTypeAttribute = 2;
inline constexpr unsigned kDeviceMemory = 2;
inline constexpr unsigned kNonBlockingStream = 1;
inline constexpr unsigned kBlockingEvent = 1;  // Its waiter sleeps, and leaves the core to others.
inline constexpr unsigned kUntimedEvent = 2;

// Our name, the driver's symbol and its parameters.
#define JAXOFFLOAD_DRIVER_CALLS(CALL)                                                  \
  CALL(error_name, cuGetErrorName, Status, const char**)                               \
  CALL(stream_context, cuStreamGetCtx, Stream, Context*)                               \
  CALL(push_context, cuCtxPushCurrent_v2, Context)                                     \
  CALL(pop_context, cuCtxPopCurrent_v2, Context*)                                      \
  CALL(describe_pointer, cuPointerGetAttributes, unsigned, unsigned*, void**, Address) \
  CALL(allocate_pinned, cuMemHostAlloc, void**, size_t, unsigned)                      \
  CALL(create_stream, cuStreamCreate, Stream*, unsigned)                               \
  CALL(create_event, cuEventCreate, Event*, unsigned)                                  \
  CALL(copy_to_host, cuMemcpyDtoHAsync_v2, void*, Address, size_t, Stream)             \
  CALL(copy_to_device, cuMemcpyHtoDAsync_v2, Address, const void*, size_t, Stream)     \
  CALL(record_event, cuEventRecord, Event, Stream)                                     \
  CALL(wait_for_event, cuEventSynchronize, Event)                                      \
  CALL(wait_for_stream, cuStreamSynchronize, Stream)

template <typename... Parameters>
struct Call {
  const char* symbol;
  Status (*function)(Parameters...) = nullptr;
};

struct Driver {
#define JAXOFFLOAD_DECLARE(name, symbol, ...) Call<__VA_ARGS__> name{#symbol};
  JAXOFFLOAD_DRIVER_CALLS(JAXOFFLOAD_DECLARE)
#undef JAXOFFLOAD_DECLARE

  // Makes a call, and throws std::runtime_error if it fails.
  template <typename... Parameters, typename... Arguments>
  void operator()(Call<Parameters...> Driver::* member, Arguments... arguments) const {
    const Call<Parameters...>& call = this->*member;
    if (const Status status = call.function(arguments...)) Throw(call.symbol, status);
  }

  [[noreturn]] void Throw(const char* symbol, Status status) const;
};

// Throws std::runtime_error if the library or one of its symbols is missing.
Driver LoadDriver(const char* library = "libcuda.so.1");

}  // namespace jaxoffload::cuda
