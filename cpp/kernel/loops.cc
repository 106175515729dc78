// Compiled once for each instruction set: see vector.h.
#include "kernel/loops.h"

#include <type_traits>

#include "kernel/codecs.h"
#include "kernel/noise.h"
#include "kernel/rules.h"
#include "kernel/vector.h"

namespace jaxoffload::JAXOFFLOAD_ISA {
namespace {

constexpr int64_t kLonePrefetchElements = 4 * kPrefetchElements;  // A lone stream moves faster.

// A smaller result is still in the cache when its reader comes, so it is better left there.
constexpr int64_t kStreamFromElements = 1 << 18;

bool ShouldStream(Array out, int64_t size, int64_t begin) {
  const int64_t offset = begin * (out.dtype == DType::kFloat32 ? 4 : 2);
  const bool is_aligned = (reinterpret_cast<uintptr_t>(out.data) + offset) % sizeof(Words) == 0;
  return out.data && size >= kStreamFromElements && is_aligned;
}

// A rule with one step's scalars.
template <typename Formula>
class Stepper {
 public:
  explicit Stepper(const Scalars& scalars)
      : learning_rate_(scalars.learning_rate), weight_decay_(scalars.weight_decay) {
    const auto coefficient = [&](int i) { return Splat(scalars.coefficients[i]); };
    formula_ = __builtin_bit_cast(Formula, MakeLine<sizeof(Formula) / sizeof(Floats)>(coefficient));
  }

  // Advances the moments and returns the direction.
  Line Advance(const Line& grads, MomentLines<Formula::kMoments>& moments) const {
    return MakeLine([&](int v) {
      auto own = MakeLine<Formula::kMoments>([&](int m) { return moments[m][v]; });
      const Floats direction = formula_(grads[v], own.vectors);
      Unrolled<Formula::kMoments>([&](int m) { moments[m][v] = own[m]; });
      return direction;
    });
  }

  Line Descend(const Line& weights, Line direction) const {
    if (weight_decay_ != 0) {
      Unrolled([&](int v) { direction[v] = Fma(Splat(weight_decay_), weights[v], direction[v]); });
    }
    return MakeLine([&](int v) { return Fma(Splat(-learning_rate_), direction[v], weights[v]); });
  }

 private:
  Formula formula_;
  float learning_rate_, weight_decay_;
};

// All that the loop reads of the task is copied first: the compiler knows that no store changes
// that.
template <typename Formula, typename Master, typename Moments>
[[gnu::flatten]] void UpdateLines(const Task& task, int64_t begin, int64_t end, uint64_t position) {
  const Master master(task);
  const Moments state(task);
  const Stepper<Formula> now(task.step.scalars), next(task.step.forecast);
  const Array source = task.leaf.grads, out = task.leaf.out;
  const Floats grad_scale = Splat(task.step.grad_scale);
  const bool has_forecast = task.step.has_forecast && out.data;
  const bool stream = ShouldStream(out, task.leaf.size, begin);
  Noise noise(task.step.count, position);

  for (int64_t index = begin; index < end; index += kLine) {
    const Span span(index);
    Line grads = span.Load(source);
    Unrolled([&](int v) { grads[v] *= grad_scale; });
    auto moments = state.Load(span);
    const Line direction = now.Advance(grads, moments);
    const RandomLine random =
        master.IsStochastic() || state.IsStochastic() ? noise.Draw() : RandomLine{};
    state.Store(span, moments, random);

    if constexpr (std::is_same_v<Master, NoMaster>) {
      if (out.data) span.Store(out, direction, stream);
    } else {
      const Line weights = now.Descend(master.Load(span), direction);
      master.Store(span, weights, random);
      if (has_forecast) {
        span.Store(out, next.Descend(weights, next.Advance(grads, moments)), stream);
      } else if (out.data) {
        master.Publish(span, weights, out, stream);
      }
    }
  }
  if (stream) FinishStreams();
}

template <typename Master, typename Moments>
struct Codecs {};

// The combinations that exist, the most particular first. Each one lengthens the build.
template <typename Formula>
UpdateLoop FindUpdateLoop(const Task& task) {
  constexpr int kCount = Formula::kMoments;
  using Float32Moments = FloatMoments<kCount, FixedFormat<DType::kFloat32, false>>;
  using BFloat16Moments = FloatMoments<kCount, FixedFormat<DType::kBFloat16, true>>;
  using AnyMoments = FloatMoments<kCount, AnyFormat>;

  UpdateLoop found = nullptr;
  const auto offer = [&]<typename Master, typename Moments>(Codecs<Master, Moments>) {
    if (!found && Master::Accepts(task) && Moments::Accepts(task))
      found = UpdateLines<Formula, Master, Moments>;
  };
  offer(Codecs<Float32Master, Float32Moments>());
  offer(Codecs<Float32Master, BFloat16Moments>());
  offer(Codecs<Float32Master, AnyMoments>());
  offer(Codecs<NoMaster, AnyMoments>());
  if constexpr (kCount == 2) {
    offer(Codecs<PackedMaster, PackedMoments>());
    offer(Codecs<Float32Master, PackedMoments>());
  } else {
    offer(Codecs<PackedMaster, BFloat16Moments>());
  }
  return found;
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
  ForEachLine(
      begin, end,
      [&](Span span) {
        const Line values = span.Load(source);
        sum.AddProducts(values, values);
      },
      kLonePrefetchElements);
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
      const Line values = span.Load(source);
      Unrolled([&](int v) { squares[v] = Fma(values[v], values[v], squares[v]); });
    }
    sum.AddProducts(squares, MakeLine([](int) { return Splat(1); }));
  }
  return sum.Total();
}

