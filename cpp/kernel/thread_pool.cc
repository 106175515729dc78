#include "kernel/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

namespace jaxoffload {
namespace {

std::atomic<int> thread_limit = INT_MAX;
std::atomic<bool> limit_is_exact = false;

// The cores that a thread may run on.
class Affinity {
 public:
#ifdef __linux__
  explicit Affinity(pid_t thread = 0) { sched_getaffinity(thread, sizeof cores_, cores_); }
  int Cores() const { return CPU_COUNT_S(sizeof cores_, cores_); }
  void Adopt() const { sched_setaffinity(0, sizeof cores_, cores_); }

 private:
  cpu_set_t cores_[8]{};  // Room for the 8,192 cores that Linux can be built for.
#else
  explicit Affinity(pid_t = 0) {}
  int Cores() const { return static_cast<int>(std::thread::hardware_concurrency()); }
  void Adopt() const {}
#endif
};

int ThreadsFor(const Affinity& affinity) {
  return limit_is_exact ? thread_limit.load()
                        : std::clamp(affinity.Cores(), 1, thread_limit.load());
}

struct Job {
  // Threads take one index at a time, so one that shares its core simply takes fewer.
  void Work() {
    for (int64_t i = next++; i < count; i = next++) body(i);
  }

  const std::function<void(int64_t)>& body;
  const int64_t count;
  const Affinity& affinity;
  int vacancies;  // This and `helpers` are guarded by the pool's mutex.
  int helpers = 0;
  std::atomic<int64_t> next = 0;
};

class Pool {
 public:
  void Run(Job& job) {
    const int wanted = job.vacancies;
    std::unique_lock lock(mutex_);
    demand_ += wanted;
    // Concurrent callers share the process's cores instead of each bringing threads of its own.
    GrowTo(std::max(wanted, std::min(demand_, ThreadsFor(Affinity(getpid())) - 1)));
    open_jobs_.push_back(&job);
    lock.unlock();
    job_opened_.notify_all();

    job.Work();

    lock.lock();
    std::erase(open_jobs_, &job);
    demand_ -= wanted;
    helper_left_.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  void GrowTo(int threads) {
    try {
      for (; threads_ < threads; ++threads_) std::thread(&Pool::Serve, this).detach();
    } catch (const std::system_error&) {
      // At the system's thread limit the caller and the threads we have still finish the job.
    }
  }

  void Serve() {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "jaxoffload");
#endif
    std::unique_lock lock(mutex_);
    while (true) {
      job_opened_.wait(lock, [&] { return !open_jobs_.empty(); });
      Job& job = *open_jobs_.front();
      ++job.helpers;
      if (--job.vacancies == 0) open_jobs_.pop_front();
      lock.unlock();
      job.affinity.Adopt();
      job.Work();
      lock.lock();
      if (--job.helpers == 0) helper_left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable job_opened_, helper_left_;
  std::deque<Job*> open_jobs_;
  int threads_ = 0;
  int demand_ = 0;
};

// The pool is never destroyed, so exit has nothing to wait for. A forked child inherits none of its
// threads and perhaps a locked mutex, so it starts over.
Pool& ThePool() {
  static Pool* pool = [] {
    pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
    return new Pool;
  }();
  return *pool;
}

}  // namespace

void LimitThreads(int threads, bool exact) {
  thread_limit = std::max(threads, 1);
  limit_is_exact = exact;
}

int NumThreads() { return ThreadsFor(Affinity()); }

void ParallelFor(int64_t count, int64_t max_threads, const std::function<void(int64_t)>& body) {
  if (max_threads > 1) {
    const Affinity affinity;
    const int threads = static_cast<int>(std::min<int64_t>(max_threads, ThreadsFor(affinity)));
    if (threads > 1) {
      Job job{.body = body, .count = count, .affinity = affinity, .vacancies = threads - 1};
      return ThePool().Run(job);
    }
  }
  for (int64_t i = 0; i < count; ++i) body(i);
}

}  // namespace jaxoffload
