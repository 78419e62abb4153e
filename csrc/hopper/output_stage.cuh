// Carries a warp's part of a tile between registers and global memory, through shared memory.
//
// The part goes in kPasses passes, each 16 rows by kChunks chunks of kChunk columns. TMA brings a pass's
// residual into a buffer, the warp replaces it with the result, and TMA takes that away while the warp goes on.
// There is a buffer for each pass, or one for all. Each warp has its own buffers and barrier, so warps never wait for
// one another. Where rows are not aligned to 16 bytes, which TMA needs, the warp does the copying itself.
#pragma once

#include <algorithm>

#include "hopper/tensor_map.cuh"
#include "interface/gemm.h"

namespace warpnet {

struct OutputMaps {
  CUtensorMap out{}, residual{};

  OutputMaps(const GemmParams& p, int chunk) {
    if (!p.rows_aligned || p.fp32_out) return;
    out = matrix_map(p.out, p.m, p.n, 16, chunk);
    if (p.residual) residual = matrix_map(p.residual, p.m, p.n, 16, chunk);
  }
};

// The last column at which a tile may start. A tile that would overhang the edge is shifted back (see
// hopper/tensor_map.cuh), but only if it then still starts on 16 bytes of the output.
inline int last_tile_column(const GemmParams& p, int columns) {
  return p.rows_aligned ? std::max(p.n - columns, 0) : p.n;
}

struct Pass {
  int index, row, column;
};

template <int kChunk, int kChunks, int kPasses, int kBuffers>
class OutputStage {
  static constexpr int kChunkBytes = 16 * kChunk * 2, kBufferBytes = kChunks * kChunkBytes;
  static_assert(kBuffers == 1 || kBuffers == kPasses);

 public:
  static constexpr int kBytes = kBuffers * kBufferBytes;
  using Packed = uint32_t[kChunk / 4];

  // The whole warp constructs it.
  DEVICE OutputStage(const GemmParams& p, const OutputMaps& maps, char* buffers, Barrier landed)
      : p_(p), maps_(maps), buffers_(buffers), landed_(landed) {
    if (p.rows_aligned && elect_one()) {
      prefetch_map(maps.out);
      if (p.residual) landed.init(1), publish_barriers();
    }
    __syncwarp();
  }

  // Starts filling every buffer with a residual; `pass_of` gives the pass for each.
  template <class PassOf>
  DEVICE void fetch_residual(PassOf pass_of) const {
    if (!p_.rows_aligned || !elect_one()) return;
    tma_store_wait<0>();
    landed_.expect(kBytes);
#pragma unroll 1
    for (int buffer = 0; buffer < kBuffers; ++buffer) {
      const Pass pass = pass_of(buffer);
      each_chunk(
          pass, [&](int c, uint32_t at) { tma_load(at, maps_.residual, landed_, pass.column + c * kChunk, pass.row); });
    }
  }

  // Calls `use` with each chunk's index and residual.
  template <class Use>
  DEVICE void read_residual(Pass pass, Use use) {
    if (p_.rows_aligned) {
      landed_.wait(parity_);
      parity_ ^= kBuffers == 1 || pass.index == kPasses - 1;
    } else {
      each_element(pass, [&](uint16_t& staged, int64_t at) { staged = static_cast<const uint16_t*>(p_.residual)[at]; });
    }
    each_chunk(pass, [&](int c, uint32_t at) {
      Packed packed;
#pragma unroll
      for (int column = 0; column < kChunk; column += 16) load_matrices(&packed[column / 4], at + lane_offset(column));
      use(c, packed);
    });
  }

  // Stores each chunk, which `fill` packs given its index.
  template <class Fill>
  DEVICE void write(Pass pass, Fill fill) const {
    tma_store_wait<kBuffers - 1>();  // every lane may ask; only the one that started stores has any
    __syncwarp();
    each_chunk(pass, [&](int c, uint32_t at) {
      Packed packed;
      fill(c, packed);
#pragma unroll
      for (int column = 0; column < kChunk; column += 16) store_matrices(at + lane_offset(column), &packed[column / 4]);
    });
    if (!p_.rows_aligned)
      return each_element(pass, [&](uint16_t staged, int64_t at) { static_cast<uint16_t*>(p_.out)[at] = staged; });
    fence_for_tma();
    __syncwarp();
    if (elect_one()) {
      each_chunk(pass, [&](int c, uint32_t at) { tma_store(maps_.out, at, pass.column + c * kChunk, pass.row); });
      tma_store_commit();
    }
  }

 private:
  static DEVICE int swizzled(int row, int column) {
    const int offset = 2 * (row * kChunk + column);
    return offset ^ (offset >> 7 & (kChunk / 8 - 1)) << 4;
  }

  static DEVICE int lane_offset(int column) { return swizzled(lane_index() % 16, lane_index() / 16 * 8) ^ 2 * column; }

  DEVICE char* buffer(Pass pass) const { return buffers_ + (kBuffers > 1 ? pass.index * kBufferBytes : 0); }

  template <class Function>
  DEVICE void each_chunk(Pass pass, Function function) const {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) function(c, shared_address(buffer(pass)) + c * kChunkBytes);
  }

  // The staged elements that lie inside the output, each with its offset there.
  template <class Function>
  DEVICE void each_element(Pass pass, Function function) const {
    __syncwarp();
#pragma unroll 1
    for (int column = lane_index(); column < min(kChunks * kChunk, p_.n - pass.column); column += 32) {
      char* chunk = buffer(pass) + column / kChunk * kChunkBytes;
      int64_t offset = int64_t(pass.row) * p_.n + pass.column + column;
#pragma unroll 4
      for (int r = 0; r < 16; ++r, offset += p_.n) {
        if (r < p_.m - pass.row) function(*reinterpret_cast<uint16_t*>(chunk + swizzled(r, column % kChunk)), offset);
      }
    }
    __syncwarp();
  }

  const GemmParams& p_;
  const OutputMaps& maps_;
  char* buffers_;
  Barrier landed_;
  uint32_t parity_ = 0;
};

}  // namespace warpnet
