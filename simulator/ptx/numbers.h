// The numbers that a register's bits stand for, by an instruction's type.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "card/floats.h"
#include "ptx/program.h"

namespace simulator::ptx {

inline Word Unsigned(Word word, int bits) { return word << (64 - bits) >> (64 - bits); }

inline int64_t Signed(Word word, int bits) {
  return static_cast<int64_t>(word << (64 - bits)) >> (64 - bits);
}

inline Word Extended(Word word, Type type) {
  return type.is_signed() ? Signed(word, type.bits) : Unsigned(word, type.bits);
}

inline float Single(Word word) { return std::bit_cast<float>(static_cast<uint32_t>(word)); }
inline Word BitsOf(float value) { return std::bit_cast<uint32_t>(value); }

inline double Real(Word word, Type type) {
  if (type.bits == 32) return Single(word);
  if (type.bits == 64) return std::bit_cast<double>(word);
  return type.kind == Kind::kBfloat ? FromBfloat(word) : FromHalf(word);
}

inline Word Nearest(double value, Type type) {
  if (type.bits == 32) return BitsOf(value);
  if (type.bits == 64) return std::bit_cast<Word>(value);
  return type.kind == Kind::kBfloat ? ToBfloat(value) : ToHalf(value);
}

inline bool IsDirected(const Instruction& instruction) {
  return instruction.Has(k_rz) || instruction.Has(k_rm) || instruction.Has(k_rp);
}

inline bool RoundsPlainly(const Instruction& instruction) {
  return !IsDirected(instruction) && !instruction.Has(k_sat) && !instruction.Has(k_relu);
}

// In the instruction's type and by its rule. A double stands for the exact result.
inline Word Rounded(double value, const Instruction& instruction) {
  if (instruction.Has(k_sat)) value = value > 0 ? std::min(value, 1.0) : 0;
  if (instruction.Has(k_relu) && value < 0) value = 0;
  const Word word = Nearest(value, instruction.type);
  if (!IsDirected(instruction)) return word;
  const double nearest = std::abs(Real(word, instruction.type)), exact = std::abs(value);
  const bool is_outward = instruction.Has(value < 0 ? k_rm : k_rp);
  return is_outward ? word + (nearest < exact) : word - (nearest > exact);
}

template <typename Number>
int Order(Number a, Number b) {
  if (a < b) return kLess;
  if (a > b) return kGreater;
  return a == b ? kEqual : kUnordered;
}

inline int Compare(Word a, Word b, Type type) {
  if (type.is_float()) return Order(Real(a, type), Real(b, type));
  if (type.is_signed()) return Order(Signed(a, type.bits), Signed(b, type.bits));
  return Order(Unsigned(a, type.bits), Unsigned(b, type.bits));
}

// What an atomic operation or a reduction makes of two values.
inline Word Combined(Word a, Word b, const Instruction& instruction) {
  const Type type = instruction.type;
  if (instruction.Has(k_min)) return Compare(a, b, type) == kLess ? a : b;
  if (instruction.Has(k_max)) return Compare(a, b, type) == kGreater ? a : b;
  if (instruction.Has(k_and)) return a & b;
  if (instruction.Has(k_or)) return a | b;
  if (instruction.Has(k_xor)) return a ^ b;
  if (instruction.Has(k_exch)) return b;
  if (!type.is_float()) return a + b;
  const auto sum = [&](int shift) {
    return Nearest(Real(a >> shift, type) + Real(b >> shift, type), type) << shift;
  };
  return type.is_pair ? sum(0) | sum(16) : sum(0);
}

}  // namespace simulator::ptx
