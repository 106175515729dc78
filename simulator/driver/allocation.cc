// The driver's calls that allocate, map and pin memory, and that describe a pointer.
#include <sys/mman.h>

#include <atomic>
#include <map>
#include <mutex>

#include "card/memory.h"
#include "card/meter.h"
#include "card/settings.h"
#include "card/stream.h"
#include "driver/call.h"

using namespace simulator;

namespace {

// What cuMemCreate makes. Its handles and its mappings each hold a reference.
struct Physical {
  const int device;
  const size_t bytes;
  std::atomic<int> references = 1;
};

struct Mappings {
  std::mutex mutex;
  std::map<Address, Physical*> by_address;
}& mappings = *new Mappings;

Physical* PhysicalOf(CUmemGenericAllocationHandle handle) {
  return reinterpret_cast<Physical*>(handle);
}

void Release(Physical* physical) {
  if (--physical->references) return;
  GiveBack(physical->device, physical->bytes);
  delete physical;
}

Range Require(CUdeviceptr address, CUresult otherwise) {
  const std::optional<Range> range = Find(address);
  if (!range) throw Failure{otherwise};
  return *range;
}

template <typename Value>
void Write(void* place, Value value) {
  *static_cast<Value*>(place) = value;
}

// Pageable memory has no range, and zero for every attribute.
void Describe(const std::optional<Range>& found, CUpointer_attribute attribute, void* value) {
  const Range range = found.value_or(Range());
  const int device = std::max(range.device, 0);
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      if (!found) return Write<unsigned>(value, 0);
      return Write<unsigned>(value, range.device < 0 ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return Write(value, false);
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return Write(value, ContextOf(device));
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return Write(value, device);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return Write<unsigned>(value, 0);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return Write(value, range.begin);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return Write(value, range.end - range.begin);
    default:
      Die("the pointer attribute " + std::to_string(attribute) + " is not simulated");
  }
}

}  // namespace

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return Call([&] {
    *free = FreeBytes(CurrentContext()->device);
    *total = settings().total_bytes;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return Call([&] {
    const int device = CurrentContext()->device;
    if (!bytes) Refuse(CUDA_ERROR_INVALID_VALUE, "to allocate no bytes");
    Take(device, bytes);
    *address = Reserve(bytes);
    Map(*address, bytes, device);
    Count(Counter::resources);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return Call([&] {
    if (!address) return;
    Drain(CurrentContext());
    const Range range = Unmap(address);
    GiveBack(range.device, range.end - range.begin);
    Count(Counter::resources, -1);
  });
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return Call([&] { *bytes = 2 << 20; });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  return Call([&] { *address = Reserve(bytes); });
}

CUresult cuMemAddressFree(CUdeviceptr, size_t) { return CUDA_SUCCESS; }
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long) {
  return Call([&] {
    Take(properties->location.id, bytes);
    *handle = AddressOf(new Physical{properties->location.id, bytes});
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return Call([&] { Release(PhysicalOf(handle)); });
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  return Call([&] {
    Physical* const physical = PhysicalOf(handle);
    Map(address, bytes, physical->device);
    ++physical->references;
    const std::lock_guard lock(mappings.mutex);
    mappings.by_address[address] = physical;
  });
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  return Call([&] {
    const std::lock_guard lock(mappings.mutex);
    for (Address next = address; next < address + bytes;) {
      const Range range = Unmap(next);
      Release(mappings.by_address.extract(next).mapped());
      next = range.end;
    }
  });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* pointer) {
  return Call([&] {
    const Range range = Require(AddressOf(pointer), CUDA_ERROR_INVALID_VALUE);
    const std::lock_guard lock(mappings.mutex);
    if (!mappings.by_address.contains(range.begin)) throw Failure{CUDA_ERROR_INVALID_VALUE};
    Physical* const physical = mappings.by_address.at(range.begin);
    ++physical->references;
    *handle = AddressOf(physical);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* begin, size_t* bytes, CUdeviceptr address) {
  return Call([&] {
    const Range range = Require(address, CUDA_ERROR_NOT_FOUND);
    if (begin) *begin = range.begin;
    if (bytes) *bytes = range.end - range.begin;
  });
}

CUresult cuMemHostRegister(void* memory, size_t bytes, unsigned) {
  return Call([&] {
    CurrentContext();
    Pin(memory, bytes);
    Count(Counter::resources);
  });
}

CUresult cuMemHostUnregister(void* memory) {
  return Call([&] {
    CurrentContext();
    Unpin(memory);
    Count(Counter::resources, -1);
  });
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned) {
  return Call([&] {
    CurrentContext();
    void* const pages =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) throw Failure{CUDA_ERROR_OUT_OF_MEMORY};
    try {
      Pin(pages, bytes);
    } catch (const Failure&) {
      munmap(pages, bytes);
      throw;
    }
    *memory = pages;
  });
}

CUresult cuMemFreeHost(void* memory) {
  return Call([&] {
    Drain(CurrentContext());
    munmap(memory, Unpin(memory));
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* memory, unsigned) {
  return Call([&] { *address = AddressOf(memory); });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  return Call([&] {
    for (unsigned i = 0; i < count; ++i) Describe(Find(address), attributes[i], values[i]);
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return Call([&] { Describe(Require(address, CUDA_ERROR_INVALID_VALUE), attribute, value); });
}
