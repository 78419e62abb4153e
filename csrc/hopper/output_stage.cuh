// Carries a warp's 16 x kWidth chunks between registers and global memory, through a ring of slots in shared memory.
//
// The copy engine brings a chunk's residual into a slot, the warp replaces it with the result, and the engine takes
// that away while the warp goes on. Each warp has its own slots and barriers, so warps never wait for one another.
// Where rows are not aligned to 16 bytes, which the engine needs, the warp does the copying itself.
#pragma once

#include "hopper/tensor_map.cuh"

namespace warpnet {

struct OutputMaps {
  CUtensorMap out{}, residual{};
  bool aligned;

  OutputMaps(const GemmParams& p, int chunk) : aligned(p.n % 8 == 0 && is_aligned(p.out, 16) && is_aligned(p.residual, 16)) {
    if (aligned) out = matrix_map(p.out, p.m, p.n, 16, chunk);
    if (aligned && p.residual) residual = matrix_map(p.residual, p.m, p.n, 16, chunk);
  }
};

template <int kWidth, int kSlots>
class OutputStage {
 public:
  static constexpr int kSlotBytes = 16 * kWidth * 2, kBytes = kSlots * kSlotBytes;
  using Packed = uint32_t[kWidth / 4];

  // The whole warp constructs it. `landed` is the first of kSlots barriers.
  DEVICE OutputStage(const GemmParams& p, const OutputMaps& maps, char* slots, Barrier landed)
      : p_(p), maps_(maps), slots_(slots), landed_(landed) {
    if (maps.aligned && elect_one()) {
      prefetch_map(maps.out);
      if (p.residual) landed.init_run<kSlots>(1), publish_barriers();
    }
    __syncwarp();
  }

  // Starts fetching the residual of the chunk that comes `ahead` after the current one.
  DEVICE void prefetch(int ahead, int row, int column) const {
    const int slot = at_.stage + ahead - (at_.stage + ahead < kSlots ? 0 : kSlots);
    if (maps_.aligned && elect_one()) {
      tma_store_wait<0>();
      landed_[slot].expect(kSlotBytes);
      tma_load(address(slot), maps_.residual, landed_[slot], column, row);
    }
  }

  DEVICE void read_residual(int row, int column, Packed& packed) const {
    if (__builtin_expect(maps_.aligned, true)) {
      landed_[at_.stage].wait(at_.parity);
    } else {
      each_element(row, column, [&](uint16_t& staged, int64_t at) { staged = static_cast<const uint16_t*>(p_.residual)[at]; });
    }
#pragma unroll
    for (int c = 0; c < kWidth; c += 16) load_matrices(&packed[c / 4], address(at_.stage) + lane_offset(c));
  }

  // Sends the current chunk on its way and moves to the next.
  DEVICE void write(int row, int column, const Packed& packed) {
    if (elect_one()) tma_store_wait<kSlots - 1>();
    __syncwarp();
#pragma unroll
    for (int c = 0; c < kWidth; c += 16) store_matrices(address(at_.stage) + lane_offset(c), &packed[c / 4]);
    if (__builtin_expect(maps_.aligned, true)) {
      fence_for_copy_engine();
      __syncwarp();
      if (elect_one()) tma_store(maps_.out, address(at_.stage), column, row);
    } else {
      each_element(row, column, [&](uint16_t staged, int64_t at) { static_cast<uint16_t*>(p_.out)[at] = staged; });
    }
    at_.advance(kSlots);
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void drain() const {
    if (elect_one()) tma_store_wait<0>();
  }

 private:
  static DEVICE int swizzled(int row, int column) {
    const int offset = 2 * (row * kWidth + column);
    return offset ^ (offset >> 7 & (kWidth / 8 - 1)) << 4;
  }

  static DEVICE int lane_offset(int column) { return swizzled(lane_index() % 16, lane_index() / 16 * 8) ^ 2 * column; }

  DEVICE uint32_t address(int slot) const { return shared_address(slots_) + slot * kSlotBytes; }

  template <class Function>
  DEVICE void each_element(int row, int column, Function function) const {
    __syncwarp();
    const int c = lane_index() % (kWidth / 2), rows = min(16, p_.m - row);
#pragma unroll 1
    for (int r = lane_index() / (kWidth / 2); r < rows; r += 64 / kWidth) {
      char* slot = slots_ + at_.stage * kSlotBytes;
      const int64_t first = int64_t(row + r) * p_.n + column;
#pragma unroll
      for (int i = c; i < c + kWidth; i += kWidth / 2) {
        if (column + i < p_.n) function(*reinterpret_cast<uint16_t*>(slot + swizzled(r, i)), first + i);
      }
    }
    __syncwarp();
  }

  const GemmParams& p_;
  const OutputMaps& maps_;
  char* slots_;
  Barrier landed_;
  Cursor at_;
};

}  // namespace warpnet
