// jaxoffload._native. Its types are in jaxoffload/_native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "ffi/handlers.h"
#include "kernel/kernel.h"
#include "kernel/loops.h"
#include "kernel/thread_pool.h"
#include "python/arrays.h"
#include "python/direct.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace jaxoffload {
namespace {

using enum Access;
using enum DType;

using Arrays = std::vector<nb::object>;
constexpr DTypes kPackedMoments = {kUInt16};

// The named tuples of jaxoffload/kernel/chunks.py.
using PyScalars = std::tuple<std::vector<float>, float, float>;
using RowStarts = nb::ndarray<const uint64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using PyPositions = std::tuple<RowStarts, int64_t, int64_t>;
using PyTask =
    std::tuple<nb::object, Arrays, Arrays, std::optional<nb::object>, PyScalars,
               std::optional<PyScalars>, uint64_t, std::optional<PyPositions>, std::pair<int, int>>;

using Norms = std::pair<double, std::vector<double>>;  // Of all arrays together, and of each.

void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Scalars ToScalars(const PyScalars& given, Rule rule) {
  const auto& [coefficients, learning_rate, weight_decay] = given;
  Require(std::ssize(coefficients) == rule.coefficients, "wrong number of coefficients");
  Scalars scalars{.learning_rate = learning_rate, .weight_decay = weight_decay};
  std::ranges::copy(coefficients, scalars.coefficients);
  return scalars;
}

Positions ToPositions(const PyPositions& given, int64_t size) {
  const auto& [row_starts, row_length, first] = given;
  if (size == 0) return {};
  Require(
      row_length > 0 && first >= 0 && (uint64_t(first) + size - 1) / row_length < row_starts.size(),
      "the positions do not cover the chunk");
  return {uint64_t(first), row_starts.data(), row_length};
}

void BorrowMaster(BorrowedArrays& borrowed, const Arrays& master, Access access, Leaf& leaf) {
  Require(master.size() == 1 || master.size() == 2, "the master weights are one array or two");
  const bool is_packed = master.size() == 2;
  leaf.params = borrowed.Borrow("params", master[0], access, {is_packed ? kBFloat16 : kFloat32});
  if (is_packed) leaf.residuals = borrowed.Borrow("residuals", master[1], access, {kInt8});
}

Task ToTask(const PyTask& given, Rule rule, float grad_scale,
            const std::vector<std::string>& moment_names, BorrowedArrays& borrowed) {
  const auto& [grads, master, moments, out, scalars, forecast, count, positions, scales] = given;
  const bool is_packed = moments.size() == 1 && rule.moments == 2;
  Require(is_packed || std::ssize(moments) == rule.moments, "wrong number of moments");
  Require(out || !forecast, "a forecast needs `out`");
  Leaf leaf{.stored_scale = scales.first, .next_scale = scales.second};
  borrowed.StartGroup();
  BorrowMaster(borrowed, master, kWrite, leaf);
  leaf.grads = borrowed.Borrow("grads", grads, kRead, kFloats);
  for (size_t m = 0; m < moments.size(); ++m) {
    leaf.moments[m] = borrowed.Borrow(moment_names.at(m), moments[m], kWrite,
                                      is_packed ? kPackedMoments : kFloats);
  }
  if (out) leaf.out = borrowed.Borrow("out", *out, kWrite, kFloats);
  leaf.size = borrowed.Size();
  if (positions) leaf.positions = ToPositions(*positions, leaf.size);
  return {{.rule = rule,
           .scalars = ToScalars(scalars, rule),
           .grad_scale = grad_scale,
           .stochastic = positions.has_value(),
           .count = count,
           .has_forecast = forecast.has_value(),
           .forecast = forecast ? ToScalars(*forecast, rule) : Scalars{}},
          leaf};
}

void PyUpdate(std::string_view name, const std::vector<PyTask>& given, float grad_scale,
              const std::vector<std::string>& moment_names, bool indexed) {
  const Rule rule = FindRule(name);
  BorrowedArrays borrowed(indexed);
  std::vector<Task> tasks;
  tasks.reserve(given.size());
  for (const PyTask& task : given)
    tasks.push_back(ToTask(task, rule, grad_scale, moment_names, borrowed));
  borrowed.RefuseOverlaps();
  const nb::gil_scoped_release unlocked;
  Update(tasks);
}

std::vector<Pair> BorrowPairs(BorrowedArrays& borrowed, const nb::list& sources,
                              const nb::list& targets, DTypes target_dtypes) {
  Require(sources.size() == targets.size(), "each source needs one target");
  std::vector<Pair> pairs;
  for (size_t i = 0; i < sources.size(); ++i) {
    borrowed.StartGroup();
    const Array source = borrowed.Borrow("sources", sources[i], kRead, kFloats);
    const Array target = borrowed.Borrow("targets", targets[i], kWrite, target_dtypes);
    pairs.push_back({borrowed.Size(), source, target});
  }
  borrowed.RefuseOverlaps();
  return pairs;
}

Norms PySquaredNorm(const nb::list& grads, bool indexed) {
  BorrowedArrays borrowed(indexed);
  std::vector<Pair> pairs;
  for (const nb::handle array : grads) {
    borrowed.StartGroup();
    const Array source = borrowed.Borrow("grads", array, kRead, kFloats);
    pairs.push_back({borrowed.Size(), source});
  }
  const nb::gil_scoped_release unlocked;
  std::vector<double> each(pairs.size());
  const double total = SquaredNorm(pairs, each);
  return {total, each};
}

std::vector<double> PyAccumulate(const nb::list& sources, const nb::list& targets, float scale,
                                 bool overwrite, uint64_t count,
                                 const std::optional<std::vector<PyPositions>>& positions) {
  BorrowedArrays borrowed(true);
  std::vector<Pair> pairs =
      BorrowPairs(borrowed, sources, targets, {positions ? kBFloat16 : kFloat32});
  Require(!positions || positions->size() == pairs.size(), "each target needs its positions");
  for (size_t i = 0; positions && i < pairs.size(); ++i) {
    pairs[i].count = count;
    pairs[i].positions = ToPositions((*positions)[i], pairs[i].size);
  }
  const nb::gil_scoped_release unlocked;
  std::vector<double> each(pairs.size());
  Accumulate(pairs, scale, overwrite, each);
  return each;
}

template <bool kEncodes>
void PyConvert(const Arrays& fields, const Arrays& planes, int scale) {
  Require((fields.size() == 1 && planes.size() == 2) || (fields.size() == 2 && planes.size() == 1),
          "a packed master is one field in two planes, and packed moments are two fields in one");
  BorrowedArrays borrowed(false);
  borrowed.StartGroup();
  Conversion conversion{{.stored_scale = scale, .next_scale = scale}};
  for (size_t i = 0; i < fields.size(); ++i) {
    conversion.fields[i] =
        borrowed.Borrow("a field", fields[i], kEncodes ? kRead : kWrite, {kFloat32});
  }
  const Access access = kEncodes ? kWrite : kRead;
  if (planes.size() == 2) {
    BorrowMaster(borrowed, planes, access, conversion.state);
  } else {
    conversion.state.moments[0] = borrowed.Borrow("moments", planes[0], access, kPackedMoments);
  }
  conversion.state.size = borrowed.Size();
  borrowed.RefuseOverlaps();
  const nb::gil_scoped_release unlocked;
  kEncodes ? Encode(conversion) : Decode(conversion);
}

void PyCast(const nb::list& sources, const nb::list& targets) {
  BorrowedArrays borrowed(true);
  const std::vector<Pair> pairs = BorrowPairs(borrowed, sources, targets, kFloats);
  const nb::gil_scoped_release unlocked;
  Cast(pairs);
}

}  // namespace

