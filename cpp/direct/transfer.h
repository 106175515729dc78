// What one run of a compiled program moves between a device and the host.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernel/kernel.h"

namespace jaxoffload::direct {

// Elements of a host array: `rows` runs of `width`, which start `pitch` apart. On the device they
// lie one after another. A layer has one row, unless the stack's layer axis is not its first.
struct Region {
  int64_t size() const { return rows * width; }
  int64_t end() const { return first + (rows - 1) * pitch + width; }

  int64_t first, rows, width, pitch;
};

inline constexpr int kFetch = -1;        // In place of a term.
inline constexpr int kActivations = -1;  // In place of a leaf. Their elements are bytes.

// One custom call, as it will be made.
struct Transfer {
  int site;  // The call's number in the program's text. In a loop, it makes many transfers.
  int leaf;
  int term;  // kFetch, or which of the terms of the leaf's gradient is sent.
  Region region;
};

// Bytes of an array that lie in a file which is only read, at any offset.
struct Extent {
  int64_t begin, size, file, offset;
};

// The end of an array, which lies in a file. It begins at one of the kernel's chunks.
struct Spilled {
  int64_t size = 0;
  int file = -1;
  int64_t offset = 0;  // Where the array's first element would lie, at a whole block.
  std::span<const Extent> extents{};  // In place of those two, in order. Gaps read as zeros.
};

// This device's share of a leaf, on the host.
struct HostArray {
  int64_t in_ram() const { return size - spilled.size; }

  Array array{};
  int64_t size = 0;
  Positions positions{};  // For a sum that is rounded stochastically.
  Spilled spilled{};
};

// What becomes of a run's gradients. Without `sums` they are dropped.
struct GradientBuffer {
  std::vector<HostArray> sums{};
  DType dtype = DType::kFloat32;  // Of the gradients.
  // If set, `scale` times each gradient is added to its sum, or replaces it with `overwrite`.
  // Otherwise the gradient is stored as it is, and the sums must be of its dtype.
  bool accumulates = false;
  float scale = 1;
  bool overwrite = true;
  uint64_t count = 0;     // Keys the stochastic rounding. Each run needs another.
  bool measures = false;  // Whether to take the norms of the sums.
};

struct Run {
  // Whether any of these weights, or of this gradient's sum, lies on the disk.
  bool IsSpilled(const Transfer& part) const {
    if (part.leaf == kActivations) return false;
    const HostArray& array = (part.term == kFetch ? weights : gradients.sums)[part.leaf];
    return part.region.end() > array.in_ram();
  }

  std::vector<Transfer> transfers{};  // In the order of the calls.
  std::vector<HostArray> weights{};
  GradientBuffer gradients{};
  std::span<char> activations{};  // Each region is sent once, and then fetched.
};

}  // namespace jaxoffload::direct
