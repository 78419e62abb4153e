// What the portable GEMM kernels share: where a tile's columns come from, and what happens to a finished sum.
#pragma once

#include "common/activation.cuh"
#include "interface/gemm.h"

namespace warpnet {

// The output columns of a tile that is kTileN weight rows wide. A gated tile is half gate rows, half up rows.
template <int kTileN>
__host__ DEVICE int output_width(const GemmParams& p) {
  return p.gated ? kTileN / 2 : kTileN;
}

// The weight row behind column `index` of the tile that starts at output column `first`.
// Columns past the edge, which are never stored, repeat the last row.
template <int kTileN>
DEVICE int weight_row(const GemmParams& p, int first, int index) {
  const bool up = p.gated && index >= kTileN / 2;
  return min(first + index - (up ? kTileN / 2 : 0), p.n - 1) + (up ? p.n : 0);
}

// Finishes and stores one element. `row` counts through the whole batch; `up` matters only to a gated weight.
template <class T>
DEVICE void finish_element(const GemmParams& p, int64_t row, int column, float sum, float up) {
  const T* bias = static_cast<const T*>(p.bias);
  float value[] = {sum + (bias ? float(bias[column]) : 0)};
  if (p.fp32_out) {
    if (p.residual) value[0] += static_cast<const float*>(p.residual)[row * p.n + column];
    static_cast<float*>(p.out)[row * p.n + column] = value[0];
    return;
  }
  activate<T>(p.activation, value);
  if (p.gated) value[0] *= up + (bias ? float(bias[p.n + column]) : 0);
  if (p.residual) value[0] += float(static_cast<const T*>(p.residual)[row * p.n + column]);
  static_cast<T*>(p.out)[row * p.n + column] = T(value[0]);
}

// Finishes and stores the eight elements of a row from `column` on, or those of them that exist.
template <class T>
DEVICE void finish_vector(const GemmParams& p, int64_t row, int column, const float* sums, const float* ups) {
  const T* bias = static_cast<const T*>(p.bias);
  const int64_t offset = row * p.n;
  const auto gate_bias = bias ? Vector<T>::load(bias, column, p.n) : Vector<T>{};
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = sums[i] + gate_bias[i];
  if (p.fp32_out) {
    const float* residual = static_cast<const float*>(p.residual);
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const auto added = residual ? Vector<float>::load(residual + offset, column + i, p.n) : Vector<float>{};
      Vector<float>::from(
          {values[i] + added[0], values[i + 1] + added[1], values[i + 2] + added[2], values[i + 3] + added[3]})
          .store(static_cast<float*>(p.out) + offset, column + i, p.n);
    }
    return;
  }
  activate<T>(p.activation, values);
  if (p.gated) {
    const auto up_bias = bias ? Vector<T>::load(bias + p.n, column, p.n) : Vector<T>{};
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= ups[i] + up_bias[i];
  }
  if (p.residual) {
    const auto residual = Vector<T>::load(static_cast<const T*>(p.residual) + offset, column, p.n);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] += residual[i];
  }
  Vector<T>::from(values).store(static_cast<T*>(p.out) + offset, column, p.n);
}

// One block for each tile of each product. Blocks walk bands of tile rows, so that those running together share
// operands in L2.
template <int kTileM, int kTileN>
struct TileGrid {
  static constexpr int kBand = 16;
  unsigned product;
  int row, column;

  static int64_t blocks(const GemmParams& p) {
    return int64_t(p.batch) * ceil_div(p.m, kTileM) * ceil_div(p.n, output_width<kTileN>(p));
  }

  DEVICE explicit TileGrid(const GemmParams& p) {
    const int down = ceil_div(p.m, kTileM), across = ceil_div(p.n, output_width<kTileN>(p));
    product = blockIdx.x / (down * across);
    const int tile = blockIdx.x % (down * across), top = tile / (kBand * across) * kBand;
    const int height = min(kBand, down - top), within = tile - top * across;
    row = (top + within % height) * kTileM;
    column = within / height * output_width<kTileN>(p);
  }
};

}  // namespace warpnet
