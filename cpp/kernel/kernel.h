// Optimizer steps on plain host pointers. Nothing here knows of XLA or Python, or keeps any state.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

namespace jaxoffload {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16, kUInt16, kInt8 };

constexpr int64_t SizeOf(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : dtype == DType::kInt8 ? 1 : 2;
}

[[gnu::always_inline]] constexpr bool IsFloat(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kBFloat16 || dtype == DType::kFloat16;
}

// Contiguous elements. A null `data` marks an array that the caller left out.
struct Array {
  Array From(int64_t index) const {
    return {data ? static_cast<char*>(data) + index * SizeOf(dtype) : nullptr, dtype};
  }

  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

// About 0.2 ms of work: long beside waking a thread, short enough that a busy core holds up no one.
// Norms are summed chunk by chunk, so changing this changes their last bits.
inline constexpr int64_t kChunkElements = 1 << 17;

inline constexpr int kMaxMoments = 2;
inline constexpr int kMaxCoefficients = 12;

// Where a leaf's elements lie in the whole model, which keys their stochastic rounding. Element i
// is at `first + i`. In a piece cut across rows that is its index in the piece instead, and row r
// of the piece starts at `row_starts[r]`.
struct Positions {
  uint64_t first = 0;
  const uint64_t* row_starts = nullptr;
  int64_t row_length = 0;
};

inline constexpr int kMaxScale = 95;  // Of packed moments: their largest code is still finite.

// codecs.h describes the packed formats.
struct Leaf {
  int64_t size = 0;
  Array grads{};
  Array params{};                // float32, or the bfloat16 half of a packed master.
  Array moments[kMaxMoments]{};  // A float array each, or one of uint16 for Adam's, packed.
  Array out{};                   // Receives the new weights or, without `params`, the direction.
  Positions positions{};
  Array residuals{};                     // The int8 half of a packed master.
  int stored_scale = 0, next_scale = 0;  // Of packed moments, before the step and after.

  // `count` elements from `begin` on.
  Leaf Slice(int64_t begin, int64_t count) const {
    Leaf part = *this;
    part.size = count;
    part.positions.first += begin;
    for (Array* array : {&part.grads, &part.params, &part.out, &part.residuals})
      *array = array->From(begin);
    for (Array& moment : part.moments) moment = moment.From(begin);
    return part;
  }
};

// One of the formulas in rules.h.
struct Rule {
  int index = 0;
  int moments = 0;
  int coefficients = 0;
};

// Throws std::invalid_argument for a name that rules.h does not list.
Rule FindRule(std::string_view name);

// The new weights are w - learning_rate * (direction + weight_decay * w).
struct Scalars {
  float coefficients[kMaxCoefficients]{};
  float learning_rate = 0;
  float weight_decay = 0;
};

struct Step {
  Rule rule{};
  Scalars scalars{};
  float grad_scale = 1;
  bool stochastic = false;  // How bfloat16 moments are rounded. Packed state needs it.
  uint64_t count = 0;       // Keys the stochastic rounding.

  // With a forecast, `out` gets the weights after a further step with these scalars and the same
  // gradient. The state does not take that step.
  bool has_forecast = false;
  Scalars forecast{};
};

struct Task {
  Step step{};
  Leaf leaf{};
};

// An array and, for the operations that write, its destination.
struct Pair {
  int64_t size = 0;
  Array source{};
  Array target{};

  // These key the stochastic rounding of a sum in bfloat16. Each addition needs another count.
  uint64_t count = 0;
  Positions positions{};
};

// The packed master or moments of `state`, and the same as float32: the weights, or mu and nu.
struct Conversion {
  Leaf state{};
  Array fields[kMaxMoments]{};
};

// Results are the same bits for any thread count and instruction set. For dtypes that they do not
// take, these functions throw std::invalid_argument before they write anything.

void Update(std::span<const Task> tasks);
void Update(const Step& step, std::span<const Leaf> leaves);

// Has the range of double precision, so the result is finite exactly when every source element is.
// `each`, unless it is empty, receives every pair's own.
double SquaredNorm(std::span<const Pair> pairs, std::span<double> each = {});

// Adds `scale * source` to each target, or stores it there if `overwrite`. A target is float32, or
// bfloat16 and rounded stochastically. Returns the targets' squared norm, as SquaredNorm does.
double Accumulate(std::span<const Pair> pairs, float scale, bool overwrite,
                  std::span<double> each = {});

// Rounds each source to its target's dtype, to nearest even.
void Cast(std::span<const Pair> pairs);

// Encode rounds to nearest. What Decode gives, it turns into the same bits again.
void Encode(const Conversion& conversion);
void Decode(const Conversion& conversion);

}  // namespace jaxoffload
