// A small vector type, and loads and stores of it in every dtype.
//
// Arithmetic and bit operations come from the compiler's vector extension. Each header in simd/
// adds the rest, using only correctly rounded operations, so all of them give the same bits.
// SquareSums holds one double a lane, in lane order.
//
// This file is compiled once for each instruction set, into a namespace of that name. Keep shared
// inline functions (the standard library's too) out of its callers: the linker would keep a single
// copy of each, perhaps the AVX-512 one.
#pragma once

#include JAXOFFLOAD_SIMD_HEADER
#include "kernel/kernel.h"

namespace jaxoffload::JAXOFFLOAD_ISA {

inline Floats Splat(float x) { return x - Floats{}; }

inline Floats FromBFloat16(Halves x) { return Floats(Widen(x) << 16); }

// Rounds up when `nudge`, below 2^16, carries into the bits that are kept.
inline Halves ToBFloat16(Floats x, Words nudge) {
  const Words bits = Words(x);
  const Words quiet_nan = (bits & 0x80000000) | 0x7fc00000;
  return Narrow((x == x ? bits + nudge : quiet_nan) >> 16);
}

inline Halves ToBFloat16(Floats x) { return ToBFloat16(x, 0x7fff + (Words(x) >> 16 & 1)); }

// `count` elements of any array, from `index` on. All but a tail have kLanes of them, and there
// the copies below compile to single instructions.
struct Lanes {
  int64_t index;
  int64_t count;

  char* Address(Array array) const {
    return static_cast<char*>(array.data) + index * (array.dtype == DType::kFloat32 ? 4 : 2);
  }

  Floats Load(Array array) const {
    if (array.dtype == DType::kFloat32) return Read<Floats>(array);
    const Halves bits = Read<Halves>(array);
    return array.dtype == DType::kBFloat16 ? FromBFloat16(bits) : FromFloat16(bits);
  }

  // A streamed store bypasses the cache and so saves reading the line first. It needs whole,
  // aligned vectors.
  void Store(Array array, Floats x, bool stream = false) const {
    if (array.dtype == DType::kFloat32) return Write(array, x, stream);
    Write(array, array.dtype == DType::kBFloat16 ? ToBFloat16(x) : ToFloat16(x), stream);
  }

  template <typename Vector>
  Vector Read(Array array) const {
    Vector x{};
    __builtin_memcpy(&x, Address(array), count * sizeof x[0]);
    return x;
  }

  template <typename Vector>
  void Write(Array array, Vector x, bool stream = false) const {
    if (stream && count == kLanes) return Stream(Address(array), x);
    __builtin_memcpy(Address(array), &x, count * sizeof x[0]);
  }
};

template <typename Body>
void ForEachVector(int64_t begin, int64_t end, Body body) {
  int64_t index = begin;
  for (; index + kLanes <= end; index += kLanes) body(Lanes{index, kLanes});
  if (index < end) body(Lanes{index, end - index});
}

}  // namespace jaxoffload::JAXOFFLOAD_ISA
