// Every instruction set against double precision, and bit for bit against the scalar one, which the
// Python tests hold to JAX. The arguments name instruction sets that must be among those tested.
#include "kernel/kernel.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <stdexcept>
#include <thread>

#include "kernel/loops.h"
#include "kernel/thread_pool.h"
#include "tests/buffer.h"
#include "tests/check.h"

namespace jaxoffload::testing {
namespace {

using enum DType;

constexpr DType kDTypes[] = {kFloat32, kBFloat16, kFloat16};
constexpr int64_t kLengths[] = {0, 1, 3, 4, 7, 8, 15, 16, 17, 31, 33, 63, 65, 1001};
constexpr int64_t kThreadedLength = (1 << 18) + 19;  // Streams its result, too.

bool Close(double got, double want) { return std::abs(got - want) <= 1e-6 * (1 + std::abs(want)); }

void ExpectSameOnEveryIsa(const std::string& name, const std::function<std::string()>& run) {
  SelectIsa("scalar");
  context = name + ", scalar";
  const std::string want = run();
  for (const std::string& isa : SupportedIsas()) {
    if (isa == "scalar") continue;
    SelectIsa(isa);
    context = name + ", " + isa;
    CHECK(run() == want);
  }
}

struct Problem {
  Problem(int64_t size, DType weights, DType moments, int skew = 0)
      : size(size),
        params(size, kFloat32, skew),
        grads(size, weights, skew),
        mu(size, moments, skew),
        nu(size, moments, skew),
        out(size, weights, skew) {
    params.Randomize(1, -1, 1);
    grads.Randomize(2, -1, 1);
    mu.Randomize(3, -1, 1);
    nu.Randomize(4, 0.1f, 1);
  }

  std::string Run(const Step& step) const {
    // The positions cross a multiple of 2^32.
    const Array second = step.rule.moments == 2 ? nu : Array{};
    const Leaf leaf{size, grads, params, {mu, second}, out, {.first = (1ULL << 32) - 11}};
    Update(step, {&leaf, 1});
    return params.Bits() + mu.Bits() + nu.Bits() + out.Bits();
  }

