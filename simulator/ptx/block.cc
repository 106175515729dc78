#include "ptx/block.h"

#include <algorithm>
#include <climits>

#include "card/errors.h"

namespace simulator::ptx {
namespace {

constexpr int kSectorBytes = 32;  // Memory moves in these.

// Lanes that are at one instruction.
struct Group {
  Lanes lanes = 0;
  int position = INT_MAX;
  int next_group = INT_MAX;  // Where it will catch up with others.
};

Group Hindmost(const Warp& warp, Lanes among) {
  Group group;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    if (among >> lane & 1) group.position = std::min(group.position, warp.next[lane]);
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    if (!(among >> lane & 1)) continue;
    if (warp.next[lane] == group.position) {
      group.lanes |= Lanes{1} << lane;
    } else {
      group.next_group = std::min(group.next_group, warp.next[lane]);
    }
  }
  return group;
}

void Move(Warp& warp, Lanes lanes, int position) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    warp.next[lane] = lanes >> lane & 1 ? position : warp.next[lane];
  }
}

Lanes Guarded(const Warp& warp, const Instruction& instruction) {
  if (!instruction.guard) return kAllLanes;
  const Row& predicate = warp.registers[instruction.guard->parts[0]];
  Lanes lanes = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) lanes |= Lanes(predicate[lane] & 1) << lane;
  return instruction.guard->is_negated ? ~lanes : lanes;
}

std::array<Word, 3> Coordinates(uint64_t index, const Extent& extent) {
  return {index % extent.x, index / extent.x % extent.y, index / extent.x / extent.y};
}

// To clear them for each launch would take longer than most launches do.
Row* Registers(size_t count) {
  thread_local std::vector<Row> registers;
  registers.resize(std::max(count, registers.size()));
  return registers.data();
}

}  // namespace

Block::Block(Kernel& kernel, const Shape& shape, std::span<const char> parameters)
    : program(kernel.program()),
      parameters(parameters),
      shared(program.shared_bytes + shape.shared_bytes),
      name_(kernel.name()),
      shape_(shape),
      warps_((shape.block.size() + kWarpSize - 1) / kWarpSize),
      local_(warps_.size() * kWarpSize * program.local_bytes) {
  Row* const registers = Registers(warps_.size() * program.registers);
  for (size_t i = 0; i < warps_.size(); ++i) {
    warps_[i].registers = registers + i * program.registers;
    warps_[i].local = local_.data() + i * kWarpSize * program.local_bytes;
  }
  NumberThreads();
}

void Block::NumberThreads() {
  const auto [grid, block, shared_bytes] = shape_;
  const Word block_size[] = {block.x, block.y, block.z}, grid_size[] = {grid.x, grid.y, grid.z};
  for (uint64_t thread = 0; thread < block.size(); ++thread) {
    Row* const registers = warps_[thread / kWarpSize].registers;
    const int lane = thread % kWarpSize;
    const std::array<Word, 3> index = Coordinates(thread, block);
    registers[kLane][lane] = lane;
    for (int axis = 0; axis < 3; ++axis) {
      registers[kThreadIndex + axis][lane] = index[axis];
      registers[kBlockSize + axis][lane] = block_size[axis];
      registers[kGridSize + axis][lane] = grid_size[axis];
    }
  }
}

void Block::Run(uint64_t index) {
  const std::array<Word, 3> place = Coordinates(index, shape_.grid);
  uint64_t threads = shape_.block.size();
  for (Warp& warp : warps_) {
    for (int axis = 0; axis < 3; ++axis) warp.registers[kBlockIndex + axis].fill(place[axis]);
    warp.next.fill(0);
    warp.alive = threads >= kWarpSize ? kAllLanes : (Lanes{1} << threads) - 1;
    threads -= kWarpSize;
  }
  while (std::ranges::any_of(warps_, &Warp::alive)) {
    for (Warp& warp : warps_) Advance(warp);
  }
}

BlockCost Block::Measure(uint64_t index) {
  sectors_.clear();
  flops_ = 0;
  is_measuring_ = true;
  Run(index);
  is_measuring_ = false;
  std::ranges::sort(sectors_);
  const auto distinct = std::unique(sectors_.begin(), sectors_.end()) - sectors_.begin();
  return {static_cast<double>(distinct * kSectorBytes), flops_};
}

// Until each lane has ended or met a barrier. The hindmost go first, so that lanes join up again.
void Block::Advance(Warp& warp) {
  Lanes running = warp.alive;
  Lanes waiting = 0;  // For the others, at an instruction that they take together.
  while (running | waiting) {
    const bool has_met = !running;
    const Group group = Hindmost(warp, has_met ? waiting : running);
    waiting &= ~group.lanes;
    running |= group.lanes;

    for (int position = group.position;; ++position) {
      if (position == group.next_group) {
        Move(warp, group.lanes, position);
        break;
      }
      const Instruction& instruction = program.code[position];
      const Flow flow = instruction.flow;
      const Lanes lanes = group.lanes & Guarded(warp, instruction);
      if (!lanes) continue;

      const bool is_complete = group.lanes == warp.alive || (has_met && position == group.position);
      if (flow == Flow::kTogether && !is_complete) {
        Move(warp, group.lanes, position);
        waiting |= group.lanes;
        running &= ~group.lanes;
        break;
      }
      if (flow == Flow::kAlone || flow == Flow::kTogether) {
        const Step step{*this, warp, instruction, lanes};
        if (!instruction.handler) step.FailAsUnknown();
        instruction.handler(step);
        continue;
      }

      Move(warp, group.lanes, position + 1);
      if (flow == Flow::kBranch) {
        Move(warp, lanes, instruction.target);
      } else {
        running &= ~lanes;
      }
      if (flow == Flow::kExit) warp.alive &= ~lanes;
      break;
    }
  }
}

void Block::NoteAccess(Address address, bool is_written) {
  const Word sector = address / kSectorBytes * 2 + is_written;
  if (sectors_.empty() || sectors_.back() != sector) sectors_.push_back(sector);
}

void Block::Fail(const std::string& what, const Instruction& instruction) const {
  Die(what + " in " + name_ + ": " + instruction.text);
}

}  // namespace simulator::ptx
