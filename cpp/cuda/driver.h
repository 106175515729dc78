// The few calls of the CUDA driver that we make. The driver is loaded at run time, so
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
inline constexpr unsigned kHostMemory = 1, kDeviceMemory = 2;
inline constexpr unsigned kPinForAllContexts = 1;
inline constexpr unsigned kNonBlockingStream = 1;
inline constexpr unsigned kBlockingEvent = 1;  // Its waiter sleeps, and leaves the core to others.
inline constexpr unsigned kUntimedEvent = 2;

// `rows` runs of `width` bytes. The driver calls it CUDA_MEMCPY2D.
struct StridedCopy {
  struct Side {
    size_t x = 0, y = 0;
    unsigned memory_type = 0;
    const void* host = nullptr;
    Address device = 0;
    void* array = nullptr;
    size_t pitch = 0;
  };

  Side from, to;
  size_t width, rows;
};

inline Address AddressOf(const void* pointer) { return reinterpret_cast<Address>(pointer); }

// Our name, the driver's symbol and its parameters.
#define JAXOFFLOAD_DRIVER_CALLS(CALL)                                                  \
  CALL(error_name, cuGetErrorName, Status, const char**)                               \
  CALL(initialize, cuInit, unsigned)                                                   \
  CALL(find_device, cuDeviceGet, int*, int)                                            \
  CALL(primary_context, cuDevicePrimaryCtxRetain, Context*, int)                       \
  CALL(stream_context, cuStreamGetCtx, Stream, Context*)                               \
  CALL(push_context, cuCtxPushCurrent_v2, Context)                                     \
  CALL(pop_context, cuCtxPopCurrent_v2, Context*)                                      \
  CALL(describe_pointer, cuPointerGetAttributes, unsigned, unsigned*, void**, Address) \
  CALL(allocate_pinned, cuMemHostAlloc, void**, size_t, unsigned)                      \
  CALL(pin, cuMemHostRegister_v2, void*, size_t, unsigned)                             \
  CALL(unpin, cuMemHostUnregister, void*)                                              \
  CALL(allocate, cuMemAlloc_v2, Address*, size_t)                                      \
  CALL(free, cuMemFree_v2, Address)                                                    \
  CALL(create_stream, cuStreamCreate, Stream*, unsigned)                               \
  CALL(destroy_stream, cuStreamDestroy_v2, Stream)                                     \
  CALL(create_event, cuEventCreate, Event*, unsigned)                                  \
  CALL(destroy_event, cuEventDestroy_v2, Event)                                        \
  CALL(copy_to_host, cuMemcpyDtoHAsync_v2, void*, Address, size_t, Stream)             \
  CALL(copy_to_device, cuMemcpyHtoDAsync_v2, Address, const void*, size_t, Stream)     \
  CALL(copy_on_device, cuMemcpyDtoDAsync_v2, Address, Address, size_t, Stream)         \
  CALL(copy_strided, cuMemcpy2DAsync_v2, const StridedCopy*, Stream)                   \
  CALL(record_event, cuEventRecord, Event, Stream)                                     \
  CALL(follow_event, cuStreamWaitEvent, Stream, Event, unsigned)                       \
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

// For XLA's CPU backend: "device" memory is the host's, and each copy is made at once.
Driver HostDriver();
Context HostContext(int ordinal);

}  // namespace jaxoffload::cuda
