#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <atomic>
#include <stdexcept>

#include "kernel/loops.h"

namespace jaxoffload {

// clang-format off
namespace avx512 { extern const Loops kLoops; }
namespace avx2 { extern const Loops kLoops; }
namespace neon { extern const Loops kLoops; }
namespace scalar { extern const Loops kLoops; }
// clang-format on

namespace {

#ifdef __x86_64__
// A virtual machine can hide it. Clang before 19 cannot ask __builtin_cpu_supports.
[[maybe_unused]] bool HasF16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

std::vector<const Loops*> Supported() {
  std::vector<const Loops*> supported;
#if defined(JAXOFFLOAD_SIMDE)
  supported.push_back(&avx512::kLoops);
#elif defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw")) {
    supported.push_back(&avx512::kLoops);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && HasF16c()) {
    supported.push_back(&avx2::kLoops);
  }
#elif defined(__aarch64__)
  supported.push_back(&neon::kLoops);
#endif
  supported.push_back(&scalar::kLoops);
  return supported;
}

std::atomic<const Loops*>& Selected() {
  static std::atomic<const Loops*> selected = Supported().front();
  return selected;
}

}  // namespace

std::vector<std::string> SupportedIsas() {
  std::vector<std::string> names;
  for (const Loops* loops : Supported()) names.push_back(loops->isa);
  return names;
}

void SelectIsa(std::string_view isa) {
  for (const Loops* loops : Supported()) {
    if (isa == loops->isa) return Selected().store(loops);
  }
  throw std::invalid_argument("this processor cannot run " + std::string(isa));
}

const Loops& SelectedLoops() { return *Selected().load(); }

Rule FindRule(std::string_view name) {
  const Loops& loops = SelectedLoops();
  for (int i = 0; i < loops.rule_count; ++i) {
    const RuleLoops& rule = loops.rules[i];
    if (name == rule.name) return {i, rule.moments, rule.coefficients};
  }
  throw std::invalid_argument("the kernel has no optimizer named " + std::string(name));
}

}  // namespace jaxoffload
