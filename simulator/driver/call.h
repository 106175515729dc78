// What all the driver's calls have in common.
#pragma once

#include <cuda.h>

#include "card/errors.h"

namespace simulator {

// This thread's stack of contexts. Without one, `CurrentContext` and `PopContext` throw a
// `Failure`.
bool HasContext();
CUcontext CurrentContext();
void PushContext(CUcontext context);
CUcontext PopContext();

// Throws a `Failure` if it is this call's turn to fail, or if a host function makes it.
void BeginCall();
void RunHostFunction(CUhostFn function, void* data);

template <typename Body>
CUresult Call(Body body) try {
  BeginCall();
  body();
  return CUDA_SUCCESS;
} catch (const Failure& failure) {
  return failure.result;
}

}  // namespace simulator
