// Named wrappers of the PTX instructions behind a ring of weights. Unlike those of hopper/, they build for sm_80 too,
// where the bulk copies are never reached.
#pragma once

#include "common/cursor.cuh"
#include "common/ptx.cuh"

namespace warpnet {

// An mbarrier, by its shared address. Every reading lane arrives for itself, since compute-sanitizer's racecheck
// reports a hazard when one lane arrives for its whole warp.
struct StageBarrier {
  uint32_t address;

  DEVICE StageBarrier operator[](int index) const { return {address + 8 * index}; }

  DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory"); }

  // Arrives once this thread's copy_async calls so far have landed.
  DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address) : "memory");
    arrive();
  }

  // Arrives, and holds the phase open until this many bytes of bulk copies have landed.
  DEVICE void expect([[maybe_unused]] int bytes) const {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
#endif
  }

  // Returns once the phase of this parity has completed.
  DEVICE void wait(uint32_t parity) const {
#if __CUDA_ARCH__ >= 900
#define WARPNET_POLL "try_wait"
#else
#define WARPNET_POLL "test_wait"
#endif
    asm volatile("{\n.reg .pred done;\nretry:\nmbarrier." WARPNET_POLL
                 ".parity.shared.b64 done, [%0], %1;\n@!done bra retry;\n}" ::"r"(address),
                 "r"(parity)
                 : "memory");
#undef WARPNET_POLL
  }
};

// Makes initialised barriers visible to TMA.
DEVICE void publish_stage_barriers() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

// True in one lane of a converged warp. The compiler knows that, and issues copies without looping over lanes.
DEVICE bool is_bulk_lane() {
  uint32_t elected = 0;
#if __CUDA_ARCH__ >= 900
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
#endif
  return elected;
}

// With evict_first, the weights read are the first lines to leave L2, which keeps activations and the KV cache there.
DEVICE uint64_t l2_policy(bool evict_first) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return evict_first ? first : normal;
}

DEVICE void copy_bulk(uint32_t to, const void* from, int bytes, StageBarrier full, uint64_t policy) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(full.address), "l"(policy)
      : "memory");
#endif
}

// 16 bytes of shared memory, or zeros at no cost in bandwidth.
DEVICE void load_shared_if(bool wanted, uint32_t (&r)[4], uint32_t address) {
  r[0] = r[1] = r[2] = r[3] = 0;
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %4, 0;\n@p ld.shared.v4.u32 {%0, %1, %2, %3}, [%5];\n}"
               : "+r"(r[0]), "+r"(r[1]), "+r"(r[2]), "+r"(r[3])
               : "r"(int(wanted)), "r"(address)
               : "memory");
}

}  // namespace warpnet
