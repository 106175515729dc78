#include "ffi/transfers.h"

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace jaxoffload {
namespace {

using Ticket = ffi::Buffer<ffi::S32>;

// Never destroyed: a program may still be running at exit.
struct Attached {
  std::mutex mutex;
  std::map<cuda::Context, std::shared_ptr<direct::Link>> links;
}& attached = *new Attached;

// A call finds its link by the stream on a GPU, and by the device's ordinal on the CPU.
cuda::Context ContextOf(int32_t ordinal) { return cuda::HostContext(ordinal); }
cuda::Context ContextOf(cuda::Stream stream) {
  static const cuda::Driver call = cuda::LoadDriver();
  cuda::Context context = nullptr;
  call(&cuda::Driver::stream_context, stream, &context);
  return context;
}

cuda::Stream StreamOf(int32_t) { return nullptr; }
cuda::Stream StreamOf(cuda::Stream stream) { return stream; }

std::shared_ptr<direct::Link> LinkOf(cuda::Context context) {
  const std::lock_guard lock(attached.mutex);
  const auto found = attached.links.find(context);
  if (found == attached.links.end()) throw std::runtime_error("no step has begun on this device");
  return found->second;
}

ffi::Error Failure(const std::exception& error) {
  return ffi::Error::Internal(std::string("jaxoffload: ") + error.what());
}

template <typename Place>
ffi::Error Fetch(Place place, int32_t site, Ticket, ffi::Result<Ticket>,
                 ffi::Result<ffi::AnyBuffer> weights) try {
  LinkOf(ContextOf(place))
      ->Fetch(StreamOf(place), site, weights->untyped_data(), weights->size_bytes());
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return Failure(error);
}

template <typename Place>
ffi::Error Send(Place place, int32_t site, Ticket, ffi::AnyBuffer gradient,
                ffi::Result<Ticket>) try {
  LinkOf(ContextOf(place))
      ->Send(StreamOf(place), site, gradient.untyped_data(), gradient.size_bytes());
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return Failure(error);
}

template <typename Context>
auto BindFetch() {
  return ffi::Ffi::Bind()
      .Ctx<Context>()
      .template Attr<int32_t>("site")
      .template Arg<Ticket>()
      .template Ret<Ticket>()
      .template Ret<ffi::AnyBuffer>();
}

template <typename Context>
auto BindSend() {
  return ffi::Ffi::Bind()
      .Ctx<Context>()
      .template Attr<int32_t>("site")
      .template Arg<Ticket>()
      .template Arg<ffi::AnyBuffer>()
      .template Ret<Ticket>();
}

using OnCpu = ffi::DeviceOrdinal;
using OnCuda = ffi::PlatformStream<cuda::Stream>;

}  // namespace

void Attach(std::shared_ptr<direct::Link> link) {
  const std::lock_guard lock(attached.mutex);
  if (!attached.links.emplace(link->device().context, link).second) {
    throw std::runtime_error("another step is under way on this device");
  }
}

void Detach(const direct::Link& link) {
  const std::lock_guard lock(attached.mutex);
  std::erase_if(attached.links, [&](const auto& entry) { return entry.second.get() == &link; });
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxoffloadFetchCpu, Fetch<int32_t>, BindFetch<OnCpu>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxoffloadSendCpu, Send<int32_t>, BindSend<OnCpu>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxoffloadFetchCuda, Fetch<cuda::Stream>, BindFetch<OnCuda>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxoffloadSendCuda, Send<cuda::Stream>, BindSend<OnCuda>());

}  // namespace jaxoffload
