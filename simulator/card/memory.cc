#include "card/memory.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>

#include "card/errors.h"
#include "card/meter.h"
#include "card/settings.h"

namespace simulator {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kGranule = 2 << 20;  // What the driver aligns a large allocation to.
// New memory holds NaNs this far, so that reading it shows. All of a pool would take real RAM.
constexpr size_t kPoisonedBytes = 4 << 20;

using Ranges = std::map<Address, Range>;  // By their beginnings.

// Never destroyed: streams may still run at exit.
struct State {
  std::recursive_mutex mutex;
  Ranges reserved, mapped, pinned;
  size_t used[kMostDevices] = {};
  int64_t pinned_bytes = 0;
  struct sigaction earlier_handler;
}& state = *new State();

size_t RoundUp(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

const Range* Holding(const Ranges& ranges, Address address) {
  const auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return nullptr;
  const Range& range = std::prev(after)->second;
  return range.Holds(address, 1) ? &range : nullptr;
}

// Names the cause. The access is then made again, and meets the handler from before.
void ExplainFault(int, siginfo_t* fault, void*) {
  constexpr std::string_view kMessage = "simulator: the CPU touched device memory\n";
  if (IsReserved(AddressOf(fault->si_addr))) {
    std::ignore = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  }
  sigaction(SIGSEGV, &state.earlier_handler, nullptr);
}

void HandleFaults() {
  struct sigaction action{};
  action.sa_sigaction = ExplainFault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &action, &state.earlier_handler);
}

}  // namespace

void Take(int device, size_t bytes) {
  const std::lock_guard lock(state.mutex);
  if (bytes > FreeBytes(device)) throw Failure{CUDA_ERROR_OUT_OF_MEMORY};
  state.used[device] += bytes;
  Count(Counter::bytes_allocated, bytes);
}

void GiveBack(int device, size_t bytes) {
  const std::lock_guard lock(state.mutex);
  state.used[device] -= bytes;
  Count(Counter::bytes_allocated, -static_cast<double>(bytes));
}

size_t FreeBytes(int device) {
  const std::lock_guard lock(state.mutex);
  const int64_t used = settings().taken_bytes + static_cast<int64_t>(state.used[device]);
  return std::max<int64_t>(settings().total_bytes - used, 0);
}

Address Reserve(size_t bytes) {
  // The addresses come first, and the bytes behind them follow after a gap.
  const size_t alignment = bytes < kGranule ? kPage : kGranule;
  const size_t span = RoundUp(bytes, kPage) + kPage;
  void* const pages = mmap(nullptr, alignment + 2 * span, PROT_NONE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) Die("the host has no addresses left for the card");
  const Address begin = RoundUp(AddressOf(pages), alignment);

  const std::lock_guard lock(state.mutex);
  if (state.reserved.empty()) HandleFaults();
  state.reserved[begin] = {begin, begin + bytes, reinterpret_cast<char*>(begin + span)};
  return begin;
}

bool IsReserved(Address address) {
  const std::lock_guard lock(state.mutex);
  return Holding(state.reserved, address);
}

void Map(Address address, size_t bytes, int device) {
  const std::lock_guard lock(state.mutex);
  const Range* const reserved = Holding(state.reserved, address);
  if (!reserved || !reserved->Holds(address, bytes)) {
    Refuse(CUDA_ERROR_INVALID_VALUE, "a mapping outside its reservation");
  }
  char* const backing = reserved->At(address);
  if (mprotect(backing, bytes, PROT_READ | PROT_WRITE)) Die("cannot map the card's memory");
  madvise(backing, bytes, MADV_NOHUGEPAGE);  // While skipping, few bytes of each page are written.
  std::memset(backing, 0xff, std::min(bytes, kPoisonedBytes));
  state.mapped[address] = {address, address + bytes, backing, device};
}

Range Unmap(Address address) {
  const std::lock_guard lock(state.mutex);
  const auto node = state.mapped.extract(address);
  if (!node) Refuse(CUDA_ERROR_INVALID_VALUE, "to free what is not allocated");
  const Range range = node.mapped();
  mmap(range.bytes, range.end - range.begin, PROT_NONE,
       MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return range;
}

void Pin(void* memory, size_t bytes) {
  const Address begin = AddressOf(memory);
  const std::lock_guard lock(state.mutex);
  if (!bytes) Refuse(CUDA_ERROR_INVALID_VALUE, "to pin no bytes");
  if (OverlapsPinned(begin, bytes)) {
    Refuse(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "to pin memory twice");
  }
  if (state.pinned_bytes + static_cast<int64_t>(bytes) > settings().most_pinned_bytes) {
    throw Failure{CUDA_ERROR_OUT_OF_MEMORY};
  }
  // Pinned pages are resident, and so count in the process's peak.
  char* const first_page = static_cast<char*>(memory) - begin % kPage;
  if (madvise(first_page, bytes + begin % kPage, MADV_POPULATE_WRITE) && errno == ENOMEM) {
    Refuse(CUDA_ERROR_INVALID_VALUE, "to pin memory that is not mapped");
  }
  state.pinned[begin] = {begin, begin + bytes, static_cast<char*>(memory)};
  state.pinned_bytes += bytes;
  Count(Counter::bytes_pinned, bytes);
}

size_t Unpin(void* memory) {
  const std::lock_guard lock(state.mutex);
  const auto node = state.pinned.extract(AddressOf(memory));
  if (!node) Refuse(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "to unpin what is not pinned");
  const size_t bytes = node.mapped().end - node.mapped().begin;
  state.pinned_bytes -= bytes;
  Count(Counter::bytes_pinned, -static_cast<double>(bytes));
  return bytes;
}

bool OverlapsPinned(Address address, size_t bytes) {
  const std::lock_guard lock(state.mutex);
  const auto after = state.pinned.lower_bound(address + bytes);
  return after != state.pinned.begin() && std::prev(after)->second.end > address;
}

std::optional<Range> Find(Address address) {
  const std::lock_guard lock(state.mutex);
  if (const Range* const pinned = Holding(state.pinned, address)) return *pinned;
  const Range* first = Holding(state.mapped, address);
  if (!first) return std::nullopt;
  while (const Range* const before = Holding(state.mapped, first->begin - 1)) first = before;
  Range whole = *first;
  while (const Range* const after = Holding(state.mapped, whole.end)) whole.end = after->end;
  return whole;
}

Range Reach(Address address, size_t bytes) {
  const std::optional<Range> range = Find(address);
  if (!range || !range->Holds(address, bytes)) {
    Die("the card touched memory that is neither allocated nor pinned");
  }
  return *range;
}

}  // namespace simulator
