// Compiled once for each instruction set: see vector.h.
#include "kernel/loops.h"

#include "kernel/rules.h"
#include "kernel/vector.h"

namespace jaxoffload::JAXOFFLOAD_ISA {
namespace {

// Hardware prefetchers stop at each 4 KiB boundary and lose track of many streams.
constexpr int64_t kPrefetchElements = 512;

// A smaller result is still in the cache when its reader comes, so it is better left there.
constexpr int64_t kStreamFromElements = 1 << 18;

void Prefetch(Array array, Lanes lanes, int64_t ahead = kPrefetchElements) {
  const uintptr_t distance = ahead * (array.dtype == DType::kFloat32 ? 4 : 2);
  const uintptr_t address = reinterpret_cast<uintptr_t>(lanes.Address(array)) + distance;
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

bool ShouldStream(Array array, int64_t size, int64_t begin) {
  if (!array.data || size < kStreamFromElements) return false;
  const uintptr_t address = reinterpret_cast<uintptr_t>(Lanes{begin, kLanes}.Address(array));
  return address % (array.dtype == DType::kFloat32 ? sizeof(Floats) : sizeof(Halves)) == 0;
}

// A bijection in which every input bit flips every output bit about half of the time.
template <typename Bits>
Bits Scramble(Bits x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// 32 random bits an element, a function of the step and the element's position alone. The upper
// half of the position must not change within one call of UpdateLoop.
class Noise {
 public:
  Noise(uint64_t count, uint64_t position, int64_t begin) {
    const uint32_t step_key = Scramble(Scramble(uint32_t(count >> 32) + 1) + uint32_t(count));
    key_ = Scramble(step_key + uint32_t(position >> 32));
    for (int lane = 0; lane < kLanes; ++lane) origin_[lane] = uint32_t(position - begin + lane);
  }

  Words At(Lanes lanes) const { return Scramble((origin_ + uint32_t(lanes.index)) ^ key_); }

 private:
  Words origin_{};
  uint32_t key_;
};

// `step` and `leaf` are private copies, which the compiler knows that no store can change.
template <typename Formula>
void UpdateRange(const Step step, const Leaf leaf, int64_t begin, int64_t end, uint64_t position) {
  Floats coefficients[sizeof(Formula) / sizeof(Floats)];
  for (int i = 0; Floats& coefficient : coefficients) coefficient = Splat(step.coefficients[i++]);
  const auto formula = __builtin_bit_cast(Formula, coefficients);
  const Noise noise(step.count, position, begin);
  const bool stream = ShouldStream(leaf.out, leaf.size, begin);
  const bool decays = leaf.weight_decay != 0, looks_ahead = step.lookahead_rate != 0;
  const auto descend = [&](Floats weights, Floats direction, float rate) {
    if (decays) direction = Fma(Splat(leaf.weight_decay), weights, direction);
    return Fma(Splat(-rate), direction, weights);
  };

  ForEachVector(begin, end, [&](Lanes lanes) {
    Floats moments[Formula::kMoments];
    for (int i = 0; i < Formula::kMoments; ++i) {
      Prefetch(leaf.moments[i], lanes);
      moments[i] = lanes.Load(leaf.moments[i]);
    }
    Prefetch(leaf.grads, lanes);
    const Direction direction = formula(lanes.Load(leaf.grads) * step.grad_scale, moments);

    const Words random = step.stochastic ? noise.At(lanes) : Words{};
    for (int i = 0; i < Formula::kMoments; ++i) {
      if (step.stochastic && leaf.moments[i].dtype == DType::kBFloat16) {
        lanes.Write(leaf.moments[i], ToBFloat16(moments[i], random >> 16 * i & 0xffff));
      } else {
        lanes.Store(leaf.moments[i], moments[i]);
      }
    }

    Floats result = direction.now;
    if (leaf.params.data) {
      const Array params{leaf.params.data, DType::kFloat32};
      Prefetch(params, lanes);
      result = descend(lanes.Load(params), direction.now, step.learning_rate);
      lanes.Store(params, result);
      if (looks_ahead) result = descend(result, direction.next, step.lookahead_rate);
    }
    if (leaf.out.data) lanes.Store(leaf.out, result, stream);
  });
  if (stream) FinishStreams();
}

// The loop branches on dtypes. Given constants for them, the compiler drops those branches.
template <typename Formula, DType kWeights, DType kMoments>
[[gnu::flatten, gnu::noinline]] bool TryWithDTypes(Step step, Leaf leaf, int64_t begin, int64_t end,
                                                   uint64_t position) {
  constexpr bool kStochastic = kMoments == DType::kBFloat16;
  bool matches = leaf.params.data && step.stochastic == kStochastic;
  const auto fix = [&](Array& array, DType dtype) {
    matches &= !array.data || array.dtype == dtype;
    array.dtype = dtype;
  };
  fix(leaf.grads, kWeights);
  fix(leaf.out, kWeights);
  for (int i = 0; i < Formula::kMoments; ++i) fix(leaf.moments[i], kMoments);
  step.stochastic = kStochastic;
  if (matches) UpdateRange<Formula>(step, leaf, begin, end, position);
  return matches;
}

template <typename Formula>
[[gnu::flatten]] void UpdateLoop(const Step& step, const Leaf& leaf, int64_t begin, int64_t end,
                                 uint64_t position) {
  using enum DType;
  if (TryWithDTypes<Formula, kBFloat16, kFloat32>(step, leaf, begin, end, position)) return;
  if (TryWithDTypes<Formula, kBFloat16, kBFloat16>(step, leaf, begin, end, position)) return;
  if (TryWithDTypes<Formula, kFloat32, kFloat32>(step, leaf, begin, end, position)) return;
  UpdateRange<Formula>(step, leaf, begin, end, position);
}

// Element i goes to partial sum i % 32 whatever the vector's width, which fixes the rounding.
template <typename Values>
double SumSquares(int64_t begin, int64_t end, Values values) {
  constexpr int kPartials = 32;
  SquareSums sums[kPartials / kLanes];
  int64_t index = begin;
  for (; index + kPartials <= end; index += kPartials) {
#pragma GCC unroll 8
    for (int i = 0; i < kPartials / kLanes; ++i) {
      sums[i].Add(values(Lanes{index + i * kLanes, kLanes}));
    }
  }
  ForEachVector(index, end,
                [&](Lanes lanes) { sums[(lanes.index - index) / kLanes].Add(values(lanes)); });

  double partials[kPartials], total = 0;
  static_assert(sizeof partials == sizeof sums);
  __builtin_memcpy(partials, sums, sizeof sums);
  for (const double partial : partials) total += partial;
  return total;
}

[[gnu::flatten]] double SquaredNormLoop(const Pair& pair, int64_t begin, int64_t end) {
  return SumSquares(begin, end, [source = pair.source](Lanes lanes) {
    Prefetch(source, lanes, 4 * kPrefetchElements);  // A lone stream moves that much faster.
    return lanes.Load(source);
  });
}

[[gnu::flatten]] double AccumulateLoop(const Pair& pair, int64_t begin, int64_t end, float scale,
                                       bool overwrite) {
  const Array source = pair.source, target{pair.target.data, DType::kFloat32};
  return SumSquares(begin, end, [=](Lanes lanes) {
    Prefetch(source, lanes);
    Prefetch(target, lanes);
    const Floats sum =
        Fma(Splat(scale), lanes.Load(source), overwrite ? Floats{} : lanes.Load(target));
    lanes.Store(target, sum);
    return sum;
  });
}

[[gnu::flatten]] void CastLoop(const Pair& shared_pair, int64_t begin, int64_t end) {
  const Pair pair = shared_pair;
  ForEachVector(begin, end,
                [&](Lanes lanes) { lanes.Store(pair.target, lanes.Load(pair.source)); });
}

template <typename List>
struct Table;

template <typename... Formulas>
struct Table<RuleList<Formulas...>> {
  static_assert(((Formulas::kMoments <= kMaxMoments) && ...));
  static_assert(((sizeof(Formulas) <= kMaxCoefficients * sizeof(Floats)) && ...));
  static constexpr int kCount = sizeof...(Formulas);
  static constexpr RuleLoop kRules[] = {{Formulas::kName, Formulas::kMoments,
                                         sizeof(Formulas) / sizeof(Floats),
                                         UpdateLoop<Formulas>}...};
};

}  // namespace

extern constinit const Loops kLoops{JAXOFFLOAD_ISA_NAME, Table<Rules>::kRules, Table<Rules>::kCount,
                                    SquaredNormLoop,     AccumulateLoop,       CastLoop};

}  // namespace jaxoffload::JAXOFFLOAD_ISA
