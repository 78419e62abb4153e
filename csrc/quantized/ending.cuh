// Applies the bias, activation, gate and residual to the sums of a GEMM of integer codes, and writes the result.
#pragma once

#include "common/activation.cuh"
#include "interface/tiles.h"

namespace warpnet {

// A thread finishes four columns from `column` in kCount rows, `step` apart from `row` and short of `end`.
// `read(values, up)` gives their sums, or those of the up projection.
template <class T, int kCount, class Read>
DEVICE void finish(const TiledGemmParams& p, int row, int step, int end, int column, Read read) {
  if (row >= end || column >= p.n) return;
  const bool whole = p.n % 4 == 0 && is_aligned(p.out, 16) && is_aligned(p.residual, 16);
  const int64_t first = int64_t(row) * p.n + column, pitch = int64_t(step) * p.n;
  const auto live = [&](int i) { return row + i * step < end; };
  const auto add_bias = [&](float (&sums)[4 * kCount], int from) {
    if (!p.bias) return;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float bias = static_cast<const T*>(p.bias)[from + min(column + c, p.n - 1)];
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[4 * i + c] += bias;
    }
  };

  float values[4 * kCount], others[4 * kCount] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (!p.residual || !whole || !live(i)) continue;
    const float4 four = __ldcg(reinterpret_cast<const float4*>(p.residual + first + i * pitch));
    others[4 * i] = four.x, others[4 * i + 1] = four.y, others[4 * i + 2] = four.z, others[4 * i + 3] = four.w;
  }
  read(values, false);
  add_bias(values, 0);
  if (p.gated) read(others, true), add_bias(others, p.n);
  activate<T>(p.activation, values);
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) values[i] = p.gated ? values[i] * others[i] : values[i] + others[i];

  float* floats = static_cast<float*>(p.out) + first;
  T* halves = static_cast<T*>(p.out) + first;
  if (whole) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float* v = values + 4 * i;
      if (live(i) && p.fp32_out) *reinterpret_cast<float4*>(floats + i * pitch) = {v[0], v[1], v[2], v[3]};
      if (live(i) && !p.fp32_out)
        *reinterpret_cast<uint2*>(halves + i * pitch) = {pack<T>(v[0], v[1]), pack<T>(v[2], v[3])};
    }
    return;
  }
#pragma unroll 1
  for (int c = 0; c < min(4, p.n - column); ++c) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float* v = values + 4 * i;
      const int64_t at = i * pitch + c;
      if (live(i) && p.fp32_out) floats[at] = v[0] + (p.residual ? __ldcg(p.residual + first + at) : 0);
      if (live(i) && !p.fp32_out) halves[at] = T(v[0]);
      v[0] = moved(v[1]), v[1] = moved(v[2]), v[2] = moved(v[3]);
    }
  }
}

}  // namespace warpnet