NB_MODULE(_native, module) {
  module.def("update", PyUpdate, "rule"_a, "tasks"_a, "grad_scale"_a, "moment_names"_a,
             "indexed"_a);
  module.def("squared_norm", PySquaredNorm, "grads"_a, "indexed"_a);
  module.def("accumulate", PyAccumulate, "sources"_a, "targets"_a, "scale"_a, "overwrite"_a,
             "count"_a, "positions"_a.none());
  module.def("cast", PyCast, "sources"_a, "targets"_a);
  module.def("encode", PyConvert<true>, "fields"_a, "planes"_a, "scale"_a);
  module.def("decode", PyConvert<false>, "fields"_a, "planes"_a, "scale"_a);
  module.attr("MAX_SCALE") = kMaxScale;

  module.def("isa", [] { return SelectedLoops().isa; });
  module.def("supported_isas", SupportedIsas);
  module.def("select_isa", SelectIsa, "isa"_a);
  module.def("num_threads", NumThreads);
  module.def("limit_threads", LimitThreads, "threads"_a, "exact"_a);

  module.def("cpu_handler", [] { return nb::capsule(reinterpret_cast<void*>(JaxoffloadCpu)); });
  module.def("cuda_handler", [] { return nb::capsule(reinterpret_cast<void*>(JaxoffloadCuda)); });
  DefineDirect(module);
}

}  // namespace jaxoffload
