#include "ffi/handlers.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/pipeline.h"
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
    std::copy_n(&coefficients[row * rule.coefficients], rule.coefficients,
                step.scalars.coefficients);
    update(step, leaf.Slice(row * (leaf.size / rows), leaf.size / rows));
  }
}

ffi::Error Failure(const std::exception& error) {
  return ffi::Error::Internal(std::string("jaxoffload: ") + error.what());
}

ffi::Error UpdateOnCpu(std::string_view name, ffi::Buffer<ffi::F32> coefficients,
                       ffi::AnyBuffer grads, ffi::RemainingArgs moments,
                       ffi::RemainingRets results) try {
  const Rule rule = FindRule(name);
  UpdateRows(rule, {coefficients.typed_data(), coefficients.element_count()},
             ToLeaf(rule, grads, moments, results),
             [](const Step& step, const Leaf& row) { Update(step, {&row, 1}); });
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return Failure(error);
}

ffi::Error UpdateOnCuda(cuda::Stream stream, std::string_view name,
                        ffi::Buffer<ffi::F32> coefficients, ffi::AnyBuffer grads,
                        ffi::RemainingArgs moments, ffi::RemainingRets results) try {
  static cuda::Pipeline& pipeline = *new cuda::Pipeline(cuda::LoadDriver());
  const Rule rule = FindRule(name);
  UpdateRows(rule, pipeline.Read(stream, coefficients.typed_data(), coefficients.element_count()),
             ToLeaf(rule, grads, moments, results),
             [&](const Step& step, const Leaf& row) { pipeline.Update(stream, step, row); });
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return Failure(error);
}

template <typename Binding>
auto WithOperands(Binding binding) {
  return std::move(binding)
      .template Attr<std::string_view>("rule")
      .template Arg<ffi::Buffer<ffi::F32>>()
      .template Arg<ffi::AnyBuffer>()
      .RemainingArgs()
      .RemainingRets();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxoffloadCpu, UpdateOnCpu, WithOperands(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    JaxoffloadCuda, UpdateOnCuda,
    WithOperands(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cuda::Stream>>()));

}  // namespace jaxoffload
