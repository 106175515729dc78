#include "direct/link.h"

#include <pthread.h>

#include <map>
#include <stdexcept>

namespace jaxoffload::direct {
namespace {

using cuda::Driver;

void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void RequireWithin(const Transfer& transfer, const Run& run) {
  const std::vector<HostArray>& arrays = transfer.term == kFetch ? run.weights : run.gradients.sums;
  const bool is_leaf = 0 <= transfer.leaf && transfer.leaf < std::ssize(arrays);
  const int64_t size = is_leaf                         ? arrays[transfer.leaf].size
                       : transfer.leaf == kActivations ? std::ssize(run.activations)
                                                       : 0;
  const Region& region = transfer.region;
  Require(region.first >= 0 && region.rows > 0 && region.width > 0 &&
              region.pitch >= region.width && region.end() <= size,
          "a transfer lies outside its array");
}

std::span<char> Half(std::span<char> buffers, int which, int64_t ring_bytes) {
  Require(buffers.empty() || (std::ssize(buffers) == DiskBufferBytes(ring_bytes) &&
                              cuda::AddressOf(buffers.data()) % kBlock == 0),
          "the disk's buffers do not suit the rings");
  return buffers.subspan(which * buffers.size() / 2, buffers.size() / 2);
}

}  // namespace

Link::Link(const cuda::Device& device, int64_t up_bytes, std::span<char> host_ring,
           std::span<char> disk_buffers)
    : device_(device),
      host_ring_(host_ring),
      up_(device_, up_bytes),
      down_(device_, std::ssize(host_ring)),
      fence_(disk_buffers.empty() ? 0 : HandoverBytes(up_bytes)),
      writes_(Half(disk_buffers, 0, std::max(up_bytes, std::ssize(host_ring)))),
      reads_(
          device_, fence_, Half(disk_buffers, 1, std::max(up_bytes, std::ssize(host_ring))),
          [this](std::exception_ptr error) { Fail(error); }, [this] { AnnounceRead(); }),
      receiver_(&Link::Receive, this),
      uploader_(&Link::UploadReads, this) {}

Link::~Link() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  changed_.notify_all();
  has_work_.notify_all();
  receiver_.join();
  uploader_.join();
  reads_.Finish();  // They announce themselves through members that end before them.
}

void Link::Begin(Run run) {
  const std::lock_guard calling(calling_);
  Require(!is_running_, "the last run has not finished");
  const std::lock_guard uploading(uploading_);
  run_ = std::move(run);
  has_written_ = false;
  Schedule();
  sum_.emplace(run_, writes_);
  {
    const std::lock_guard lock(mutex_);
    calls_ = uploaded_ = fetched_ = sent_ = received_ = 0;
    failure_ = nullptr;
    is_broken_ = false;
  }
  try {
    reads_.Begin(run_, up_.pieces());
  } catch (...) {
    reads_.Finish();
    throw;
  }
  is_running_ = may_upload_ = true;
}

void Link::Schedule() {
  up_.Clear();
  down_.Clear();
  sent_before_.clear();
  std::map<int64_t, int64_t> sent;  // For each activation, the pieces up to its last.
  for (const Transfer& transfer : run_.transfers) {
    const bool is_fetch = transfer.term == kFetch, is_activation = transfer.leaf == kActivations;
    if (!is_fetch && !is_activation && run_.gradients.sums.empty()) continue;
    RequireWithin(transfer, run_);
    if (run_.IsSpilled(transfer)) {
      const HostArray& array = (is_fetch ? run_.weights : run_.gradients.sums)[transfer.leaf];
      Require(writes_.capacity() && array.in_ram() % kChunkElements == 0,
              "an array on the disk needs buffers, and whole chunks in RAM");
    }
    (is_fetch ? up_ : down_).Append(transfer, ElementBytes(transfer));
    if (is_activation && !is_fetch) sent[transfer.region.first] = std::ssize(down_.pieces());
    Require(!is_activation || sent.contains(transfer.region.first),
            "an activation is fetched before it is sent");
    sent_before_.resize(up_.pieces().size(), is_activation ? sent[transfer.region.first] : 0);
  }
}

