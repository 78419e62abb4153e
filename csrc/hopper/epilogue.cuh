// What the Hopper GEMM kernels do to a warp's finished sums, a chunk of 16 x kWidth at a time.
//
// Besides bias, activation, gate and residual, it can stand in for a norm between two products. Write the norm of a
// row y as r * (y - mean) * g + b, where r is the inverse deviation.
//
//   The product that makes y stores z = y * g (`gain`) and each chunk's mean and variance (`stats_out`).
//   A product that takes the norm as x computes r * (z W^T) - r * mean * (g W^T) + (b W^T + bias).
//   One that takes it as residual adds r * z - r * mean * g + (b + bias).
//
// In both cases the vector that multiplies the mean arrives as `shift`, and the constant terms as `bias`.
#pragma once

#include "common/activation.cuh"
#include "common/fragment.cuh"

namespace warpnet {

// The widest chunk that divides a tile; at most 64, since each lane carries two columns of every vector.
constexpr int chunk_width(int columns) { return columns < 64 ? columns : columns % 64 ? 32 : 64; }

// The folded norm of a lane's two rows.
struct RowNorm {
  float scale[2] = {1, 1}, shift[2] = {};

  // A quad's lanes share out the chunks' statistics. Means are taken relative to the first chunk's, so that their
  // variance is not a difference of large squares.
  DEVICE RowNorm(const GemmParams& p, int warp_row) {
    if (!p.stats_in) return;
    const float2* stats[2];
    float origin[2], sum[2] = {}, squares[2] = {};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      stats[h] = static_cast<const float2*>(p.stats_in) + min(warp_row + lane_index() / 4 + 8 * h, p.m - 1);
      origin[h] = stats[h]->x;
    }
    constexpr int kInFlight = 6;
#pragma unroll 1
    for (int first = lane_index() % 4; first < p.stats_in_parts; first += 4 * kInFlight) {
      float2 parts[2 * kInFlight];
#pragma unroll
      for (int i = 0; i < 2 * kInFlight; ++i) {
        if (first + i / 2 * 4 < p.stats_in_parts) parts[i] = stats[i % 2][int64_t(first + i / 2 * 4) * p.m];
      }
#pragma unroll
      for (int i = 0; i < 2 * kInFlight; ++i) {
        if (first + i / 2 * 4 >= p.stats_in_parts) continue;
        const float distance = parts[i].x - origin[i % 2];
        sum[i % 2] += distance;
        squares[i % 2] += distance * distance + parts[i].y;
      }
    }
    const float share = fast_reciprocal(p.stats_in_parts);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float distance = quad_sum(sum[h]) * share, mean = origin[h] + distance;
      scale[h] = rsqrtf(max_or_nan(quad_sum(squares[h]) * share - distance * distance, 0) + p.eps);
      shift[h] = -mean * scale[h];
    }
  }

  RowNorm() = default;
};

// A chunk of each per-column vector. Lane l holds columns 2l and 2l + 1 and hands them round by shuffles, so they
// can be fetched before the main loop at the price of one register each.
struct Columns {
  uint32_t bias = 0, shift = 0, gain = 0;

  // `offset` is n for the up half of a gated weight.
  DEVICE Columns(const GemmParams& p, int column, int offset = 0) {
    column += 2 * lane_index();
    if (p.bias) bias = load_pair(static_cast<const uint16_t*>(p.bias) + offset, column, p.n);
    if (p.shift) shift = load_pair(static_cast<const uint16_t*>(p.shift) + offset, column, p.n);
    if (p.gain) gain = load_pair(p.gain, column, p.n);
  }

  Columns() = default;

  // The two columns of `vector` behind values i and i + 1.
  template <class T>
  static DEVICE float2 at(uint32_t vector, int i) {
    return unpack<T>(__shfl_sync(kAllLanes, vector, i / 4 * 4 + lane_index() % 4));
  }
};

template <class T, int kWidth>
struct Chunk {
  static constexpr int kCount = kWidth / 2;
  float values[kCount];

  // The sums with their bias, and the folded norm's terms.
  DEVICE Chunk(const GemmParams& p, const float* sums, const RowNorm& norm, const Columns& columns) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = sums[i];
    if (p.stats_in) {
      const float scale[] = {p.stats_scale_residual ? 1 : norm.scale[0], p.stats_scale_residual ? 1 : norm.scale[1]};
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        const float2 bias = Columns::at<T>(columns.bias, i), shift = Columns::at<T>(columns.shift, i);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          values[i + 2 * h] = values[i + 2 * h] * scale[h] + (norm.shift[h] * shift.x + bias.x);
          values[i + 2 * h + 1] = values[i + 2 * h + 1] * scale[h] + (norm.shift[h] * shift.y + bias.y);
        }
      }
    } else if (p.bias) {
      with_columns(columns.bias, [](float& value, float bias) { value += bias; });
    }
  }

  DEVICE void gate(const Chunk& up) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= up.values[i];
  }

  DEVICE void add_residual(const GemmParams& p, const uint32_t* packed, const RowNorm& norm) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float scale = p.stats_scale_residual ? norm.scale[half_of(i)] : 1;
      const float2 residual = unpack<T>(packed[i / 2]);
      values[i] += residual.x * scale;
      values[i + 1] += residual.y * scale;
    }
  }

  // Records the statistics for a folded norm, applies its gain and rounds.
  DEVICE void finish(const GemmParams& p, const Columns& columns, int warp_row, int column, uint32_t* packed) {
    if (p.stats_out) {
      record_statistics(p, warp_row, column);
      if (p.gain) with_columns(columns.gain, [](float& value, float gain) { value *= gain; });
    }
#pragma unroll
    for (int i = 0; i < kCount; i += 2) packed[i / 2] = pack<T>(values[i], values[i + 1]);
  }

 private:
  template <class Function>
  DEVICE void with_columns(uint32_t vector, Function function) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float2 pair = Columns::at<T>(vector, i);
#pragma unroll
      for (int j = 0; j < 4; ++j) function(values[i + j], j % 2 ? pair.y : pair.x);
    }
  }

  // stats_out is [n / kWidth, m] pairs of mean and variance. An RMS norm takes its squares about zero.
  DEVICE void record_statistics(const GemmParams& p, int warp_row, int column) const {
    float mean[2], partial[4] = {}, squares[4] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) partial[i % 4] += values[i];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      mean[h] = quad_sum(partial[2 * h] + partial[2 * h + 1]) * (p.norm == NormKind::kLayer ? 1.f / kWidth : 0);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) squares[i % 4] += (values[i] - mean[half_of(i)]) * (values[i] - mean[half_of(i)]);
    const float2 top{mean[0], quad_sum(squares[0] + squares[1]) * (1.f / kWidth)};
    const float2 bottom{mean[1], quad_sum(squares[2] + squares[3]) * (1.f / kWidth)};
    const int row = warp_row + lane_index() / 4 + lane_index() % 2 * 8;
    if (lane_index() % 4 < 2 && row < p.m && column < p.n) {
      static_cast<float2*>(p.stats_out)[int64_t(column / kWidth) * p.m + row] = lane_index() % 2 ? bottom : top;
    }
  }
};

}  // namespace warpnet
