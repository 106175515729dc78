// Compiled once for each instruction set: see vector.h.
#include "kernel/loops.h"

#include "kernel/rules.h"
#include "kernel/vector.h"

namespace jaxoffload::JAXOFFLOAD_ISA {
namespace {

// Hardware prefetchers stop at each 4 KiB boundary and lose track of many streams.
constexpr int64_t kPrefetchElements = 512;
constexpr int64_t kLonePrefetchElements = 2048;  // A lone stream moves that much faster.

// A smaller result is still in the cache when its reader comes, so it is better left there.
constexpr int64_t kStreamFromElements = 1 << 18;

bool ShouldStream(Array array, int64_t size, int64_t begin) {
  if (!array.data || size < kStreamFromElements) return false;
  return reinterpret_cast<uintptr_t>(Span(begin).Address(array)) % sizeof(Words) == 0;
}

// A bijection in which every input bit flips every output bit about half of the time.
uint32_t Scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// 32 random bits an element, a function of the step and the element's position alone. The upper
// half of the position must not change within one call of UpdateLoop.
//
// The step picks a stride and a start. The start alone makes each element's bits uniform and new
// every step, which is all that unbiased rounding needs; one round of mixing hides the stride.
class Noise {
 public:
  Noise(uint64_t count, uint64_t position) {
    const uint32_t step_key = Scramble(Scramble(uint32_t(count >> 32) + 1) + uint32_t(count));
    const uint32_t start = Scramble(step_key + uint32_t(position >> 32));
    const uint32_t stride = Scramble(start + 1) | 1;
    for (int lane = 0; lane < kLanes; ++lane) {
      counters_[lane] = start + stride * uint32_t(position + lane);
    }
    advance_ += stride * kLanes;
  }

  // For the next vector of elements.
  Words Draw() {
    const Words bits = (counters_ ^ counters_ >> 16) * 0x846ca68bu;
    counters_ += advance_;
    return bits;
  }

 private:
  Words counters_{}, advance_{};
};

// `step` and `leaf` are private copies, which the compiler knows that no store can change.
template <typename Formula, bool kHasTail>
void UpdateRange(const Step step, const Leaf leaf, int64_t begin, int64_t end, uint64_t position) {
  constexpr int kMoments = Formula::kMoments;
  const auto formula_of = [](const Scalars& scalars) {
    Floats coefficients[sizeof(Formula) / sizeof(Floats)];
    for (int i = 0; Floats& each : coefficients) each = Splat(scalars.coefficients[i++]);
    return __builtin_bit_cast(Formula, coefficients);
  };
  const Formula formula = formula_of(step.scalars), next_formula = formula_of(step.forecast);
  Noise noise(step.count, position);
  const bool stream = ShouldStream(leaf.out, leaf.size, begin);
  const Array params{leaf.params.data, DType::kFloat32};
  const auto descend = [&](const Line& weights, Line direction, const Scalars& scalars) {
    if (scalars.weight_decay != 0) {
      Unrolled([&](int v) {
        direction[v] = Fma(Splat(scalars.weight_decay), weights[v], direction[v]);
      });
    }
    return MakeLine(
        [&](int v) { return Fma(Splat(-scalars.learning_rate), direction[v], weights[v]); });
  };

  ForEachLine<kHasTail>(begin, end, [&](Span span) {
    const auto load = [&](Array array) {
      span.Prefetch(array, kPrefetchElements);
      return span.Load(array);
    };
    const Line grads = load(leaf.grads);
    Line moments[kMoments], now, next;
    Unrolled<kMoments>([&](int m) { moments[m] = load(leaf.moments[m]); });
    Unrolled([&](int v) {
      Floats own[kMoments];
      Unrolled<kMoments>([&](int m) { own[m] = moments[m][v]; });
      now[v] = formula(grads[v] * step.grad_scale, own);
      Unrolled<kMoments>([&](int m) { moments[m][v] = own[m]; });
      next[v] = step.has_forecast ? next_formula(grads[v] * step.grad_scale, own) : Floats{};
    });

    const auto random = MakeLine([&](int) { return step.stochastic ? noise.Draw() : Words{}; });
    Unrolled<kMoments>([&](int m) {
      if (step.stochastic && leaf.moments[m].dtype == DType::kBFloat16) {
        const auto nudge = [&](int v) { return random[v] >> 16 * m & 0xffff; };
        // Arithmetic hands on an operand's NaN, or makes one with no payload.
        const bool nans_are_narrow = leaf.grads.dtype == DType::kBFloat16;
        span.StoreBFloat16(leaf.moments[m], moments[m], nudge, false, nans_are_narrow);
      } else {
        span.Store(leaf.moments[m], moments[m]);
      }
    });

    Line result = now;
    if (params.data) {
      span.Store(params, result = descend(load(params), now, step.scalars));
      if (step.has_forecast) result = descend(result, next, step.forecast);
    }
    if (leaf.out.data) span.Store(leaf.out, result, stream);
  });
  if (stream) FinishStreams();
}

// The loop branches on dtypes and options. Given constants for them, the compiler drops those
// branches and the registers that they hold. It takes whole lines only.
template <typename Formula, DType kWeights, DType kMoments, bool kLooksAhead = false>
[[gnu::flatten, gnu::noinline]] bool TrySpecialized(Step step, Leaf leaf, int64_t begin,
                                                    int64_t end, uint64_t position) {
  constexpr bool kStochastic = kMoments == DType::kBFloat16;
  bool matches = leaf.params.data && step.stochastic == kStochastic;
  matches &= kLooksAhead || !step.has_forecast;
  const auto fix = [&](Array& array, DType dtype) {
    matches &= !array.data || array.dtype == dtype;
    array.dtype = dtype;
  };
  fix(leaf.grads, kWeights);
  fix(leaf.out, kWeights);
  for (int i = 0; i < Formula::kMoments; ++i) fix(leaf.moments[i], kMoments);
  step.stochastic = kStochastic;
  if (!kLooksAhead) step.has_forecast = false;
  if (matches) UpdateRange<Formula, false>(step, leaf, begin, end, position);
  return matches;
}

template <typename Formula>
[[gnu::flatten]] void UpdateLoop(const Step& step, const Leaf& leaf, int64_t begin, int64_t end,
                                 uint64_t position) {
  using enum DType;
  constexpr bool (*kCommonCases[])(Step, Leaf, int64_t, int64_t, uint64_t) = {
      TrySpecialized<Formula, kBFloat16, kFloat32>, TrySpecialized<Formula, kBFloat16, kBFloat16>,
      TrySpecialized<Formula, kBFloat16, kFloat32, true>,
      TrySpecialized<Formula, kBFloat16, kBFloat16, true>,
      TrySpecialized<Formula, kFloat32, kFloat32>};
  const int64_t lines = (end - begin) / kLine * kLine;
  int64_t done = 0;
  for (const auto attempt : kCommonCases) {
    if (done < lines && attempt(step, leaf, begin, begin + lines, position)) done = lines;
  }
  if (begin + done < end) {
    UpdateRange<Formula, true>(step, leaf, begin + done, end, position + done);
  }
}

// One sum for each element of a line, whatever the vector's width, which fixes the rounding.
class Sum {
 public:
  void AddProducts(const Line& a, const Line& b) {
    Unrolled([&](int v) { partials_[v].AddProduct(a[v], b[v]); });
  }

