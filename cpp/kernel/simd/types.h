#pragma once

#include <cstdint>

namespace jaxoffload::JAXOFFLOAD_ISA {

inline constexpr int kLanes = JAXOFFLOAD_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

}  // namespace jaxoffload::JAXOFFLOAD_ISA
