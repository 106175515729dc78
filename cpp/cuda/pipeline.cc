#include "cuda/pipeline.h"

#include <algorithm>
#include <array>

namespace jaxoffload::cuda {
namespace {

constexpr int kSlots = 3;  // Coming down, in the kernel, going up.
constexpr int kArrays = 2 + kMaxMoments;
constexpr int kGrads = 0, kOut = 1;

// A leaf is cut into at least this many tiles, so that its copies overlap too, but not into tiles
// smaller than that fraction of the largest, where the calls would cost more than they hide.
constexpr int64_t kTilesWanted = 4, kSmallestFraction = 16;

std::array<Array*, kArrays> ArraysOf(Leaf& leaf) {
  std::array<Array*, kArrays> arrays{&leaf.grads, &leaf.out};
  for (int i = 0; i < kMaxMoments; ++i) arrays[2 + i] = &leaf.moments[i];
  return arrays;
}

}  // namespace

// One GPU's resources. They are never released: freeing pinned memory waits for the whole device,
// and at exit the driver may be gone.
struct Pipeline::Workspace {
  std::mutex mutex;
  void* pinned = nullptr;
  Stream up = nullptr;  // Copies down go on the caller's stream.
  Event arrived[kSlots]{}, left[kSlots]{};
};

// One call's hold on a GPU.
class Pipeline::Session {
 public:
  Session(Pipeline& pipeline, Stream stream)
      : call_(pipeline.driver_),
        capacity_(pipeline.tile_elements_),
        down_(stream),
        context_(ContextOf(stream)),
        space_(pipeline.WorkspaceOf(context_)),
        lock_(space_.mutex) {
    call_(&Driver::push_context, context_);
  }

  // On failure, the first error is the one to report; these calls only make it safe to go on.
  ~Session() {
    if (finished_) return;
    call_.wait_for_stream.function(down_);
    if (space_.up) call_.wait_for_stream.function(space_.up);
    call_.pop_context.function(&context_);
  }

  void Begin() {
    if (!space_.pinned) {
      call_(&Driver::allocate_pinned, &space_.pinned, kSlots * kArrays * capacity_ * 4, 0);
    }
    if (!space_.up) call_(&Driver::create_stream, &space_.up, kNonBlockingStream);
    for (int slot = 0; slot < kSlots; ++slot) {
      for (Event* event : {&space_.arrived[slot], &space_.left[slot]}) {
        if (!*event) call_(&Driver::create_event, event, kBlockingEvent | kUntimedEvent);
      }
    }
    // Host operands too may still be being written by a copy on this stream.
    call_(&Driver::wait_for_stream, down_);
  }

  void Finish() {
    call_(&Driver::wait_for_stream, space_.up);
    finished_ = true;
    call_(&Driver::pop_context, &context_);
  }

  bool IsOnDevice(const void* pointer) const {
    // Unlike its singular namesake, this call takes pageable memory, and leaves the type zero.
    unsigned attribute = kMemoryTypeAttribute, type = 0;
    void* result = &type;
    if (pointer) call_(&Driver::describe_pointer, 1, &attribute, &result, AddressOf(pointer));
    return type == kDeviceMemory;
  }

  void Read(const float* values, std::span<float> into) {
    const bool is_on_device = IsOnDevice(values);
    for (int64_t begin = 0; begin < std::ssize(into); begin += capacity_) {
      const int64_t count = std::min(capacity_, std::ssize(into) - begin);
      if (is_on_device) {
        call_(&Driver::copy_to_host, Buffer(0, 0), AddressOf(values + begin), 4 * count, down_);
        call_(&Driver::wait_for_stream, down_);
      }
      std::copy_n(is_on_device ? Buffer(0, 0) : values + begin, count, &into[begin]);
    }
  }

  void Update(const Step& step, Leaf leaf) {
    for (int i = 0; i < kArrays; ++i) on_device_[i] = IsOnDevice(ArraysOf(leaf)[i]->data);
    const int64_t smallest = std::max<int64_t>(capacity_ / kSmallestFraction, 1);
    const int64_t length = std::clamp(leaf.size / kTilesWanted / 64 * 64, smallest, capacity_);
    const int64_t tiles = (leaf.size + length - 1) / length;
    const auto tile = [&](int64_t t) {
      return leaf.Slice(t * length, std::min(length, leaf.size - t * length));
    };

    if (tiles > 0) Download(tile(0), 0);
    for (int64_t t = 0; t < tiles; ++t) {
      if (t + 1 < tiles) Download(tile(t + 1), (t + 1) % kSlots);
      Compute(step, tile(t), t % kSlots);
      Upload(tile(t), t % kSlots);
    }
  }

 private:
  Context ContextOf(Stream stream) const {
    Context context = nullptr;
    call_(&Driver::stream_context, stream, &context);
    return context;
  }

  float* Buffer(int slot, int array) const {
    return static_cast<float*>(space_.pinned) + (slot * kArrays + array) * capacity_;
  }

  void Download(Leaf tile, int slot) {
    call_(&Driver::wait_for_event, space_.left[slot]);  // The slot's last tile is going up from it.
    for (int i = 0; i < kArrays; ++i) {
      if (!on_device_[i] || i == kOut) continue;
      const Array array = *ArraysOf(tile)[i];
      call_(&Driver::copy_to_host, Buffer(slot, i), AddressOf(array.data),
            tile.size * SizeOf(array.dtype), down_);
    }
    call_(&Driver::record_event, space_.arrived[slot], down_);
  }

  void Compute(const Step& step, Leaf tile, int slot) {
    for (int i = 0; i < kArrays; ++i) {
      if (on_device_[i]) ArraysOf(tile)[i]->data = Buffer(slot, i);
    }
    call_(&Driver::wait_for_event, space_.arrived[slot]);
    jaxoffload::Update(step, {&tile, 1});
  }

  void Upload(Leaf tile, int slot) {
    for (int i = 0; i < kArrays; ++i) {
      if (!on_device_[i] || i == kGrads) continue;
      const Array array = *ArraysOf(tile)[i];
      call_(&Driver::copy_to_device, AddressOf(array.data), Buffer(slot, i),
            tile.size * SizeOf(array.dtype), space_.up);
    }
    call_(&Driver::record_event, space_.left[slot], space_.up);
  }

  const Driver& call_;
  const int64_t capacity_;
  const Stream down_;
  Context context_;
  Workspace& space_;
  const std::lock_guard<std::mutex> lock_;
  bool on_device_[kArrays]{};
  bool finished_ = false;
};

Pipeline::Pipeline(Driver driver, int64_t tile_elements)
    : driver_(driver), tile_elements_(tile_elements) {}

Pipeline::~Pipeline() = default;

Pipeline::Workspace& Pipeline::WorkspaceOf(Context context) {
  const std::lock_guard lock(mutex_);
  std::unique_ptr<Workspace>& workspace = workspaces_[context];
  if (!workspace) workspace = std::make_unique<Workspace>();
  return *workspace;
}

std::vector<float> Pipeline::Read(Stream stream, const float* values, int64_t count) {
  std::vector<float> result(count);
  Session session(*this, stream);
  session.Begin();
  session.Read(values, result);
  session.Finish();
  return result;
}

void Pipeline::Update(Stream stream, const Step& step, const Leaf& leaf) {
  Session session(*this, stream);
  session.Begin();
  session.Update(step, leaf);
  session.Finish();
}

}  // namespace jaxoffload::cuda