  int64_t size;
  Buffer params, grads, mu, nu, out;
};

std::string CheckAdam(int64_t size, DType weights, int skew) {
  const Problem problem(size, weights, kFloat32, skew);
  const auto p = problem.params.Values(), g = problem.grads.Values();
  const auto m = problem.mu.Values(), v = problem.nu.Values();
  const std::string bits = problem.Run(AdamStep());
  const auto new_p = problem.params.Values(), new_m = problem.mu.Values();
  const auto new_v = problem.nu.Values();
  for (int64_t i = 0; i < size; ++i) {
    const double grad = 0.5 * g[i];
    const double mu = 0.9 * m[i] + 0.1 * grad, nu = 0.99 * v[i] + 0.01 * grad * grad;
    const double direction = (1.5 * mu + 0.25 * grad) / (std::sqrt(7 * nu + 1e-6) + 1e-3);
    CHECK(Close(new_m[i], mu) && Close(new_v[i], nu));
    CHECK(Close(new_p[i], p[i] - 0.01 * (direction + 0.1 * p[i])));
  }
  const Buffer narrowed(size, weights);
  const Pair pair{size, problem.params, narrowed};
  Cast({&pair, 1});
  CHECK(narrowed.Bits() == problem.out.Bits());
  return bits;
}

std::string CheckSums(int64_t size, DType dtype, int skew) {
  Buffer source(size, dtype, skew), total(size, kFloat32, skew);
  source.Randomize(5, -3, 3);
  total.Randomize(6, -3, 3);
  double want = 0;
  for (const double x : source.Values()) want += x * x;
  const Pair pair{size, source, total};
  const double norms[] = {SquaredNorm({&pair, 1}), Accumulate({&pair, 1}, 0.5f, true),
                          Accumulate({&pair, 1}, 1.5f, false)};
  CHECK(Close(norms[0], want) && Close(norms[1], want / 4) && Close(norms[2], want * 4));
  return total.Bits() + std::string(reinterpret_cast<const char*>(norms), sizeof norms);
}

// A step on packed moments is the step on float32 state, rounded.
std::string CheckPacked(Step step, int64_t size, DType grads, bool packs_master, int skew) {
  constexpr int kScale = 40;
  const Problem plain(size, grads, kFloat32, skew), packed(size, grads, kFloat32, skew);
  const Buffer upper(size, kBFloat16, skew), residuals(size, kInt8, skew),
      words(size, kUInt16, skew);
  const Buffer out(size, kBFloat16, skew);
  const Leaf master{.size = size, .params = upper, .residuals = residuals};
  const Leaf moments{
      .size = size, .moments = {words}, .stored_scale = kScale, .next_scale = kScale};
  Encode({master, {packed.params}});
  Encode({moments, {packed.mu, packed.nu}});
  if (packs_master) Decode({master, {plain.params}});
  Decode({moments, {plain.mu, plain.nu}});
  plain.Run(step);

  Leaf leaf = moments;
  leaf.grads = packed.grads, leaf.params = packed.params, leaf.positions.first = (1ULL << 32) - 11;
  if (packs_master) leaf.params = upper, leaf.residuals = residuals;
  if (grads == kBFloat16 || step.has_forecast) leaf.out = out;
  step.stochastic = true;
  Update(step, {&leaf, 1});
  if (packs_master) Decode({master, {packed.params}});
  Decode({moments, {packed.mu, packed.nu}});

  const auto expect_near = [](const Buffer& got, const Buffer& want, double relative,
                              double absolute) {
    const auto a = got.Values(), b = want.Values();
    for (size_t i = 0; i < a.size(); ++i)
      CHECK(std::abs(a[i] - b[i]) <= relative * std::abs(b[i]) + absolute);
  };
  expect_near(packed.params, plain.params, 0x1p-15, 1e-8);
  expect_near(packed.mu, plain.mu, 1.0 / 4, 1.0 / 350);
  expect_near(packed.nu, plain.nu, 1.0 / 8, 0);
  return upper.Bits() + residuals.Bits() + words.Bits() + out.Bits() + packed.params.Bits();
}

std::string CheckBFloat16Sum(int64_t size, DType dtype, int skew) {
  Buffer source(size, dtype, skew), total(size, kBFloat16, skew);
  source.Randomize(5, 0, 3);
  total.Randomize(6, 0, 3);
  const auto x = source.Values(), before = total.Values();
  const Pair pair{size, source, total, /*count=*/3, {.first = (1ULL << 32) - 11}}, sum{size, total};
  const double norm = Accumulate({&pair, 1}, 0.5f, false);
  CHECK(norm == SquaredNorm({&sum, 1}));
  const auto after = total.Values();
  for (int64_t i = 0; i < size; ++i)
    CHECK(std::abs(before[i] + 0.5 * x[i] - after[i]) <= after[i] / 128);
  return total.Bits();
}

void TestLength(int64_t size, DType weights, int skew) {
  const std::string name =
      "length " + std::to_string(size) + ", dtype " + std::to_string(static_cast<int>(weights));
  ExpectSameOnEveryIsa("adam, " + name, [&] { return CheckAdam(size, weights, skew); });
  ExpectSameOnEveryIsa("sums, " + name, [&] { return CheckSums(size, weights, skew); });
  ExpectSameOnEveryIsa("bfloat16 sum, " + name,
                       [&] { return CheckBFloat16Sum(size, weights, skew); });
  for (const int variant : {0, 1, 2}) {
    if (variant > 0 && size == kThreadedLength) break;
    Step step = AdamStep();
    if (variant == 0) step.rule = FindRule("adam"), step.scalars.coefficients[7] = 0;  // eps_root
    step.has_forecast = variant == 1;
    step.forecast = step.scalars;
    ExpectSameOnEveryIsa("packed " + std::to_string(variant) + ", " + name,
                         [&] { return CheckPacked(step, size, weights, variant < 2, skew); });
  }
  for (int index = 0; index < SelectedLoops().rule_count; ++index) {
    const std::string rule = SelectedLoops().rules[index].name;
    Step step = AdamStep();
    step.rule = FindRule(rule);
    step.stochastic = true;
    step.has_forecast = true;
    step.forecast = step.scalars;
    ExpectSameOnEveryIsa("compact " + rule + ", " + name,
                         [&] { return Problem(size, weights, kBFloat16, skew).Run(step); });
  }
}

// Every sign, exponent and leading mantissa, with the trailing bits at and around each tie.
void TestNarrowing() {
  std::vector<uint32_t> bits;
  for (uint32_t high = 0; high < 1 << 16; ++high) {
    for (const uint32_t low :
         {0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff}) {
      bits.push_back(high << 16 | low);
    }
  }
  for (const DType dtype : {kBFloat16, kFloat16}) {
    ExpectSameOnEveryIsa("narrowing", [&] {
      const Buffer narrow(std::ssize(bits), dtype);
      const Pair pair{std::ssize(bits), {bits.data()}, narrow};
      Cast({&pair, 1});
      std::string result = narrow.Bits();
      for (const float x : narrow.Values()) {
        const uint32_t widened = std::isnan(x) ? 1 : std::bit_cast<uint32_t>(x);
        result.append(reinterpret_cast<const char*>(&widened), sizeof widened);
      }
      return result;
    });
  }
}

void TestRefusals() {
  context = "refusals";
  const Problem problem(8, kBFloat16, kFloat32);
  const Buffer bytes(8, kInt8);
  const auto refuses = [](auto action) {
    try {
      action();
    } catch (const std::invalid_argument&) {
      return true;
    }
    return false;
  };
  const Leaf good{8, problem.grads, problem.params, {problem.mu, problem.nu}, problem.out};
  const std::string before = problem.params.Bits();
  for (int i = 0; i < 4; ++i) {
    Leaf leaves[] = {good, good};
    Array* const arrays[] = {&leaves[1].grads, &leaves[1].params, &leaves[1].moments[1],
                             &leaves[1].out};
    *arrays[i] = bytes;
    CHECK(refuses([&] { Update(AdamStep(), leaves); }));
  }
  CHECK(problem.params.Bits() == before);
  const Pair from{8, bytes, problem.params}, to{8, problem.params, bytes};
  CHECK(refuses([&] { SquaredNorm({&from, 1}); }) && refuses([&] { Cast({&to, 1}); }));
  CHECK(refuses([&] { Accumulate({&to, 1}, 1, true); }) &&
        refuses([&] { Encode({good, {problem.mu}}); }));
}

void TestConcurrentCallers() {
  context = "concurrent callers";
  SelectIsa(SupportedIsas().front());
  const auto run = [] { return Problem(2 * kThreadedLength, kBFloat16, kFloat32).Run(AdamStep()); };
  LimitThreads(1, true);
  const std::string want = run();
  LimitThreads(3, true);
  std::vector<std::jthread> callers;
  for (int i = 0; i < 3; ++i) callers.emplace_back([&] { CHECK(run() == want); });
}

}  // namespace
}  // namespace jaxoffload::testing

int main(int argc, char** argv) {
  using namespace jaxoffload;
  using namespace jaxoffload::testing;
  const std::vector<std::string> isas = SupportedIsas();
  for (int i = 1; i < argc; ++i) {
    context = argv[i];
    CHECK(std::ranges::count(isas, context) == 1);
  }
#ifdef __SANITIZE_THREAD__  // All of it would take many minutes, and most is on one thread.
  CheckSums(kThreadedLength, DType::kBFloat16, 0);
  TestConcurrentCallers();
  return 0;
#endif
  for (const DType dtype : kDTypes) {
    for (const int64_t length : kLengths) TestLength(length, dtype, length % 3);
    TestLength(kThreadedLength, dtype, dtype == DType::kFloat16);
  }
  TestNarrowing();
  TestRefusals();
  TestConcurrentCallers();
  for (const std::string& isa : isas) std::printf("%s passed\n", isa.c_str());
}
