// Runs the kernel on a leaf whose arrays may each be in host or in device memory.
//
// XLA decides where operands lie, differently from release to release, so the driver is asked about
// each pointer. Device arrays pass through pinned tiles: while the kernel works on one, the next is
// coming down and the last is going up.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda/driver.h"
#include "kernel/kernel.h"

namespace jaxoffload::cuda {

class Pipeline {
 public:
  // Large enough to give 32 threads a chunk each. It pins 48 times as many bytes for each GPU.
  static constexpr int64_t kTileElements = 1 << 22;

  explicit Pipeline(Driver driver, int64_t tile_elements = kTileElements);
  ~Pipeline();

  // Both calls begin after all that is queued on `stream`. Whether they return or throw
  // std::runtime_error, none of their copies is still under way.
  std::vector<float> Read(Stream stream, const float* values, int64_t count);
  void Update(Stream stream, const Step& step, const Leaf& leaf);

 private:
  struct Workspace;
  class Session;

  Workspace& WorkspaceOf(Context context);

  const Driver driver_;
  const int64_t tile_elements_;
  std::mutex mutex_;
  std::map<Context, std::unique_ptr<Workspace>> workspaces_;
};

}  // namespace jaxoffload::cuda
