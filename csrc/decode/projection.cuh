// What the projections of a few rows have in common, whatever their weight's format.
//
// A block takes an equal share of the output's columns. Its last warp feeds their weights into a ring in shared memory,
// and the other eight read them from there.
#pragma once

#include "decode/pre_norm.cuh"
#include "decode/ring.cuh"

namespace warpnet {

constexpr int kWarps = kNormWarps, kThreads = 32 * (kWarps + 1);
constexpr int kMaxStages = kProjectMaxStages;

// Shared memory starts with the ring's barriers and the norm's moments. Offsets in bytes.
constexpr int kMomentsOffset = 2 * 8 * kMaxStages;
static_assert(kMomentsOffset + kNormWarps * sizeof(float2) <= kSumsOffset);

// Every block has `each` units of columns, and the first `longer` one more.
struct Division {
  int each, longer;

  Division(int units, int blocks) : each(units / blocks), longer(units % blocks) {}
};

// One block's units and barriers.
struct Share {
  int begin, end;
  StageBarrier full, empty;

  DEVICE Share(const Division& division, uint32_t shared) : full{shared}, empty(full[kMaxStages]) {
    const int block = blockIdx.x;
    begin = block * division.each + min(block, division.longer);
    end = begin + division.each + (block < division.longer);
  }

  // The whole block calls this before it uses a barrier.
  DEVICE void open_ring(const ProjectParams& p) const {
    if (threadIdx.x == 0) {
#pragma unroll 1
      for (int stage = 0; stage < p.stages; ++stage) full[stage].init(p.bulk ? 1 : 32), empty[stage].init(32 * kWarps);
      publish_stage_barriers();
    }
    __syncthreads();
  }
};

// Copies a piece of a stage. Run by one thread if kBulk, and otherwise by a warp.
template <bool kBulk>
DEVICE void copy_to_stage(uint32_t to, const char* from, int bytes, StageBarrier full, uint64_t policy) {
  if (kBulk) {
    copy_bulk(to, from, bytes, full, policy);
  } else {
#pragma unroll 2
    for (int at = 16 * lane_index(); at < bytes; at += 16 * 32) copy_async(to + at, from + at, true);
  }
}

}  // namespace warpnet
