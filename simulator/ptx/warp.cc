// The instructions that the lanes of a warp take together: exchanges, and the tensor cores'.
#include "ptx/access.h"
#include "ptx/numbers.h"

namespace simulator::ptx {
namespace {

void Shuffle(const Step& step) {
  const Row values = step.Source(1);  // A copy, since it may be the target.
  const Row &distances = step.Source(2), &bounds = step.Source(3);
  step.ForEachLane([&](int lane) {
    const int distance = distances[lane] & 31, segment = bounds[lane] >> 8 & 31;
    const int bound = (lane & segment) | (bounds[lane] & 31 & ~segment);
    int other = (lane & segment) | (distance & ~segment);
    if (step.Has(k_up)) other = lane - distance;
    if (step.Has(k_down)) other = lane + distance;
    if (step.Has(k_bfly)) other = lane ^ distance;
    const bool is_within = step.Has(k_up) ? other >= bound : other <= bound;
    step.Target(0)[lane] = values[is_within ? other : lane];
    if (step.parts(0) == 2) step.Target(1)[lane] = is_within;
  });
}

void Reduce(const Step& step) {
  const Row& values = step.Source(1);
  std::optional<Word> total;
  step.ForEachLane([&](int lane) {
    total = total ? Combined(*total, values[lane], step.instruction) : values[lane];
  });
  step.Assign([&](Word) { return *total; });
}

void Vote(const Step& step) {
  if (!step.Has(k_all) && !step.Has(k_any) && !step.Has(k_ballot)) step.FailAsUnknown();
  const bool is_negated = step.instruction.operands[1].is_negated;
  Lanes ayes = 0;
  step.ForEachLane(
      [&](int lane) { ayes |= Lanes((step.Source(1)[lane] ^ is_negated) & 1) << lane; });
  Word result = ayes;
  if (step.Has(k_all)) result = ayes == step.lanes;
  if (step.Has(k_any)) result = ayes != 0;
  step.Assign([&](Word) { return result; });
}

// Each matrix is 8 x 8, of 16 bits. Eight lanes name its rows, and each lane gets two elements.
void LoadMatrices(const Step& step) {
  const Access access(step, 1, Space::kShared, 16, false);
  const uint16_t* rows[kWarpSize];
  for (int i = 0; i < 8 * step.parts(0); ++i) rows[i] = reinterpret_cast<uint16_t*>(access[i]);
  for (int matrix = 0; matrix < step.parts(0); ++matrix) {
    const auto element = [&](int row, int column) -> Word {
      if (step.Has(k_trans)) std::swap(row, column);
      return rows[8 * matrix + row][column];
    };
    step.ForEachLane([&](int lane) {
      const int row = lane / 4, column = lane % 4 * 2;
      step.Target(matrix)[lane] = element(row, column) | element(row, column + 1) << 16;
    });
  }
}

// D = A B + C for 16 x 8 sums in float32, with the elements spread over the lanes as PTX has them.
void MultiplyMatrices(const Step& step) {
  const Type sum_type = step.instruction.type, type = step.instruction.source_type;
  const bool is_tf32 = step.Has(k_tf32);
  if (!sum_type.is_float() || sum_type.bits != 32 || !type.is_float() ||
      !step.Has(is_tf32 ? k_m16n8k8 : k_m16n8k16)) {
    step.FailAsUnknown();
  }
  step.block.CountFlops(2 * 16 * 8 * 16);  // TF32 does half as many in the same time.

  const int in_word = is_tf32 ? 1 : 2, depth = 8 * in_word;
  float a[16][16], b[8][16];  // By the row of A or the column of B, and by depth.
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int half = 0; half < in_word; ++half) {
      const auto read = [&](int operand, int part) -> float {
        const Word word = step.Source(operand, part)[lane];
        return is_tf32 ? Single(word & ~Word{0x1fff}) : Real(word >> 16 * half, type);
      };
      const auto at_depth = [&](int block) { return (lane % 4 + 4 * block) * in_word + half; };
      for (int i = 0; i < 4; ++i) a[lane / 4 + i % 2 * 8][at_depth(i / 2)] = read(1, i);
      for (int i = 0; i < 2; ++i) b[lane / 4][at_depth(i)] = read(2, i);
    }
  }
  for (int part = 0; part < 4; ++part) {
    step.ForEachLane([&](int lane) {
      const int row = lane / 4 + part / 2 * 8, column = lane % 4 * 2 + part % 2;
      float sum = Single(step.Source(3, part)[lane]);
      for (int k = 0; k < depth; ++k) sum += a[row][k] * b[column][k];
      step.Target(part)[lane] = BitsOf(sum);
    });
  }
}

void OnlyMeet(const Step&) {}

constexpr Operation kOperations[] = {{"shfl", Shuffle, Flow::kTogether},
                                     {"redux", Reduce, Flow::kTogether},
                                     {"vote", Vote, Flow::kTogether},
                                     {"ldmatrix", LoadMatrices, Flow::kTogether},
                                     {"mma", MultiplyMatrices, Flow::kTogether},
                                     {"bar.warp", OnlyMeet, Flow::kTogether}};

}  // namespace

std::span<const Operation> WarpOperations() { return kOperations; }

}  // namespace simulator::ptx
