#include "card/stream.h"

#include <chrono>
#include <random>
#include <thread>
#include <vector>

#include "card/errors.h"
#include "card/settings.h"

namespace simulator {
namespace {

// A driver's queue has an end too, so even a late stream stays within twice this of its caller.
constexpr int64_t kQueueDepth = 2048;
// A thread wakes late. So much of that is made up for by the work that follows.
constexpr std::chrono::milliseconds kOversleep(2);

CUctx_st contexts[kMostDevices] = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}};

struct Streams {
  std::mutex mutex;
  std::deque<CUstream_st> all;
  std::vector<CUstream> live;
}& streams = *new Streams;

// The caller holds the stream's mutex.
void Await(CUstream stream, int64_t position) {
  if (position <= stream->awaited) return;
  stream->awaited = position;
  stream->has_work.notify_one();
}

}  // namespace

void Mark::Hurry() const {
  if (!stream) return;
  const std::lock_guard lock(stream->mutex);
  Await(stream, position);
}

void Mark::Wait() const {
  if (!stream) return;
  std::unique_lock lock(stream->mutex);
  Await(stream, position);
  stream->has_progressed.wait(lock, [&] { return stream->done >= position; });
}

bool Mark::IsReached() const {
  if (!stream) return true;
  const std::lock_guard lock(stream->mutex);
  Await(stream, position);
  return stream->done >= position;
}

CUcontext ContextOf(int device) { return &contexts[device]; }

bool IsDefault(CUstream stream) {
  return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

void Enqueue(CUstream stream, Work work) {
  if (IsDefault(stream)) return work();
  const std::lock_guard lock(stream->mutex);
  if (stream->is_retired) Refuse(CUDA_ERROR_INVALID_HANDLE, "work for a destroyed stream");
  stream->queue.push_back(std::move(work));
  ++stream->queued;
  if (!stream->is_late || settings().time_percent) {
    Await(stream, stream->queued);
  } else if (stream->queued - stream->awaited > 2 * kQueueDepth) {
    Await(stream, stream->queued - kQueueDepth);
  }
}

Mark EndOf(CUstream stream) {
  if (IsDefault(stream)) return {};
  const std::lock_guard lock(stream->mutex);
  return {stream, stream->queued};
}

void Spend(double seconds) {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point busy_until;
  const std::chrono::duration<double> time(seconds * settings().time_percent / 100);
  if (time.count() <= 0) return;
  busy_until = std::max(busy_until, Clock::now() - kOversleep);
  busy_until += std::chrono::duration_cast<Clock::duration>(time);
  std::this_thread::sleep_until(busy_until);
}

CUstream NewStream(CUcontext context) {
  const std::lock_guard lock(streams.mutex);
  const CUstream stream = &streams.all.emplace_back(context, settings().late_streams != 0);
  streams.live.push_back(stream);
  std::thread(&CUstream_st::Serve, stream).detach();
  return stream;
}

void Retire(CUstream stream) {
  EndOf(stream).Wait();
  const std::scoped_lock lock(streams.mutex, stream->mutex);
  std::erase(streams.live, stream);
  stream->is_retired = true;
  stream->has_work.notify_one();
}

void Drain(CUcontext context) {
  std::vector<Mark> ends;
  {
    const std::lock_guard lock(streams.mutex);
    for (const CUstream stream : streams.live) {
      if (stream->context == context) ends.push_back(EndOf(stream));
    }
  }
  for (const Mark& end : ends) end.Wait();
}

}  // namespace simulator

void CUstream_st::Serve() {
  std::minstd_rand random(reinterpret_cast<uintptr_t>(this) % 1000);
  std::unique_lock lock(mutex);
  while (true) {
    has_work.wait(lock, [&] { return is_retired || done < awaited; });
    if (is_retired) return;
    simulator::Work work = std::move(queue.front());
    queue.pop_front();
    lock.unlock();
    if (!is_late && random() % 4 == 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 300));
    }
    work();
    work = nullptr;
    lock.lock();
    ++done;
    has_progressed.notify_all();
  }
}