  double Total() const {
    double total = 0;
    for (const double partial : __builtin_bit_cast(Doubles, partials_).values) total += partial;
    return total;
  }

 private:
  struct Doubles {
    double values[kLine];
  };
  WideSums partials_[kVectors];
};

double SumSquares(Array source, int64_t begin, int64_t end) {
  Sum sum;
  ForEachLine(begin, end, [&](Span span) {
    span.Prefetch(source, kLonePrefetchElements);
    const Line values = span.Load(source);
    sum.AddProducts(values, values);
  });
  return sum.Total();
}

// Widening every element to double precision takes longer than reading it. The squares of
// bfloat16 are exact in float32, so a block of them is summed there first.
constexpr int64_t kBlock = 16 * kLine;

double SumBFloat16Blocks(void* data, int64_t begin, int64_t end) {
  constexpr int kStreams = 4;  // One alone keeps too few reads in flight.
  const Array source{data, DType::kBFloat16};
  const int64_t spacing = (end - begin) / kStreams;
  Sum sum;
  for (int64_t block = begin; block < begin + spacing; block += kBlock / kStreams) {
    Line squares{};
    for (int i = 0; i < kBlock / kLine; ++i) {
      const Span span(block + i % kStreams * spacing + i / kStreams * kLine);
      span.Prefetch(source, kPrefetchElements);
      const Line values = span.Load(source);
      Unrolled([&](int v) { squares[v] = Fma(values[v], values[v], squares[v]); });
    }
    sum.AddProducts(squares, MakeLine([](int) { return Splat(1); }));
  }
  return sum.Total();
}

[[gnu::flatten]] double SquaredNormLoop(const Pair& pair, int64_t begin, int64_t end) {
  if (pair.source.dtype == DType::kBFloat16) {
    const int64_t tail = end - (end - begin) % kBlock;
    const double blocks = SumBFloat16Blocks(pair.source.data, begin, tail);
    // Outside this range, float32 has overflowed, or may have flushed squares that matter.
    if (0x1p-80 < blocks && blocks < 0x1p+200) return blocks + SumSquares(pair.source, tail, end);
  }
  return SumSquares(pair.source, begin, end);
}

[[gnu::flatten]] double AccumulateLoop(const Pair& pair, int64_t begin, int64_t end, float scale,
                                       bool overwrite) {
  const Array source = pair.source, target{pair.target.data, DType::kFloat32};
  Sum sum;
  ForEachLine(begin, end, [&](Span span) {
    span.Prefetch(source, kPrefetchElements);
    span.Prefetch(target, kPrefetchElements);
    const Line values = span.Load(source), before = overwrite ? Line{} : span.Load(target);
    const Line after = MakeLine([&](int v) { return Fma(Splat(scale), values[v], before[v]); });
    span.Store(target, after);
    sum.AddProducts(after, after);
  });
  return sum.Total();
}

[[gnu::flatten]] void CastLoop(const Pair& pair, int64_t begin, int64_t end) {
  const Array source = pair.source, target = pair.target;
  ForEachLine(begin, end, [&](Span span) { span.Store(target, span.Load(source)); });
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
