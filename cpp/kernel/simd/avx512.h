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

inline Shorts ToPairOrder(Shorts x) {
  return Shorts(_mm512_permutexvar_epi64(_mm512_set_epi64(7, 3, 6, 2, 5, 1, 4, 0), __m512i(x)));
}
inline Shorts FromPairOrder(Shorts x) {
  return Shorts(_mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), __m512i(x)));
}
inline FloatPair Join(Shorts upper, Shorts lower) {
  return {Floats(_mm512_unpacklo_epi16(__m512i(lower), __m512i(upper))),
          Floats(_mm512_unpackhi_epi16(__m512i(lower), __m512i(upper)))};
}
inline SplitWords Split(Words a, Words b) {
  const __m512i by_half = _mm512_set4_epi32(0x0f0e0b0a, 0x07060302, 0x0d0c0908, 0x05040100);
  const __m512i x = _mm512_shuffle_epi8(__m512i(a), by_half),
                y = _mm512_shuffle_epi8(__m512i(b), by_half);
  return {Shorts(_mm512_unpackhi_epi64(x, y)), Shorts(_mm512_unpacklo_epi64(x, y))};
}
inline SignedShorts Saturate(Ints a, Ints b) {
  return SignedShorts(_mm512_packs_epi32(__m512i(a), __m512i(b)));
}
inline Shorts FromUpperBytes(Bytes x) {
  const __m512i order = _mm512_set_epi32(0, 0, 7, 3, 0, 0, 6, 2, 0, 0, 5, 1, 0, 0, 4, 0);
  const __m512i spread = _mm512_permutexvar_epi32(order, _mm512_castsi256_si512(__m256i(x)));
  return Shorts(_mm512_unpacklo_epi8(_mm512_setzero_si512(), spread));
}
inline Bytes UpperBytes(Shorts x) {
  const __m512i odd = _mm512_shuffle_epi8(__m512i(x), _mm512_set1_epi64(0x0f0d0b0907050301));
  const __m512i order = _mm512_set_epi32(0, 0, 0, 0, 0, 0, 0, 0, 13, 9, 5, 1, 12, 8, 4, 0);
  return Bytes(_mm512_castsi512_si256(_mm512_permutexvar_epi32(order, odd)));
}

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
