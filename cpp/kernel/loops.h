// The single-threaded loops of one instruction set, and the choice among those sets.
#pragma once

#include <string>
#include <vector>

#include "kernel/kernel.h"

namespace jaxoffload {

struct RuleLoop {
  const char* name;
  int moments;
  int coefficients;
  // `position` is that of element `begin`; positions rise by one up to `end`.
  void (*run)(const Step&, const Leaf&, int64_t begin, int64_t end, uint64_t position);
};

struct Loops {
  const char* isa;
  const RuleLoop* rules;
  int rule_count;
  double (*squared_norm)(const Pair&, int64_t begin, int64_t end);
  double (*accumulate)(const Pair&, int64_t begin, int64_t end, float scale, bool overwrite);
  void (*cast)(const Pair&, int64_t begin, int64_t end);
};

// The instruction sets that this build has and this processor runs, fastest first.
std::vector<std::string> SupportedIsas();

// Throws std::invalid_argument unless `isa` is supported.
void SelectIsa(std::string_view isa);

const Loops& SelectedLoops();

}  // namespace jaxoffload
