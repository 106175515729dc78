// Compiles only if cuda/driver.h agrees with NVIDIA's cuda.h.
#include <cuda.h>

#include <string_view>
#include <type_traits>

#include "cuda/driver.h"

namespace jaxoffload::cuda {

// The driver's enumerations are passed as the integers that they are.
template <typename T>
struct Plain
    : std::conditional_t<std::is_enum_v<T>, std::underlying_type<T>, std::type_identity<T>> {};
template <>
struct Plain<CUpointer_attribute*> {
  using type = std::underlying_type_t<CUpointer_attribute>*;
};

template <>
struct Plain<const CUDA_MEMCPY2D*> {
  using type = const StridedCopy*;
};

template <typename... Theirs, typename... Ours>
constexpr bool Agree(CUresult (*)(Theirs...), Call<Ours...>) {
  return std::is_same_v<Call<typename Plain<Theirs>::type...>, Call<Ours...>>;
}

#define JAXOFFLOAD_AGREE(name, symbol, ...) static_assert(Agree(symbol, Driver().name), #symbol);
JAXOFFLOAD_DRIVER_CALLS(JAXOFFLOAD_AGREE)

static_assert(std::is_same_v<Plain<CUresult>::type, Status> && CUDA_SUCCESS == 0);
static_assert(sizeof(CUmemorytype) == sizeof(unsigned));
static_assert(kMemoryTypeAttribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
static_assert(kHostMemory == CU_MEMORYTYPE_HOST && kDeviceMemory == CU_MEMORYTYPE_DEVICE);
static_assert(kPinForAllContexts == CU_MEMHOSTREGISTER_PORTABLE);
static_assert(kNonBlockingStream == CU_STREAM_NON_BLOCKING);
static_assert(kBlockingEvent == CU_EVENT_BLOCKING_SYNC);
static_assert(kUntimedEvent == CU_EVENT_DISABLE_TIMING);

#define JAXOFFLOAD_FIELD(ours, theirs)                                            \
  static_assert(offsetof(StridedCopy, ours) == offsetof(CUDA_MEMCPY2D, theirs) && \
                sizeof(StridedCopy().ours) == sizeof(CUDA_MEMCPY2D().theirs));
#define JAXOFFLOAD_SIDE(ours, theirs)                    \
  JAXOFFLOAD_FIELD(ours.x, theirs##XInBytes)             \
  JAXOFFLOAD_FIELD(ours.y, theirs##Y)                    \
  JAXOFFLOAD_FIELD(ours.memory_type, theirs##MemoryType) \
  JAXOFFLOAD_FIELD(ours.host, theirs##Host)              \
  JAXOFFLOAD_FIELD(ours.device, theirs##Device)          \
  JAXOFFLOAD_FIELD(ours.array, theirs##Array)            \
  JAXOFFLOAD_FIELD(ours.pitch, theirs##Pitch)
JAXOFFLOAD_SIDE(from, src)
JAXOFFLOAD_SIDE(to, dst)
JAXOFFLOAD_FIELD(width, WidthInBytes)
JAXOFFLOAD_FIELD(rows, Height)
static_assert(sizeof(StridedCopy) == sizeof(CUDA_MEMCPY2D));

// cuda.h renames a call when it has a newer version, which is then the one to load.
#define JAXOFFLOAD_TEXT(symbol) #symbol
#define JAXOFFLOAD_CURRENT(name, symbol, ...) \
  static_assert(std::string_view(#symbol) == JAXOFFLOAD_TEXT(symbol));
JAXOFFLOAD_DRIVER_CALLS(JAXOFFLOAD_CURRENT)

}  // namespace jaxoffload::cuda
