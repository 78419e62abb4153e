// What the Hopper GEMM kernels do to a warp's finished sums: bias, activation, gate, residual and folded norms.
//
// The sums leave in pieces of 16 rows by kChunk columns, through a loop that is deliberately not unrolled. Code that
// runs once is fetched far more slowly than it executes, so its length, not its arithmetic, would set the time.
#pragma once

#include "common/activation.cuh"
#include "hopper/folded_norm.cuh"
#include "hopper/output_stage.cuh"
#include "hopper/wgmma.cuh"

namespace warpnet {

// The columns that a kN-wide tile gives, and the widest chunk that divides them.
template <int kN, bool kGated>
struct OutputShape {
  static constexpr int kOutN = kGated ? kN / 2 : kN;
  static constexpr int kChunk = kOutN % 32 ? 16 : kOutN % 64 || kGated ? 32 : 64, kChunks = kOutN / kChunk;
};

// Calls `function` with `index`, which lies in [kFirst, kEnd), as a constant: registers cannot be indexed at run time.
template <int kFirst, int kEnd, class Function>
DEVICE void with_constant(int index, Function function) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kEnd - kFirst == 1) {
    function(std::integral_constant<int, kFirst>{});
  } else if (index < kMiddle) {
    with_constant<kFirst, kMiddle>(index, function);
  } else {
    with_constant<kMiddle, kEnd>(index, function);
  }
}

// A warp has 16 rows in each of kSlabs slabs, which lie 64 rows apart.
template <class T, int kN, bool kGated, int kSlabs, int kSlots>
class Epilogue {
  using Shape = OutputShape<kN, kGated>;
  static constexpr int kChunk = Shape::kChunk, kChunks = Shape::kChunks, kCount = kChunk / 2, kPieces = kSlabs * kChunks;
  static_assert(kSlabs <= 2 && kSlots <= kPieces && (kSlots >= 2 || kPieces == 1));

 public:
  DEVICE Epilogue(const GemmParams& p, const OutputMaps& maps, char* slots, Barrier landed)
      : p_(p), output_(p, maps, slots, landed) {}

  // Starts fetching all that `finish` will read, so that it arrives during the main loop. A rehearsal takes one piece
  // that lies outside the output; it touches no memory, and leaves the code in the instruction cache.
  DEVICE void prepare(int row, int column, bool rehearsal) {
    row_ = rehearsal ? p_.m : row;
    column_ = rehearsal ? p_.n + 7 & ~7 : column;
    pieces_ = rehearsal ? 1 : kPieces;
    if (p_.residual) {
#pragma unroll 1
      for (int piece = 0; piece < min(kSlots, pieces_); ++piece) output_.prefetch(piece, row_of(piece), column_of(piece));
    }
    load_vector(bias_, p_.bias);
    load_vector(shift_, p_.shift);
    if constexpr (!kGated) load_vector(gain_, p_.gain);
    if (p_.stats_in) norm_ = read_statistics<2 / kSlabs>(p_, row_ + lane_index() % 16 + lane_index() / 16 % kSlabs * 64);
  }

  DEVICE void finish(const float (&sums)[kSlabs][kN / 2]) {
#pragma unroll 1
    for (int piece = 0; piece < pieces_; ++piece) {
      float values[kHalves][kCount];
      uint32_t bias[kHalves], shift[kHalves], gain;
      with_constant<0, kPieces>(piece, [&](auto constant) {
        constexpr int kSlab = constant / kChunks, kIndex = constant % kChunks;
#pragma unroll
        for (int h = 0; h < kHalves; ++h) {
#pragma unroll
          for (int i = 0; i < kCount; ++i) values[h][i] = sums[kSlab][(h * kChunks + kIndex) * kCount + i];
          pin(values[h]);  // keeps this a branch rather than a select for every value
          bias[h] = bias_[h][kIndex], shift[h] = shift_[h][kIndex];
        }
        gain = gain_[0][kIndex];
      });
      finish_piece(piece, values, bias, shift, gain);
    }
  }

  DEVICE void drain() const { output_.drain(); }

