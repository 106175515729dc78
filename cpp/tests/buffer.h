#pragma once

#include <cmath>
#include <cstring>
#include <memory>
#include <random>
#include <vector>

#include "kernel/kernel.h"

namespace jaxoffload::testing {

// An array that ends exactly where its allocation does, so that AddressSanitizer sees any overrun.
// It starts `skew` elements past a cache line.
class Buffer {
 public:
  Buffer(int64_t size, DType dtype, int skew = 0)
      : size_(size),
        memory_(operator new((skew + size) * SizeOf(dtype), kAlignment)),
        array_(Array{memory_.get(), dtype}.From(skew)) {
    std::memset(array_.data, 0, bytes());
  }

  void Randomize(unsigned seed, float low, float high) {
    std::minstd_rand engine(seed + 1);
    std::vector<float> values(size_);
    for (float& value : values) value = std::uniform_real_distribution(low, high)(engine);
    const Pair pair{size_, {values.data()}, array_};
    Cast({&pair, 1});
  }

  std::vector<float> Values() const {
    std::vector<float> values(size_);
    const Pair pair{size_, array_, {values.data()}};
    Cast({&pair, 1});
    return values;
  }

  std::string Bits() const { return {static_cast<const char*>(array_.data), bytes()}; }
  size_t bytes() const { return size_ * SizeOf(array_.dtype); }
  operator Array() const { return array_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(void* memory) const { operator delete(memory, kAlignment); }
  };

  int64_t size_;
  std::unique_ptr<void, Free> memory_;
  Array array_;
};

inline Step AdamStep() {
  return {.rule = FindRule("nadam"),
          .scalars = {{0.9f, 0.1f, 0.99f, 0.01f, 1.5f, 0.25f, 7.0f, 1e-6f, 1e-3f}, 0.01f, 0.1f},
          .grad_scale = 0.5f};
}

}  // namespace jaxoffload::testing
