// The driver's calls that load and launch kernels. The stand-in for ptxas passes PTX on as it is.
#include <string_view>

#include "card/stream.h"
#include "driver/call.h"
#include "ptx/launch.h"
#include "ptx/module.h"

using namespace simulator;

namespace {

constexpr unsigned kMostThreads = 1024, kMostSharedBytes = 99 << 10, kMostBlocksAcross = 65535;

ptx::Module& ModuleOf(CUmodule module) { return *reinterpret_cast<ptx::Module*>(module); }

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return Call([&] {
    const std::string_view text(static_cast<const char*>(image));
    if (text.starts_with("\177ELF")) Refuse(CUDA_ERROR_INVALID_IMAGE, "machine code");
    *module = reinterpret_cast<CUmodule>(new ptx::Module(text, CurrentContext()->device));
  });
}

CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleUnload(CUmodule module) {
  return Call([&] {
    Drain(CurrentContext());
    delete &ModuleOf(module);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return Call([&] {
    *function = reinterpret_cast<CUfunction>(ModuleOf(module).FindKernel(name));
    if (!*function) throw Failure{CUDA_ERROR_NOT_FOUND};
  });
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* bytes, CUmodule module, const char* name) {
  return Call([&] {
    const ptx::Global* const global = ModuleOf(module).FindGlobal(name);
    if (!global) throw Failure{CUDA_ERROR_NOT_FOUND};
    if (address) *address = global->address;
    if (bytes) *bytes = global->bytes;
  });
}

// Only the real ptxas knows a kernel's registers, and so its occupancy.
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) {
  return Call([&] { *value = 0; });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, CUfunction, int, size_t,
                                                              unsigned) {
  return Call([&] { *blocks = 4; });
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void**) {
  return Call([&] {
    const ptx::Shape shape{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes};
    if (grid_x > INT32_MAX || grid_y > kMostBlocksAcross || grid_z > kMostBlocksAcross ||
        shape.block.size() > kMostThreads || shared_bytes > kMostSharedBytes) {
      Refuse(CUDA_ERROR_INVALID_VALUE, "a launch that is too large");
    }
    Enqueue(stream, ptx::Launch(*reinterpret_cast<ptx::Kernel*>(function), shape, arguments));
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* how, CUfunction function, void** arguments,
                          void** extra) {
  return cuLaunchKernel(function, how->gridDimX, how->gridDimY, how->gridDimZ, how->blockDimX,
                        how->blockDimY, how->blockDimZ, how->sharedMemBytes, how->hStream,
                        arguments, extra);
}
