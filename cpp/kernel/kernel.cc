// Cuts leaves into chunks and hands them to the threads.
#include "kernel/kernel.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "kernel/loops.h"
#include "kernel/thread_pool.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace jaxoffload {
namespace {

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
int64_t SizeOf(const Conversion& conversion) { return conversion.state.size; }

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

// Calls `body(begin, end, position)` on each run.
template <typename Body>
void ForEachRun(const Positions& positions, int64_t begin, int64_t end, Body body) {
  while (begin < end) {
    const Run run = RunAt(positions, begin);
    const int64_t length = std::min(run.length, end - begin);
    body(begin, begin + length, run.position);
    begin += length;
  }
}

// Less than a line is updated in a padded copy, so that each loop is compiled only once.
void UpdateTail(UpdateLoop loop, const Task& task, int64_t begin, int64_t end, uint64_t position) {
  const auto arrays_of = [](Leaf& leaf) {
    return std::array{&leaf.grads,      &leaf.params,     &leaf.residuals,
                      &leaf.moments[0], &leaf.moments[1], &leaf.out};
  };
  Leaf tail = task.leaf.Slice(begin, end - begin);
  Task padded{task.step, tail};
  const auto originals = arrays_of(tail), copies = arrays_of(padded.leaf);
  float lines[std::tuple_size_v<decltype(copies)>][kLine]{};
  const auto bytes = [&](size_t i) { return tail.size * SizeOf(originals[i]->dtype); };
  for (size_t i = 0; i < originals.size(); ++i) {
    if (originals[i]->data) copies[i]->data = std::memcpy(lines[i], originals[i]->data, bytes(i));
  }
  loop(padded, 0, kLine, position);
  for (size_t i = 1; i < originals.size(); ++i) {  // The gradient is read-only.
    if (originals[i]->data) std::memcpy(originals[i]->data, lines[i], bytes(i));
  }
}

void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void RequireFloats(std::initializer_list<Array> arrays) {
  for (const Array array : arrays) {
    Require(IsFloat(array.dtype), "an array must be float32, bfloat16 or float16");
  }
}

void RequireScales(const Leaf& leaf) {
  for (const int scale : {leaf.stored_scale, leaf.next_scale}) {
    Require(0 <= scale && scale <= kMaxScale, "the packed moments' scale is out of range");
  }
}

UpdateLoop FindLoop(const Loops& loops, const Task& task) {
  if (task.leaf.size == 0) return nullptr;
  RequireFloats({task.leaf.grads, task.leaf.out});
  RequireScales(task.leaf);
  const UpdateLoop loop = loops.rules[task.step.rule.index].find(task);
  Require(loop, "the kernel has no such combination of rule, master, moments, output and rounding");
  return loop;
}

void Convert(const Conversion& conversion, decltype(Loops::encode) loop) {
  using enum DType;
  const auto& [state, fields] = conversion;
  if (state.size == 0) return;
  const auto is = [](Array array, DType dtype) { return array.data && array.dtype == dtype; };
  const bool is_master = is(state.params, kBFloat16) && is(state.residuals, kInt8);
  const bool is_moments =
      !state.params.data && is(state.moments[0], kUInt16) && is(fields[1], kFloat32);
  Require((is_master || is_moments) && is(fields[0], kFloat32),
          "the arrays are of no packed format");
  RequireScales(state);
  SumOverChunks(std::span(&conversion, 1), {}, [&](const Conversion&, int64_t begin, int64_t end) {
    loop(conversion, begin, end);
    return 0.0;
  });
}

}  // namespace

void Update(std::span<const Task> tasks) {
  std::vector<UpdateLoop> loops;
  for (const Task& task : tasks) loops.push_back(FindLoop(SelectedLoops(), task));
  SumOverChunks(tasks, {}, [&](const Task& task, int64_t chunk_begin, int64_t chunk_end) {
    const UpdateLoop loop = loops[&task - tasks.data()];
    ForEachRun(task.leaf.positions, chunk_begin, chunk_end,
               [&](int64_t begin, int64_t end, uint64_t position) {
                 const int64_t tail = end - (end - begin) % kLine;
                 if (begin < tail) loop(task, begin, tail, position);
                 if (tail < end) UpdateTail(loop, task, tail, end, position + (tail - begin));
               });
    return 0.0;
  });
}

void Update(const Step& step, std::span<const Leaf> leaves) {
  std::vector<Task> tasks;
  for (const Leaf& leaf : leaves) tasks.push_back({step, leaf});
  Update(tasks);
}

double SquaredNorm(std::span<const Pair> pairs, std::span<double> each) {
  for (const Pair& pair : pairs) RequireFloats({pair.source});
  const auto loop = SelectedLoops().squared_norm;
  return SumOverChunks(pairs, each, [&](const Pair& pair, int64_t begin, int64_t end) {
    return loop(pair.source, begin, end);
  });
}

double Accumulate(std::span<const Pair> pairs, float scale, bool overwrite,
                  std::span<double> each) {
  for (const Pair& pair : pairs) {
    RequireFloats({pair.source});
    Require(pair.target.dtype == DType::kFloat32 || pair.target.dtype == DType::kBFloat16,
            "a sum must be float32 or bfloat16");
  }
  const Loops& loops = SelectedLoops();
  return SumOverChunks(pairs, each, [&](const Pair& pair, int64_t begin, int64_t end) {
    if (pair.target.dtype == DType::kFloat32)
      return loops.accumulate(pair, begin, end, scale, overwrite);
    ForEachRun(pair.positions, begin, end, [&](int64_t from, int64_t to, uint64_t position) {
      loops.accumulate_bfloat16(pair, from, to, scale, overwrite, position);
    });
    return loops.squared_norm(pair.target, begin, end);  // The chunk is still in the cache.
  });
}

void Cast(std::span<const Pair> pairs) {
  for (const Pair& pair : pairs) RequireFloats({pair.source, pair.target});
  const auto loop = SelectedLoops().cast;
  SumOverChunks(pairs, {}, [&](const Pair& pair, int64_t begin, int64_t end) {
    loop(pair, begin, end);
    return 0.0;
  });
}

void Encode(const Conversion& conversion) { Convert(conversion, SelectedLoops().encode); }
void Decode(const Conversion& conversion) { Convert(conversion, SelectedLoops().decode); }

}  // namespace jaxoffload
