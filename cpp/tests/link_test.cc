// The real link on the simulated card, bit for bit against the kernel on whole arrays.
#include "direct/link.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <deque>
#include <stdexcept>
#include <thread>

#include "kernel/thread_pool.h"
#include "tests/card.h"
#include "tests/check.h"

namespace jaxoffload::testing {
namespace {

using card::ErrorOf;
using namespace direct;
using Floats = std::vector<float>;

struct Setup {
  int64_t rows = 1, layers = 3, width = 100;  // The stack's shape.
  int terms = 1;
  bool accumulates = false;
  int64_t ring_bytes = 1024;
  bool is_xla_late = false, is_link_late = false;
  int gpu = 0;
  size_t pin_bytes = SIZE_MAX;
  unsigned pinned = 0b111;     // Which blocks of every three.
  int64_t in_ram = INT64_MAX;  // Elements of the weights and of the sum. A file has the rest.
  bool offloads = false;       // Whether forward sends an activation for each layer.
};

// Plays XLA's part for one stack. Every call names the same buffer, which is reused at once.
class Trainer {
 public:
  explicit Trainer(Setup setup)
      : setup_(setup),
        device_(cuda::LoadDriver(), setup.gpu, setup.pin_bytes),
        weights_(setup.layers * layer_size()),
        sum_(weights_.size()),
        want_(weights_.size()),
        activations_(weights_.size()),
        ring_(setup.ring_bytes),
        disk_bytes_(setup.in_ram < size() ? DiskBufferBytes(setup.ring_bytes) : 0),
        disk_buffers_(std::make_unique_for_overwrite<char[]>(disk_bytes_ + kBlock)),
        buffer_(card::Allocate(4 * layer_size())) {
    Pin(weights_.data(), 4 * size());
    Pin(sum_.data(), 4 * size());
    Pin(activations_.data(), 4 * size());
    Pin(ring_.data(), ring_.size());
    const std::span buffers(&disk_buffers_[-cuda::AddressOf(&disk_buffers_[0]) % kBlock],
                            disk_bytes_);
    Pin(buffers.data(), buffers.size());
    CHECK(ftruncate(file(), 2 * stored_bytes()) == 0);
    card::settings().late_streams = setup.is_xla_late;
    stream_ = card::NewStream(setup.gpu);
    card::settings().late_streams = setup.is_link_late;
    link_.emplace(device_, setup.ring_bytes, ring_, buffers);
    WriteWeights(0, 0, size());
  }

  Link& link() { return *link_; }
  int file() const { return fileno(file_.get()); }

  void Begin(bool overwrite) {
    Run run{.weights = {{{weights_.data()}, size(), {}, Spill(0)}},
            .gradients = {.sums = {{{sum_.data()}, size(), {}, Spill(1)}},
                          .accumulates = setup_.accumulates,
                          .overwrite = overwrite,
                          .measures = true},
            .activations = {reinterpret_cast<char*>(activations_.data()), 4 * activations_.size()}};
    const auto offload = [&](int term, int64_t i) {
      const int64_t bytes = 4 * layer_size();
      if (setup_.offloads)
        run.transfers.push_back({2, kActivations, term, {i * bytes, 1, bytes, bytes}});
    };
    for (int64_t i = 0; i < setup_.layers; ++i) {
      run.transfers.push_back({0, 0, kFetch, Layer(i)});
      offload(0, i);
    }
    for (int term = 0; term < setup_.terms; ++term) {
      for (int64_t i = setup_.layers; i--;) {
        offload(kFetch, i);
        run.transfers.push_back({0, 0, kFetch, Layer(i)});
        run.transfers.push_back({1, 0, term, Layer(i)});
      }
    }
    transfers_ = run.transfers;
    ++runs_;
    link_->Begin(std::move(run));
  }

