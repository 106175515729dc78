// The one owner of the kernel's threads.
#pragma once

#include <cstdint>
#include <functional>

namespace jaxoffload {

// Calls use as many threads as the caller's affinity mask has cores, up to `threads`; or, if
// `exact`, that many whatever the mask.
void LimitThreads(int threads, bool exact);

// How many threads a large call from this thread would use, itself included.
int NumThreads();

// Runs body(0) to body(count - 1) on the caller and on pool threads, which take on the caller's
// affinity mask. Any number of threads may call this at once. `body` must not throw.
void ParallelFor(int64_t count, int64_t max_threads, const std::function<void(int64_t)>& body);

}  // namespace jaxoffload
