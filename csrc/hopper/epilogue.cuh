// What the Hopper GEMM kernels do to a warp's finished sums: bias, activation, gate, residual and folded norms.
//
// Each step runs over all the sums, in place, behind one branch. The warp is alone on its scheduler, where a branch
// costs as much as forty arithmetic instructions, so choosing the steps piece by piece would triple the time.
#pragma once

#include "common/activation.cuh"
#include "hopper/folded_norm.cuh"
#include "hopper/output_stage.cuh"

namespace warpnet {

// The columns that a kN-wide tile gives, and the widest chunk that divides them.
template <int kN, bool kGated>
struct OutputShape {
  static constexpr int kOutN = kGated ? kN / 2 : kN;
  static constexpr int kChunk = kOutN % 32 ? 16 : kOutN % 64 ? 32 : 64, kChunks = kOutN / kChunk;
  static constexpr int kSlotBytes = 16 * kChunk * 2;
};

// A warp has 16 rows in each of kSlabs slabs, which lie 64 rows apart. A gated tile is the gate, then the up projection.
template <class T, int kN, bool kGated, int kSlabs, int kSlots>
class Epilogue {
  using Shape = OutputShape<kN, kGated>;
  static constexpr int kOutN = Shape::kOutN, kChunk = Shape::kChunk, kChunks = Shape::kChunks, kCount = kChunk / 2;
  using Sums = float[kSlabs][kN / 2];
  static_assert(kSlabs <= 2);

 public:
  DEVICE Epilogue(const GemmParams& p, const OutputMaps& maps, char* slots, Barrier landed) : p_(p), output_(p, maps, slots, landed) {}

  // Starts fetching all that `finish` will read, so that it arrives during the main loop.
  DEVICE void prepare(int row, int column) {
    row_ = row, column_ = column;
    output_.start(row, column);
    load_vector(bias_, p_.bias);
    load_vector(shift_, p_.shift);
    if constexpr (!kGated) load_vector(gain_, p_.gain);
    if (p_.stats_in) norm_ = read_statistics<2 / kSlabs>(p_, row + lane_index() % 16 + lane_index() / 16 % kSlabs * 64);
  }

  DEVICE void finish(Sums& sums) {
    if (p_.stats_in) {
      add_norm_terms(sums);
    } else if (p_.bias) {
      with_columns(bias_, [&](int s, int i, float bias) { sums[s][i] += bias; });
    }
    activate<T>(p_.activation, [&](auto function) { each([&](int s, int i) { sums[s][i] = function(sums[s][i]); }); });
    if constexpr (kGated) each([&](int s, int i) { sums[s][i] *= sums[s][kOutN / 2 + i]; });
    if (p_.residual) add_residual(sums);

    const bool feeds_norm = !kGated && p_.stats_out;
    float2 statistics[kSlabs][kChunks];
    if (feeds_norm) {
      each_chunk([&](int s, int c) { statistics[s][c] = take_statistics<kCount>(p_, &sums[s][c * kCount]); });
      if (p_.gain) with_columns(gain_, [&](int s, int i, float gain) { sums[s][i] *= gain; });
    }
    output_.write([&](int s, int c, auto& packed) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) packed[i / 2] = pack<T>(sums[s][c * kCount + i], sums[s][c * kCount + i + 1]);
    });
    if (feeds_norm) {  // after the output's fence, which would wait for these stores
      each_chunk([&](int s, int c) { write_statistics<kChunk>(p_, statistics[s][c], row_ + 64 * s, column_ + c * kChunk); });
    }
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void drain() const { output_.drain(); }

 private:
  // A per-column vector. Lane l holds columns 2l and 2l + 1 of every 64, and hands them round by shuffles.
  using Columns = uint32_t[kGated ? 2 : 1][ceil_div(kOutN, 64)];

  template <class Function>
  static DEVICE void each(Function function) {
#pragma unroll
    for (int i = 0; i < kSlabs * kOutN / 2; ++i) function(i / (kOutN / 2), i % (kOutN / 2));
  }

  template <class Function>
  static DEVICE void each_chunk(Function function) {
#pragma unroll
    for (int piece = 0; piece < kSlabs * kChunks; ++piece) function(piece / kChunks, piece % kChunks);
  }

  DEVICE void load_vector(Columns& columns, const void* vector) const {
    const int first = column_ + 2 * lane_index(), room = vector ? p_.n - first : 0;
#pragma unroll
    for (int half = 0; half < kN / kOutN; ++half) {
      const uint16_t* from = static_cast<const uint16_t*>(vector) + half * p_.vector_pitch + first;
#pragma unroll
      for (int c = 0; c < kOutN; c += 64) columns[half][c / 64] = load_word_if(c < room, from + c);
    }
  }

  // Calls `function` with each sum's slab and index, and its column's element of the vector.
  template <class Function>
  static DEVICE void with_columns(const Columns& columns, Function function) {
#pragma unroll
    for (int i = 0; i < kN / 2; i += 4) {
      const int half = i / (kOutN / 2), within = i % (kOutN / 2);
      const float2 pair = unpack<T>(__shfl_sync(kAllLanes, columns[half][within / 32], within % 32 + lane_index() % 4));
#pragma unroll
      for (int j = 0; j < 4 * kSlabs; ++j) function(j / 4, i + j % 4, j % 2 ? pair.y : pair.x);
    }
  }

  // One of a lane's values for each of its rows, from the lanes that hold them: lane l has row l % 16 of slab l / 16.
  static DEVICE void to_rows(float held, float (&rows)[kSlabs][2]) {
#pragma unroll
    for (int r = 0; r < 2 * kSlabs; ++r) rows[r / 2][r % 2] = __shfl_sync(kAllLanes, held, 8 * r + lane_index() / 4);
  }

  DEVICE void add_norm_terms(Sums& sums) const {
    float scale[kSlabs][2], mean[kSlabs][2];
    to_rows(p_.stats_scale_residual ? 1 : norm_.x, scale);
    to_rows(norm_.y, mean);
    with_columns(bias_, [&](int s, int i, float bias) { sums[s][i] = sums[s][i] * scale[s][half_of(i)] + bias; });
    with_columns(shift_, [&](int s, int i, float shift) { sums[s][i] += mean[s][half_of(i)] * shift; });
  }

  DEVICE void add_residual(Sums& sums) {
    float scale[kSlabs][2];
    to_rows(p_.stats_scale_residual ? norm_.x : 1, scale);
    output_.read_residual([&](int s, int c, const auto& packed) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const float2 residual = unpack<T>(packed[i / 2]);
        sums[s][c * kCount + i] += residual.x * scale[s][half_of(i)];
        sums[s][c * kCount + i + 1] += residual.y * scale[s][half_of(i)];
      }
    });
  }

  const GemmParams& p_;
  OutputStage<kChunk, kChunks, kSlabs, kSlots> output_;
  int row_, column_;
  Columns bias_, shift_, gain_;
  float2 norm_ = {};
};

}  // namespace warpnet