template <typename Body>
void Link::Call(cuda::Stream stream, int site, bool is_fetch, int64_t bytes, Body body) {
  const std::lock_guard calling(calling_);
  Require(is_running_, "no run has begun");
  const cuda::ContextScope scope(device_);
  try {
    if (const std::lock_guard lock(mutex_); is_broken_) std::rethrow_exception(failure_);
    Require(calls_ < run_.transfers.size(), "the program makes more transfers than were traced");
    const Transfer& next = run_.transfers[calls_];
    Require(next.site == site && (next.term == kFetch) == is_fetch &&
                next.region.size() * ElementBytes(next) == bytes,
            "the program's transfers are not in the order in which they were traced");
    body();
    ++calls_;
  } catch (...) {
    Break(std::current_exception());
    device_.call.wait_for_stream.function(stream);  // It may hold a copy that no event follows.
    throw;
  }
}

void Link::Fetch(cuda::Stream stream, int site, void* buffer, int64_t bytes) {
  Call(stream, site, true, bytes, [&] {
    const std::lock_guard uploading(uploading_);
    if (const std::lock_guard lock(mutex_); is_broken_) std::rethrow_exception(failure_);
    for (int64_t done = 0; done < bytes;) {
      const Piece& piece = up_.pieces()[fetched_];
      if (uploaded_ == fetched_) Upload();
      device_.call(&Driver::follow_event, stream, up_.entered(fetched_), 0);
      device_.call(&Driver::copy_on_device, cuda::AddressOf(buffer) + done, up_.place(fetched_),
                   piece.bytes(), stream);
      device_.call(&Driver::record_event, up_.left(fetched_), stream);
      ++fetched_;
      done += piece.bytes();
      while (CanUpload()) Upload();
    }
  });
}

void Link::Send(cuda::Stream stream, int site, const void* buffer, int64_t bytes) {
  Call(stream, site, false, bytes, [&] {
    const bool is_gradient = run_.transfers[calls_].leaf != kActivations;
    if (is_gradient && run_.gradients.sums.empty()) return;
    for (int64_t done = 0; done < bytes;) {
      const Piece& piece = down_.pieces()[sent_];
      if (is_gradient) PassFence(piece.transfer);  // The update reads the last sum.
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return received_ >= piece.needs; });
      if (is_broken_) std::rethrow_exception(failure_);
      lock.unlock();
      Download(stream, cuda::AddressOf(buffer) + done);
      done += piece.bytes();
      lock.lock();
      ++sent_;
      changed_.notify_all();
    }
    const std::lock_guard uploading(uploading_);
    while (CanUpload()) Upload();  // This activation may be what comes next.
  });
}

std::vector<double> Link::Finish() {
  const std::lock_guard calling(calling_);
  Require(is_running_, "no run has begun");
  const std::lock_guard uploading(uploading_);
  is_running_ = may_upload_ = false;
  const cuda::ContextScope scope(device_);
  const auto settle = [&](auto wait) {
    try {
      wait();
    } catch (...) {
      Fail(std::current_exception());
    }
  };
  reads_.Finish();
  if (fetched_) settle([&] { device_.call(&Driver::wait_for_event, up_.left(fetched_ - 1)); });
  settle([&] { device_.call(&Driver::wait_for_stream, up_.stream()); });
  settle([&] { device_.call(&Driver::wait_for_stream, down_.stream()); });

  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return received_ == sent_; });
  lock.unlock();
  settle([&] { writes_.Finish(); });
  if (failure_) std::rethrow_exception(failure_);
  if (calls_ < run_.transfers.size()) throw std::runtime_error("the program ended early");
  return sum_->SquaredNorms();
}

bool Link::has_written() {
  const std::lock_guard calling(calling_);
  return has_written_;
}

int64_t Link::ElementBytes(const Transfer& transfer) const {
  if (transfer.leaf == kActivations) return 1;
  const bool is_fetch = transfer.term == kFetch;
  return SizeOf(is_fetch ? run_.weights[transfer.leaf].array.dtype : run_.gradients.dtype);
}

// Whether the next piece can go up without blocking.
bool Link::CanUpload() {
  if (uploaded_ == std::ssize(up_.pieces())) return false;
  const auto& [part, element_bytes, offset, needs] = up_.pieces()[uploaded_];
  if (needs > fetched_) return false;
  std::unique_lock lock(mutex_);
  if (is_broken_) return false;
  if (part.leaf == kActivations) return sent_before_[uploaded_] <= sent_;
  lock.unlock();
  return run_.IsSpilled(part) ? reads_.IsReady() : fence_.Admits(part.leaf, part.region);
}

