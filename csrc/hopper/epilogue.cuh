// What the Hopper GEMM kernels do to a warp's finished sums: bias, activation, gate, residual and folded norms.
//
// The sums are finished in a few passes of a loop that is not unrolled. Every pass works on the first registers, and
// then moves the remaining sums down into them. The number of passes is a compromise. The warp is alone on its
// scheduler, where a branch costs as much as forty arithmetic instructions, which favours few passes; but inside a
// model each kernel's code comes cold from memory, which favours a short loop.
#pragma once

#include <utility>

#include "common/activation.cuh"
#include "hopper/folded_norm.cuh"
#include "hopper/output_stage.cuh"

namespace warpnet {

// A warp has 16 rows of kN sums in each of kSlabs slabs, which lie 64 rows apart. A gated tile is the gate, then the up
// projection. A pass takes kPassWidth output columns of one slab, and has a buffer of its own if kBuffered.
template <int kN_, Result kResult_, int kSlabs_, int kPassWidth_, bool kBuffered>
struct OutputShape {
  static constexpr Result kResult = kResult_;
  static constexpr bool kGated = kResult == Result::kGated;
  static constexpr int kN = kN_, kOutN = kGated ? kN / 2 : kN, kSlabs = kSlabs_, kPassWidth = kPassWidth_;
  static constexpr int kChunk = kOutN % 32 ? 16 : kOutN % 64 ? 32 : 64;  // the widest swizzle that divides a row
  static constexpr int kSlabPasses = kOutN / kPassWidth, kPasses = kSlabs * kSlabPasses,
                       kBuffers = kBuffered ? kPasses : 1;
  using Stage = OutputStage<kChunk, kPassWidth / kChunk, kPasses, kBuffers>;
  static constexpr int kWarpOutputBytes = kResult == Result::kFp32 ? 0 : Stage::kBytes;
  static_assert(kSlabs <= 2 && (kSlabPasses == 1 || (!kGated && kPassWidth % 64 == 0 && kOutN % kPassWidth == 0)));
};

template <class T, class S>
class Epilogue {
  static constexpr int kHalves = S::kGated ? 2 : 1, kWords = ceil_div(S::kOutN, 64);
  static constexpr int kValues = S::kPassWidth / 2, kChunkValues = S::kChunk / 2, kChunks = S::kPassWidth / S::kChunk;
  using Slab = float[S::kN / 2];

 public:
  DEVICE Epilogue(const GemmParams& p, const OutputMaps& maps, char* buffers, Barrier landed)
      : p_(p), output_(p, maps, buffers, landed) {}

  // Starts fetching what `finish` will read, so that it arrives during the main loop.
  DEVICE void prepare(int row, int column) {
    row_ = row, column_ = column;
    if (p_.residual) output_.fetch_residual([&](int index) { return pass(index); });
    load_vector(bias_, p_.bias);
    load_vector(shift_, p_.shift);
    if constexpr (!S::kGated) load_vector(gain_, p_.gain);
    if (p_.stats_in)
      norm_ = read_statistics<2 / S::kSlabs>(p_, row + lane_index() % 16 + lane_index() / 16 % S::kSlabs * 64);
  }

