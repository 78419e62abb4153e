// Carries a warp's part of a tile between registers and global memory, through slots of shared memory.
//
// The part is pieces of 16 rows by kChunk columns: kChunks across, in each of kSlabs slabs that lie 64 rows apart.
// The copy engine brings the residual's pieces into the slots and later takes the result's away, kSlots in each round,
// while the warp goes on. Each warp has its own slots and barrier, so warps never wait for one another. Where rows are
// not aligned to 16 bytes, which the engine needs, the warp does the copying itself.
#pragma once

#include "hopper/tensor_map.cuh"

namespace warpnet {

struct OutputMaps {
  CUtensorMap out{}, residual{};

  OutputMaps(const GemmParams& p, int chunk) {
    if (p.rows_aligned) out = matrix_map(p.out, p.m, p.n, 16, chunk);
    if (p.rows_aligned && p.residual) residual = matrix_map(p.residual, p.m, p.n, 16, chunk);
  }
};

template <int kChunk, int kChunks, int kSlabs, int kSlots>
class OutputStage {
  static constexpr int kPieces = kSlabs * kChunks, kSlotBytes = 16 * kChunk * 2;

 public:
  using Packed = uint32_t[kChunk / 4];

  // The whole warp constructs it.
  DEVICE OutputStage(const GemmParams& p, const OutputMaps& maps, char* slots, Barrier landed)
      : p_(p), maps_(maps), slots_(slots), landed_(landed) {
    if (p.rows_aligned && elect_one()) {
      prefetch_map(maps.out);
      if (p.residual) landed.init(1), publish_barriers();
    }
    __syncwarp();
  }

  // Moves to the part with this corner, and starts fetching its residual.
  DEVICE void start(int row, int column) {
    row_ = row, column_ = column;
    if (p_.residual) fetch(0);
  }

  // Calls `use` with each piece's slab, chunk and residual.
  template <class Use>
  DEVICE void read_residual(Use use) {
#pragma unroll
    for (int first = 0; first < kPieces; first += kSlots) {
      if (p_.rows_aligned) {
        landed_.wait(parity_);
        parity_ ^= 1;
      } else {
        each_element(first, [&](uint16_t& staged, int64_t at) { staged = static_cast<const uint16_t*>(p_.residual)[at]; });
      }
      each_piece(first, [&](int piece, uint32_t slot) {
        Packed packed;
#pragma unroll
        for (int c = 0; c < kChunk; c += 16) load_matrices(&packed[c / 4], slot + lane_offset(c));
        use(piece / kChunks, piece % kChunks, packed);
      });
      if (first + kSlots < kPieces) {
        fence_for_copy_engine();
        __syncwarp();
        fetch(first + kSlots);
      }
    }
  }

  // Stores each piece, which `fill` packs given its slab and chunk.
  template <class Fill>
  DEVICE void write(Fill fill) const {
#pragma unroll
    for (int first = 0; first < kPieces; first += kSlots) {
      drain();
      __syncwarp();
      each_piece(first, [&](int piece, uint32_t slot) {
        Packed packed;
        fill(piece / kChunks, piece % kChunks, packed);
#pragma unroll
        for (int c = 0; c < kChunk; c += 16) store_matrices(slot + lane_offset(c), &packed[c / 4]);
      });
      if (p_.rows_aligned) {
        fence_for_copy_engine();
        __syncwarp();
        if (elect_one()) {
          each_piece(first, [&](int piece, uint32_t slot) { tma_store(maps_.out, slot, column_of(piece), row_of(piece)); });
          tma_store_commit();
        }
      } else {
        each_element(first, [&](uint16_t staged, int64_t at) { static_cast<uint16_t*>(p_.out)[at] = staged; });
      }
    }
  }

  // Waits until the stores have left the slots. Every lane may ask; only the one that started them has any.
  DEVICE void drain() const { tma_store_wait(); }

 private:
  DEVICE int row_of(int piece) const { return row_ + piece / kChunks * 64; }
  DEVICE int column_of(int piece) const { return column_ + piece % kChunks * kChunk; }

  static DEVICE int swizzled(int row, int column) {
    const int offset = 2 * (row * kChunk + column);
    return offset ^ (offset >> 7 & (kChunk / 8 - 1)) << 4;
  }

  static DEVICE int lane_offset(int column) { return swizzled(lane_index() % 16, lane_index() / 16 * 8) ^ 2 * column; }

  DEVICE void fetch(int first) const {
    if (!p_.rows_aligned || !elect_one()) return;
    drain();
    landed_.expect(min(kSlots, kPieces - first) * kSlotBytes);
    each_piece(first, [&](int piece, uint32_t slot) { tma_load(slot, maps_.residual, landed_, column_of(piece), row_of(piece)); });
  }

  // The pieces of the round that starts with `first`, and their slots' addresses.
  template <class Function>
  DEVICE void each_piece(int first, Function function) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (first + slot < kPieces) function(first + slot, shared_address(slots_) + slot * kSlotBytes);
    }
  }

  // The elements of that round that lie inside the output, each with its offset there.
  template <class Function>
  DEVICE void each_element(int first, Function function) const {
    __syncwarp();
#pragma unroll 1
    for (int piece = first; piece < min(first + kSlots, kPieces); ++piece) {
      char* slot = slots_ + (piece - first) * kSlotBytes;
      const int rows = min(16, p_.m - row_of(piece)), columns = p_.n - column_of(piece), c = lane_index() % (kChunk / 2);
#pragma unroll 4
      for (int r = lane_index() / (kChunk / 2); r < 16; r += 64 / kChunk) {
        const int64_t offset = int64_t(row_of(piece) + r) * p_.n + column_of(piece);
#pragma unroll
        for (int i = 0; i < kChunk; i += kChunk / 2) {
          if (r < rows && c + i < columns) function(*reinterpret_cast<uint16_t*>(slot + swizzled(r, c + i)), offset + c + i);
        }
      }
    }
    __syncwarp();
  }

  const GemmParams& p_;
  const OutputMaps& maps_;
  char* slots_;
  Barrier landed_;
  uint32_t parity_ = 0;
  int row_, column_;
};

}  // namespace warpnet
