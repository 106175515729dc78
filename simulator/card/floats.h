// The two floats of 16 bits. Both are rounded to the nearest, and to even.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace simulator {

inline float FromHalf(uint16_t bits) { return std::bit_cast<_Float16>(bits); }
inline float FromBfloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t ToHalf(float value) {
  return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
}

inline uint16_t ToBfloat(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace simulator