 private:
  static constexpr int kHalves = kGated ? 2 : 1;  // the gate, then the up projection
  // A per-column vector. Lane l holds columns 2l and 2l + 1 of each chunk and hands them round by shuffles.
  using Columns = uint32_t[kHalves][kChunks];

  DEVICE int row_of(int piece) const { return row_ + (piece >= kChunks && kSlabs > 1 ? 64 : 0); }
  DEVICE int column_of(int piece) const { return column_ + (piece >= kChunks && kSlabs > 1 ? piece - kChunks : piece) * kChunk; }

  DEVICE void load_vector(Columns& columns, const void* vector) const {
    if (!vector) return;
    const int first = column_ + 2 * lane_index();
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
      const uint16_t* from = static_cast<const uint16_t*>(vector) + h * p_.vector_pitch + first;
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        if (c * kChunk < p_.n - first) columns[h][c] = *reinterpret_cast<const uint32_t*>(from + c * kChunk);
      }
    }
  }

  // Calls `function` with each value's index and its column's element of `vector`.
  template <class Function>
  static DEVICE void with_columns(uint32_t vector, Function function) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float2 pair = unpack<T>(__shfl_sync(kAllLanes, vector, i + lane_index() % 4));
#pragma unroll
      for (int j = 0; j < 4; ++j) function(i + j, j % 2 ? pair.y : pair.x);
    }
  }

  DEVICE void finish_piece(int piece, float (&halves)[kHalves][kCount], const uint32_t* bias, const uint32_t* shift, uint32_t gain) {
    const int row = row_of(piece), column = column_of(piece);
    float residual_scale[2] = {1, 1};
    if (p_.stats_in) {
      float scale[2], mean_scale[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int holder = (row - row_) / 4 + 8 * h + lane_index() / 4;
        const float r = __shfl_sync(kAllLanes, norm_.x, holder);
        mean_scale[h] = __shfl_sync(kAllLanes, norm_.y, holder);
        scale[h] = p_.stats_scale_residual ? 1 : r;
        residual_scale[h] = p_.stats_scale_residual ? r : 1;
      }
#pragma unroll
      for (int h = 0; h < kHalves; ++h) {
        with_columns(bias[h], [&](int i, float term) { halves[h][i] = halves[h][i] * scale[half_of(i)] + term; });
        with_columns(shift[h], [&](int i, float term) { halves[h][i] += mean_scale[half_of(i)] * term; });
      }
    } else if (p_.bias) {
#pragma unroll
      for (int h = 0; h < kHalves; ++h) with_columns(bias[h], [&](int i, float term) { halves[h][i] += term; });
    }

    float(&values)[kCount] = halves[0];
    activate<T>(p_.activation, values);
    if constexpr (kGated) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] *= halves[1][i];
    }
    uint32_t packed[kCount / 2];
    if (p_.residual) {
      output_.read_residual(row, column, packed);
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const float2 residual = unpack<T>(packed[i / 2]);
        values[i] += residual.x * residual_scale[half_of(i)];
        values[i + 1] += residual.y * residual_scale[half_of(i)];
      }
      // The last piece's slot has had time to empty.
      if (const int later = piece + kSlots - 1; kSlots < kPieces && piece > 0 && later < kPieces) {
        output_.prefetch(kSlots - 1, row_of(later), column_of(later));
      }
    }
    float2 statistics;
    if (!kGated && p_.stats_out) {
      statistics = take_statistics(p_, values);
      if (p_.gain) with_columns(gain, [&](int i, float factor) { values[i] *= factor; });
    }
    pack_all<T>(packed, values);
    output_.write(row, column, packed);
    if (!kGated && p_.stats_out) write_statistics<kChunk>(p_, statistics, row, column);  // after the fence, which would wait for it
  }

  const GemmParams& p_;
  OutputStage<kChunk, kSlots> output_;
  int row_, column_, pieces_;
  Columns bias_ = {}, shift_ = {}, gain_ = {};
  float2 norm_ = {};
};

}  // namespace warpnet
