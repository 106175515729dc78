// The driver's calls on streams and events.
#include <chrono>
#include <memory>

#include "card/meter.h"
#include "card/stream.h"
#include "driver/call.h"

using namespace simulator;
using Clock = std::chrono::steady_clock;

// It has no lock, so that ThreadSanitizer sees a thread wait for it while another records it.
struct CUevent_st {
  const CUcontext context;
  Mark mark{};
  std::shared_ptr<Clock::time_point> time{};  // Unless it is untimed.
};

namespace {

void RequireReached(const Mark& mark) {
  if (!mark.IsReached()) throw Failure{CUDA_ERROR_NOT_READY};
}

}  // namespace

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return Call([&] {
    *stream = NewStream(CurrentContext());
    Count(Counter::resources);
  });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}

CUresult cuStreamDestroy(CUstream stream) {
  return Call([&] {
    Retire(stream);
    Count(Counter::resources, -1);
  });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return Call([&] { *context = IsDefault(stream) ? CurrentContext() : stream->context; });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return Call([&] {
    Count(Counter::stream_waits, !IsDefault(stream));
    EndOf(stream).Wait();
  });
}

CUresult cuStreamQuery(CUstream stream) {
  return Call([&] { RequireReached(EndOf(stream)); });
}

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return Call([&] { *status = CU_STREAM_CAPTURE_STATUS_NONE; });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  // For the event as it is now, whatever is recorded later.
  return Call([&] { Enqueue(stream, [mark = event->mark] { mark.Wait(); }); });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return Call([&] {
    Enqueue(stream, [=] { RunHostFunction(function, data); });
    EndOf(stream).Hurry();  // The host may wait for it without telling the driver.
  });
}

// From CUDA 13.2, which the headers may be older than.
extern "C" CUresult cuLaunchHostFunc_v2(CUstream stream, CUhostFn function, void* data, unsigned) {
  return cuLaunchHostFunc(stream, function, data);
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return Call([&] {
    *event = new CUevent_st{CurrentContext()};
    if (!(flags & CU_EVENT_DISABLE_TIMING)) (*event)->time = std::make_shared<Clock::time_point>();
    Count(Counter::resources);
  });
}

CUresult cuEventDestroy(CUevent event) {
  return Call([&] {
    delete event;
    Count(Counter::resources, -1);
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return Call([&] {
    if (!IsDefault(stream) && event->context != stream->context) {
      Refuse(CUDA_ERROR_INVALID_HANDLE, "an event on the stream of another context");
    }
    if (event->time) Enqueue(stream, [time = event->time] { *time = Clock::now(); });
    event->mark = EndOf(stream);
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return Call([&] { Mark(event->mark).Wait(); });
}

CUresult cuEventQuery(CUevent event) {
  return Call([&] { RequireReached(event->mark); });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return Call([&] {
    if (!start->time || !end->time) Refuse(CUDA_ERROR_INVALID_HANDLE, "to time an untimed event");
    RequireReached(start->mark);
    RequireReached(end->mark);
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}
