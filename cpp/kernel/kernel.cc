// Cuts leaves into chunks and hands them to the threads.
#include "kernel/kernel.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "kernel/loops.h"
#include "kernel/thread_pool.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace jaxoffload {
namespace {

// About 0.2 ms of work: long beside waking a thread, short enough that a busy core holds up no one.
// Norms are summed chunk by chunk, so changing this changes their last bits.
constexpr int64_t kChunkElements = 1 << 17;

// Moments decay through the denormal range, where arithmetic takes a hundred times longer. XLA's
// CPU backend flushes them too.
class FlushDenormals {
 public:
  FlushDenormals() { Set(saved_ | kFlush); }
  ~FlushDenormals() { Set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // MXCSR.FTZ and MXCSR.DAZ
  static uint64_t Get() { return _mm_getcsr(); }
  static void Set(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;  // FPCR.FZ
  static uint64_t Get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t Get() { return 0; }
  static void Set(uint64_t) {}
#endif
  const uint64_t saved_ = Get();
};

int64_t SizeOf(const Pair& pair) { return pair.size; }
int64_t SizeOf(const Task& task) { return task.leaf.size; }

// Calls `body(item, begin, end)` on every chunk and adds up what it returns, in a fixed order.
template <typename Item, typename Body>
double SumOverChunks(std::span<const Item> items, std::span<double> each, Body body) {
  struct Chunk {
    const Item* item;
    int64_t begin;
  };
  std::vector<Chunk> chunks;
  int64_t elements = 0;
  for (const Item& item : items) {
    for (int64_t begin = 0; begin < SizeOf(item); begin += kChunkElements) {
      chunks.push_back({&item, begin});
    }
    elements += SizeOf(item);
  }

  std::vector<double> results(chunks.size());
  ParallelFor(std::ssize(chunks), /*max_threads=*/elements / kChunkElements, [&](int64_t i) {
    const FlushDenormals flush;
    const auto [item, begin] = chunks[i];
    results[i] = body(*item, begin, std::min(begin + kChunkElements, SizeOf(*item)));
  });
  std::ranges::fill(each, 0.0);
  for (size_t i = 0; i < chunks.size() && !each.empty(); ++i) {
    each[chunks[i].item - items.data()] += results[i];
  }
  return std::accumulate(results.begin(), results.end(), 0.0);
}

struct Run {
  uint64_t position;
  int64_t length;
};

// The elements from `index` on whose positions are consecutive and share their upper 32 bits.
Run RunAt(const Positions& positions, int64_t index) {
  Run run{positions.first + index, INT64_MAX};
  if (positions.row_starts) {
    const int64_t row = run.position / positions.row_length;
    const int64_t column = run.position % positions.row_length;
    run = {positions.row_starts[row] + column, positions.row_length - column};
  }
  run.length = std::min<int64_t>(run.length, (1LL << 32) - static_cast<uint32_t>(run.position));
  return run;
}

}  // namespace

void Update(std::span<const Task> tasks) {
  const RuleLoop* const rules = SelectedLoops().rules;
  SumOverChunks(tasks, {}, [&](const Task& task, int64_t begin, int64_t end) {
    const auto& [step, leaf] = task;
    const auto loop = rules[step.rule.index].run;
    while (begin < end) {
      const Run run = step.stochastic ? RunAt(leaf.positions, begin) : Run{0, end - begin};
      const int64_t length = std::min(run.length, end - begin);
      loop(step, leaf, begin, begin + length, run.position);
      begin += length;
    }
    return 0.0;
  });
}

void Update(const Step& step, std::span<const Leaf> leaves) {
  std::vector<Task> tasks;
  for (const Leaf& leaf : leaves) tasks.push_back({step, leaf});
  Update(tasks);
}

double SquaredNorm(std::span<const Pair> pairs, std::span<double> each) {
  return SumOverChunks(pairs, each, SelectedLoops().squared_norm);
}

double Accumulate(std::span<const Pair> pairs, float scale, bool overwrite,
                  std::span<double> each) {
  const auto loop = SelectedLoops().accumulate;
  return SumOverChunks(pairs, each, [&](const Pair& pair, int64_t begin, int64_t end) {
    return loop(pair, begin, end, scale, overwrite);
  });
}

void Cast(std::span<const Pair> pairs) {
  const auto loop = SelectedLoops().cast;
  SumOverChunks(pairs, {}, [&](const Pair& pair, int64_t begin, int64_t end) {
    loop(pair, begin, end);
    return 0.0;
  });
}

}  // namespace jaxoffload
