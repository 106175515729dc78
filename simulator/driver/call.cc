#include "driver/call.h"

#include "card/settings.h"

namespace simulator {
namespace {

// No vector, since XLA still calls after the destructors of a thread's variables have run. A test
// that makes popping fail leaves a context behind each time.
constexpr int kDeepestStack = 256;
thread_local CUcontext contexts[kDeepestStack];
thread_local int depth = 0;

thread_local bool is_in_host_function = false;

}  // namespace

bool HasContext() { return depth > 0; }

CUcontext CurrentContext() {
  if (!HasContext()) throw Failure{CUDA_ERROR_INVALID_CONTEXT};
  return contexts[depth - 1];
}

void PushContext(CUcontext context) {
  if (depth == kDeepestStack) Die("a thread pushes contexts and does not pop them");
  contexts[depth++] = context;
}

CUcontext PopContext() {
  const CUcontext context = CurrentContext();
  --depth;
  return context;
}

void BeginCall() {
  if (is_in_host_function) Refuse(CUDA_ERROR_NOT_PERMITTED, "a call from a host function");
  Settings::Value& calls = settings().calls_until_failure;
  if (calls >= 0 && calls-- == 0) throw Failure{CUDA_ERROR_LAUNCH_FAILED};
}

void RunHostFunction(CUhostFn function, void* data) {
  is_in_host_function = true;
  function(data);
  is_in_host_function = false;
}

}  // namespace simulator