  void Call(size_t count = SIZE_MAX, bool are_weights_zero = false) {
    float* const values = reinterpret_cast<float*>(card::Backing(buffer_));
    for (size_t i = 0; i < std::min(count, transfers_.size()); ++i) {
      const auto [site, leaf, term, region] = transfers_[i];
      const auto for_each = [=, this, version = version_](auto body) {
        card::Enqueue(stream_, [=, count = layer_size()] {
          for (int64_t j = 0; j < count; ++j) {
            const int64_t index = region.first + j / region.width * region.pitch + j % region.width;
            body(values[j], version, index);
          }
        });
      };
      if (leaf == kActivations && term == kFetch) {
        link_->Fetch(stream_, site, buffer_, 4 * layer_size());
        for_each([run = runs_](float& x, int, int64_t index) { CHECK(x == Weight(run, index)); });
      } else if (leaf == kActivations) {
        for_each([run = runs_](float& x, int, int64_t index) { x = Weight(run, index); });
        link_->Send(stream_, site, buffer_, 4 * layer_size());
      } else if (term == kFetch) {
        link_->Fetch(stream_, site, buffer_, 4 * layer_size());
        for_each([=](float& x, int version, int64_t index) {
          CHECK(x == (are_weights_zero ? 0 : Weight(version, index)));
        });
      } else {
        for_each(
            [=](float& x, int version, int64_t index) { x = Gradient(version + term, index); });
        link_->Send(stream_, site, buffer_, 4 * layer_size());
      }
      for_each([](float& x, int, int64_t) { x = -1; });
    }
  }

  // A late stream shows that `Finish` does not count on XLA to have waited.
  void Finish(bool overwrite) {
    const std::vector<double> norms = link_->Finish();
    Settle();
    for (int64_t i = 0; i < size(); ++i) {
      if (overwrite) want_[i] = 0;
      for (int term = 0; term < setup_.terms; ++term) want_[i] += Gradient(version_ + term, i);
    }
    const Pair whole{size(), {want_.data()}};
    CHECK(ReadSum(0, size()) == want_ && norms == std::vector{SquaredNorm({&whole, 1})});
  }

  void Settle() { card::Synchronize(stream_); }

  void Step(bool overwrite = true) {
    Begin(overwrite);
    Call();
    Finish(overwrite);
  }

  // While it runs, another thread reads the last sum and writes the weights, in uneven chunks.
  void StepBehindAnUpdate() {
    link_->fence().Close();
    std::jthread update([this, version = ++version_, last = want_] {
      const int64_t chunk = size() / 5 + 1;
      for (const int64_t number : {1, 0, 2, 4, 3}) {
        const int64_t begin = number * chunk, end = std::min(begin + chunk, size());
        std::this_thread::yield();
        CHECK(ReadSum(begin, end) == Floats(last.begin() + begin, last.begin() + end));
        WriteWeights(version, begin, end);
        HandOver(begin, end);
        link_->fence().Release(0, begin, end);
      }
    });
    Step();
  }

  void HandOver(int64_t begin, int64_t end) {
    Floats values;
    for (int64_t i = begin; i < end; ++i) values.push_back(Weight(version_, i));
    const std::span bytes(reinterpret_cast<const char*>(values.data()), 4 * values.size());
    link_->fence().handover().Put(0, 4 * begin, bytes);
  }

 private:
  static float Weight(int version, int64_t index) { return version % 1000 + index % 4093; }
  static float Gradient(int version, int64_t index) { return 1.f / (1 + version % 7 + index % 61); }

  int64_t stored_bytes() const { return (4 * size() / kBlock + 1) * kBlock; }
  Spilled Spill(int which) const {
    return {size() - std::min(size(), setup_.in_ram), file(), which * stored_bytes()};
  }

  void WriteWeights(int version, int64_t begin, int64_t end) {
    const int64_t border = std::clamp(setup_.in_ram, begin, end);
    Floats values;
    for (int64_t i = begin; i < border; ++i) weights_[i] = Weight(version, i);
    for (int64_t i = border; i < end; ++i) values.push_back(Weight(version, i));
    CHECK(values.empty() || pwrite(file(), values.data(), 4 * values.size(), 4 * border) > 0);
  }

  Floats ReadSum(int64_t begin, int64_t end) const {
    const int64_t border = std::clamp(setup_.in_ram, begin, end);
    Floats values(sum_.begin() + begin, sum_.begin() + border);
    values.resize(end - begin);
    CHECK(border == end || pread(file(), &values[border - begin], 4 * (end - border),
                                 stored_bytes() + 4 * border) > 0);
    return values;
  }

