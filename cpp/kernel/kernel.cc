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

// Calls `body(item, begin, end)` on every chunk and adds up what it returns, in a fixed order.
template <typename Item, typename Body>
double SumOverChunks(std::span<const Item> items, Body body) {
  struct Chunk {
    const Item* item;
    int64_t begin;
  };
  std::vector<Chunk> chunks;
  int64_t elements = 0;
  for (const Item& item : items) {
    for (int64_t begin = 0; begin < item.size; begin += kChunkElements) {
      chunks.push_back({&item, begin});
    }
    elements += item.size;
  }

  std::vector<double> results(chunks.size());
  ParallelFor(std::ssize(chunks), /*max_threads=*/elements / kChunkElements, [&](int64_t i) {
    const FlushDenormals flush;
    const auto [item, begin] = chunks[i];
    results[i] = body(*item, begin, std::min(begin + kChunkElements, item->size));
  });
  return std::accumulate(results.begin(), results.end(), 0.0);
}

struct Run {
  uint64_t position;
  int64_t length;
};

// The elements from `index` on whose positions are consecutive and share their upper 32 bits.
Run RunAt(const Positions& positions, int64_t index) {
  Run run{positions.offset + index, INT64_MAX};
  if (positions.row_offsets) {
    const int64_t row = index / positions.row_length, column = index % positions.row_length;
    run = {positions.offset + positions.row_offsets[row] + column, positions.row_length - column};
  }
  run.length = std::min<int64_t>(run.length, (1LL << 32) - static_cast<uint32_t>(run.position));
  return run;
}

}  // namespace

void Update(const Step& step, std::span<const Leaf> leaves) {
  const auto loop = SelectedLoops().rules[step.rule.index].run;
  SumOverChunks(leaves, [&](const Leaf& leaf, int64_t begin, int64_t end) {
    while (begin < end) {
      const Run run = step.stochastic ? RunAt(leaf.positions, begin) : Run{0, end - begin};
      const int64_t length = std::min(run.length, end - begin);
      loop(step, leaf, begin, begin + length, run.position);
      begin += length;
    }
    return 0.0;
  });
}

double SquaredNorm(std::span<const Pair> pairs) {
  return SumOverChunks(pairs, SelectedLoops().squared_norm);
}

double Accumulate(std::span<const Pair> pairs, float scale, bool overwrite) {
  const auto loop = SelectedLoops().accumulate;
  return SumOverChunks(pairs, [&](const Pair& pair, int64_t begin, int64_t end) {
    return loop(pair, begin, end, scale, overwrite);
  });
}

void Cast(std::span<const Pair> pairs) {
  const auto loop = SelectedLoops().cast;
  SumOverChunks(pairs, [&](const Pair& pair, int64_t begin, int64_t end) {
    loop(pair, begin, end);
    return 0.0;
  });
}

}  // namespace jaxoffload
