// The operations that the compiler's vector types lack, for 64-bit Arm. See vector.h.
#pragma once

#include <arm_neon.h>

#define JAXOFFLOAD_LANES 4
#include "kernel/simd/types.h"

namespace jaxoffload::JAXOFFLOAD_ISA {

inline Floats Fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats Sqrt(Floats x) { return vsqrtq_f32(x); }
inline Words Widen(Halves x) { return vmovl_u16(x); }
inline Halves Narrow(Words x) { return vmovn_u32(x); }
inline Floats FromFloat16(Halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
inline Halves ToFloat16(Floats x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

// Arm cores stop allocating cache lines by themselves once they see whole lines being written.
template <typename Vector>
void Stream(void* to, Vector x) {
  __builtin_memcpy(to, &x, sizeof x);
}
inline void FinishStreams() {}

struct SquareSums {
  void Add(Floats x) {
    const float64x2_t first = vcvt_f64_f32(vget_low_f32(x));
    const float64x2_t second = vcvt_high_f64_f32(x);
    low = vfmaq_f64(low, first, first);
    high = vfmaq_f64(high, second, second);
  }
  float64x2_t low{}, high{};
};

}  // namespace jaxoffload::JAXOFFLOAD_ISA
