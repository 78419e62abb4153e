// Carries a warp's 16 x kWidth chunks between registers and global memory, through a few slots of shared memory.
//
// The copy engine brings a chunk's residual into a slot, the warp replaces it with the result, and the engine takes
// that away while the warp goes on. Each warp has its own slots and barriers, so warps never wait for one another.
// Where rows are not aligned to 16 bytes, which the engine needs, the warp does the copying itself.
#pragma once

#include "hopper/pipeline.cuh"

namespace warpnet {

struct OutputMaps {
  CUtensorMap out, residual;
  bool aligned;
};

template <int kWidth, int kSlots>
class OutputStage {
 public:
  static constexpr int kSlotBytes = 16 * kWidth * 2, kBytes = kSlots * kSlotBytes;
  using Packed = uint32_t[kWidth / 4];

  DEVICE OutputStage(const GemmParams& p, const OutputMaps& maps, char* slots, Barrier landed)
      : p_(p), maps_(maps), slots_(slots), landed_(landed) {}

  // Starts fetching a residual into `slot`, which all but the last kPending stores must have left.
  template <int kPending>
  DEVICE void prefetch(int slot, int row, int column) const {
    if (!p_.residual || !maps_.aligned) return;
    if (elect_one()) {
      tma_store_wait<kPending>();
      landed_[slot].expect(kSlotBytes);
      tma_load(address(slot), maps_.residual, landed_[slot], column, row);
    }
  }

  DEVICE void read_residual(int slot, int row, int column, Packed& packed) {
    if (maps_.aligned) {
      landed_[slot].wait(parities_ >> slot & 1);
      parities_ ^= 1 << slot;
    } else {
      each_element(slot, row, column, [&](uint16_t& staged, int64_t at) { staged = static_cast<const uint16_t*>(p_.residual)[at]; });
    }
#pragma unroll
    for (int c = 0; c < kWidth; c += 16) load_matrices(&packed[c / 4], address(slot) + lane_offset(c));
  }

  // kPending stores have been started since the last one from this slot.
  template <int kPending>
  DEVICE void write(int slot, int row, int column, const Packed& packed) const {
    if (elect_one()) tma_store_wait<kPending>();
    __syncwarp();
#pragma unroll
    for (int c = 0; c < kWidth; c += 16) store_matrices(address(slot) + lane_offset(c), &packed[c / 4]);
    if (maps_.aligned) {
      fence_for_copy_engine();
      __syncwarp();
      if (elect_one()) tma_store(maps_.out, address(slot), column, row);
    } else {
      each_element(slot, row, column, [&](uint16_t staged, int64_t at) { static_cast<uint16_t*>(p_.out)[at] = staged; });
    }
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
  DEVICE void each_element(int slot, int row, int column, Function function) const {
    __syncwarp();
    const int rows = min(16, p_.m - row);
#pragma unroll 1
    for (int c = lane_index(); c < min(kWidth, p_.n - column); c += 32) {
#pragma unroll 4
      for (int r = 0; r < rows; ++r) {
        function(*reinterpret_cast<uint16_t*>(slots_ + slot * kSlotBytes + swizzled(r, c)), int64_t(row + r) * p_.n + column + c);
      }
    }
    __syncwarp();
  }

  const GemmParams& p_;
  const OutputMaps& maps_;
  char* slots_;
  Barrier landed_;
  uint32_t parities_ = 0;
};

}  // namespace warpnet
