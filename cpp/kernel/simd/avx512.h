// The operations that the compiler's vector types lack, for AVX-512. See vector.h.
#pragma once

#ifdef JAXOFFLOAD_SIMDE  // Lets a machine without AVX-512 test this file.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "tests/simde_gaps.h"
#else
#include <immintrin.h>
#endif

#define JAXOFFLOAD_LANES 16
#include "kernel/simd/types.h"

namespace jaxoffload::JAXOFFLOAD_ISA {

inline Floats Fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats Sqrt(Floats x) { return _mm512_sqrt_ps(x); }
inline bool AnyNan(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q); }
inline Floats FromBFloat16(Halves x) {
  return Floats(Words(_mm512_cvtepu16_epi32(__m256i(x))) << 16);
}
inline Words UpperHalves(Words a, Words b) {
  const auto narrow = [](Words x) { return _mm512_cvtepi32_epi16(__m512i(x >> 16)); };
  return Words(_mm512_inserti64x4(_mm512_castsi256_si512(narrow(a)), narrow(b), 1));
}
inline Floats FromFloat16(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
inline Halves ToFloat16(Floats x) { return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
inline void Stream(void* to, Words x) { _mm512_stream_ps(static_cast<float*>(to), Floats(x)); }
inline void FinishStreams() { _mm_sfence(); }

struct WideSums {
  void AddProduct(Floats a, Floats b) {
    const auto first = [](Floats x) { return _mm512_cvtps_pd(_mm512_castps512_ps256(x)); };
    const auto second = [](Floats x) { return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)); };
    low = _mm512_fmadd_pd(first(a), first(b), low);
    high = _mm512_fmadd_pd(second(a), second(b), high);
  }
  __m512d low{}, high{};
};

}  // namespace jaxoffload::JAXOFFLOAD_ISA
