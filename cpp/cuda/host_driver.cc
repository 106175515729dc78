#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "cuda/driver.h"

namespace jaxoffload::cuda {
namespace {

constexpr Status kOutOfMemory = 2;

char* PointerTo(Address address) { return reinterpret_cast<char*>(address); }

char* RowOf(const StridedCopy::Side& side, size_t row) {
  const Address start = side.memory_type == kHostMemory ? AddressOf(side.host) : side.device;
  return PointerTo(start + row * side.pitch);
}

template <typename Body, typename... Parameters>
void Define(Call<Parameters...>& call, Body) {
  call.function = [](Parameters... arguments) { return Body()(arguments...), Status{0}; };
}

}  // namespace

Context HostContext(int ordinal) { return reinterpret_cast<Context>(intptr_t{ordinal} + 1); }

Driver HostDriver() {
  Driver driver;
#define JAXOFFLOAD_DO_NOTHING(name, ...) Define(driver.name, [](auto...) {});
  JAXOFFLOAD_DRIVER_CALLS(JAXOFFLOAD_DO_NOTHING)
#undef JAXOFFLOAD_DO_NOTHING

  Define(driver.error_name, [](Status, const char** name) { *name = "no memory left"; });
  Define(driver.find_device, [](int* device, int ordinal) { *device = ordinal; });
  Define(driver.primary_context,
         [](Context* result, int device) { *result = HostContext(device); });
  driver.allocate.function = [](Address* result, size_t bytes) {
    *result = reinterpret_cast<Address>(std::malloc(bytes));
    return *result ? 0 : kOutOfMemory;
  };
  Define(driver.free, [](Address address) { std::free(PointerTo(address)); });
  Define(driver.copy_to_host, [](void* to, Address from, size_t bytes, Stream) {
    std::memcpy(to, PointerTo(from), bytes);
  });
  Define(driver.copy_to_device, [](Address to, const void* from, size_t bytes, Stream) {
    std::memcpy(PointerTo(to), from, bytes);
  });
  Define(driver.copy_on_device, [](Address to, Address from, size_t bytes, Stream) {
    std::memcpy(PointerTo(to), PointerTo(from), bytes);
  });
  Define(driver.copy_strided, [](const StridedCopy* copy, Stream) {
    for (size_t row = 0; row < copy->rows; ++row) {
      std::memcpy(RowOf(copy->to, row), RowOf(copy->from, row), copy->width);
    }
  });
  return driver;
}

}  // namespace jaxoffload::cuda
