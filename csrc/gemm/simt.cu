// True float32 GEMM on the CUDA cores; tensor cores would round the operands to 10 bits.
//
// gemm_simt: a block computes a 64 x 64 tile from 16-deep slices in shared memory, 4 x 4 values a thread, and is
// bound by its shared-memory reads. gemv_simt: a warp computes one output, for few rows or a small result.
#include "gemm/epilogue.cuh"

namespace warpnet {
namespace {

constexpr int kSide = 64, kDepth = 16, kThreads = 256;

__global__ void __launch_bounds__(kThreads) gemm_simt(const GemmParams p) {
  __shared__ __align__(16) float xs[kDepth][kSide + 4], ws[kDepth][kSide + 4];
  const TileGrid<kSide, kSide> tile(p);
  const int low = threadIdx.x % 16, high = threadIdx.x / 16;
  const float* x = static_cast<const float*>(p.x) + int64_t(tile.product) * p.m * p.k;
  const float* weight = static_cast<const float*>(p.weight) + int64_t(tile.product) * p.n * p.k;
  const float *x_rows[4], *weight_rows[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    x_rows[i] = x + int64_t(min(tile.row + high + 16 * i, p.m - 1)) * p.k;
    weight_rows[i] = weight + int64_t(weight_row<kSide>(p, tile.column, high + 16 * i)) * p.k;
  }
  float next_xs[4], next_ws[4];  // on their way while the slice before them is multiplied
  const auto fetch = [&](int k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      next_xs[i] = k < p.k ? x_rows[i][k] : 0;
      next_ws[i] = k < p.k ? weight_rows[i][k] : 0;
    }
  };
  wait_for_previous_kernel();
  fetch(low);

  float sums[4][4] = {};  // rows 4 * high + i and columns low + 16 * j, which puts a gate and its up in one thread
  for (int start = 0; start < p.k; start += kDepth) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      xs[low][high + 16 * i] = next_xs[i];
      ws[low][4 * high + i] = next_ws[i];
    }
    fetch(start + kDepth + low);
    __syncthreads();
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const auto a = Vector<float>::load(&xs[d][4 * high]), b = Vector<float>::load(&ws[d][4 * low]);
#pragma unroll
      for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += a[i / 4] * b[i % 4];
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int row = tile.row + 4 * high + i / 4, within = low + 16 * (i % 4);
    if (row < p.m && within < output_width<kSide>(p) && tile.column + within < p.n) {
      finish_element<float>(p, int64_t(tile.product) * p.m + row, tile.column + within, sums[i / 4][i % 4],
                            sums[i / 4][i % 2 + 2]);
    }
  }
}

DEVICE float warp_dot(const float* a, const float* b, int count) {
  float sum = 0;
#pragma unroll 8
  for (int i = lane_index(); i < count; i += 32) sum += a[i] * b[i];
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  return sum;
}

__global__ void __launch_bounds__(kThreads) gemv_simt(const GemmParams p) {
  wait_for_previous_kernel();
  const int64_t output = int64_t(blockIdx.x) * (kThreads / 32) + warp_index(), row = output % p.m,
                column = output / p.m;
  if (column >= p.n) return;
  const float *x = static_cast<const float*>(p.x) + row * p.k, *weight = static_cast<const float*>(p.weight);
  const float sum = warp_dot(x, weight + column * p.k, p.k);
  const float up = p.gated ? warp_dot(x, weight + (p.n + column) * p.k, p.k) : 0;
  if (lane_index() == 0) finish_element<float>(p, row, column, sum, up);
}

const bool registered = for_each_type<float>([](float) {
  add_launcher<float>(
      "gemm_simt", +[](const GemmParams& p, Queue& queue) {
        queue.launch(gemm_simt, {TileGrid<kSide, kSide>::blocks(p), kThreads}, p);
      });
  add_launcher<float>(
      "gemv_simt", +[](const GemmParams& p, Queue& queue) {
        queue.launch(gemv_simt, {ceil_div(int64_t(p.m) * p.n, kThreads / 32), kThreads}, p);
      });
});

}  // namespace
}  // namespace warpnet
