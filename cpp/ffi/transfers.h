// The XLA custom calls of the direct route.
//
//              fetch             send
//   attribute  site              site
//   operands   ticket            ticket, gradient
//   results    ticket, weights   ticket
//
// The ticket only orders the calls. They go to the link that is attached to their device, so that a
// program's text names no address and the compilation cache can keep it.
#pragma once

#include <memory>

#include "direct/link.h"
#include "xla/ffi/api/c_api.h"

namespace jaxoffload {

// Throws std::runtime_error if the link's device has one already.
void Attach(std::shared_ptr<direct::Link> link);
void Detach(const direct::Link& link);

extern "C" XLA_FFI_Error* JaxoffloadFetchCpu(XLA_FFI_CallFrame* frame);
extern "C" XLA_FFI_Error* JaxoffloadSendCpu(XLA_FFI_CallFrame* frame);
extern "C" XLA_FFI_Error* JaxoffloadFetchCuda(XLA_FFI_CallFrame* frame);
extern "C" XLA_FFI_Error* JaxoffloadSendCuda(XLA_FFI_CallFrame* frame);

}  // namespace jaxoffload
