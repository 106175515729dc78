// The operations that the compiler's vector types lack, for AVX2 with FMA and F16C. See vector.h.
#pragma once

#include <immintrin.h>

#define JAXOFFLOAD_LANES 8
#include "kernel/simd/types.h"

namespace jaxoffload::JAXOFFLOAD_ISA {

inline Floats Fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats Sqrt(Floats x) { return _mm256_sqrt_ps(x); }
inline Words Widen(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
inline Halves Narrow(Words x) {
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)),
                                 _mm256_extracti128_si256(__m256i(x), 1)));
}
inline Floats FromFloat16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
inline Halves ToFloat16(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
inline void Stream(void* to, Floats x) { _mm256_stream_ps(static_cast<float*>(to), x); }
inline void Stream(void* to, Halves x) { _mm_stream_si128(static_cast<__m128i*>(to), __m128i(x)); }
inline void FinishStreams() { _mm_sfence(); }

struct SquareSums {
  void Add(Floats x) {
    const __m256d first = _mm256_cvtps_pd(_mm256_castps256_ps128(x));
    const __m256d second = _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1));
    low = _mm256_fmadd_pd(first, first, low);
    high = _mm256_fmadd_pd(second, second, high);
  }
  __m256d low{}, high{};
};

}  // namespace jaxoffload::JAXOFFLOAD_ISA