  DEVICE void finish(Slab (&sums)[S::kSlabs]) {
#pragma unroll 1
    for (int index = 0;;) {
      finish_pass(pass(index), sums[0]);
      if (++index == S::kPasses) break;
      if (S::kBuffers == 1 && p_.residual) output_.fetch_residual([&](int) { return pass(index); });
      move_down(sums, std::make_integer_sequence<int, (S::kPasses - 1) * kHalves * kValues>{});
      if constexpr (S::kSlabPasses > 1) rotate(bias_), rotate(shift_), rotate(gain_);
    }
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void drain() const { tma_store_wait<0>(); }

 private:
  // A per-column vector. Lane l holds columns 2l and 2l + 1 of every 64, and hands them round by shuffles.
  using Columns = uint32_t[kHalves][kWords];

  DEVICE Pass pass(unsigned index) const {
    const int slab = S::kSlabs > 1 && index >= S::kSlabPasses;
    return {int(index), row_ + 64 * slab, column_ + int(index - slab * S::kSlabPasses) * S::kPassWidth};
  }

  DEVICE void finish_pass(Pass pass, Slab& values) {
    float residual_scale[] = {1, 1};
    if (p_.stats_in) {
      float scale[2], mean[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int holder = (pass.row - row_) / 4 + 8 * h + lane_index() / 4;  // lane l has row l % 16 of slab l / 16
        const float inverse_deviation = __shfl_sync(kAllLanes, norm_.x, holder);
        mean[h] = __shfl_sync(kAllLanes, norm_.y, holder);
        scale[h] = p_.stats_scale_residual ? 1 : inverse_deviation;
        residual_scale[h] = p_.stats_scale_residual ? inverse_deviation : 1;
      }
      with_columns(bias_, [&](int i, float bias) { values[i] = values[i] * scale[half_of(i)] + bias; });
      with_columns(shift_, [&](int i, float shift) { values[i] += mean[half_of(i)] * shift; });
    } else if (p_.bias) {
      with_columns(bias_, [&](int i, float bias) { values[i] += bias; });
    }
    activate<T>(p_.activation, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] = function(values[i]);
    });
    if constexpr (S::kGated) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] *= values[kValues + i];
    }
    if (p_.residual) {
      output_.read_residual(pass, [&](int c, const auto& packed) {
#pragma unroll
        for (int i = 0; i < kChunkValues; i += 2) {
          const float2 residual = unpack<T>(packed[i / 2]);
          values[c * kChunkValues + i] += residual.x * residual_scale[half_of(i)];
          values[c * kChunkValues + i + 1] += residual.y * residual_scale[half_of(i)];
        }
      });
    }

    const bool feeds_norm = !S::kGated && p_.stats_out;
    float2 statistics[kChunks];
    if (feeds_norm) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) statistics[c] = take_statistics<kChunkValues>(p_, &values[c * kChunkValues]);
      if (p_.gain) with_columns(gain_, [&](int i, float gain) { values[i] *= gain; });
    }
    output_.write(pass, [&](int c, auto& packed) {
#pragma unroll
      for (int i = 0; i < kChunkValues; i += 2)
        packed[i / 2] = pack<T>(values[c * kChunkValues + i], values[c * kChunkValues + i + 1]);
    });
    if (feeds_norm) {  // after the output's fence, which would wait for these stores
#pragma unroll
      for (int c = 0; c < kChunks; ++c)
        write_statistics<S::kChunk>(p_, statistics[c], pass.row, pass.column + c * S::kChunk);
    }
  }

  DEVICE void load_vector(Columns& columns, const void* vector) const {
    const int first = column_ + 2 * lane_index(), room = vector ? p_.n - first : 0;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const uint16_t* from = static_cast<const uint16_t*>(vector) + half * p_.vector_pitch + first;
#pragma unroll
      for (int w = 0; w < kWords; ++w) columns[half][w] = load_word_if(64 * w < room, from + 64 * w);
    }
  }

  // Brings the next pass's sums to the front. This is a fold expression because the compiler does not always unroll
  // such a loop, and then puts the sums in local memory.
  template <int... kIndex>
  static DEVICE void move_down(Slab (&sums)[S::kSlabs], std::integer_sequence<int, kIndex...>) {
    [[maybe_unused]] constexpr int kStep = kHalves * kValues, kSlab = S::kN / 2;
    ((sums[kIndex / kSlab][kIndex % kSlab] = moved(sums[(kIndex + kStep) / kSlab][(kIndex + kStep) % kSlab])), ...);
  }

  // Brings the next pass's columns to the front.
  static DEVICE void rotate(Columns& columns) {
    uint32_t old[kWords];
#pragma unroll
    for (int w = 0; w < kWords; ++w) old[w] = columns[0][w];
#pragma unroll
    for (int w = 0; w < kWords; ++w) columns[0][w] = old[(w + S::kPassWidth / 64) % kWords];
  }

  // Calls `function` with the index of each of a pass's values, and its column's element of the vector.
  template <class Function>
  static DEVICE void with_columns(const Columns& columns, Function function) {
#pragma unroll
    for (int i = 0; i < kHalves * kValues; i += 4) {
      const uint32_t word = columns[i / kValues][i % kValues / 32];
      const float2 pair = unpack<T>(__shfl_sync(kAllLanes, word, i % kValues % 32 + lane_index() % 4));
#pragma unroll
      for (int j = 0; j < 4; ++j) function(i + j, j % 2 ? pair.y : pair.x);
    }
  }

  const GemmParams& p_;
  typename S::Stage output_;
  int row_, column_;
  Columns bias_, shift_, gain_;
  float2 norm_ = {};
};

}  // namespace warpnet
