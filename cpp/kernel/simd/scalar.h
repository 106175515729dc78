// One lane, for any processor. See vector.h.
#pragma once

#define JAXOFFLOAD_LANES 1
#include "kernel/simd/types.h"

namespace jaxoffload::JAXOFFLOAD_ISA {

inline Floats Fma(Floats a, Floats b, Floats c) { return Floats{__builtin_fmaf(a[0], b[0], c[0])}; }
inline Floats Sqrt(Floats x) { return Floats{__builtin_sqrtf(x[0])}; }
inline Words Widen(Halves x) { return Words{x[0]}; }
inline Halves Narrow(Words x) { return Halves{static_cast<uint16_t>(x[0])}; }

inline constexpr uint32_t kExponentBiasGap = (127 - 15) << 23;

inline Floats FromFloat16(Halves x) {
  const uint32_t sign = (x[0] & 0x8000u) << 16, magnitude = x[0] & 0x7fffu;
  if (magnitude >= 0x7c00) return Floats(Words{sign | 0x7f800000 | magnitude << 13});
  if (magnitude >= 0x0400) return Floats(Words{sign | ((magnitude << 13) + kExponentBiasGap)});
  return Floats(Words(Floats{static_cast<float>(magnitude) * 0x1p-24f}) | sign);
}

inline Halves ToFloat16(Floats x) {
  const uint32_t bits = Words(x)[0], magnitude = bits & 0x7fffffff;
  uint32_t half;
  if (magnitude > 0x7f800000) {
    half = 0x7e00 | (magnitude >> 13 & 0x3ff);
  } else if (magnitude >= 0x47800000) {  // 2^16 and beyond.
    half = 0x7c00;
  } else if (magnitude >= 0x38800000) {  // 2^-14, the smallest normal float16.
    half = (magnitude - kExponentBiasGap + 0xfff + (magnitude >> 13 & 1)) >> 13;
  } else {  // Next to 0.5, floats are 2^-24 apart like subnormal float16s, so the sum rounds for
            // us.
    half = Words(Floats(Words{magnitude}) + 0.5f)[0] - 0x3f000000;
  }
  return Narrow(Words{(bits >> 16 & 0x8000) | half});
}

template <typename Vector>
void Stream(void* to, Vector x) {
  __builtin_memcpy(to, &x, sizeof x);
}
inline void FinishStreams() {}

struct SquareSums {
  void Add(Floats x) { sum += static_cast<double>(x[0]) * static_cast<double>(x[0]); }
  double sum = 0;
};

}  // namespace jaxoffload::JAXOFFLOAD_ISA
