// Carries one device's weights up and its gradients down, on behalf of a compiled program.
//
// XLA may reuse a buffer as soon as the call that names it has run on XLA's stream. So that stream
// only copies between XLA's buffer and a ring of ours, and the slow copy has a stream of its own:
//
//   fetch   weights --our stream--> ring --XLA's stream--> the call's result
//   send    the call's operand --XLA's stream--> ring --our stream--> host ring --a thread--> sum
//
// Activations are sent and fetched likewise, to and from memory of their own. Weights and sums that
// lie on a disk pass through the buffers of disk.h. A thread of ours uploads what has been read, so
// the disk goes on until the ring is full, whatever XLA's thread is doing.
//
// XLA makes the calls ahead of the device, so they cannot read a layer's index. Instead they come
// in a known order, which also tells what to prefetch. A call blocks while the fence is closed, the
// ring is full or a read is under way; none of those needs XLA to clear. It also blocks in a copy
// from or to memory that is not pinned. That ends too, as our streams follow only events that have
// been recorded already, and so never wait for a later call.
//
// If the disk or the update fails, the calls go on, and only `Finish` throws. A device that left
// the program early would leave the others of its mesh waiting in their next collective.
#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <optional>
#include <span>
#include <thread>

#include "direct/disk.h"
#include "direct/fence.h"
#include "direct/lane.h"
#include "direct/sum.h"

namespace jaxoffload::direct {

// All methods throw std::exception if they fail. It must not be destroyed in a forked child.
class Link {
 public:
  // `host_ring` mirrors the device's ring for gradients. The thread that adds them
  // runs on the caller's cores. Arrays on a disk need `disk_buffers`, of `DiskBufferBytes`.
  Link(const cuda::Device& device, int64_t up_bytes, std::span<char> host_ring,
       std::span<char> disk_buffers = {});
  ~Link();

  void Begin(Run run);

  // The program's calls. `buffer` is in device memory.
  void Fetch(cuda::Stream stream, int site, void* buffer, int64_t bytes);
  void Send(cuda::Stream stream, int site, const void* buffer, int64_t bytes);

  // Ends the run, and returns the sums' squared norms. Even if it throws, as it does for a run that
  // was cut short, nothing touches the run's arrays afterwards.
  std::vector<double> Finish();

  bool has_written();  // To the sums, since the last `Begin`.
  Fence& fence() { return fence_; }
  const cuda::Device& device() const { return device_; }

 private:
  template <typename Body>
  void Call(cuda::Stream stream, int site, bool is_fetch, int64_t bytes, Body body);
  int64_t ElementBytes(const Transfer& transfer) const;
  void Schedule();
  bool CanUpload();
  void Upload();
  void AnnounceRead();
  void UploadReads();
  void Download(cuda::Stream stream, cuda::Address source);
  void Receive();
  void PassFence(const Transfer& part);
  bool HasFailed();
  void Fail(std::exception_ptr error);   // No further gradient reaches its sum.
  void Break(std::exception_ptr error);  // And no further call succeeds.

  const cuda::Device device_;
  const std::span<char> host_ring_;
  Lane up_, down_;
  Fence fence_;
  WriteBehind writes_;  // The receiver's, while it has pieces.

  std::mutex calling_;  // Held throughout each call, `Begin` and `Finish`. It guards this group.
  bool is_running_ = false;
  Run run_;
  std::optional<Sum> sum_;
  std::vector<int64_t> sent_before_;  // For each piece that goes up, the pieces that it awaits.
  size_t calls_ = 0;
  bool has_written_ = false;

  std::mutex
      uploading_;  // Guards this group, which the uploader shares. It comes after `calling_`.
  bool may_upload_ = false;
  ReadAhead reads_;
  int64_t uploaded_ = 0, fetched_ = 0;  // Pieces that have been queued into the ring, and out.

  std::mutex mutex_;  // Guards this group, which all the threads share. It comes last.
  std::condition_variable changed_, has_work_;
  int64_t sent_ = 0, received_ = 0;
  std::exception_ptr failure_;  // The run's first.
  bool is_broken_ = false, is_stopping_ = false, has_read_ = false;

  std::thread receiver_, uploader_;
};

}  // namespace jaxoffload::direct
