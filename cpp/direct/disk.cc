#include "direct/disk.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <system_error>

namespace jaxoffload::direct {
namespace {

using cuda::Driver;

// Rows that lie closer than this are read together, a span at a time, with what is between them.
constexpr int64_t kShortPitch = 4 * kBlock, kSpanBytes = 1 << 20;
constexpr int64_t kReadBytes = 2 << 20;  // Of an extent at a time.

int64_t Floor(int64_t bytes) { return bytes / kBlock * kBlock; }
int64_t Ceil(int64_t bytes) { return Floor(bytes + kBlock - 1); }

enum class Io { kRead, kWrite };

// Moves the array's bytes from `begin` to `end`, which are whole blocks.
void Move(Io io, const Spilled& place, char* blocks, int64_t begin, int64_t end) {
  const auto fail = [&](int error) {
    throw std::system_error(
        error, std::generic_category(),
        io == Io::kRead ? "cannot read from state_dir" : "cannot write the gradients to state_dir");
  };
  const int64_t offset = place.offset + begin, bytes = end - begin;
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = io == Io::kRead
                              ? pread(place.file, blocks + done, bytes - done, offset + done)
                              : pwrite(place.file, blocks + done, bytes - done, offset + done);
    if (count == 0) fail(EIO);  // The file has been cut short.
    if (count < 0 && errno != EINTR) fail(errno);
    done += std::max<ssize_t>(count, 0);
  }
  if (bytes <= 0 || fcntl(place.file, F_GETFL) & O_DIRECT) return;
  if (io == Io::kWrite && fdatasync(place.file)) fail(errno);
  posix_fadvise(place.file, offset, bytes, POSIX_FADV_DONTNEED);
}

using Scratch = std::unique_ptr<char, decltype(&std::free)>;

Scratch NewScratch(int64_t bytes) {
  Scratch blocks(static_cast<char*>(std::aligned_alloc(kBlock, Ceil(bytes) + 2 * kBlock)),
                 std::free);
  if (!blocks) throw std::bad_alloc();
  return blocks;
}

// Reads the whole blocks around these bytes, as far as the file has them.
void ReadUnaligned(int file, int64_t offset, int64_t size, char* blocks, char* destination) {
  const int64_t origin = Floor(offset), needed = offset + size - origin;
  for (int64_t done = 0; done < needed;) {
    const ssize_t count = pread(file, blocks + done, Ceil(needed) - done, origin + done);
    if (count == 0 || (count < 0 && errno != EINTR)) {
      throw std::system_error(count ? errno : EIO, std::generic_category(),
                              "cannot read the model's files");
    }
    done += std::max<ssize_t>(count, 0);
  }
  std::memcpy(destination, blocks + (offset - origin), size);
  if (fcntl(file, F_GETFL) & O_DIRECT) return;
  posix_fadvise(file, origin, Ceil(needed), POSIX_FADV_DONTNEED);
}

void ReadExtents(std::span<const Extent> extents, int64_t begin, int64_t end, char* destination) {
  const Scratch blocks = NewScratch(std::min(end - begin, kReadBytes));
  const auto is_before = [&](const Extent& x) { return x.begin + x.size <= begin; };
  auto extent = std::ranges::partition_point(extents, is_before);
  for (int64_t at = begin, size = 0; at < end; at += size) {
    if (extent == extents.end() || at < extent->begin) {
      size = std::min(end, extent == extents.end() ? end : extent->begin) - at;
      std::memset(destination + (at - begin), 0, size);
      continue;
    }
    const int64_t left = extent->begin + extent->size - at;
    size = std::min({end - at, left, kReadBytes});
    ReadUnaligned(extent->file, extent->offset + (at - extent->begin), size, blocks.get(),
                  destination + (at - begin));
    if (size == left) ++extent;
  }
}

// Brings bytes into the buffer, from RAM and from the disk. Returns where the first lies.
char* Load(const HostArray& weights, int64_t begin, int64_t end, char* buffer) {
  const int64_t origin = Floor(begin), border = weights.in_ram() * SizeOf(weights.array.dtype);
  if (begin < border) {
    std::memcpy(buffer + (begin - origin), static_cast<char*>(weights.array.data) + begin,
                std::min(end, border) - begin);
  }
  const int64_t from = std::max(origin, border);
  if (end > border && weights.spilled.extents.empty()) {
    Move(Io::kRead, weights.spilled, buffer + (from - origin), from, Ceil(end));
  } else if (end > border) {
    ReadExtents(weights.spilled.extents, from, end, buffer + (from - origin));
  }
  return buffer + (begin - origin);
}

char* Gather(const HostArray& weights, const Region& region, char* buffer) {
  const int64_t size = SizeOf(weights.array.dtype), first = region.first * size;
  const int64_t width = region.width * size, pitch = region.pitch * size;
  if (region.rows == 1 || width == pitch) return Load(weights, first, region.end() * size, buffer);

  const Scratch span = NewScratch(std::max(width, kSpanBytes));
  const int64_t most = pitch < kShortPitch ? kSpanBytes / pitch : 1;
  for (int64_t row = 0; row < region.rows; row += most) {
    const int64_t rows = std::min(most, region.rows - row), begin = first + row * pitch;
    const char* const from = Load(weights, begin, begin + (rows - 1) * pitch + width, span.get());
    for (int64_t i = 0; i < rows; ++i) {
      std::memcpy(buffer + (row + i) * width, from + i * pitch, width);
    }
  }
  return buffer;
}

}  // namespace

