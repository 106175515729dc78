#include "ffi/handlers.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "kernel/kernel.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace jaxoffload {
namespace {

void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Array ToArray(const ffi::AnyBuffer& buffer, int64_t size) {
  Require(static_cast<int64_t>(buffer.element_count()) == size, "the arrays differ in size");
  switch (buffer.element_type()) {
    case ffi::F32:
      return {buffer.untyped_data(), DType::kFloat32};
    case ffi::BF16:
      return {buffer.untyped_data(), DType::kBFloat16};
    case ffi::F16:
      return {buffer.untyped_data(), DType::kFloat16};
    default:
      throw std::invalid_argument("arrays must be float32, bfloat16 or float16");
  }
}

// The leaf's moments are the results, which XLA has filled: with a copy, unless they were donated.
Leaf ToLeaf(Rule rule, const ffi::AnyBuffer& grads, ffi::RemainingArgs moments,
            ffi::RemainingRets results) {
  Require(static_cast<int>(moments.size()) == rule.moments, "wrong number of moments");
  const bool has_direction = results.size() > moments.size();
  Require(results.size() == moments.size() + has_direction, "wrong number of results");
  Leaf leaf{.size = static_cast<int64_t>(grads.element_count())};
  const auto result = [&](int i) {
    return ToArray(*results.get<ffi::AnyBuffer>(i).value(), leaf.size);
  };
  leaf.grads = ToArray(grads, leaf.size);
  if (has_direction) leaf.out = result(rule.moments);
  for (int i = 0; i < rule.moments; ++i) {
    leaf.moments[i] = result(i);
    Require(moments.get<ffi::AnyBuffer>(i).value().untyped_data() == leaf.moments[i].data,
            "each moment must be aliased to its result");
  }
  return leaf;
}

// Under vmap, each row of the coefficients governs an equal share of the leaf.
template <typename Updater>
void UpdateRows(Rule rule, std::span<const float> coefficients, const Leaf& leaf, Updater update) {
  if (leaf.size == 0) return;
  const int64_t rows = std::ssize(coefficients) / rule.coefficients;
  Require(rows > 0 && rows * rule.coefficients == std::ssize(coefficients) && leaf.size % rows == 0,
          "the coefficients do not match the arrays");
  for (int64_t row = 0; row < rows; ++row) {
    Step step{.rule = rule};
    std::copy_n(&coefficients[row * rule.coefficients], rule.coefficients, step.coefficients);
    update(step, leaf.Slice(row * (leaf.size / rows), leaf.size / rows));
  }
}

ffi::Error UpdateOnCpu(std::string_view rule, ffi::Buffer<ffi::F32> coefficients,
                       ffi::AnyBuffer grads, ffi::RemainingArgs moments,
                       ffi::RemainingRets results) try {
  const Rule found = FindRule(rule);
  const Leaf leaf = ToLeaf(found, grads, moments, results);
  UpdateRows(found, {coefficients.typed_data(), coefficients.element_count()}, leaf,
             [](const Step& step, const Leaf& row) { Update(step, {&row, 1}); });
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(std::string("jaxoffload: ") + error.what());
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxoffloadCpu, UpdateOnCpu,
                              ffi::Ffi::Bind()
                                  .Attr<std::string_view>("rule")
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .RemainingRets());

}  // namespace jaxoffload
