// A small vector type, and loads and stores of it in every dtype.
//
// Arithmetic and bit operations come from the compiler's vector extension. Each header in simd/
// adds the rest, using only correctly rounded operations, so all of them give the same bits.
// WideSums holds one double a lane, in lane order.
//
// This file is compiled once for each instruction set, into a namespace of that name. Keep shared
// inline functions (the standard library's too) out of its callers: the linker would keep a single
// copy of each, perhaps the AVX-512 one.
#pragma once

#include JAXOFFLOAD_SIMD_HEADER
#include "kernel/kernel.h"

namespace jaxoffload::JAXOFFLOAD_ISA {

inline Floats Splat(float x) { return x - Floats{}; }

// Loops advance by a cache line of 16-bit values. Taking each stage over a whole line gives the
// processor independent work during a square root, and each branch and prefetch comes only once.
inline constexpr int kLine = 32;
inline constexpr int kVectors = kLine / kLanes;

template <typename Vector>
struct LineOf {
  Vector& operator[](int v) { return vectors[v]; }
  const Vector& operator[](int v) const { return vectors[v]; }
  Vector vectors[kVectors];
};
using Line = LineOf<Floats>;

// Up to 4 times in full, so that a line stays in registers.
template <int kCount = kVectors, typename Body>
void Unrolled(Body body) {
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) body(i);
}

template <typename Make>
auto MakeLine(Make make) {
  LineOf<decltype(make(0))> line;
  Unrolled([&](int v) { line[v] = make(v); });
  return line;
}

// `count` elements of any array, from `index` on. All but a tail are a whole line, and there the
// copies below compile to single instructions.
class Span {
 public:
  Span(int64_t index, int64_t count = kLine) : index_(index), count_(count) {}

  char* Address(Array array) const { return static_cast<char*>(array.data) + Bytes(array, index_); }

  // Into L2 only: fetching far ahead into L1 costs a tenth of the speed on Zen 4.
  void Prefetch(Array array, int64_t ahead) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(Address(array)) + Bytes(array, ahead);
    for (int64_t byte = 0; byte < Bytes(array, kLine); byte += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + byte), 0, /*locality=*/2);
    }
  }

  Line Load(Array array) const {
    if (array.dtype == DType::kFloat32) return Read<Floats>(array);
    const LineOf<Halves> bits = Read<Halves>(array);
    if (array.dtype == DType::kFloat16)
      return MakeLine([&](int v) { return FromFloat16(bits[v]); });
    return MakeLine([&](int v) { return FromBFloat16(bits[v]); });
  }

  // Rounds to nearest even. A streamed store bypasses the cache and so saves reading the line
  // first; it needs an aligned address.
  void Store(Array array, const Line& x, bool stream = false) const {
    if (array.dtype == DType::kFloat32) {
      Write<kVectors>(array, stream, [&](int v) { return Words(x[v]); });
    } else if (array.dtype == DType::kBFloat16) {
      StoreBFloat16(array, x, [&](int v) { return 0x7fff + (Words(x[v]) >> 16 & 1); }, stream);
    } else {
      Write<kVectors / 2>(array, stream, [&](int i) {
        const Halves pair[] = {ToFloat16(x[2 * i]), ToFloat16(x[2 * i + 1])};
        return __builtin_bit_cast(Words, pair);
      });
    }
  }

  // Rounds vector v up where `nudge(v)`, below 2^16, carries into the bits that are kept. A NaN
  // could carry into its sign, unless `nans_are_narrow`: their lower halves are zero.
  template <typename Nudge>
  void StoreBFloat16(Array array, const Line& x, Nudge nudge, bool stream,
                     bool nans_are_narrow = false) const {
    Write<kVectors / 2>(array, stream, [&](int i) {
      const auto rounded = [&](int v) { return Words(x[v]) + nudge(v); };
      const auto careful = [&](int v) {
        return x[v] == x[v] ? rounded(v) : (Words(x[v]) & 0x80000000) | 0x7fc00000;
      };
      if (!nans_are_narrow && AnyNan(x[2 * i], x[2 * i + 1])) [[unlikely]] {
        return UpperHalves(careful(2 * i), careful(2 * i + 1));
      }
      return UpperHalves(rounded(2 * i), rounded(2 * i + 1));
    });
  }

 private:
  static int64_t Bytes(Array array, int64_t count) {
    return count * (array.dtype == DType::kFloat32 ? 4 : 2);
  }

  template <typename Vector>
  LineOf<Vector> Read(Array array) const {
    LineOf<Vector> padded{};
    const char* from = Address(array);
    if (count_ < kLine) {
      __builtin_memcpy(&padded, from, Bytes(array, count_));
      return padded;
    }
    return MakeLine([&](int v) {
      Vector x;
      __builtin_memcpy(&x, from + v * sizeof x, sizeof x);
      return x;
    });
  }

  template <int kCount, typename Make>
  void Write(Array array, bool stream, Make make) const {
    char* const to = Address(array);
    Words words[kCount];
    Unrolled<kCount>([&](int i) { words[i] = make(i); });
    if (count_ < kLine) {
      __builtin_memcpy(to, words, Bytes(array, count_));
    } else if (stream) {
      Unrolled<kCount>([&](int i) { Stream(to + i * sizeof(Words), words[i]); });
    } else {
      Unrolled<kCount>(
          [&](int i) { __builtin_memcpy(to + i * sizeof(Words), &words[i], sizeof(Words)); });
    }
  }

  int64_t index_, count_;
};

template <bool kHasTail = true, typename Body>
void ForEachLine(int64_t begin, int64_t end, Body body) {
  int64_t index = begin;
  for (; index + kLine <= end; index += kLine) body(Span(index));
  if (const int64_t rest = (end - index) % kLine; kHasTail && rest > 0) body(Span(index, rest));
}

}  // namespace jaxoffload::JAXOFFLOAD_ISA