int64_t DiskBufferBytes(int64_t ring_bytes) {
  // A piece may begin and end inside a chunk of a sum.
  const int64_t chunk = kChunkElements * sizeof(float);
  return 2 * kDiskBuffers * (Ceil(Lane::LargestPiece(ring_bytes)) + chunk);
}

ReadAhead::ReadAhead(const cuda::Device& device, Fence& fence, std::span<char> buffers,
                     std::function<void(std::exception_ptr)> report, std::function<void()> announce)
    : device_(device),
      fence_(fence),
      buffers_(buffers),
      report_(std::move(report)),
      announce_(std::move(announce)) {
  const cuda::ContextScope scope(device_);
  try {
    for (cuda::Event& event : uploaded_) {
      device_.call(&Driver::create_event, &event, cuda::kBlockingEvent | cuda::kUntimedEvent);
    }
  } catch (...) {
    Free();
    throw;
  }
}

ReadAhead::~ReadAhead() {
  Finish();
  const cuda::ContextScope scope(device_);
  Free();
}

void ReadAhead::Free() {
  for (const cuda::Event event : uploaded_) {
    if (event) device_.call.destroy_event.function(event);
  }
}

void ReadAhead::Begin(const Run& run, const std::vector<Piece>& pieces) {
  run_ = &run;
  next_ = 0;
  has_failed_ = false;
  parts_.clear();
  for (const Piece& piece : pieces) {
    if (run.IsSpilled(piece.transfer)) parts_.push_back(piece.transfer);
  }
  for (size_t number = 0; number < kDiskBuffers; ++number) Start(number);
}

void ReadAhead::Finish() { reads_ = {}; }  // The future of a `std::async` waits as it ends.

bool ReadAhead::IsReady() const { return is_ready_[next_ % kDiskBuffers]; }

void* ReadAhead::Wait() { return reads_[next_ % kDiskBuffers].get(); }

void ReadAhead::Release(cuda::Stream stream) {
  device_.call(&Driver::record_event, uploaded_[next_ % kDiskBuffers], stream);
  Start(next_++ + kDiskBuffers);
}

void ReadAhead::Start(size_t number) {
  const size_t buffer = number % kDiskBuffers;
  is_ready_[buffer] = false;
  if (number >= parts_.size()) return;
  reads_[buffer] = std::async(std::launch::async, [this, number, buffer] {
    char* const elements = Read(number);
    is_ready_[buffer] = true;
    announce_();
    return elements;
  });
}

char* ReadAhead::Read(size_t number) {
  const size_t buffer = number % kDiskBuffers;
  if (number >= kDiskBuffers) {
    const cuda::ContextScope scope(device_);
    device_.call(&Driver::wait_for_event, uploaded_[buffer]);
  }
  const Transfer& part = parts_[number];
  const HostArray& weights = run_->weights[part.leaf];
  char* const memory = &buffers_[buffers_.size() / kDiskBuffers * buffer];
  const int64_t size = SizeOf(weights.array.dtype);
  const std::span<char> bytes(memory, part.region.size() * size);
  try {
    fence_.Wait(part.leaf, part.region);
    const bool is_one_run = part.region.rows == 1;
    if (is_one_run && fence_.handover().Take(part.leaf, part.region.first * size, bytes)) {
      return memory;
    }
    if (!has_failed_) return Gather(weights, part.region, memory);
  } catch (...) {
    report_(std::current_exception());
    has_failed_ = true;
  }
  std::ranges::fill(bytes, 0);
  return memory;
}

void Blocks::Add(int64_t begin, int64_t end) {
  if (runs_.empty() || runs_.back().second < Floor(begin)) runs_.emplace_back(Floor(begin), 0);
  runs_.back().second = Ceil(end);
}

char* WriteBehind::Borrow(const HostArray& sum, int64_t begin, int64_t end, const Blocks& wanted) {
  Stretch& own = stretches_[next_];
  for (Stretch& other : stretches_) {
    const bool overlaps = other.place.offset + other.begin < sum.spilled.offset + end &&
                          sum.spilled.offset + begin < other.place.offset + other.end;
    if (other.write.valid() && (overlaps || &other == &own)) other.write.get();
  }
  own = {sum.spilled, begin, end};
  char* const buffer = &buffers_[next_ * capacity()];
  for (const auto& [from, to] : wanted.runs()) {
    Move(Io::kRead, own.place, buffer + (from - begin), from, to);
  }
  return buffer;
}

void WriteBehind::Return(Blocks changed) {
  Stretch& own = stretches_[next_];
  char* const buffer = &buffers_[next_ * capacity()];
  own.write = std::async(std::launch::async, [&own, buffer, changed = std::move(changed)] {
    for (const auto& [from, to] : changed.runs()) {
      Move(Io::kWrite, own.place, buffer + (from - own.begin), from, to);
    }
  });
  next_ = (next_ + 1) % kDiskBuffers;
}

void WriteBehind::Finish() {
  std::vector<std::future<void>> writes;
  for (Stretch& stretch : stretches_) {
    if (stretch.write.valid()) writes.push_back(std::move(stretch.write));
  }
  for (std::future<void>& write : writes) write.get();
}

}  // namespace jaxoffload::direct
