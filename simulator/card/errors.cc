#include "card/errors.h"

#include <cstdio>
#include <cstdlib>

#include "card/meter.h"

namespace simulator {

void Refuse(CUresult result, const std::string& why) {
  std::fprintf(stderr, "simulator: refused %s\n", why.c_str());
  Count(Counter::refusals);
  throw Failure{result};
}

void Die(const std::string& why) {
  std::fprintf(stderr, "simulator: %s\n", why.c_str());
  std::abort();
}

}  // namespace simulator
