// From an instruction's address to the bytes that it means.
#pragma once

#include "ptx/block.h"

namespace simulator::ptx {

enum class Space { kGeneric, kParameter, kGlobal, kShared, kLocal };

// What a generic address has in its highest bits, unless it is global.
inline constexpr Word kSharedTag = Word{1} << 60, kLocalTag = Word{1} << 61;

inline Space SpaceOf(const Instruction& instruction) {
  if (instruction.Has(k_param)) return Space::kParameter;
  if (instruction.Has(k_shared)) return Space::kShared;
  if (instruction.Has(k_local)) return Space::kLocal;
  return instruction.Has(k_global) ? Space::kGlobal : Space::kGeneric;
}

// The addresses in one of an instruction's operands. `bytes` is a power of two.
class Access {
 public:
  Access(const Step& step, int operand, Space space, size_t bytes, bool is_written)
      : step_(step),
        bases_(step.Source(operand)),
        offset_(step.instruction.operands[operand].offset),
        space_(space),
        bytes_(bytes),
        is_written_(is_written) {}

  char* operator[](int lane) const {
    Block& block = step_.block;
    const Word address = bases_[lane] + offset_;
    if (address & (bytes_ - 1)) block.Fail("a misaligned access", step_.instruction);
    const uint32_t within = address;
    switch (SpaceAt(address)) {
      case Space::kParameter:
        if (is_written_)
          block.Fail("a call, as in a kernel that is not optimized", step_.instruction);
        RequireWithin(within, block.parameters.size());
        return const_cast<char*>(&block.parameters[within]);
      case Space::kShared:
        RequireWithin(within, block.shared.size());
        return &block.shared[within];
      case Space::kLocal:
        RequireWithin(within, block.program.local_bytes);
        return &step_.warp.local[lane * block.program.local_bytes + within];
      default:
        return block.Global(address, bytes_, is_written_);
    }
  }

 private:
  Space SpaceAt(Word address) const {
    if (space_ != Space::kGeneric) return space_;
    if (address & kSharedTag) return Space::kShared;
    return address & kLocalTag ? Space::kLocal : Space::kGlobal;
  }

  void RequireWithin(size_t offset, size_t size) const {
    if (offset + bytes_ > size) step_.block.Fail("an access out of bounds", step_.instruction);
  }

  const Step& step_;
  const Row& bases_;
  const int64_t offset_;
  const Space space_;
  const size_t bytes_;
  const bool is_written_;
};

}  // namespace simulator::ptx
