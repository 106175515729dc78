// The driver's calls that copy and fill memory.
#include <algorithm>
#include <cstring>

#include "card/memory.h"
#include "card/meter.h"
#include "card/settings.h"
#include "card/stream.h"
#include "driver/call.h"

using namespace simulator;

namespace {

enum class Place { kHost, kDevice, kEither };

// The source or the target of a copy: `extent` bytes, in rows that start `pitch` apart.
class Side {
 public:
  Side(Address address, Place stated, size_t pitch, size_t width, size_t rows)
      : address_(address),
        pitch_(pitch),
        extent_((rows - 1) * pitch + width),
        is_on_device_(IsReserved(address)),
        is_pageable_(!is_on_device_ && !OverlapsPinned(address, extent_)) {
    if (stated == (is_on_device_ ? Place::kHost : Place::kDevice) && !Find(address)) {
      Refuse(CUDA_ERROR_INVALID_VALUE, "a copy that takes pageable memory for the card's");
    }
    if (is_pageable_) return;
    const std::optional<Range> range = Find(address);
    if (range && range->Holds(address, extent_)) return;
    Refuse(CUDA_ERROR_INVALID_VALUE, is_on_device_ ? "a copy that runs past its allocation"
                                                   : "a copy across the border of a pinned range");
  }

  // When the copy runs, its memory must still be allocated or pinned.
  char* Begin() const {
    return is_pageable_ ? reinterpret_cast<char*>(address_) : Bytes(address_, extent_);
  }

  size_t pitch() const { return pitch_; }
  bool is_on_device() const { return is_on_device_; }
  bool is_pageable() const { return is_pageable_; }

 private:
  Address address_;
  size_t pitch_, extent_;
  bool is_on_device_, is_pageable_;
};

void CountCopy(const Side& to, const Side& from, size_t bytes) {
  if (to.is_on_device() == from.is_on_device()) return Count(Counter::bytes_within, bytes);
  Count(to.is_on_device() ? Counter::bytes_up : Counter::bytes_down, bytes);
  LogCopy(to.is_on_device() ? 'u' : 'd');
}

void Copy(const Side& to, const Side& from, size_t width, size_t rows, CUstream stream) {
  const CUcontext context = CurrentContext();
  if (!IsDefault(stream) && stream->context != context) {
    Refuse(CUDA_ERROR_INVALID_HANDLE, "a copy on the stream of another context");
  }
  const bool is_pageable = to.is_pageable() || from.is_pageable();
  if (is_pageable && !settings().allows_pageable) {
    Refuse(CUDA_ERROR_INVALID_VALUE, "a copy through pageable memory");
  }
  CountCopy(to, from, width * rows);
  if (is_pageable) Count(Counter::bytes_pageable, width * rows);

  const bool is_timed = settings().time_percent;  // A real copy would add its own time.
  const bool is_skipped = (to.is_on_device() || is_timed) && Skips(width * rows);
  const double rate = to.is_on_device() == from.is_on_device() ? kMemoryRate / 2 : kLinkRate;
  Count(Counter::copies_under_way);
  Enqueue(stream, [=] {
    Spend(width * rows / rate);
    char* const target = to.Begin();
    const char* const source = from.Begin();
    for (size_t row = 0; row < rows && !is_skipped; ++row) {
      std::memmove(target + row * to.pitch(), source + row * from.pitch(), width);
    }
    Count(Counter::copies_under_way, -1);
  });
  if (is_pageable) EndOf(stream).Wait();  // The worst that the driver may do.
}

CUresult CopyRun(Address to, Place to_place, Address from, Place from_place, size_t bytes,
                 CUstream stream) {
  return Call([&] {
    if (!bytes) return;
    const Side target(to, to_place, bytes, bytes, 1), source(from, from_place, bytes, bytes, 1);
    Copy(target, source, bytes, 1, stream);
  });
}

template <typename Element>
CUresult Fill(Address address, Element value, size_t count, CUstream stream) {
  return Call([&] {
    const size_t bytes = count * sizeof(Element);
    if (!bytes) return;
    const Side checked(address, Place::kEither, bytes, bytes, 1);
    if (Skips(bytes)) return;
    Enqueue(stream,
            [=] { std::fill_n(reinterpret_cast<Element*>(Bytes(address, bytes)), count, value); });
  });
}

}  // namespace

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return CopyRun(to, Place::kEither, from, Place::kEither, bytes, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return CopyRun(to, Place::kDevice, from, Place::kDevice, bytes, stream);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t bytes,
                           CUstream stream) {
  return cuMemcpyDtoDAsync(to, from, bytes, stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return CopyRun(to, Place::kDevice, AddressOf(from), Place::kHost, bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return CopyRun(AddressOf(to), Place::kHost, from, Place::kDevice, bytes, stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return cuMemcpyHtoDAsync(to, from, bytes, nullptr);
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return cuMemcpyDtoHAsync(to, from, bytes, nullptr);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* copy, CUstream stream) {
  return Call([&] {
    const size_t width = copy->WidthInBytes, rows = copy->Height;
    if (!width || !rows) return;
    const auto side = [&](CUmemorytype type, const void* host, CUdeviceptr device, size_t x,
                          size_t y, size_t pitch) {
      if (pitch < width || pitch > INT32_MAX) Refuse(CUDA_ERROR_INVALID_VALUE, "a copy's pitch");
      const bool is_host = type == CU_MEMORYTYPE_HOST;
      const Address begin = (is_host ? AddressOf(host) : device) + y * pitch + x;
      return Side(begin, is_host ? Place::kHost : Place::kDevice, pitch, width, rows);
    };
    const Side to = side(copy->dstMemoryType, copy->dstHost, copy->dstDevice, copy->dstXInBytes,
                         copy->dstY, copy->dstPitch);
    const Side from = side(copy->srcMemoryType, copy->srcHost, copy->srcDevice, copy->srcXInBytes,
                           copy->srcY, copy->srcPitch);
    Copy(to, from, width, rows, stream);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t count, CUstream stream) {
  return Fill(address, value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned value, size_t count, CUstream stream) {
  return Fill(address, value, count, stream);
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned) {
  return Fill(address, value, 1, stream);
}