[[gnu::flatten]] double SquaredNormLoop(Array source, int64_t begin, int64_t end) {
  if (source.dtype == DType::kBFloat16) {
    const int64_t tail = end - (end - begin) % kBlock;
    const double blocks = SumBFloat16Blocks(source.data, begin, tail);
    // Outside this range, float32 has overflowed, or may have flushed squares that matter.
    if (0x1p-80 < blocks && blocks < 0x1p+200) return blocks + SumSquares(source, tail, end);
  }
  return SumSquares(source, begin, end);
}

[[gnu::flatten]] double AccumulateLoop(const Pair& pair, int64_t begin, int64_t end, float scale,
                                       bool overwrite) {
  const Array source = pair.source, target{pair.target.data, DType::kFloat32};
  Sum sum;
  ForEachLine(begin, end, [&](Span span) {
    const Line values = span.Load(source), before = overwrite ? Line{} : span.Load(target);
    const Line after = MakeLine([&](int v) { return Fma(Splat(scale), values[v], before[v]); });
    span.Store(target, after);
    sum.AddProducts(after, after);
  });
  return sum.Total();
}

[[gnu::flatten]] void AccumulateBFloat16Loop(const Pair& pair, int64_t begin, int64_t end,
                                             float scale, bool overwrite, uint64_t position) {
  const Array source = pair.source, target{pair.target.data, DType::kBFloat16};
  Noise noise(~pair.count, position);  // Not the bits that an update with this count draws.
  ForEachLine(begin, end, [&](Span span) {
    const Line values = span.Load(source), before = overwrite ? Line{} : span.Load(target);
    const Line after = MakeLine([&](int v) { return Fma(Splat(scale), values[v], before[v]); });
    const RandomLine random = noise.Draw();
    span.StoreBFloat16(target.data, after, [&](int v) { return random[v] >> 16; });
  });
}

[[gnu::flatten]] void CastLoop(const Pair& pair, int64_t begin, int64_t end) {
  const Array source = pair.source, target = pair.target;
  ForEachLine(begin, end, [&](Span span) { span.Store(target, span.Load(source)); });
}

[[gnu::flatten]] void EncodeLoop(const Conversion& conversion, int64_t begin, int64_t end) {
  const Task task{.leaf = conversion.state};
  ForEachLine(begin, end, [&](Span span) {
    const auto field = [&](int i) { return span.Read<Floats>(conversion.fields[i].data); };
    if (task.leaf.params.data) return PackedMaster(task).Encode(span, field(0));
    PackedMoments(task).Encode(span, MakeLine<2>(field));
  });
}

[[gnu::flatten]] void DecodeLoop(const Conversion& conversion, int64_t begin, int64_t end) {
  const Task task{.leaf = conversion.state};
  ForEachLine(begin, end, [&](Span span) {
    const auto store = [&](int i, const Line& x) {
      span.Store({conversion.fields[i].data, DType::kFloat32}, x);
    };
    if (task.leaf.params.data) return store(0, PackedMaster(task).Decode(span));
    const MomentLines<2> moments = PackedMoments(task).Load(span);
    Unrolled<2>([&](int m) { store(m, moments[m]); });
  });
}

template <typename List>
struct Table;

template <typename... Formulas>
struct Table<RuleList<Formulas...>> {
  static_assert(((Formulas::kMoments <= kMaxMoments) && ...));
  static_assert(((sizeof(Formulas) <= kMaxCoefficients * sizeof(Floats)) && ...));
  static constexpr int kCount = sizeof...(Formulas);
  static constexpr RuleLoops kRules[] = {{Formulas::kName, Formulas::kMoments,
                                          sizeof(Formulas) / sizeof(Floats),
                                          FindUpdateLoop<Formulas>}...};
};

}  // namespace

extern constinit const Loops kLoops{JAXOFFLOAD_ISA_NAME,
                                    Table<Rules>::kRules,
                                    Table<Rules>::kCount,
                                    SquaredNormLoop,
                                    AccumulateLoop,
                                    AccumulateBFloat16Loop,
                                    CastLoop,
                                    EncodeLoop,
                                    DecodeLoop};

}  // namespace jaxoffload::JAXOFFLOAD_ISA
