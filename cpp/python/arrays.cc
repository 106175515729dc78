#include "python/arrays.h"

#include <algorithm>
#include <optional>
#include <stdexcept>

namespace nb = nanobind;

namespace jaxoffload {
namespace {

// bfloat16 has no buffer-protocol format, so dtypes are told apart by their NumPy objects.
struct NumpyTypes {
  std::optional<DType> Of(nb::handle dtype) const {
    if (dtype.equal(float32)) return DType::kFloat32;
    if (dtype.equal(bfloat16)) return DType::kBFloat16;
    if (dtype.equal(float16)) return DType::kFloat16;
    return std::nullopt;
  }

  nb::module_ numpy = nb::module_::import_("numpy");
  nb::object ndarray = numpy.attr("ndarray");
  nb::object float32 = numpy.attr("dtype")("float32");
  nb::object float16 = numpy.attr("dtype")("float16");
  nb::object bfloat16 = numpy.attr("dtype")(nb::module_::import_("ml_dtypes").attr("bfloat16"));
};

[[noreturn]] void RaiseTypeError(const std::string& message) {
  throw nb::type_error(message.c_str());
}

std::string ShapeOf(const Py_buffer& view) {
  std::string text = "(";
  for (int i = 0; i < view.ndim; ++i) text += (i ? ", " : "") + std::to_string(view.shape[i]);
  return text + (view.ndim == 1 ? ",)" : ")");
}

uintptr_t Begin(const Py_buffer& view) { return reinterpret_cast<uintptr_t>(view.buf); }
uintptr_t End(const Py_buffer& view) { return Begin(view) + view.len; }

}  // namespace

BorrowedArrays::~BorrowedArrays() {
  for (Loan& loan : loans_) PyBuffer_Release(&loan.view);
}

std::vector<Array> BorrowedArrays::Borrow(const std::string& name, const nb::list& leaves,
                                          Access access) {
  if (first_name_.empty()) {
    first_name_ = name;
    leaves_ = leaves.size();
  } else if (leaves.size() != leaves_) {
    throw std::invalid_argument(name + " has " + std::to_string(leaves.size()) + " arrays, but " +
                                first_name_ + " has " + std::to_string(leaves_));
  }

  const NumpyTypes types;
  std::vector<Array> arrays;
  for (const nb::handle leaf : leaves) {
    Loan& loan = loans_.emplace_back(Loan{{}, name, arrays.size(), access != Access::kRead});
    if (!nb::isinstance(leaf, types.ndarray)) {
      RaiseTypeError(Label(loan) + " must be a NumPy array, not " + nb::inst_name(leaf).c_str());
    }
    const nb::object given = leaf.attr("dtype");
    const std::optional<DType> dtype = types.Of(given);
    const bool only_float32 = access == Access::kWriteFloat32;
    if (!dtype || (only_float32 && dtype != DType::kFloat32)) {
      RaiseTypeError(Label(loan) + " has dtype " + nb::str(given).c_str() + "; it must be float32" +
                     (only_float32 ? "" : ", bfloat16 or float16"));
    }
    if (PyObject_GetBuffer(leaf.ptr(), &loan.view, PyBUF_STRIDES) != 0) throw nb::python_error();
    CheckLayout(loan);
    CheckShape(loan);
    arrays.push_back({loan.view.buf, *dtype});
  }
  return arrays;
}

void BorrowedArrays::RefuseOverlaps() const {
  std::vector<const Loan*> by_address;
  for (const Loan& loan : loans_) {
    if (loan.view.len > 0) by_address.push_back(&loan);
  }
  std::ranges::stable_sort(by_address, {}, [](const Loan* loan) { return Begin(loan->view); });

  // Of the arrays so far, the one that reaches furthest, and the written one that does.
  const Loan *furthest = nullptr, *furthest_written = nullptr;
  for (const Loan* loan : by_address) {
    const Loan* rival = loan->written ? furthest : furthest_written;
    if (rival && End(rival->view) > Begin(loan->view)) {
      throw std::invalid_argument(Label(*rival) + " and " + Label(*loan) + " overlap in memory");
    }
    if (!furthest || End(loan->view) > End(furthest->view)) furthest = loan;
    if (loan->written) furthest_written = loan;
  }
}

std::string BorrowedArrays::Label(const Loan& loan) const {
  return indexed_ ? loan.name + "[" + std::to_string(loan.index) + "]" : loan.name;
}

void BorrowedArrays::CheckLayout(const Loan& loan) const {
  if (!PyBuffer_IsContiguous(&loan.view, 'C')) {
    throw std::invalid_argument(Label(loan) + " is strided; it must be C-contiguous");
  }
  if (loan.written && loan.view.readonly) {
    throw std::invalid_argument(Label(loan) + " is read-only; it is updated in place");
  }
}

// A flat array may stand beside a shaped one; two shapes that differ are a transposition by
// mistake.
void BorrowedArrays::CheckShape(const Loan& loan) const {
  const Loan& first = loans_[loan.index];
  const Py_buffer &a = first.view, &b = loan.view;
  const bool either_flat = a.ndim <= 1 || b.ndim <= 1;
  if (either_flat ? b.len / b.itemsize != Size(loan.index)
                  : !std::equal(a.shape, a.shape + a.ndim, b.shape, b.shape + b.ndim)) {
    throw std::invalid_argument(Label(loan) + " has shape " + ShapeOf(b) + ", but " + Label(first) +
                                " has shape " + ShapeOf(a));
  }
}

}  // namespace jaxoffload
