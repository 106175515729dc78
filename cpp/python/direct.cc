#include "python/direct.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <stdexcept>
#include <system_error>

#include "direct/link.h"
#include "ffi/transfers.h"
#include "python/arrays.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace jaxoffload {
namespace {

using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using RowStarts = nb::ndarray<const uint64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Extents = nb::ndarray<const int64_t, nb::shape<-1, 4>, nb::c_contig, nb::device::cpu>;

// The named tuples of jaxoffload/kernel/link.py.
using PyTransfer = std::tuple<int, int, int, int64_t, int64_t, int64_t, int64_t>;
using PyAddition = std::tuple<float, bool, uint64_t>;
using PyPiece = std::tuple<nb::object, int64_t, int, int64_t, std::optional<Extents>>;

std::span<char> SpanOf(const Bytes& bytes) {
  return {reinterpret_cast<char*>(bytes.data()), bytes.size()};
}

// Pinning and unpinning take long, and may wait for the device, so both release the GIL.
class PyPin {
 public:
  PyPin(const cuda::Device& device, Bytes memory) : memory_(memory) {
    const nb::gil_scoped_release unlocked;
    pin_.emplace(device, memory_.data(), memory_.size());
  }
  ~PyPin() { Close(); }

  void Close() {
    const nb::gil_scoped_release unlocked;
    pin_.reset();
  }

 private:
  const Bytes memory_;
  std::optional<cuda::Pin> pin_;
};

// Holds on to a run's arrays from `Begin` to `Finish`.
class PyLink {
 public:
  PyLink(const cuda::Device& device, int64_t up_bytes, Bytes host_ring, Bytes disk_buffers)
      : host_ring_(host_ring), disk_buffers_(disk_buffers) {
    const nb::gil_scoped_release unlocked;
    link_ =
        std::make_shared<direct::Link>(device, up_bytes, SpanOf(host_ring_), SpanOf(disk_buffers_));
  }

  ~PyLink() {
    if (link_->device().IsInherited()) {
      new std::shared_ptr(link_);  // Its thread is not in this process, and cannot be joined.
      return;
    }
    if (borrowed_) {
      try {
        Finish();
      } catch (const std::exception&) {  // Nobody is left to tell.
      }
    }
    const nb::gil_scoped_release unlocked;
    link_.reset();
  }

  void Begin(const std::vector<PyTransfer>& transfers, const std::vector<PyPiece>& weights,
             const std::vector<PyPiece>& sums, Bytes activations,
             const std::vector<RowStarts>& row_starts, nb::handle like,
             const std::optional<PyAddition>& addition, bool measures) {
    if (borrowed_) throw std::invalid_argument("the last run has not finished");
    auto borrowed = std::make_unique<BorrowedArrays>(true);
    std::vector<Extents> tables;
    const auto borrow = [&](const char* name, const PyPiece& piece, Access access) {
      const auto& [array, spilled, file, offset, extents] = piece;
      borrowed->StartGroup();
      const Array elements = borrowed->Borrow(name, array, access, kFloats);
      direct::Spilled rest{spilled, file, offset};
      if (extents) {
        const Extents& table = tables.emplace_back(*extents);
        rest.extents = {reinterpret_cast<const direct::Extent*>(table.data()), table.shape(0)};
      }
      return direct::HostArray{elements, borrowed->Size() + spilled, {}, rest};
    };

    direct::Run run{.activations = SpanOf(activations)};
    direct::GradientBuffer& gradients = run.gradients;
    for (const auto& [site, leaf, term, first, rows, width, pitch] : transfers) {
      run.transfers.push_back({site, leaf, term, {first, rows, width, pitch}});
    }
    for (const PyPiece& x : weights) run.weights.push_back(borrow("weights", x, Access::kRead));
    for (const PyPiece& x : sums) gradients.sums.push_back(borrow("sums", x, Access::kWrite));
    for (size_t i = 0; i < row_starts.size(); ++i) {
      direct::HostArray& sum = gradients.sums.at(i);
      const int64_t rows = row_starts[i].size();
      if (rows == 0 || sum.size % rows) throw std::invalid_argument("a sum's rows are unequal");
      sum.positions = {0, row_starts[i].data(), sum.size / rows};
    }
    gradients.dtype = borrow("like", {nb::borrow(like), 0, -1, 0, {}}, Access::kRead).array.dtype;
    gradients.accumulates = addition.has_value();
    if (addition) std::tie(gradients.scale, gradients.overwrite, gradients.count) = *addition;
    gradients.measures = measures;
    borrowed->RefuseOverlaps();

    Attach(link_);
    try {
      link_->Begin(std::move(run));
    } catch (...) {
      Detach(*link_);
      throw;
    }
    borrowed_ = std::move(borrowed);
    row_starts_ = row_starts;
    tables_ = std::move(tables);
    activations_ = activations;
  }

