// The XLA custom call that advances one leaf's moments.
//
//   attribute  rule: its name in kernel/rules.h
//   operands   coefficients (float32), gradient, moments...
//   results    moments..., and the direction if it is wanted
#pragma once

#include "xla/ffi/api/c_api.h"

namespace jaxoffload {

extern "C" XLA_FFI_Error* JaxoffloadCpu(XLA_FFI_CallFrame* frame);
extern "C" XLA_FFI_Error* JaxoffloadCuda(XLA_FFI_CallFrame* frame);

}  // namespace jaxoffload
