// The single-threaded loops of one instruction set, and the choice among those sets.
#pragma once

#include <string>
#include <vector>

#include "kernel/kernel.h"

namespace jaxoffload {

// Loops advance by a cache line of 16-bit values. Taking each stage over a whole line gives the
// processor independent work during a square root, and each branch and prefetch comes only once.
inline constexpr int kLine = 32;

// Takes whole lines only. `position` is that of element `begin`; positions rise by one up to `end`.
using UpdateLoop = void (*)(const Task&, int64_t begin, int64_t end, uint64_t position);

struct RuleLoops {
  const char* name;
  int moments;
  int coefficients;
  UpdateLoop (*find)(const Task&);  // Null if no codecs describe the task's arrays.
};

struct Loops {
  const char* isa;
  const RuleLoops* rules;
  int rule_count;
  double (*squared_norm)(Array, int64_t begin, int64_t end);
  double (*accumulate)(const Pair&, int64_t begin, int64_t end, float scale, bool overwrite);
  void (*accumulate_bfloat16)(const Pair&, int64_t begin, int64_t end, float scale, bool overwrite,
                              uint64_t position);
  void (*cast)(const Pair&, int64_t begin, int64_t end);
  void (*encode)(const Conversion&, int64_t begin, int64_t end);
  void (*decode)(const Conversion&, int64_t begin, int64_t end);
};

// The instruction sets that this build has and this processor runs, fastest first.
std::vector<std::string> SupportedIsas();

// Throws std::invalid_argument unless `isa` is supported.
void SelectIsa(std::string_view isa);

const Loops& SelectedLoops();

}  // namespace jaxoffload
