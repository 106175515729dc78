// The real pipeline on the simulated card, bit for bit against the kernel on host memory.
#include "cuda/pipeline.h"

#include <deque>
#include <list>
#include <stdexcept>
#include <thread>

#include "tests/buffer.h"
#include "tests/card.h"
#include "tests/check.h"

namespace jaxoffload::testing {
namespace {

using card::ErrorOf;

constexpr int64_t kTile = 128;

// Bit i puts the i-th of gradient, direction, mu and nu on the device.
constexpr int kAsXlaPlacesThem = 0b0011, kAllOnDevice = 0b1111;

class Case {
 public:
  Case(int64_t size, int placement, DType narrow = DType::kFloat32) : size_(size) {
    for (int i = 0; i < 4; ++i) {
      const DType dtype = i == 3 ? DType::kFloat32 : narrow;
      Buffer& expected = expected_.emplace_back(size, dtype);
      expected.Randomize(i, i == 3 ? 0.1f : -1, 1);
      inputs_.push_back(expected.Bits());
      const Array host = host_.emplace_back(size, dtype);
      arrays_.push_back({placement >> i & 1 ? card::Allocate(expected.bytes()) : host.data, dtype});
    }
    const Leaf leaf = LeafOf({expected_.begin(), expected_.end()});
    Update(AdamStep(), {&leaf, 1});
  }

  // As under XLA, the operands are not yet there when the handler is called.
  void Run(cuda::Pipeline& pipeline, cuda::Stream stream) const {
    card::Enqueue(stream, [this] {
      for (int i = 0; i < 4; ++i)
        inputs_[i].copy(card::Backing(arrays_[i].data), inputs_[i].size());
    });
    pipeline.Update(stream, AdamStep(), LeafOf(arrays_));
  }

  void Check() const {
    for (int i = 0; i < 4; ++i) {
      CHECK(std::string(card::Backing(arrays_[i].data), inputs_[i].size()) == expected_[i].Bits());
    }
  }

 private:
  Leaf LeafOf(const std::vector<Array>& a) const {
    return {.size = size_, .grads = a[0], .moments = {a[2], a[3]}, .out = a[1]};
  }

  int64_t size_;
  std::deque<Buffer> expected_, host_;
  std::vector<std::string> inputs_;
  std::vector<Array> arrays_;
};

void TestEveryPlacement(cuda::Pipeline& pipeline, cuda::Stream stream) {
  for (int placement = 0; placement <= kAllOnDevice; ++placement) {
    for (const int64_t size : {0, 1, 9, 127, 128, 129, 513, 2001}) {
      context = "placement " + std::to_string(placement) + ", size " + std::to_string(size);
      const Case test(size, placement, size % 3 ? DType::kFloat32 : DType::kBFloat16);
      test.Run(pipeline, stream);
      CHECK(card::IsIdle() && !card::HasContext());
      test.Check();
    }
  }
}

void TestTheNextTileIsRequestedBeforeThisOneIsComputed(cuda::Pipeline& pipeline,
                                                       cuda::Stream stream) {
  context = "order of copies";
  card::TakeCopyLog();
  Case(5 * kTile, kAsXlaPlacesThem).Run(pipeline, stream);
  CHECK(card::TakeCopyLog() == "ddudududuu");
}

void TestReadingCoefficients(cuda::Pipeline& pipeline, cuda::Stream stream) {
  context = "reading";
  std::vector<float> want(3 * kTile + 1), host(want.size());
  for (size_t i = 0; i < want.size(); ++i) want[i] = static_cast<float>(i);
  for (void* source : {card::Allocate(4 * want.size()), static_cast<void*>(host.data())}) {
    card::Enqueue(stream,
                  [&] { std::memcpy(card::Backing(source), want.data(), 4 * want.size()); });
    CHECK(pipeline.Read(stream, static_cast<float*>(source), std::ssize(want)) == want);
  }
}

void TestTwoGpusWithTwoCallersEach(cuda::Pipeline& pipeline) {
  context = "concurrent callers";
  std::vector<std::jthread> callers;
  for (int i = 0; i < 4; ++i) {
    callers.emplace_back([&, stream = card::NewStream(i % 2)] {
      for (int round = 0; round < 5; ++round) {
        const Case test(1000 + round, kAllOnDevice);
        test.Run(pipeline, stream);
        test.Check();
      }
    });
  }
}

void TestEveryCallFailingInTurn(cuda::Stream stream) {
  static auto& pipelines = *new std::list<cuda::Pipeline>;  // One lasts as long as its process.
  for (int calls = 0;; ++calls) {
    context = "failure after " + std::to_string(calls) + " calls";
    cuda::Pipeline& pipeline = pipelines.emplace_back(cuda::LoadDriver(), kTile);
    const Case test(4 * kTile, kAsXlaPlacesThem);
    card::FailAfter(calls);
    const std::string error = ErrorOf([&] { test.Run(pipeline, stream); });
    if (card::FailAfter(-1)) {
      CHECK(error.empty() && calls > 30);
      return;
    }
    CHECK(error.starts_with("cu") && error.ends_with("CUDA_ERROR_LAUNCH_FAILED (719)"));
    CHECK(card::IsIdle());
    CHECK(!card::HasContext() || error.starts_with("cuCtxPopCurrent"));
    test.Run(pipeline, stream);
    test.Check();
  }
}

void TestAMissingDriverIsNamed() {
  context = "loading";
  CHECK(ErrorOf([] { cuda::LoadDriver("libabsent.so"); }).find("libabsent.so") !=
        std::string::npos);
  CHECK(ErrorOf([] { cuda::LoadDriver("libm.so.6"); }) == "libm.so.6 lacks cuGetErrorName");
}

}  // namespace
}  // namespace jaxoffload::testing

int main() {
  using namespace jaxoffload::testing;
  card::SetUp();
  static auto& pipeline = *new jaxoffload::cuda::Pipeline(jaxoffload::cuda::LoadDriver(), kTile);
  const jaxoffload::cuda::Stream stream = card::NewStream(0);
  TestEveryPlacement(pipeline, stream);
  TestTheNextTileIsRequestedBeforeThisOneIsComputed(pipeline, stream);
  TestReadingCoefficients(pipeline, stream);
  TestTwoGpusWithTwoCallersEach(pipeline);
  TestEveryCallFailingInTurn(stream);
  TestAMissingDriverIsNamed();
  CHECK(!card::HasRefused());
}
