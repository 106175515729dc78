// Runs a block of threads, a warp at a time. So it cannot show a race between warps.
#pragma once

#include <bit>
#include <type_traits>
#include <vector>

#include "card/memory.h"
#include "ptx/module.h"

namespace simulator::ptx {

using Lanes = uint32_t;  // A bit for each.
inline constexpr Lanes kAllLanes = ~Lanes{0};

struct Extent {
  uint64_t size() const { return uint64_t{x} * y * z; }
  unsigned x, y, z;
};

// Of a launch.
struct Shape {
  Extent grid, block;
  size_t shared_bytes;  // Beside those that the kernel declares.
};

struct Warp {
  Row* registers;
  char* local;                      // Each lane's memory, one after another.
  std::array<int, kWarpSize> next;  // Each lane's instruction.
  Lanes alive;
};

// The memory and the warps of a block. One serves all the blocks of a launch, in turn.
class Block {
 public:
  Block(Kernel& kernel, const Shape& shape, std::span<const char> parameters);

  void Run(uint64_t index);
  BlockCost Measure(uint64_t index);  // Runs it too.

  // For instructions.
  char* Global(Address address, size_t bytes, bool is_written) {
    if (is_measuring_) NoteAccess(address, is_written);
    if (!reached_.Holds(address, bytes)) reached_ = Reach(address, bytes);
    return reached_.At(address);
  }
  void CountFlops(double flops) { flops_ += flops; }
  [[noreturn]] void Fail(const std::string& what, const Instruction& instruction) const;

  const Program& program;
  const std::span<const char> parameters;
  std::vector<char> shared;

 private:
  void NumberThreads();
  void Advance(Warp& warp);
  void NoteAccess(Address address, bool is_written);

  const std::string& name_;
  const Shape shape_;
  std::vector<Warp> warps_;
  std::vector<char> local_;
  Range reached_;
  bool is_measuring_ = false;
  std::vector<Word> sectors_;
  double flops_ = 0;
};

// Calls `function` with as many of the three as it takes.
template <typename Function, typename Value>
auto Apply(Function& function, Value a, [[maybe_unused]] Value b, [[maybe_unused]] Value c) {
  if constexpr (std::is_invocable_v<Function, Value>) {
    return function(a);
  } else if constexpr (std::is_invocable_v<Function, Value, Value>) {
    return function(a, b);
  } else {
    return function(a, b, c);
  }
}

// One instruction, on some lanes of a warp.
class Step {
 public:
  bool Has(Modifier modifier) const { return instruction.Has(modifier); }
  int parts(size_t operand) const { return instruction.operands[operand].parts.size(); }

  Row& Target(size_t part = 0) const { return warp.registers[instruction.operands[0].parts[part]]; }

  // An operand that the instruction lacks reads as anything.
  const Row& Source(size_t operand, size_t part = 0) const {
    if (operand >= instruction.operands.size()) return warp.registers[0];
    const int index = instruction.operands[operand].parts[part];
    return index < 0 ? block.program.constants[-1 - index] : warp.registers[index];
  }

  template <typename Body>
  void ForEachLane(Body body) const {
    if (lanes == kAllLanes) {
      for (int lane = 0; lane < kWarpSize; ++lane) body(lane);  // The compiler vectorizes this.
    } else {
      for (Lanes rest = lanes; rest; rest &= rest - 1) body(std::countr_zero(rest));
    }
  }

  // Sets the first operand to a function of the next few.
  template <typename Function>
  void Assign(Function function) const {
    Row& target = Target();
    const Row &a = Source(1), &b = Source(2), &c = Source(3);
    ForEachLane([&](int lane) { target[lane] = Apply(function, a[lane], b[lane], c[lane]); });
  }

  [[noreturn]] void FailAsUnknown() const {
    block.Fail("an instruction that is not simulated", instruction);
  }

  Block& block;
  Warp& warp;
  const Instruction& instruction;
  const Lanes lanes;
};

}  // namespace simulator::ptx