  void Pin(void* memory, size_t bytes) {
    for (size_t done = 0, block; done < bytes; done += block) {
      char* const start = static_cast<char*>(memory) + done;
      block = std::min<size_t>(bytes - done,
                               setup_.pin_bytes - cuda::AddressOf(start) % setup_.pin_bytes);
      if (setup_.pinned >> blocks_++ % 3 & 1) pins_.emplace_back(device_, start, block);
    }
  }

  int64_t size() const { return std::ssize(weights_); }
  int64_t layer_size() const { return setup_.rows * setup_.width; }
  Region Layer(int64_t i) const {
    return {i * setup_.width, setup_.rows, setup_.width, setup_.layers * setup_.width};
  }

  const Setup setup_;
  const cuda::Device device_;
  Floats weights_, sum_, want_, activations_;
  std::vector<char> ring_;
  const size_t disk_bytes_;
  const std::unique_ptr<char[]> disk_buffers_;
  const std::unique_ptr<FILE, int (*)(FILE*)> file_{fdopen(memfd_create("disk", 0), "r+"),
                                                    std::fclose};
  std::deque<cuda::Pin> pins_;
  int blocks_ = 0;
  void* const buffer_;
  cuda::Stream stream_;
  std::optional<Link> link_;
  std::vector<Transfer> transfers_;
  int version_ = 0, runs_ = 0;
};

void TestEveryShapeAtEveryPace() {
  for (int variant = 0; variant < 64; ++variant) {
    const auto has = [&](int bit) { return (variant >> bit & 1) != 0; };
    for (const int64_t width : {1, 23, 150}) {
      context = "variant " + std::to_string(variant) + ", width " + std::to_string(width);
      Trainer trainer({.rows = has(0) ? 5 : 1,
                       .layers = width == 1 ? 21 : 3,
                       .width = width,
                       .terms = 1 + has(1),
                       .accumulates = has(2),
                       .is_xla_late = has(3),
                       .is_link_late = has(4),
                       .in_ram = has(5) ? 0 : INT64_MAX,
                       .offloads = width != 23});
      trainer.Step();
      trainer.Step(/*overwrite=*/!has(2));
      trainer.StepBehindAnUpdate();
      CHECK(card::IsIdle() && !card::HasContext());
    }
  }
  CHECK(card::HasAllBack());
}

// Borders fall within rows, between them and within elements. With late streams, a blocking copy
// that needed a later call would hang.
void TestMemoryPinnedInBlocksInPartOrNotAtAll() {
  for (const unsigned pinned : {0b111, 0b011, 0b000}) {
    card::settings().allows_pageable = pinned != 0b111;
    for (int variant = 0; variant < 32; ++variant) {
      const auto has = [&](int bit) { return (variant >> bit & 1) != 0; };
      context = "variant " + std::to_string(variant) + ", pinned " + std::to_string(pinned);
      Trainer trainer({.rows = has(0) ? 19 : 1,
                       .width = has(0) ? 7 : 150,
                       .terms = 1 + has(1),
                       .accumulates = has(2),
                       .is_xla_late = has(3),
                       .is_link_late = has(3),
                       .pin_bytes = has(4) ? 50u : 320u,
                       .pinned = pinned,
                       .in_ram = pinned || has(1) ? INT64_MAX : 0,
                       .offloads = true});
      trainer.Step();
      trainer.StepBehindAnUpdate();
    }
  }
  card::settings().allows_pageable = false;
  CHECK(card::HasAllBack());
}

void TestMorePiecesThanEventsAndMoreChunksThanThreads() {
  context = "many pieces";
  Trainer({.layers = 600, .ring_bytes = 1 << 20, .is_xla_late = true, .is_link_late = true}).Step();
  Trainer({.layers = 600, .ring_bytes = 1 << 20, .is_link_late = true, .offloads = true}).Step();
  context = "many chunks";
  LimitThreads(3, /*exact=*/true);
  Trainer({.rows = 2, .layers = 2, .width = 140001, .accumulates = true, .ring_bytes = 8 << 20})
      .Step();
}

void TestABorderBetweenRamAndTheDisk() {
  for (int variant = 0; variant < 4; ++variant) {
    context = "border, variant " + std::to_string(variant);
    Trainer trainer({.rows = variant & 1 ? 30 : 1,
                     .layers = 2,
                     .width = variant & 1 ? 5003 : 150001,
                     .accumulates = variant >= 2,
                     .ring_bytes = 4 << 20,
                     .is_xla_late = true,
                     .is_link_late = true,
                     .in_ram = kChunkElements});
    trainer.Step();
    trainer.Step(/*overwrite=*/variant < 2);
    trainer.StepBehindAnUpdate();
  }
}

void TestADiskThatFailsIsAnErrorAndNoHang() {
  for (const auto& [flags, message] :
       {std::pair{O_WRONLY, "cannot read"}, {O_RDONLY, "cannot write"}}) {
    context = message;
    Trainer trainer({.layers = 20, .is_xla_late = true, .is_link_late = true, .in_ram = 0});
    const std::string path = "/proc/self/fd/" + std::to_string(trainer.file());
    const int working = dup(trainer.file()), broken = open(path.c_str(), flags);
    dup2(broken, trainer.file());
    trainer.Begin(true);
    trainer.Call(SIZE_MAX, /*are_weights_zero=*/flags == O_WRONLY);
    CHECK(ErrorOf([&] { trainer.link().Finish(); }).starts_with(message));
    trainer.Settle();
    dup2(working, trainer.file());
    close(working), close(broken);
    trainer.Step();
  }
}

void TestWhatAnUpdateHandsOverIsNotReadUntilTheFenceOpens() {
  context = "the handover";
  Trainer trainer({.ring_bytes = 4096, .in_ram = 0});
  const std::vector<char> zeros(kBlock);
  CHECK(pwrite(trainer.file(), zeros.data(), kBlock, 0) == kBlock);
  trainer.link().fence().Close();
  trainer.HandOver(130, 300);
  trainer.HandOver(0, 130);
  trainer.link().fence().Release(0, 0, 300);
  trainer.Step();

  trainer.link().fence().Open();
  trainer.Begin(true);
  trainer.Call(SIZE_MAX, /*are_weights_zero=*/true);
  trainer.Finish(true);
}

void TestTheHandoverDropsItsOldest() {
  Handover handover(10);
  std::string found(4, ' ');
  handover.Put(0, 0, std::string("abcd"));
  handover.Put(0, 4, std::string("efgh"));
  CHECK(handover.Take(0, 2, found) && found == "cdef" && !handover.Take(1, 2, found));
  handover.Put(0, 8, std::string("ijk"));
  CHECK(!handover.Take(0, 2, found) && handover.Take(0, 6, found) && found == "ghij");
}

void TestTheNextLayersAreRequestedWithTheFirst() {
  context = "prefetching";
  Trainer trainer({.layers = 9, .width = 64, .is_xla_late = true, .is_link_late = true});
  trainer.Begin(true);
  card::TakeCopyLog();
  trainer.Call(1);
  CHECK(card::TakeCopyLog() == "uuuuu");  // The ring holds four, and one has left it.
  CHECK(ErrorOf([&] { trainer.link().Finish(); }) == "the program ended early");
  CHECK(card::IsIdle());
  trainer.Settle();
}

void TestTheDiskFillsTheRingWithoutACall() {
  context = "reading ahead";
  Trainer trainer({.layers = 40, .width = 64, .ring_bytes = 8192, .in_ram = 0});
  const double full = card::Counted(card::Counter::bytes_up) + 8192;  // Of 32 layers.
  trainer.Begin(true);
  for (int i = 0; i < 60'000 && card::Counted(card::Counter::bytes_up) < full; ++i) usleep(1000);
  CHECK(card::Counted(card::Counter::bytes_up) == full);
  trainer.Call();
  trainer.Finish(true);
}

void TestARunCutShortAnywhereLeavesTheLinkFit(int64_t in_ram) {
  Trainer trainer({.is_xla_late = true, .is_link_late = true, .in_ram = in_ram});
  for (size_t calls = 0; calls < 9; ++calls) {
    context = "cut after " + std::to_string(calls) + " calls";
    trainer.Begin(true);
    trainer.Call(calls);
    CHECK(ErrorOf([&] { trainer.link().Finish(); }) == "the program ended early");
    CHECK(card::IsIdle() && trainer.link().has_written() == (calls > 4));
    CHECK(ErrorOf([&] { trainer.Call(1); }) == "no run has begun");
    trainer.Step();
  }
}

void TestACallOutOfTurnAndAFailedUpdateAreErrors() {
  context = "errors";
  Trainer trainer({});
  trainer.Begin(true);
  CHECK(ErrorOf([&] { trainer.Call(), trainer.Call(1); }).find("more transfers") !=
        std::string::npos);
  CHECK(!ErrorOf([&] { trainer.link().Finish(); }).empty());
  trainer.Begin(true);
  CHECK(ErrorOf([&] { trainer.Call(4), trainer.Call(1); }).find("order") != std::string::npos);
  CHECK(!ErrorOf([&] { trainer.link().Finish(); }).empty());

  trainer.link().fence().Close();
  trainer.Begin(true);
  const std::jthread update([&] { trainer.link().fence().Fail("the disk is full"); });
  trainer.Call();
  CHECK(ErrorOf([&] { trainer.link().Finish(); }) == "the disk is full");
  CHECK(!trainer.link().has_written());
  trainer.link().fence().Open();
  trainer.Step();
}

void TestEveryCallFailingInTurn(int64_t in_ram) {
  for (int calls = 0;; ++calls) {
    context = "failure after " + std::to_string(calls) + " calls";
    std::jthread([&] {  // A context that fails to pop stays on its thread.
      Trainer trainer({.layers = 2,
                       .width = 70,
                       .is_xla_late = true,
                       .is_link_late = true,
                       .in_ram = in_ram,
                       .offloads = true});
      trainer.Begin(true);
      card::FailAfter(calls);
      const std::string in_call = ErrorOf([&] { trainer.Call(); });
      const std::string at_end = ErrorOf([&] { trainer.Finish(true); });  // Right, or an error.
      if (card::FailAfter(-1)) {
        CHECK(at_end.empty() && calls > 50);
        calls = -1;
      }
      CHECK(in_call.empty() || at_end == in_call);
      trainer.Settle();
      CHECK(card::IsIdle());
      trainer.Step();
    })
        .join();
    if (calls < 0) return;
  }
}

void TestALinkThatCannotBeMadeGivesAllBack() {
  context = "failed construction";
  const cuda::Device gpu(cuda::LoadDriver(), 0, SIZE_MAX);
  std::vector<char> ring(1024);
  for (const int calls : {1, 2, 100, 517, 600, 1036}) {
    card::FailAfter(calls);
    CHECK(ErrorOf([&] { Link(gpu, 1024, ring); }).starts_with("cu"));
    CHECK(card::HasAllBack());
  }
}

void TestThousandsOfStepsOnTwoGpusAndOneCore() {
  context = "one core";
  cpu_set_t one{};
  CPU_SET(sched_getcpu(), &one);
  sched_setaffinity(0, sizeof one, &one);
  Setup setup{.layers = 2, .width = 64, .is_xla_late = true, .is_link_late = true};
  Trainer first(setup), second((setup.gpu = 1, setup));
  const auto train = [](Trainer& trainer) {
    for (int step = 0; step < 1000; ++step) trainer.StepBehindAnUpdate();
  };
  const std::jthread one_gpu(train, std::ref(first)), other_gpu(train, std::ref(second));
}

}  // namespace
}  // namespace jaxoffload::testing

int main() {
  using namespace jaxoffload::testing;
  card::SetUp();
  TestEveryShapeAtEveryPace();
  TestMemoryPinnedInBlocksInPartOrNotAtAll();
  TestMorePiecesThanEventsAndMoreChunksThanThreads();
  TestTheNextLayersAreRequestedWithTheFirst();
  TestTheDiskFillsTheRingWithoutACall();
  TestABorderBetweenRamAndTheDisk();
  TestADiskThatFailsIsAnErrorAndNoHang();
  TestWhatAnUpdateHandsOverIsNotReadUntilTheFenceOpens();
  TestTheHandoverDropsItsOldest();
  TestACallOutOfTurnAndAFailedUpdateAreErrors();
  for (const int64_t in_ram : {int64_t{0}, INT64_MAX}) {
    TestARunCutShortAnywhereLeavesTheLinkFit(in_ram);
    TestEveryCallFailingInTurn(in_ram);
  }
  TestALinkThatCannotBeMadeGivesAllBack();
  TestThousandsOfStepsOnTwoGpusAndOneCore();
  CHECK(!card::HasRefused());
}
