// NCCL among the cards of one process. The numbers are NVIDIA's.
//
// Each collective is made of messages. A send copies its bytes into a mailbox when its stream gets
// there, and a receive holds its stream until they have come. So, as with NCCL, a card that skips a
// collective leaves the others waiting.
#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "card/errors.h"
#include "card/memory.h"
#include "card/meter.h"
#include "card/stream.h"
#include "libraries/elements.h"

using namespace simulator;

namespace {

constexpr int kSuccess = 0, kVersion = 22809;

enum DataType { kInt8, kUint8, kInt32, kUint32, kInt64, kUint64, kHalf, kSingle, kDouble, kBfloat };
enum Reduction { kSum, kProduct, kMaximum, kMinimum };

size_t ElementBytes(DataType type) {
  constexpr size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  if (type > kBfloat) Die("a collective of type " + std::to_string(type) + " is not simulated");
  return kSizes[type];
}

struct UniqueId {
  int64_t number;
  char unused[120];
};

using Message = std::vector<char>;

// As with NCCL, the order of the calls pairs a send with its receive, whatever their streams.
struct Label {
  int from, to;
  int64_t number;
  auto operator<=>(const Label&) const = default;
};

class Mailboxes {
 public:
  void Put(Label label, Message message) {
    const std::lock_guard lock(mutex_);
    messages_[label] = std::move(message);
    has_arrived_.notify_all();
  }

  Message Take(Label label, size_t bytes) {
    std::unique_lock lock(mutex_);
    has_arrived_.wait(lock, [&] { return messages_.contains(label); });
    Message message = std::move(messages_.extract(label).mapped());
    if (message.size() != bytes) Die("the cards disagree on the size of a collective");
    return message;
  }

 private:
  std::mutex mutex_;
  std::condition_variable has_arrived_;
  std::map<Label, Message> messages_;
};

// They last to the end, as streams may still use them.
Mailboxes& MailboxesOf(int64_t clique) {
  static std::mutex mutex;
  static auto& cliques = *new std::map<int64_t, Mailboxes>;
  const std::lock_guard lock(mutex);
  return cliques[clique];
}

struct Communicator {
  Mailboxes& mail;
  int ranks, rank;
  std::map<int, int64_t> sent = {}, received = {};  // By peer.

  Label NextTo(int peer) { return {rank, peer, sent[peer]++}; }
  Label NextFrom(int peer) { return {peer, rank, received[peer]++}; }
};

// Within a group, the receives wait until all its sends are queued.
thread_local int open_groups = 0;
thread_local std::vector<std::pair<CUstream, Work>> receives;

void EndCall() {
  if (open_groups) return;
  for (auto& [stream, work] : std::exchange(receives, {})) Enqueue(stream, std::move(work));
}

void Send(Communicator& own, int to, Address address, size_t bytes, CUstream stream) {
  Enqueue(stream, [=, mail = &own.mail, label = own.NextTo(to)] {
    const char* const data = bytes ? Bytes(address, bytes) : nullptr;
    mail->Put(label, Message(data, data + bytes));
  });
  EndOf(stream).Hurry();  // Another card waits for it, and the driver does not know.
}

void Deliver(const Message& message, Address address) {
  if (!message.empty()) std::ranges::copy(message, Bytes(address, message.size()));
}

void Receive(Communicator& own, int from, Address address, size_t bytes, CUstream stream) {
  receives.emplace_back(stream, [=, mail = &own.mail, label = own.NextFrom(from)] {
    Deliver(mail->Take(label, bytes), address);
  });
}

template <typename Number>
Number Reduced(Number a, Number b, Reduction reduction) {
  if (reduction == kSum) return a + b;
  if (reduction == kProduct) return a * b;
  if (reduction > kMinimum) Die("an average over cards is not simulated");
  return reduction == kMaximum ? std::max(a, b) : std::min(a, b);
}

template <typename Integer>
void ReduceIntegers(Message& total, const Message& term, Reduction reduction) {
  auto* const totals = reinterpret_cast<Integer*>(total.data());
  const auto* const terms = reinterpret_cast<const Integer*>(term.data());
  for (size_t i = 0; i < total.size() / sizeof(Integer); ++i) {
    totals[i] = Reduced(totals[i], terms[i], reduction);
  }
}

template <Float kType>
void ReduceFloats(Message& total, const Message& term, Reduction reduction) {
  for (size_t at = 0; at < total.size(); at += SizeOf(kType)) {
    const double a = Load<double>(&total[at], kType), b = Load<double>(&term[at], kType);
    Store(&total[at], kType, Reduced(a, b, reduction));
  }
}

// Each card gets `bytes` from every card, which lie `step` further on for each rank.
int Reduce(Communicator& own, const void* from, size_t step, void* to, size_t bytes, DataType type,
           Reduction reduction, CUstream stream) {
  constexpr void (*kReducers[])(Message&, const Message&, Reduction) = {
      ReduceIntegers<int8_t>,      ReduceIntegers<uint8_t>,      ReduceIntegers<int32_t>,
      ReduceIntegers<uint32_t>,    ReduceIntegers<int64_t>,      ReduceIntegers<uint64_t>,
      ReduceFloats<Float::kHalf>,  ReduceFloats<Float::kSingle>, ReduceFloats<Float::kDouble>,
      ReduceFloats<Float::kBfloat>};
  Count(Counter::collectives);
  std::vector<Label> terms;
  for (int rank = 0; rank < own.ranks; ++rank) {
    Send(own, rank, AddressOf(from) + rank * step, bytes, stream);
    terms.push_back(own.NextFrom(rank));
  }
  receives.emplace_back(stream, [=, mail = &own.mail, reduce = kReducers[type]] {
    Message total = mail->Take(terms[0], bytes);
    for (size_t i = 1; i < terms.size(); ++i) reduce(total, mail->Take(terms[i], bytes), reduction);
    Deliver(total, AddressOf(to));
  });
  EndCall();
  return kSuccess;
}

// Likewise, but it keeps what it gets side by side.
int Exchange(Communicator& own, const void* from, size_t step, void* to, size_t bytes,
             CUstream stream) {
  Count(Counter::collectives);
  for (int rank = 0; rank < own.ranks; ++rank) {
    Send(own, rank, AddressOf(from) + rank * step, bytes, stream);
    Receive(own, rank, AddressOf(to) + rank * bytes, bytes, stream);
  }
  EndCall();
  return kSuccess;
}

template <typename Value>
int Return(Value* place, Value value) {
  *place = value;
  return kSuccess;
}

}  // namespace

