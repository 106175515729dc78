// The instructions in which each lane computes on its own registers. An approximate one is exact.
#include "ptx/block.h"
#include "ptx/numbers.h"

namespace simulator::ptx {
namespace {

using Wide = __int128;

// For a function of floats or of doubles.
template <typename Function>
void AssignReal(const Step& step, Function function) {
  const Instruction& instruction = step.instruction;
  const Type type = instruction.type;
  if (!type.is_float()) step.FailAsUnknown();
  if (type.bits == 32 && RoundsPlainly(instruction)) {
    return step.Assign([&](Word a, Word b, Word c) {
      return BitsOf(Apply(function, Single(a), Single(b), Single(c)));
    });
  }
  step.Assign([&](Word a, Word b, Word c) {
    const auto part = [&](int shift) {
      const auto read = [&](Word word) { return Real(word >> shift, type); };
      return Rounded(Apply(function, read(a), read(b), read(c)), instruction) << shift;
    };
    return type.is_pair ? part(0) | part(16) : part(0);
  });
}

template <auto kFunction>
void OnReals(const Step& step) {
  AssignReal(step, kFunction);
}

template <auto kFunction>
void OnWords(const Step& step) {
  step.Assign(kFunction);
}

bool IsFloat(const Step& step) { return step.instruction.type.is_float(); }

// Adds or subtracts the two numbers that `terms` makes of the operands, as a part of a longer one.
template <bool kTakesCarry, int kSign, typename Terms>
void AssignWithCarry(const Step& step, Terms terms) {
  const int bits = step.instruction.type.bits;
  Row &target = step.Target(), &carry = step.warp.registers[kCarry];
  const Row &a = step.Source(1), &b = step.Source(2), &c = step.Source(3);
  step.ForEachLane([&](int lane) {
    const auto [first, second] = terms(a[lane], b[lane], c[lane]);
    const Wide added = Wide{Unsigned(second, bits)} + (kTakesCarry ? carry[lane] : 0);
    const Wide total = Unsigned(first, bits) + kSign * added;
    target[lane] = total;
    if (step.Has(k_cc)) carry[lane] = total >> bits & 1;
  });
}

template <bool kTakesCarry, int kSign>
void Add(const Step& step) {
  if (IsFloat(step)) {
    return AssignReal(step, [](auto a, auto b) { return kSign > 0 ? a + b : a - b; });
  }
  if (!kTakesCarry && !step.Has(k_cc)) {
    return step.Assign([](Word a, Word b) { return kSign > 0 ? a + b : a - b; });
  }
  AssignWithCarry<kTakesCarry, kSign>(step, [](Word a, Word b, Word) { return std::pair(a, b); });
}

Word Product(Word a, Word b, Type type, bool is_high) {
  if (!is_high) return Extended(a, type) * Extended(b, type);
  if (type.is_signed()) return Wide{Signed(a, type.bits)} * Signed(b, type.bits) >> type.bits;
  const unsigned __int128 wide = Unsigned(a, type.bits);
  return wide * Unsigned(b, type.bits) >> type.bits;
}

void Multiply(const Step& step) {
  if (IsFloat(step)) return AssignReal(step, [](auto a, auto b) { return a * b; });
  if (step.Has(k_lo)) return step.Assign([](Word a, Word b) { return a * b; });
  const Type type = step.instruction.type;
  step.Assign(
      [type, is_high = step.Has(k_hi)](Word a, Word b) { return Product(a, b, type, is_high); });
}

template <bool kTakesCarry>
void MultiplyAdd(const Step& step) {
  if (IsFloat(step)) {
    return AssignReal(step, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
  }
  const Type type = step.instruction.type;
  const bool is_high = step.Has(k_hi);
  if (!kTakesCarry && !step.Has(k_cc)) {
    return step.Assign([=](Word a, Word b, Word c) { return Product(a, b, type, is_high) + c; });
  }
  AssignWithCarry<kTakesCarry, 1>(
      step, [=](Word a, Word b, Word c) { return std::pair(Product(a, b, type, is_high), c); });
}

template <bool kIsRemainder>
void Divide(const Step& step) {
  if (IsFloat(step)) return AssignReal(step, [](auto a, auto b) { return a / b; });
  step.Assign([type = step.instruction.type](Word a, Word b) -> Word {
    a = Extended(a, type);
    b = Extended(b, type);
    if (!b) return -1;
    if (!type.is_signed()) return kIsRemainder ? a % b : a / b;
    const int64_t dividend = a, divisor = b;
    if (divisor == -1) return kIsRemainder ? 0 : -a;  // The host would trap on an overflow.
    return kIsRemainder ? dividend % divisor : dividend / divisor;
  });
}

void Absolute(const Step& step) {
  if (IsFloat(step)) return AssignReal(step, [](auto a) { return std::abs(a); });
  step.Assign([bits = step.instruction.type.bits](Word a) { return Signed(a, bits) < 0 ? -a : a; });
}

void Negate(const Step& step) {
  if (IsFloat(step)) return AssignReal(step, [](auto a) { return -a; });
  step.Assign([](Word a) { return -a; });
}

template <Outcome kWanted>
void Extreme(const Step& step) {
  const Type type = step.instruction.type;
  if (!type.is_float()) {
    return step.Assign([=](Word a, Word b) { return Compare(a, b, type) == kWanted ? a : b; });
  }
  AssignReal(step, [keeps_nan = step.Has(k_NaN)](auto a, auto b) {
    if (keeps_nan && std::isunordered(a, b)) return a + b;
    return kWanted == kLess ? std::fmin(a, b) : std::fmax(a, b);
  });
}

void ShiftLeft(const Step& step) {
  step.Assign([](Word a, Word by) { return Unsigned(by, 32) < 64 ? a << by % 64 : 0; });
}

void ShiftRight(const Step& step) {
  const int bits = step.instruction.type.bits;
  if (step.instruction.type.is_signed()) {
    return step.Assign(
        [=](Word a, Word by) { return Signed(a, bits) >> std::min<Word>(Unsigned(by, 32), 63); });
  }
  step.Assign(
      [=](Word a, Word by) { return Unsigned(by, 32) < 64 ? Unsigned(a, bits) >> by % 64 : 0; });
}

void FunnelShift(const Step& step) {
  step.Assign([&](Word low, Word high, Word amount) {
    const Word both = high << 32 | Unsigned(low, 32);
    const Word by = step.Has(k_clamp) ? std::min<Word>(Unsigned(amount, 32), 32) : amount % 32;
    return step.Has(k_l) ? both << by >> 32 : both >> by;
  });
}

void CountLeadingZeros(const Step& step) {
  step.Assign([bits = step.instruction.type.bits](Word a) {
    return bits - std::bit_width(Unsigned(a, bits));
  });
}

void CountOnes(const Step& step) {
  step.Assign(
      [bits = step.instruction.type.bits](Word a) { return std::popcount(Unsigned(a, bits)); });
}

void ExtractField(const Step& step) {
  step.Assign([type = step.instruction.type](Word a, Word position, Word length) -> Word {
    const int bits = std::min<int>(length % 256, 64);
    if (!bits) return 0;
    const Word shifted = type.is_signed() ? Signed(a, type.bits) >> position % 64
                                          : Unsigned(a, type.bits) >> position % 64;
    return Extended(shifted, {type.kind, bits});
  });
}

void InsertField(const Step& step) {
  Row& target = step.Target();
  const Row &field = step.Source(1), &base = step.Source(2);
  const Row &position = step.Source(3), &length = step.Source(4);
  step.ForEachLane([&](int lane) {
    const int shift = position[lane] % 64;
    const Word mask = ((Word{1} << length[lane] % 64) - 1) << shift;
    target[lane] = (base[lane] & ~mask) | (field[lane] << shift & mask);
  });
}

Word PermuteBytes(Word low, Word high, Word selectors) {
  const Word both = high << 32 | Unsigned(low, 32);
  Word result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    Word byte = both >> 8 * (selectors & 7) & 0xff;
    if (selectors & 8) byte = byte & 0x80 ? 0xff : 0;  // Its sign.
    result |= byte << 8 * i;
  }
  return result;
}

void LookUpLogic(const Step& step) {
  step.Assign([table = step.Source(4)[0]](Word a, Word b, Word c) {
    Word result = 0;
    for (int row = 0; row < 8; ++row) {
      if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    }
    return result;
  });
}

double Integral(double value, const Instruction& instruction) {
  if (instruction.Has(k_rni)) return std::nearbyint(value);
  if (instruction.Has(k_rzi)) return std::trunc(value);
  if (instruction.Has(k_rmi)) return std::floor(value);
  return instruction.Has(k_rpi) ? std::ceil(value) : value;
}

Word Saturated(double value, Type type) {
  const int bits = type.bits - type.is_signed();
  const double limit = std::ldexp(1.0, bits);
  if (std::isnan(value)) return 0;
  if (value >= limit) return Unsigned(-1, bits);
  if (type.is_signed()) return static_cast<int64_t>(std::max(value, -limit));
  return static_cast<Word>(std::max(value, 0.0));
}

Word Converted(Word word, const Instruction& instruction) {
  const Type to = instruction.type, from = instruction.source_type;
  double value = Unsigned(word, from.bits);
  if (from.is_signed()) value = Signed(word, from.bits);
  if (from.is_float()) value = Integral(Real(word, from), instruction);
  return to.is_float() ? Rounded(value, instruction) : Saturated(value, to);
}

void Convert(const Step& step) {
  const Instruction& instruction = step.instruction;
  const Type to = instruction.type, from = instruction.source_type;
  if (step.Has(k_tf32)) return step.Assign([](Word a) { return (a + 0x1000) & ~Word{0x1fff}; });
  if (!from.bits) step.FailAsUnknown();
  if (!from.is_float() && !to.is_float() && !step.Has(k_sat)) {
    return step.Assign([=](Word a) { return Extended(Extended(a, from), to); });
  }
  if (from.kind == Kind::kBfloat && to.kind == Kind::kFloat && to.bits == 32) {
    return step.Assign([](Word a) { return a << 16; });
  }
  if (!to.is_pair) return step.Assign([&](Word a) { return Converted(a, instruction); });
  step.Assign([&](Word high, Word low) {
    return Converted(high, instruction) << 16 | Converted(low, instruction);
  });
}

// As all ones or, in a float, as 1.
void Set(const Step& step) {
  const Type to = step.instruction.type, from = step.instruction.source_type;
  const Word yes = to.is_float() ? Nearest(1, to) : Unsigned(-1, from.is_pair ? 16 : 32);
  step.Assign([&](Word a, Word b) {
    const auto part = [&](int shift) -> Word {
      return Compare(a >> shift, b >> shift, from) & step.instruction.outcomes ? yes << shift : 0;
    };
    return from.is_pair ? part(0) | part(16) : part(0);
  });
}

void SetPredicate(const Step& step) {
  const Type type = step.instruction.type;
  const int outcomes = step.instruction.outcomes;
  const auto holds = [=](Word a, Word b) { return (Compare(a, b, type) & outcomes) != 0; };
  const bool has_third = step.instruction.operands.size() > 3;
  if (!has_third && step.parts(0) == 1) return step.Assign(holds);

  const Row &a = step.Source(1), &b = step.Source(2), &c = step.Source(3);
  step.ForEachLane([&](int lane) {
    const bool first = holds(a[lane], b[lane]);
    const bool second = type.is_pair ? holds(a[lane] >> 16, b[lane] >> 16) : !first;
    const Word third = c[lane] ^ step.instruction.operands.back().is_negated;
    const auto joined = [&](bool own) -> Word {
      return has_third ? Combined(own, third, step.instruction) : own;
    };
    step.Target(0)[lane] = joined(first);
    if (step.parts(0) == 2) step.Target(1)[lane] = joined(second);
  });
}

// It also packs a vector into a register, and unpacks one.
void Move(const Step& step) {
  const int targets = step.parts(0), sources = step.parts(1);
  if (targets == 1 && sources == 1) return step.Assign([](Word a) { return a; });
  const int bits = step.instruction.type.bits;
  step.ForEachLane([&](int lane) {
    Word whole = 0;
    for (int i = 0; i < sources; ++i) {
      whole |= Unsigned(step.Source(1, i)[lane], bits / sources) << i * bits / sources;
    }
    for (int i = 0; i < targets; ++i) step.Target(i)[lane] = whole >> i * bits / targets;
  });
}

constexpr Operation kOperations[] = {
    {"mov", Move},
    {"add", Add<false, 1>},
    {"addc", Add<true, 1>},
    {"sub", Add<false, -1>},
    {"subc", Add<true, -1>},
    {"mul", Multiply},
    {"mad", MultiplyAdd<false>},
    {"madc", MultiplyAdd<true>},
    {"fma", MultiplyAdd<false>},
    {"div", Divide<false>},
    {"rem", Divide<true>},
    {"abs", Absolute},
    {"neg", Negate},
    {"min", Extreme<kLess>},
    {"max", Extreme<kGreater>},
    {"ex2", OnReals<[](auto a) { return std::exp2(a); }>},
    {"lg2", OnReals<[](auto a) { return std::log2(a); }>},
    {"rcp", OnReals<[](auto a) { return 1 / a; }>},
    {"sqrt", OnReals<[](auto a) { return std::sqrt(a); }>},
    {"rsqrt", OnReals<[](double a) { return 1 / std::sqrt(a); }>},
    {"sin", OnReals<[](auto a) { return std::sin(a); }>},
    {"cos", OnReals<[](auto a) { return std::cos(a); }>},
    {"tanh", OnReals<[](auto a) { return std::tanh(a); }>},
    {"copysign", OnReals<[](auto sign, auto size) { return std::copysign(size, sign); }>},
    {"and", OnWords<[](Word a, Word b) { return a & b; }>},
    {"or", OnWords<[](Word a, Word b) { return a | b; }>},
    {"xor", OnWords<[](Word a, Word b) { return a ^ b; }>},
    {"not", OnWords<[](Word a) { return ~a; }>},
    {"selp", OnWords<[](Word a, Word b, Word is_first) { return is_first & 1 ? a : b; }>},
    {"prmt", OnWords<PermuteBytes>},
    {"lop3", LookUpLogic},
    {"shl", ShiftLeft},
    {"shr", ShiftRight},
    {"shf", FunnelShift},
    {"clz", CountLeadingZeros},
    {"popc", CountOnes},
    {"bfe", ExtractField},
    {"bfi", InsertField},
    {"cvt", Convert},
    {"set", Set},
    {"setp", SetPredicate}};

}  // namespace

std::span<const Operation> ArithmeticOperations() { return kOperations; }

}  // namespace simulator::ptx
