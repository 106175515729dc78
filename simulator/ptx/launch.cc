#include "ptx/launch.h"

#include <algorithm>
#include <cstring>

#include "card/meter.h"
#include "card/settings.h"

namespace simulator::ptx {
namespace {

// The blocks of a kernel with products differ, as attention's do. Those of any other are alike.
constexpr uint64_t kProductSamples = 13;
constexpr uint64_t kScatter = 0x9e3779b1;
constexpr double kProductBytesFromMemory = 0.25;  // Its tiles share the rest in the cache.

// While skipping, a kernel still runs if it moves so little that a loop's bounds may depend on it.
bool MayDecideLoops(const Program& program, double bytes, int64_t launches) {
  if (program.has_products) return false;
  if (launches <= 8) return bytes < 4e6;
  return bytes < (program.has_floats ? 1e3 : 1e5);
}

double ChargeLaunch(const Kernel& kernel, uint64_t blocks) {
  const BlockCost& cost = kernel.cost;
  const double bytes = blocks * cost.bytes, flops = blocks * cost.flops;
  if (!flops) return Charge(kernel.name(), Counter::seconds_kernels, bytes, 0);
  Count(Counter::flops_16, flops);
  return Charge(kernel.name(), Counter::seconds_products, bytes * kProductBytesFromMemory,
                flops / kKernelFlops);
}

struct Launched {
  void operator()() const {
    const Program& program = kernel.program();
    const uint64_t blocks = shape.grid.size();
    uint64_t done = 0;
    std::call_once(kernel.measured, [&] { done = Measure(); });
    Spend(ChargeLaunch(kernel, blocks));
    if (skips && !MayDecideLoops(program, blocks * kernel.cost.bytes, launches)) return;
    if (done == blocks) return;
    Block block(kernel, shape, parameters);
    while (done < blocks) block.Run(done++);
  }

  // Returns how many blocks that has run.
  uint64_t Measure() const {
    const bool has_products = kernel.program().has_products;
    const uint64_t blocks = shape.grid.size();
    const uint64_t samples = std::min(blocks, has_products ? kProductSamples : 1);
    Block block(kernel, shape, parameters);
    for (uint64_t i = 0; i < samples; ++i) {
      const BlockCost cost = block.Measure(skips && has_products ? i * kScatter % blocks : i);
      kernel.cost.bytes += cost.bytes / samples;
      kernel.cost.flops += cost.flops / samples;
    }
    return samples;
  }

  Kernel& kernel;
  Shape shape;
  std::vector<char> parameters;
  bool skips;
  int64_t launches;  // Of the kernel, with this one.
};

}  // namespace

Work Launch(Kernel& kernel, const Shape& shape, void** arguments) {
  Count(Counter::kernels);
  const Program& program = kernel.program();
  std::vector<char> parameters(program.parameter_bytes);
  for (const auto& [offset, bytes] : program.parameters) {
    std::memcpy(&parameters[offset], *arguments++, bytes);
  }
  return Launched{kernel, shape, std::move(parameters), settings().skips != 0, ++kernel.launches};
}

}  // namespace simulator::ptx