extern "C" {

int ncclGetVersion(int* version) { return Return(version, kVersion); }
const char* ncclGetErrorString(int) { return "a call of NCCL that is not simulated"; }
const char* ncclGetLastError(Communicator*) { return ""; }

int ncclGetUniqueId(UniqueId* id) {
  static std::atomic<int64_t> cliques = 0;
  return Return(id, UniqueId{++cliques, {}});
}

int ncclCommInitRankConfig(Communicator** made, int ranks, UniqueId id, int rank, void*) {
  return Return(made, new Communicator{MailboxesOf(id.number), ranks, rank});
}

int ncclCommDestroy(Communicator* own) {
  delete own;
  return kSuccess;
}

int ncclCommAbort(Communicator* own) { return ncclCommDestroy(own); }
int ncclCommCount(Communicator* own, int* ranks) { return Return(ranks, own->ranks); }
int ncclCommUserRank(Communicator* own, int* rank) { return Return(rank, own->rank); }
int ncclCommGetAsyncError(Communicator*, int* error) { return Return(error, kSuccess); }

int ncclGroupStart() {
  ++open_groups;
  return kSuccess;
}

int ncclGroupEnd() {
  --open_groups;
  EndCall();
  return kSuccess;
}

int ncclSend(const void* from, size_t count, DataType type, int peer, Communicator* own,
             CUstream stream) {
  Send(*own, peer, AddressOf(from), count * ElementBytes(type), stream);
  return kSuccess;
}

int ncclRecv(void* to, size_t count, DataType type, int peer, Communicator* own, CUstream stream) {
  Receive(*own, peer, AddressOf(to), count * ElementBytes(type), stream);
  EndCall();
  return kSuccess;
}

int ncclAllReduce(const void* from, void* to, size_t count, DataType type, Reduction reduction,
                  Communicator* own, CUstream stream) {
  return Reduce(*own, from, 0, to, count * ElementBytes(type), type, reduction, stream);
}

int ncclReduceScatter(const void* from, void* to, size_t count, DataType type, Reduction reduction,
                      Communicator* own, CUstream stream) {
  const size_t bytes = count * ElementBytes(type);
  return Reduce(*own, from, bytes, to, bytes, type, reduction, stream);
}

int ncclAllGather(const void* from, void* to, size_t count, DataType type, Communicator* own,
                  CUstream stream) {
  return Exchange(*own, from, 0, to, count * ElementBytes(type), stream);
}

int ncclAlltoAll(const void* from, void* to, size_t count, DataType type, Communicator* own,
                 CUstream stream) {
  const size_t bytes = count * ElementBytes(type);
  return Exchange(*own, from, bytes, to, bytes, stream);
}

}  // extern "C"
