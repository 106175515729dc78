// Contexts and streams. Each stream is a thread.
//
// A late stream runs only when, and only as far as, something waits for it. That is legal, and
// makes a missing wait fail every time. Any other stream runs at once, with random pauses.
#pragma once

#include <cuda.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

struct CUctx_st {
  int device;
};

namespace simulator {

using Work = std::function<void()>;

// A point in a stream. One that has no stream counts as reached.
struct Mark {
  void Hurry() const;  // Has the stream run up to here.
  void Wait() const;
  bool IsReached() const;  // It hurries too, since the caller will ask again.

  CUstream stream = nullptr;
  int64_t position = 0;
};

CUcontext ContextOf(int device);

// These also take the default stream, on which all is done at once.
void Enqueue(CUstream stream, Work work);
Mark EndOf(CUstream stream);
bool IsDefault(CUstream stream);

// From work on a stream: has it take so long, if work is timed.
void Spend(double seconds);

CUstream NewStream(CUcontext context);
void Retire(CUstream stream);   // Its thread ends when its work has.
void Drain(CUcontext context);  // Waits for all its streams.

}  // namespace simulator

// Never destroyed, as marks may outlast its use.
struct CUstream_st {
  void Serve();

  const CUcontext context;
  const bool is_late;
  std::mutex mutex{};
  std::condition_variable has_work{}, has_progressed{};
  std::deque<simulator::Work> queue{};
  int64_t queued = 0, awaited = 0, done = 0;
  bool is_retired = false;
};
