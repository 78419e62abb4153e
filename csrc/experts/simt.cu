// The projections of experts on the CUDA cores: for float32, and for sizes that the other kernels do not take.
//
// A warp takes one column of the result for a tile of up to eight places. Reading x from L1 bounds it.
#include "experts/choice.cuh"
#include "experts/expert.cuh"

namespace warpnet {
namespace {

constexpr int kWarps = 8;

template <class T>
__global__ void __launch_bounds__(32 * kWarps) experts_simt(const __grid_constant__ ExpertParams p) {
  wait_for_previous_kernel();
  const int across = ceil_div(p.n, kWarps), column = blockIdx.x % across * kWarps + warp_index();
  const ExpertTile tile = ExpertTile::at(p, blockIdx.x / across);
  if (!tile.count || column >= p.n) return;
  const int rows[] = {first_row(p, tile.expert) + column, first_row(p, tile.expert, p.gated) + column};
  const T *weight = static_cast<const T*>(p.weight), *sources[kGatheredRows];
#pragma unroll
  for (int i = 0; i < kGatheredRows; ++i)
    sources[i] = static_cast<const T*>(p.x) + int64_t(tile.source(p, min(i, tile.count - 1))) * p.k;
  float sums[kGatheredRows][2] = {};
#pragma unroll 2
  for (int at = lane_index(); at < p.k; at += 32) {
    const float first = weight[int64_t(rows[0]) * p.k + at], second = weight[int64_t(rows[1]) * p.k + at];
#pragma unroll
    for (int i = 0; i < kGatheredRows; ++i) {
      const float x = sources[i][at];
      sums[i][0] += x * first, sums[i][1] += x * second;
    }
  }
  float value[] = {0}, up = 0;
#pragma unroll
  for (int i = 0; i < kGatheredRows; ++i) {
    const float first = warp_total(sums[i][0]), second = warp_total(sums[i][1]);
    if (lane_index() == i) value[0] = first, up = second;
  }
  if (lane_index() >= tile.count) return;
  const int64_t to = int64_t(tile.first + lane_index()) * p.n + column;
  value[0] += bias_at<T>(p, rows[0]);
  if (p.gated) {
    apply_gate<T>(p, value, {up + bias_at<T>(p, rows[1])});
    static_cast<T*>(p.out)[to] = T(value[0]);
  } else {
    static_cast<float*>(p.out)[to] = value[0];
  }
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>(
      "experts_simt", +[](const ExpertParams& p, Queue& queue) {
        queue.launch(experts_simt<T>, {int64_t(p.tile_count) * ceil_div(p.n, kWarps), 32 * kWarps}, p);
      });
});

}  // namespace
}  // namespace warpnet
