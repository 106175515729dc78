// One launch of a kernel: run, or only counted.
#pragma once

#include "card/stream.h"
#include "ptx/block.h"

namespace simulator::ptx {

// Copies the arguments now, and returns the work for the stream.
Work Launch(Kernel& kernel, const Shape& shape, void** arguments);

}  // namespace simulator::ptx
