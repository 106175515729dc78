// The weights and sums that lie on a disk pass through a few buffers. Each read and each write has
// a thread of its own, which needs neither XLA nor Python.
#pragma once

#include <array>
#include <atomic>
#include <exception>
#include <functional>
#include <future>
#include <span>
#include <vector>

#include "direct/fence.h"
#include "direct/lane.h"

namespace jaxoffload::direct {

inline constexpr int64_t kBlock = 4096;  // Direct I/O takes whole blocks, at aligned addresses.
inline constexpr int kDiskBuffers = 6;   // In each direction, to keep a drive's queue full.

// The buffers of both directions, for rings of up to this size.
int64_t DiskBufferBytes(int64_t ring_bytes);
inline int64_t HandoverBytes(int64_t up_bytes) { return up_bytes / 2; }

// Reads the pieces that are not in RAM, in the lane's order and ahead of their upload. Once one
// cannot be read, `report` is told why, and it and the rest of the run's pieces come as zeros.
// A read's own thread calls `announce` when it is ready.
class ReadAhead {
 public:
  ReadAhead(const cuda::Device& device, Fence& fence, std::span<char> buffers,
            std::function<void(std::exception_ptr)> report, std::function<void()> announce);
  ReadAhead(const ReadAhead&) = delete;
  ~ReadAhead();

  void Begin(const Run& run, const std::vector<Piece>& pieces);  // Both must last until `Finish`.
  void Finish();

  // These three concern the next such piece.
  bool IsReady() const;
  void* Wait();                       // For its elements, which lie one after another.
  void Release(cuda::Stream stream);  // Its buffer is free when the stream gets here.

 private:
  void Start(size_t number);
  char* Read(size_t number);
  void Free();

  const cuda::Device& device_;
  Fence& fence_;
  const std::span<char> buffers_;
  const std::function<void(std::exception_ptr)> report_;
  const std::function<void()> announce_;
  std::array<std::atomic<bool>, kDiskBuffers> is_ready_{};
  std::atomic<bool> has_failed_ = false;
  std::array<cuda::Event, kDiskBuffers> uploaded_{};
  std::array<std::future<char*>, kDiskBuffers> reads_;
  const Run* run_ = nullptr;
  std::vector<Transfer> parts_;
  size_t next_ = 0;
};

// Bytes of an array, as sorted runs of whole blocks.
class Blocks {
 public:
  void Add(int64_t begin, int64_t end);  // In ascending order.
  const std::vector<std::pair<int64_t, int64_t>>& runs() const { return runs_; }

 private:
  std::vector<std::pair<int64_t, int64_t>> runs_;
};

// Lends a stretch of a sum at a time, and writes it back while the next is being added to.
class WriteBehind {
 public:
  explicit WriteBehind(std::span<char> buffers) : buffers_(buffers) {}

  int64_t capacity() const { return std::ssize(buffers_) / kDiskBuffers; }

  // A buffer for the bytes from `begin` to `end`, in which the `wanted` ones have been read.
  char* Borrow(const HostArray& sum, int64_t begin, int64_t end, const Blocks& wanted);
  void Return(Blocks changed);
  void Finish();  // Waits for all writes, even if it throws.

 private:
  struct Stretch {
    Spilled place{};
    int64_t begin = 0, end = 0;
    std::future<void> write{};
  };

  const std::span<char> buffers_;
  std::array<Stretch, kDiskBuffers> stretches_;
  size_t next_ = 0;
};

}  // namespace jaxoffload::direct
