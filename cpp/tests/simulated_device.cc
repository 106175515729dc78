#include "tests/simulated_device.h"

#include <sys/mman.h>

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "tests/check.h"

struct CUctx_st {};

struct CUevent_st {
  std::shared_future<void> reached;
};

struct CUstream_st {
  explicit CUstream_st(CUctx_st* context) : context(context) {
    std::thread([this] {
      std::minstd_rand random(reinterpret_cast<uintptr_t>(this) % 1000);
      while (true) {
        std::unique_lock lock(mutex);
        queued.wait(lock, [&] { return !queue.empty(); });
        const std::function<void()> work = std::move(queue.front());
        queue.pop_front();
        lock.unlock();
        if (random() % 2) std::this_thread::sleep_for(std::chrono::microseconds(random() % 300));
        work();
      }
    }).detach();
  }

  void Enqueue(std::function<void()> work) {
    const std::lock_guard lock(mutex);
    queue.push_back(std::move(work));
    queued.notify_one();
  }

  std::shared_future<void> Mark() {
    const auto reached = std::make_shared<std::promise<void>>();
    std::shared_future<void> future = reached->get_future();
    Enqueue([reached] { reached->set_value(); });
    return future;
  }

  CUctx_st* const context;
  std::mutex mutex;
  std::condition_variable queued;
  std::deque<std::function<void()>> queue;
};

namespace jaxoffload::testing::device {
namespace {

using namespace cuda;

constexpr Status kInjectedFailure = 719;

// Lives on to the end, as the streams' threads do.
struct Machine {
  std::mutex mutex;
  CUctx_st contexts[2];
  std::deque<CUstream_st> streams;
  std::deque<CUevent_st> events;
  std::map<Address, std::vector<char>> device_memory, pinned_memory;
  std::string copy_log;
  std::atomic<int> copies_under_way = 0, calls_until_failure = -1;
}& machine = *new Machine;

thread_local std::vector<Context> current;

// Where the `bytes` at `address` really are, or null unless they lie within one allocation.
char* Find(std::map<Address, std::vector<char>>& memory, Address address, size_t bytes) {
  const std::lock_guard lock(machine.mutex);
  auto found = memory.upper_bound(address);
  if (found == memory.begin()) return nullptr;
  auto& [start, backing] = *--found;
  return address + bytes <= start + backing.size() ? &backing[address - start] : nullptr;
}

void Copy(char direction, Address device, const void* host, size_t bytes, Stream stream) {
  char* const there = Find(machine.device_memory, device, bytes);
  char* const here = Find(machine.pinned_memory, reinterpret_cast<Address>(host), bytes);
  CHECK(there && here);  // From pageable memory, a real copy would not be asynchronous.
  CHECK(!current.empty() && current.back() == stream->context);
  {
    const std::lock_guard lock(machine.mutex);
    machine.copy_log += direction;
  }
  ++machine.copies_under_way;
  stream->Enqueue([=] {
    direction == 'd' ? std::memcpy(here, there, bytes) : std::memcpy(there, here, bytes);
    --machine.copies_under_way;
  });
}

// Gives `call` a body, which is skipped when it is this call's turn to fail.
template <typename Body, typename... Parameters>
void Define(Call<Parameters...>& call, Body) {
  call.function = [](Parameters... arguments) {
    if (machine.calls_until_failure >= 0 && machine.calls_until_failure-- == 0) {
      return kInjectedFailure;
    }
    Body()(arguments...);
    return Status{0};
  };
}

}  // namespace

cuda::Driver Driver() {
  cuda::Driver driver;
  Define(driver.error_name, [](Status, const char** name) { *name = "CUDA_ERROR_LAUNCH_FAILED"; });
  Define(driver.stream_context, [](Stream stream, Context* result) { *result = stream->context; });
  Define(driver.push_context, [](Context context) { current.push_back(context); });
  Define(driver.pop_context, [](Context*) {
    CHECK(!current.empty());
    current.pop_back();
  });
  Define(driver.describe_pointer, [](unsigned count, unsigned* what, void** into, Address address) {
    CHECK(count == 1 && *what == kMemoryTypeAttribute);
    *static_cast<unsigned*>(*into) = Find(machine.device_memory, address, 1) ? kDeviceMemory : 0;
  });
  Define(driver.allocate_pinned, [](void** result, size_t bytes, unsigned) {
    CHECK(!current.empty());
    const std::lock_guard lock(machine.mutex);
    std::vector<char> memory(bytes, -1);
    *result = memory.data();
    machine.pinned_memory[reinterpret_cast<Address>(*result)] = std::move(memory);
  });
  Define(driver.create_stream, [](Stream* result, unsigned) {
    CHECK(!current.empty());
    *result = NewStream(static_cast<int>(current.back() - machine.contexts));
  });
  Define(driver.create_event, [](Event* result, unsigned) {
    const std::lock_guard lock(machine.mutex);
    *result = &machine.events.emplace_back();
  });
  Define(driver.copy_to_host, [](void* to, Address from, size_t bytes, Stream stream) {
    Copy('d', from, to, bytes, stream);
  });
  Define(driver.copy_to_device, [](Address to, const void* from, size_t bytes, Stream stream) {
    Copy('u', to, from, bytes, stream);
  });
  Define(driver.record_event, [](Event event, Stream stream) { event->reached = stream->Mark(); });
  Define(driver.wait_for_event, [](Event event) {
    if (event->reached.valid()) event->reached.wait();  // One never recorded counts as reached.
  });
  Define(driver.wait_for_stream, [](Stream stream) { stream->Mark().wait(); });
  return driver;
}

Stream NewStream(int gpu) {
  const std::lock_guard lock(machine.mutex);
  return &machine.streams.emplace_back(&machine.contexts[gpu]);
}

void* Allocate(size_t bytes) {
  void* const forbidden = mmap(nullptr, bytes + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const std::lock_guard lock(machine.mutex);
  machine.device_memory[reinterpret_cast<Address>(forbidden)].resize(bytes, -1);
  return forbidden;
}

char* Backing(void* pointer) {
  char* const backing = Find(machine.device_memory, reinterpret_cast<Address>(pointer), 1);
  return backing ? backing : static_cast<char*>(pointer);
}

void Enqueue(Stream stream, std::function<void()> work) { stream->Enqueue(std::move(work)); }
bool IsIdle() { return machine.copies_under_way == 0; }
bool HasCurrentContext() { return !current.empty(); }
bool FailAfter(int calls) { return machine.calls_until_failure.exchange(calls) >= 0; }

std::string TakeCopyLog() {
  const std::lock_guard lock(machine.mutex);
  return std::exchange(machine.copy_log, "");
}

}  // namespace jaxoffload::testing::device
