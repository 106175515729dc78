// The driver's calls about itself, its devices and their contexts.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <map>

#include "card/settings.h"
#include "card/stream.h"
#include "driver/call.h"

using namespace simulator;

namespace {

std::atomic<pid_t> initialized_in = 0;

int AttributeOfRtx4090(CUdevice_attribute attribute) {
  const std::map<CUdevice_attribute, int> values = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 8},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 9},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 128},
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 2'520'000},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 10'501'000},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 384},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 72 << 20},
      {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 1536},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 24},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, INT32_MAX},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65535},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65535},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 99 << 10},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 100 << 10},
      {CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK, 1 << 10},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 65536},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 65536},
      {CU_DEVICE_ATTRIBUTE_MAX_PITCH, INT32_MAX},
      {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1}};
  return values.contains(attribute) ? values.at(attribute) : 0;
}

const char* NameOf(CUresult error) {
#define SIMULATOR_NAMED(name) \
  case name:                  \
    return #name
  switch (error) {
    SIMULATOR_NAMED(CUDA_ERROR_INVALID_VALUE);
    SIMULATOR_NAMED(CUDA_ERROR_OUT_OF_MEMORY);
    SIMULATOR_NAMED(CUDA_ERROR_NOT_INITIALIZED);
    SIMULATOR_NAMED(CUDA_ERROR_INVALID_DEVICE);
    SIMULATOR_NAMED(CUDA_ERROR_INVALID_IMAGE);
    SIMULATOR_NAMED(CUDA_ERROR_INVALID_CONTEXT);
    SIMULATOR_NAMED(CUDA_ERROR_INVALID_HANDLE);
    SIMULATOR_NAMED(CUDA_ERROR_NOT_FOUND);
    SIMULATOR_NAMED(CUDA_ERROR_NOT_READY);
    SIMULATOR_NAMED(CUDA_ERROR_NOT_PERMITTED);
    SIMULATOR_NAMED(CUDA_ERROR_LAUNCH_FAILED);
    SIMULATOR_NAMED(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    SIMULATOR_NAMED(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    default:  // XLA makes up an error for a symbol that the library lacks.
      return "a call of the driver that is not simulated";
  }
#undef SIMULATOR_NAMED
}

}  // namespace

CUresult cuInit(unsigned flags) {
  return Call([&] {
    if (flags) Refuse(CUDA_ERROR_INVALID_VALUE, "flags for cuInit");
    if (initialized_in && initialized_in != getpid()) throw Failure{CUDA_ERROR_NOT_INITIALIZED};
    initialized_in = getpid();
  });
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = NameOf(error);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }

CUresult cuDriverGetVersion(int* version) {
  return Call([&] { *version = CUDA_VERSION; });
}

CUresult cuDeviceGetCount(int* count) {
  return Call([&] { *count = settings().devices; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return Call([&] {
    if (!initialized_in) throw Failure{CUDA_ERROR_NOT_INITIALIZED};
    if (ordinal >= settings().devices) throw Failure{CUDA_ERROR_INVALID_DEVICE};
    *device = ordinal;
  });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  return Call([&] { std::snprintf(name, size, "Simulated RTX 4090"); });
}

CUresult cuDeviceGetPCIBusId(char* name, int size, CUdevice device) {
  return Call([&] { std::snprintf(name, size, "0000:%02x:00.0", 0xe0 + device); });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  return Call([&] { *bytes = settings().total_bytes; });
}

CUresult cuDeviceCanAccessPeer(int* can_access, CUdevice, CUdevice) {
  return Call([&] { *can_access = false; });  // As between two consumer cards.
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return Call([&] { *value = AttributeOfRtx4090(attribute); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return Call([&] { *context = ContextOf(device); });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxSetFlags(CUdevice, unsigned) { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  return Call([&] { *flags = *is_active = 0; });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return Call([&] { *context = HasContext() ? CurrentContext() : nullptr; });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return Call([&] {
    if (HasContext()) PopContext();
    if (context) PushContext(context);
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return Call([&] { PushContext(context); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return Call([&] {
    const CUcontext popped = PopContext();
    if (context) *context = popped;
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return Call([&] { *device = CurrentContext()->device; });
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return Call([&] {
    *least = 0;
    *greatest = -5;
  });
}

CUresult cuCtxSynchronize() {
  return Call([&] { Drain(CurrentContext()); });
}
