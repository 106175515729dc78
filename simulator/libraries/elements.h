// The floats that the libraries compute on, in memory.
#pragma once

#include <cstddef>

#include "card/floats.h"

namespace simulator {

enum class Float { kHalf, kBfloat, kSingle, kDouble };

inline size_t SizeOf(Float type) {
  if (type == Float::kDouble) return 8;
  return type == Float::kSingle ? 4 : 2;
}

template <typename Number>
Number Load(const char* place, Float type) {
  if (type == Float::kDouble) return *reinterpret_cast<const double*>(place);
  if (type == Float::kSingle) return *reinterpret_cast<const float*>(place);
  const uint16_t bits = *reinterpret_cast<const uint16_t*>(place);
  return type == Float::kHalf ? FromHalf(bits) : FromBfloat(bits);
}

template <typename Number>
void Store(char* place, Float type, Number value) {
  if (type == Float::kDouble) {
    *reinterpret_cast<double*>(place) = value;
  } else if (type == Float::kSingle) {
    *reinterpret_cast<float*>(place) = value;
  } else {
    *reinterpret_cast<uint16_t*>(place) = type == Float::kHalf ? ToHalf(value) : ToBfloat(value);
  }
}

}  // namespace simulator
