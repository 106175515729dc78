// A kernel's instructions, decoded.
#pragma once

#include <array>
#include <bitset>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "ptx/syntax.h"

namespace simulator::ptx {

inline constexpr int kWarpSize = 32;

using Word = uint64_t;  // Any register. Above its type's bits, it may hold anything.
using Row = std::array<Word, kWarpSize>;  // One register, in each lane.

// The first registers of every program. The last holds the carry between two additions.
inline constexpr std::string_view kSpecialRegisters[] = {
    "%tid.x",   "%tid.y",   "%tid.z",    "%ntid.x",   "%ntid.y",   "%ntid.z", "%ctaid.x",
    "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z", "%laneid", "%carry"};
inline constexpr int kThreadIndex = 0, kBlockSize = 3, kBlockIndex = 6, kGridSize = 9, kLane = 12,
                     kCarry = 13;

// The suffixes that change what an instruction does here.
// clang-format off
#define SIMULATOR_MODIFIERS(X) \
  X(lo) X(hi) X(wide) X(cc) X(rz) X(rm) X(rp) X(rni) X(rzi) X(rmi) X(rpi) X(sat) X(relu) X(NaN) \
  X(param) X(shared) X(local) X(global) X(to) X(and) X(or) X(xor) X(add) X(min) X(max) X(cas) \
  X(exch) X(up) X(down) X(bfly) X(l) X(clamp) X(trans) X(warp) X(m16n8k16) X(m16n8k8) X(tf32) \
  X(all) X(any) X(ballot)
// clang-format on

enum Modifier {
#define SIMULATOR_ENUMERATE(name) k_##name,
  SIMULATOR_MODIFIERS(SIMULATOR_ENUMERATE)
#undef SIMULATOR_ENUMERATE
      kModifiers
};

// A comparison holds for some of these outcomes.
enum Outcome { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

// What the lanes of a warp do at an instruction.
enum class Flow {
  kAlone,     // Each goes by itself.
  kTogether,  // They meet first.
  kBranch,
  kBarrier,  // For the whole block.
  kExit
};

class Step;
using Handler = void (*)(const Step&);

struct Operation {
  std::string_view name;
  Handler handler;
  Flow flow = Flow::kAlone;
};

std::span<const Operation> ArithmeticOperations();
std::span<const Operation> MemoryOperations();
std::span<const Operation> WarpOperations();

// A register or, below zero, a constant. A vector such as {%r1, %r2} has several parts.
struct Operand {
  std::vector<int> parts;
  int64_t offset = 0;  // Of an address.
  bool is_negated = false;
};

struct Instruction {
  bool Has(Modifier modifier) const { return modifiers[modifier]; }

  Handler handler = nullptr;  // None if it is not simulated, which counts only once it is reached.
  Flow flow = Flow::kAlone;
  std::bitset<kModifiers> modifiers;
  Type type, source_type;  // The first and the second that it names.
  int outcomes = 0;
  std::optional<Operand> guard;
  std::vector<Operand> operands;
  int target = 0;  // Of a branch.
  std::string text;
};

struct Program {
  std::vector<Instruction> code;
  std::vector<Row> constants;
  size_t registers = 0;
  std::vector<std::pair<size_t, size_t>> parameters;  // Their offsets and bytes.
  size_t parameter_bytes = 0, shared_bytes = 0, local_bytes = 0;
  bool has_floats = false, has_products = false;
};

// A kernel as its module has it.
struct Source {
  std::string name, body;
  std::vector<Variable> parameters, shared;
};

using Symbols = std::map<std::string, Word, std::less<>>;

Program Decode(const Source& source, const Symbols& globals);

}  // namespace simulator::ptx
