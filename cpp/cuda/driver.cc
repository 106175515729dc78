#include "cuda/driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace jaxoffload::cuda {

void Driver::Throw(const char* symbol, Status status) const {
  const char* name = nullptr;
  if (error_name.function(status, &name) != 0) name = "an unknown error";
  throw std::runtime_error(std::string(symbol) + " failed with " + name + " (" +
                           std::to_string(status) + ")");
}

Driver LoadDriver(const char* library) {
  void* const handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  if (!handle) throw std::runtime_error(std::string("cannot load the CUDA driver: ") + dlerror());

  const auto resolve = [&](auto& call) {
    call.function = reinterpret_cast<decltype(call.function)>(dlsym(handle, call.symbol));
    if (!call.function) throw std::runtime_error(std::string(library) + " lacks " + call.symbol);
  };
  Driver driver;
#define JAXOFFLOAD_RESOLVE(name, ...) resolve(driver.name);
  JAXOFFLOAD_DRIVER_CALLS(JAXOFFLOAD_RESOLVE)
#undef JAXOFFLOAD_RESOLVE
  return driver;
}

}  // namespace jaxoffload::cuda
