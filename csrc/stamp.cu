// Writes the device's clock, in nanoseconds, to the eight bytes at `out` once the kernel before it has ended.
// The profiler puts one between each two ops of a graph. The clock ticks every 32 ns on Hopper, and about every
// microsecond on older cards.
#include "common/ptx.cuh"
#include "interface/elementwise.h"

namespace warpnet {
namespace {

DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

__global__ void __launch_bounds__(1) stamp(const CopyParams p) {
  wait_for_previous_kernel();
  *static_cast<uint64_t*>(p.out) = nanoseconds();
}

// Asking for any dynamic shared memory selects the carve-out that the GEMMs use (see queue.cu), so that no SM is
// reconfigured for a stamp.
void launch(const CopyParams& p, Queue& queue) { queue.launch(stamp, {1, 1, 16}, p); }

const bool registered = [] {
  add_launcher("stamp", launch);
  return true;
}();

}  // namespace
}  // namespace warpnet
