// jaxoffload._native. Its types are in jaxoffload/_native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "ffi/handlers.h"
#include "kernel/kernel.h"
#include "kernel/loops.h"
#include "kernel/thread_pool.h"
#include "python/arrays.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace jaxoffload {
namespace {

// Where each row of a leaf starts in the model. A leaf that lies in one piece is one row.
using RowOffsets = nb::ndarray<const uint64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Positions PositionsOf(const RowOffsets& rows, int64_t size) {
  const auto count = static_cast<int64_t>(rows.size());
  Require(count > 0 && size % count == 0, "positions must cut a leaf into equal rows");
  return {.row_offsets = rows.data(), .row_length = size / count};
}

void PyUpdate(std::string_view rule, const std::vector<float>& coefficients, const nb::list& params,
              const nb::list& grads, const std::vector<std::pair<std::string, nb::list>>& moments,
              const std::optional<nb::list>& out, const std::vector<float>& weight_decays,
              float learning_rate, float grad_scale, float lookahead_rate, uint64_t count,
              const std::optional<std::vector<RowOffsets>>& positions, bool indexed) {
  Step step{.rule = FindRule(rule),
            .learning_rate = learning_rate,
            .grad_scale = grad_scale,
            .lookahead_rate = lookahead_rate,
            .stochastic = positions.has_value(),
            .count = count};
  Require(std::ssize(coefficients) == step.rule.coefficients, "wrong number of coefficients");
  Require(std::ssize(moments) == step.rule.moments, "wrong number of moments");
  Require(weight_decays.size() == params.size(), "each leaf needs a weight decay");
  Require(!positions || positions->size() == params.size(), "each leaf needs its positions");
  std::ranges::copy(coefficients, step.coefficients);

  BorrowedArrays borrowed(indexed);
  std::vector<Leaf> leaves(params.size());
  const auto borrow = [&](const std::string& name, const nb::list& list, Access access,
                          auto field) {
    const std::vector<Array> arrays = borrowed.Borrow(name, list, access);
    for (size_t i = 0; i < leaves.size(); ++i) field(leaves[i]) = arrays[i];
  };
  borrow("params", params, Access::kWriteFloat32, std::mem_fn(&Leaf::params));
  borrow("grads", grads, Access::kRead, std::mem_fn(&Leaf::grads));
  for (size_t m = 0; m < moments.size(); ++m) {
    const auto moment = [m](Leaf& leaf) -> Array& { return leaf.moments[m]; };
    borrow(moments[m].first, moments[m].second, Access::kWrite, moment);
  }
  if (out) borrow("out", *out, Access::kWrite, std::mem_fn(&Leaf::out));
  borrowed.RefuseOverlaps();

  for (size_t i = 0; i < leaves.size(); ++i) {
    leaves[i].size = borrowed.Size(i);
    leaves[i].weight_decay = weight_decays[i];
    if (positions) leaves[i].positions = PositionsOf((*positions)[i], leaves[i].size);
  }
  const nb::gil_scoped_release unlocked;
  Update(step, leaves);
}

std::vector<Pair> BorrowSources(BorrowedArrays& borrowed, const char* name, const nb::list& list) {
  std::vector<Pair> pairs;
  for (const Array source : borrowed.Borrow(name, list, Access::kRead)) {
    pairs.push_back({.size = borrowed.Size(pairs.size()), .source = source});
  }
  return pairs;
}

std::vector<Pair> BorrowPairs(BorrowedArrays& borrowed, const nb::list& sources,
                              const nb::list& targets, Access access) {
  std::vector<Pair> pairs = BorrowSources(borrowed, "sources", sources);
  const std::vector<Array> arrays = borrowed.Borrow("targets", targets, access);
  for (size_t i = 0; i < pairs.size(); ++i) pairs[i].target = arrays[i];
  borrowed.RefuseOverlaps();
  return pairs;
}

double PySquaredNorm(const nb::list& grads, bool indexed) {
  BorrowedArrays borrowed(indexed);
  const std::vector<Pair> pairs = BorrowSources(borrowed, "grads", grads);
  const nb::gil_scoped_release unlocked;
  return SquaredNorm(pairs);
}

double PyAccumulate(const nb::list& sources, const nb::list& targets, float scale, bool overwrite) {
  BorrowedArrays borrowed(true);
  const std::vector<Pair> pairs = BorrowPairs(borrowed, sources, targets, Access::kWriteFloat32);
  const nb::gil_scoped_release unlocked;
  return Accumulate(pairs, scale, overwrite);
}

void PyCast(const nb::list& sources, const nb::list& targets) {
  BorrowedArrays borrowed(true);
  const std::vector<Pair> pairs = BorrowPairs(borrowed, sources, targets, Access::kWrite);
  const nb::gil_scoped_release unlocked;
  Cast(pairs);
}

}  // namespace

NB_MODULE(_native, module) {
  module.def("update", PyUpdate, "rule"_a, "coefficients"_a, "params"_a, "grads"_a, "moments"_a,
             "out"_a.none(), "weight_decays"_a, "learning_rate"_a, "grad_scale"_a,
             "lookahead_rate"_a, "count"_a, "positions"_a.none(), "indexed"_a);
  module.def("squared_norm", PySquaredNorm, "grads"_a, "indexed"_a);
  module.def("accumulate", PyAccumulate, "sources"_a, "targets"_a, "scale"_a, "overwrite"_a);
  module.def("cast", PyCast, "sources"_a, "targets"_a);

  module.def("isa", [] { return SelectedLoops().isa; });
  module.def("supported_isas", SupportedIsas);
  module.def("select_isa", SelectIsa, "isa"_a);
  module.def("num_threads", NumThreads);
  module.def("limit_threads", LimitThreads, "threads"_a, "exact"_a);

  module.def("cpu_handler", [] { return nb::capsule(reinterpret_cast<void*>(JaxoffloadCpu)); });
  module.def("cuda_handler", [] { return nb::capsule(reinterpret_cast<void*>(JaxoffloadCuda)); });
}

}  // namespace jaxoffload
