// The little that these tests need. They are cross-compiled, so they use no framework.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

namespace jaxoffload::testing {

inline std::string context;  // Printed with a failure.

[[noreturn]] inline void Fail(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: failed: %s (%s)\n", file, line, condition, context.c_str());
  std::_Exit(1);
}

}  // namespace jaxoffload::testing

#define CHECK(condition) \
  ((condition) ? void() : jaxoffload::testing::Fail(__FILE__, __LINE__, #condition))
