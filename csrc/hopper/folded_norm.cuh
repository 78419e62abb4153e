// Lets the GEMMs on either side of a norm do its work. Write the norm of a row y as r * (y - mean) * g + b, where r is
// the inverse deviation.
//
//   The product that makes y stores z = y * g (`gain`) and each chunk's mean and variance (`stats_out`).
//   A product that takes the norm as x computes r * (z W^T) - r * mean * (g W^T) + (b W^T + bias).
//   One that takes it as residual adds r * z - r * mean * g + (b + bias).
//
// In both cases the vector that multiplies the mean arrives as `shift`, and the constant terms as `bias`.
// Statistics are [chunks, m] pairs of mean and variance. An RMS norm takes its squares about zero.
#pragma once

#include "common/fragment.cuh"
#include "common/ptx.cuh"
#include "interface/gemm.h"

namespace warpnet {

// Returns r and -r * mean of `row`. With kShares = 2, lanes l and l + 16 have the same row and share out its chunks.
// Means are taken relative to the first chunk's, so that their variance is not a difference of large squares.
template <int kShares>
DEVICE float2 read_statistics(const GemmParams& p, int row) {
  constexpr int kInFlight = 12;
  const float2* stats = static_cast<const float2*>(p.stats_in) + row;
  const int count = row < p.m ? p.stats_in_parts : 0;
  const float origin = count ? stats->x : 0;
  float sum = 0, squares = 0;
  int first = lane_index() / 16 % kShares;
  stats += first * p.m;
#pragma unroll 1
  do {
    float2 parts[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, stats += kShares * p.m) {
      if (i * kShares < count - first) parts[i] = *stats;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float distance = i * kShares < count - first ? parts[i].x - origin : 0;
      sum += distance;
      squares += distance * distance + parts[i].y;
    }
  } while ((first += kShares * kInFlight) < count);
  if constexpr (kShares == 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, 16);
    squares += __shfl_xor_sync(kAllLanes, squares, 16);
  }
  const float share = fast_reciprocal(p.stats_in_parts), distance = sum * share;
  const float scale = rsqrtf(max_or_nan(squares * share - distance * distance, 0) + p.eps);
  return {scale, -(origin + distance) * scale};
}

// The mean and variance of one of a quad's rows of a chunk: the upper in even lanes, the lower in odd ones.
template <int kCount>
DEVICE float2 take_statistics(const GemmParams& p, const float* values) {
  constexpr int kWidth = 2 * kCount;
  float mean[2], sums[4], squares[4] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i % 4] = i < 4 ? values[i] : sums[i % 4] + values[i];
#pragma unroll
  for (int h = 0; h < 2; ++h)
    mean[h] = quad_sum(sums[2 * h] + sums[2 * h + 1]) * (p.norm == NormKind::kLayer ? 1.f / kWidth : 0);
#pragma unroll
  for (int i = 0; i < kCount; ++i) squares[i % 4] += (values[i] - mean[half_of(i)]) * (values[i] - mean[half_of(i)]);
  const float2 top{mean[0], quad_sum(squares[0] + squares[1]) * (1.f / kWidth)};
  const float2 bottom{mean[1], quad_sum(squares[2] + squares[3]) * (1.f / kWidth)};
  return lane_index() % 2 ? bottom : top;
}

// `row` and `column` are the corner of a warp's chunk.
template <int kWidth>
DEVICE void write_statistics(const GemmParams& p, float2 statistics, int row, int column) {
  row += lane_index() / 4 + lane_index() % 2 * 8;
  if (lane_index() % 4 < 2 && row < p.m && column < p.n) {
    static_cast<float2*>(p.stats_out)[int64_t(unsigned(column) / kWidth) * p.m + row] = statistics;
  }
}

}  // namespace warpnet
