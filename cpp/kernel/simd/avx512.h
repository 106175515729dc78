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
inline Words Widen(Halves x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
inline Halves Narrow(Words x) { return Halves(_mm512_cvtepi32_epi16(__m512i(x))); }
inline Floats FromFloat16(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
inline Halves ToFloat16(Floats x) { return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
inline void Stream(void* to, Floats x) { _mm512_stream_ps(static_cast<float*>(to), x); }
inline void Stream(void* to, Halves x) {
  _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(x));
}
inline void FinishStreams() { _mm_sfence(); }

struct SquareSums {
  void Add(Floats x) {
    const __m512d first = _mm512_cvtps_pd(_mm512_castps512_ps256(x));
    const __m512d second = _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1));
    low = _mm512_fmadd_pd(first, first, low);
    high = _mm512_fmadd_pd(second, second, high);
  }
  __m512d low{}, high{};
};

}  // namespace jaxoffload::JAXOFFLOAD_ISA
