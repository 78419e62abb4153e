// How the kernels of a decoder's step overlap under programmatic dependent launch (PDL).
//
// They are short, so whatever can happen before the previous kernel ends should. With `early`, a kernel lets the next
// start as soon as it has itself started. As many as fit then wait on an SM together, each with its weights on the
// way, and memory stays busy from one to the next. A graph's first kernel is never early, so that the tables written
// before it are safe for all the rest to read at once.
#pragma once

#include "common/ptx.cuh"

namespace warpnet {

// A kernel that asks for any dynamic shared memory gets the SM's largest carve-out. With a smaller one, its neighbours
// could not start beside it.
constexpr int kNominalSharedBytes = 16;

// Comes before anything is read.
DEVICE void begin_overlap(const OverlapParams& p) {
  if (!p.constants) wait_for_previous_kernel();
#if __CUDA_ARCH__ >= 900
  if (p.early) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Calls `body(true)` once the previous kernel has ended. A dry run first calls `body(false)`, which must neither read
// nor write activations. It runs the same instructions during the wait, so that they and the params are in the SM's
// caches for the real pass.
template <class Body>
DEVICE void after_previous_kernel(const OverlapParams& p, Body body) {
#pragma unroll 1
  for (int pass = !p.dry_run; pass < 2; ++pass) {
    int live = pass;
    asm volatile("" : "+r"(live));  // or the compiler would make a copy of the body for each pass
    if (live) wait_for_previous_kernel();
    body(live != 0);
  }
}

// 16 bytes that an earlier kernel wrote, straight from L2.
template <class T>
DEVICE Vector<T> load_fresh(const T* from) {
  const uint4 bits = __ldcg(reinterpret_cast<const uint4*>(from));
  return {bits.x, bits.y, bits.z, bits.w};
}

}  // namespace warpnet
