// Named wrappers of the PTX instructions for mbarriers, the Tensor Memory Accelerator (TMA) and warp specialisation.
#pragma once

#include <cuda.h>

#include "common/cluster.cuh"
#include "common/cursor.cuh"

namespace warpnet {

// An mbarrier, by its shared address.
struct Barrier {
  static constexpr int kBytes = 8;
  uint32_t address;

  DEVICE Barrier operator[](int index) const { return {address + kBytes * index}; }

  DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }

  // Initialises kCount consecutive barriers, from one thread. The instruction takes a uniform address, so lanes that
  // shared out the barriers would only take turns, with a fence each.
  template <int kCount>
  DEVICE void init_run(int arrivals) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) (*this)[i].init(arrivals);
  }

  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  // The same barrier in another block of the cluster. Only `arrive_if` works on it.
  DEVICE Barrier at_peer(int rank) const { return {peer_address(address, rank)}; }

  // As one predicated instruction, this costs a main loop no branch.
  DEVICE void arrive_if(bool wanted) const {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}" ::"r"(address),
        "r"(int(wanted))
        : "memory");
  }

  // Arrives, and holds the phase open until this many bytes have landed.
  DEVICE void expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Returns once the phase of this parity has completed.
  DEVICE void wait(uint32_t parity) const {
    asm volatile(
        "{\n.reg .pred done;\nretry:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\n}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Makes initialised barriers visible to TMA and, after a cluster barrier, to other blocks.
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Orders this thread's ordinary accesses to shared memory before those of TMA.
DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void named_barrier_wait(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// True in one lane of a converged warp. The compiler knows that, and issues copies without looping over lanes.
DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected;
}

template <int kRegisters>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

DEVICE void prefetch_map(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

DEVICE void tma_load(uint32_t to, const CUtensorMap& map, Barrier full, int column, int row) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];" ::"r"(
          to),
      "l"(&map), "r"(full.address), "r"(column), "r"(row)
      : "memory");
}

// Writes the box, and signals `full`, at the same addresses in each block whose rank's bit is set in `ranks`.
DEVICE void tma_load_to_many(uint32_t to, const CUtensorMap& map, Barrier full, int column, int row, uint16_t ranks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
      "l"(&map), "r"(full.address), "r"(column), "r"(row), "h"(ranks)
      : "memory");
}

DEVICE void tma_load(uint32_t to, const CUtensorMap& map, Barrier full, int c0, int c1, int c2, int c3, int c4) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
      "l"(&map), "r"(full.address), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4)
      : "memory");
}

DEVICE void tma_prefetch_to_l2(const CUtensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(column), "r"(row)
               : "memory");
}

DEVICE void tma_store(const CUtensorMap& map, uint32_t from, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" ::"l"(&map), "r"(from),
               "r"(column), "r"(row)
               : "memory");
}

DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;"); }

// Returns once all but this thread's latest kPending groups of stores have read their source.
template <int kPending>
DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Writes 16 bytes to another block and counts them on its barrier; both addresses come from peer_address.
DEVICE void send_to_peer(uint32_t to, const float* values, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
      : "memory");
}

DEVICE void store_matrices(uint32_t address, const uint32_t* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]), "r"(r[1]),
               "r"(r[2]), "r"(r[3])
               : "memory");
}

DEVICE void store_matrices_transposed(uint32_t address, const uint32_t* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]),
               "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

}  // namespace warpnet
