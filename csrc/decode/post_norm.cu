// Adds the RMS norm of a branch's result to a decoder's float32 residual stream. A block holds one row in registers.
// Memory bandwidth bounds a prompt, and one trip to L2 a step.
#include "decode/overlap.cuh"
#include "interface/post_norm.h"

namespace warpnet {
namespace {

DEVICE float warp_sum(float x) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

__global__ void __launch_bounds__(kPostNormThreads, 1) post_norm(const __grid_constant__ PostNormParams p) {
  __shared__ float sums[kPostNormThreads / 32];
  begin_overlap(p.overlap);
  const auto column = [](int v) -> int { return 4 * (v * blockDim.x + threadIdx.x); };
  const int64_t start = int64_t(blockIdx.x) * p.width;
  Vector<float> gains[kPostNormVectors] = {};
#pragma unroll
  for (int v = 0; v < kPostNormVectors; ++v) {
    if (column(v) < p.width) gains[v] = Vector<float>::load(p.gain + column(v));
  }
  wait_for_previous_kernel();

  Vector<float> x[kPostNormVectors] = {}, residual[kPostNormVectors] = {};
#pragma unroll
  for (int v = 0; v < kPostNormVectors; ++v) {
    if (column(v) < p.width) {
      x[v] = load_fresh(p.x + start + column(v));
      residual[v] = load_fresh(p.residual + start + column(v));
    }
  }
  float squares = 0;
#pragma unroll
  for (const auto& v : x) squares += (v[0] * v[0] + v[1] * v[1]) + (v[2] * v[2] + v[3] * v[3]);
  squares = warp_sum(squares);
  if (lane_index() == 0) sums[threadIdx.x / 32] = squares;
  __syncthreads();
  const float inverse = rsqrtf(warp_sum(32 * lane_index() < blockDim.x ? sums[lane_index()] : 0) / p.width + p.eps);
#pragma unroll
  for (int v = 0; v < kPostNormVectors; ++v) {
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = (residual[v][i] + x[v][i] * inverse * gains[v][i]) * p.scale;
    if (column(v) < p.width) Vector<float>::from(values).store(p.out + start + column(v));
  }
}

void launch(const PostNormParams& p, Queue& queue) {
  queue.launch(post_norm, {p.rows, 32 * ceil_div(p.width, 4 * 32 * kPostNormVectors), kNominalSharedBytes}, p);
}

const bool registered = (add_launcher("post_norm", launch), true);

}  // namespace
}  // namespace warpnet
