// Named wrappers of the PTX instructions for thread block clusters, which need sm_90.
#pragma once

#include "common/ptx.cuh"

namespace warpnet {

// The address, in the block of this rank, of what lies at `address` in ours.
DEVICE uint32_t peer_address(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

DEVICE void store_to_peer(uint32_t address, float2 value) {
  asm volatile("st.shared::cluster.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(value.x), "f"(value.y) : "memory");
}

// Says that this thread has got here, without publishing its writes.
DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }

DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

}  // namespace warpnet
