// copy moves aligned bytes, to or from pinned host memory, and clear zeroes integers.
#include "common/ptx.cuh"
#include "interface/elementwise.h"

namespace warpnet {
namespace {

constexpr int kThreads = 256;

DEVICE int64_t thread_index() { return int64_t(blockIdx.x) * kThreads + threadIdx.x; }

// `count` is in units of 16 bytes.
__global__ void __launch_bounds__(kThreads) copy(const CopyParams p) {
  wait_for_previous_kernel();
  if (thread_index() < p.count)
    static_cast<uint4*>(p.out)[thread_index()] = static_cast<const uint4*>(p.source)[thread_index()];
}

// `count` is in units of 4 bytes.
__global__ void __launch_bounds__(kThreads) clear(const CopyParams p) {
  wait_for_previous_kernel();
  if (thread_index() < p.count) static_cast<uint32_t*>(p.out)[thread_index()] = 0;
}

template <void (*kKernel)(CopyParams)>
void launch(const CopyParams& p, Queue& queue) {
  queue.launch(kKernel, {ceil_div(p.count, kThreads), kThreads}, p);
}

const bool registered = [] {
  add_launcher("copy", launch<copy>);
  add_launcher("clear", launch<clear>);
  return true;
}();

}  // namespace
}  // namespace warpnet