  std::vector<double> Finish() {
    const std::unique_ptr<BorrowedArrays> borrowed = std::move(borrowed_);
    const Bytes activations = std::move(activations_);
    try {
      const nb::gil_scoped_release unlocked;
      Detach(*link_);
      return link_->Finish();
    } catch (const std::system_error& error) {
      PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
      throw nb::python_error();
    }
  }

  bool has_written() { return link_->has_written(); }
  direct::Fence& fence() { return link_->fence(); }

 private:
  const Bytes host_ring_, disk_buffers_;
  Bytes activations_;
  std::shared_ptr<direct::Link> link_;
  std::unique_ptr<BorrowedArrays> borrowed_;
  std::vector<RowStarts> row_starts_;
  std::vector<Extents> tables_;
};

template <auto kHandler>
nb::capsule Capsule() {
  return nb::capsule(reinterpret_cast<void*>(kHandler));
}

}  // namespace

void DefineDirect(nb::module_& module) {
  nb::set_leak_warnings(false);  // JAX's caches keep a Trainer alive until after this module ends.

  nb::class_<cuda::Device>(module, "Device")
      .def(
          "__init__",
          [](cuda::Device* self, bool is_cuda, int ordinal, size_t pin_bytes) {
            new (self)
                cuda::Device(is_cuda ? cuda::LoadDriver() : cuda::HostDriver(), ordinal, pin_bytes);
          },
          "is_cuda"_a, "ordinal"_a, "pin_bytes"_a);

  nb::class_<PyPin>(module, "Pin", nb::is_weak_referenceable())
      .def(nb::init<const cuda::Device&, Bytes>(), "device"_a, "memory"_a.noconvert())
      .def("close", &PyPin::Close);

  nb::class_<PyLink>(module, "Link")
      .def(nb::init<const cuda::Device&, int64_t, Bytes, Bytes>(), "device"_a, "up_bytes"_a,
           "host_ring"_a.noconvert(), "disk_buffers"_a.noconvert())
      .def("begin", &PyLink::Begin, "transfers"_a, "weights"_a, "sums"_a,
           "activations"_a.noconvert(), "row_starts"_a, "like"_a, "addition"_a.none(), "measures"_a)
      .def("finish", &PyLink::Finish)
      .def("has_written", &PyLink::has_written)
      .def("close_fence", [](PyLink& link) { link.fence().Close(); })
      .def("open_fence", [](PyLink& link) { link.fence().Open(); })
      .def("fail_fence", [](PyLink& link, std::string reason) { link.fence().Fail(reason); })
      .def(
          "hand_over",
          [](PyLink& link, int leaf, int64_t begin, const Bytes& bytes) {
            const nb::gil_scoped_release unlocked;
            link.fence().handover().Put(leaf, begin, SpanOf(bytes));
          },
          "leaf"_a, "begin"_a, "bytes"_a.noconvert())
      .def("release", [](PyLink& link, int leaf, int64_t begin, int64_t end) {
        link.fence().Release(leaf, begin, end);
      });

  module.attr("CHUNK_ELEMENTS") = kChunkElements;
  module.def("disk_buffer_bytes", &direct::DiskBufferBytes, "ring_bytes"_a);
  module.def("handover_bytes", &direct::HandoverBytes, "up_bytes"_a);
  module.def("transfer_handlers", [](bool is_cuda) {
    return is_cuda ? std::tuple(Capsule<JaxoffloadFetchCuda>(), Capsule<JaxoffloadSendCuda>())
                   : std::tuple(Capsule<JaxoffloadFetchCpu>(), Capsule<JaxoffloadSendCpu>());
  });
}

}  // namespace jaxoffload