void Link::Upload() try {
  const auto& [part, element_bytes, offset, needs] = up_.pieces()[uploaded_];
  const Region& region = part.region;
  if (needs) device_.call(&Driver::follow_event, up_.stream(), up_.left(needs - 1), 0);
  if (part.leaf == kActivations) {
    const int64_t last = sent_before_[uploaded_] - 1;
    std::unique_lock lock(mutex_);
    const bool has_arrived = received_ > last;  // Then its event may stand for a later piece.
    if (!has_arrived) device_.call(&Driver::follow_event, up_.stream(), down_.left(last), 0);
    lock.unlock();
    up_.Copy(Direction::kUp, uploaded_, &run_.activations[region.first], region.pitch);
  } else if (run_.IsSpilled(part)) {
    up_.Copy(Direction::kUp, uploaded_, reads_.Wait(), region.width);
    reads_.Release(up_.stream());
  } else {
    PassFence(part);
    const Array weights = run_.weights[part.leaf].array;
    up_.Copy(Direction::kUp, uploaded_, weights.From(region.first).data, region.pitch);
  }
  device_.call(&Driver::record_event, up_.entered(uploaded_), up_.stream());
  ++uploaded_;
} catch (...) {
  Break(std::current_exception());  // Before another thread can try the same piece again.
  throw;
}

void Link::AnnounceRead() {
  const std::lock_guard lock(mutex_);
  has_read_ = true;
  has_work_.notify_one();
}

void Link::UploadReads() {
  while (true) {
    std::unique_lock lock(mutex_);
    has_work_.wait(lock, [&] { return is_stopping_ || has_read_; });
    if (is_stopping_) return;
    has_read_ = false;
    lock.unlock();
    const std::lock_guard uploading(uploading_);
    if (!may_upload_) continue;
    try {
      const cuda::ContextScope scope(device_);
      while (CanUpload()) Upload();
    } catch (...) {
      Break(std::current_exception());
    }
  }
}

void Link::Download(cuda::Stream stream, cuda::Address source) {
  const Piece& piece = down_.pieces()[sent_];
  const Region& region = piece.transfer.region;
  device_.call(&Driver::copy_on_device, down_.place(sent_), source, piece.bytes(), stream);
  device_.call(&Driver::record_event, down_.entered(sent_), stream);
  device_.call(&Driver::follow_event, down_.stream(), down_.entered(sent_), 0);
  const bool is_added = piece.transfer.leaf != kActivations && !HasFailed();
  has_written_ |= is_added;
  if (piece.transfer.leaf == kActivations) {
    down_.Copy(Direction::kDown, sent_, &run_.activations[region.first], region.pitch);
  } else if (is_added && sum_->CopiesInPlace(piece.transfer)) {
    const Array sum = run_.gradients.sums[piece.transfer.leaf].array;
    down_.Copy(Direction::kDown, sent_, sum.From(region.first).data, region.pitch);
  } else {
    down_.Copy(Direction::kDown, sent_, &host_ring_[piece.offset], region.width);
  }
  device_.call(&Driver::record_event, down_.left(sent_), down_.stream());
}

void Link::Receive() {
#ifdef __linux__
  pthread_setname_np(pthread_self(), "jaxoffload-sum");
#endif
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return is_stopping_ || received_ < sent_; });
    if (is_stopping_) return;
    lock.unlock();
    const Piece& piece = down_.pieces()[received_];
    try {
      const cuda::ContextScope scope(device_);
      device_.call(&Driver::wait_for_event, down_.left(received_));
    } catch (...) {
      Break(std::current_exception());
    }
    try {
      const bool is_added = piece.transfer.leaf != kActivations && !HasFailed();
      if (is_added) sum_->Add(piece.transfer, &host_ring_[piece.offset]);
    } catch (...) {
      Fail(std::current_exception());
    }
    lock.lock();
    ++received_;
    changed_.notify_all();
  }
}

void Link::PassFence(const Transfer& part) try {
  fence_.Wait(part.leaf, part.region);
} catch (...) {
  Fail(std::current_exception());
}

bool Link::HasFailed() {
  const std::lock_guard lock(mutex_);
  return failure_ != nullptr;
}

void Link::Break(std::exception_ptr error) {
  Fail(error);
  const std::lock_guard lock(mutex_);
  is_broken_ = true;
}

void Link::Fail(std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = error;
}

}  // namespace jaxoffload::direct
