// Borrows the memory of NumPy arrays for one call, refusing whatever the kernel cannot use safely.
#pragma once

#include <nanobind/nanobind.h>

#include <deque>
#include <string>
#include <vector>

#include "kernel/kernel.h"

namespace jaxoffload {

enum class Access { kRead, kWrite, kWriteFloat32 };

class BorrowedArrays {
 public:
  // `indexed` says whether messages call an array `grads[2]` or plain `grads`.
  explicit BorrowedArrays(bool indexed) : indexed_(indexed) {}
  BorrowedArrays(const BorrowedArrays&) = delete;
  ~BorrowedArrays();

  // Borrows every array of `leaves`. All lists after the first must match the first's shapes.
  std::vector<Array> Borrow(const std::string& name, const nanobind::list& leaves, Access access);

  // The number of elements in each list's array at `index`.
  int64_t Size(size_t index) const { return loans_[index].view.len / loans_[index].view.itemsize; }

  void RefuseOverlaps() const;

 private:
  struct Loan {
    Py_buffer view{};
    std::string name;
    size_t index;
    bool written;
  };

  std::string Label(const Loan& loan) const;
  void CheckLayout(const Loan& loan) const;
  void CheckShape(const Loan& loan) const;

  const bool indexed_;
  std::string first_name_;
  size_t leaves_ = 0;
  std::deque<Loan> loans_;
};

}  // namespace jaxoffload
