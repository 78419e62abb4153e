// A grouped GEMM on mma.sync, for experts that each have many rows: on cards before Hopper, and for quantised weights.
//
// A block takes a tile of up to 64 places, which it gathers from x, and eight bands of its expert's weight. Each of the
// four warps unpacks two of those, a gate's and its up projection's or two neighbours, and uses them for all the
// places. The rate of mma.sync bounds it.
#include "experts/readers.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 32 * kGroupedBands / 2, kGroups = kGroupedRows / 8;
constexpr int kRowsAtOnce = kThreads / 8;  // of x, in a copy

template <class T, class Reader>
__global__ void __launch_bounds__(kThreads, 3) experts_grouped(const __grid_constant__ ExpertParams p) {
  extern __shared__ __align__(128) char shared[];
  wait_for_previous_kernel();
  const int across = ceil_div(p.n << p.gated, kGroupedBands * kBandRows), warp = warp_index(), lane = lane_index();
  const ExpertTile tile = ExpertTile::at(p, blockIdx.x / across);
  if (!tile.count) return;
  const int first = (blockIdx.x % across * kGroupedBands + 2 * warp) * kBandRows >> p.gated;
  const int columns[] = {first, p.gated ? first : first + kBandRows};
  // A band past the end repeats the last, and is not stored.
  const int rows[] = {first_row(p, tile.expert) + min(columns[0], p.n - kBandRows),
                      first_row(p, tile.expert, p.gated) + min(columns[1], p.n - kBandRows)};
  const Reader readers[] = {{p, rows[0]}, {p, rows[1]}};
  const T* sources[kGroupedRows / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < kGroupedRows / kRowsAtOnce; ++i) {
    const int64_t row = tile.source(p, min(i * kRowsAtOnce + int(threadIdx.x) / 8, tile.count - 1));
    sources[i] = static_cast<const T*>(p.x) + row * p.k + lane % 8 * 8;
  }

  const uint64_t policy = l2_policy(p.evict_first);
  const int tiles = p.k / kTileColumns, stage_bytes = p.x_bytes + kGroupedBands * p.weight_bytes;
  const int own_weights = p.x_bytes + 2 * warp * p.weight_bytes;
  const auto fetch = [&](int index) {
    const uint32_t to = shared_address(shared) + index % kGroupedStages * stage_bytes;
    if (index < tiles) {
#pragma unroll
      for (int b = 0; b < 2; ++b) readers[b].copy(p, to + own_weights + b * p.weight_bytes, index, 1, policy);
#pragma unroll
      for (int i = 0; i < kGroupedRows / kRowsAtOnce; ++i) {
        if (i * kRowsAtOnce < tile.count)
          copy_async(to + swizzled<1>(i * kRowsAtOnce + threadIdx.x / 8, lane % 8), sources[i] + index * kTileColumns,
                     true);
      }
    }
    copy_async_commit();
  };

  float sums[kGroups][2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float bias = bias_at<T>(p, rows[i / 4] + lane / 4 * 2 + i % 4 / 2);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) sums[group][i / 4][i % 4] = bias;
  }
#pragma unroll 1
  for (int index = 0; index < kGroupedStages - 1; ++index) fetch(index);
#pragma unroll 1
  for (int index = 0; index < tiles; ++index) {
    copy_async_wait<kGroupedStages - 2>();
    __syncthreads();  // this stage has landed, and no warp still reads the last
    fetch(index + kGroupedStages - 1);
    const char* from = shared + index % kGroupedStages * stage_bytes;
    Runs<T> runs[2];
    Reader::unpacking(p, [&](auto unpack) {
      unpack(from + own_weights, 0, runs[0]);
      unpack(from + own_weights + p.weight_bytes, 0, runs[1]);
    });
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group % (kRowsAtOnce / 8) == 0 && 8 * group >= tile.count) break;
      Vector<T> x[2];
#pragma unroll
      for (int j = 0; j < 2; ++j)
        x[j] = Vector<T>::load(reinterpret_cast<const T*>(from + swizzled<1>(8 * group + lane / 4, 4 * j + lane % 4)));
#pragma unroll
      for (int b = 0; b < 2; ++b) multiply<Reader>(sums[group][b], runs[b], x);
    }
  }

#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    if (8 * group >= tile.count) break;
    auto& own = sums[group];
    if (p.gated) apply_gate<T>(p, own[0], own[1]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int place = 8 * group + lane % 4 * 2 + i;
      const int64_t to = int64_t(tile.first + place) * p.n + first + lane / 4 * 2;
      if (place >= tile.count || first >= p.n) continue;
      if (p.gated) {
        *reinterpret_cast<uint32_t*>(static_cast<T*>(p.out) + to) = pack<T>(own[0][i], own[0][2 + i]);
      } else {
        float* out = static_cast<float*>(p.out) + to;
        *reinterpret_cast<float2*>(out) = {own[0][i], own[0][2 + i]};
        if (columns[1] < p.n) *reinterpret_cast<float2*>(out + kBandRows) = {own[1][i], own[1][2 + i]};
      }
    }
  }
}

template <class T, class Reader>
void launch(const ExpertParams& p, Queue& queue) {
  const int64_t across = ceil_div(p.n << p.gated, kGroupedBands * kBandRows);
  const int bytes = kGroupedStages * (p.x_bytes + kGroupedBands * p.weight_bytes);
  queue.launch(experts_grouped<T, Reader>, {across * p.tile_count, kThreads, bytes}, p);
}

const bool registered = for_each_reader([](std::string format, auto* reader, auto value) {
  using T = decltype(value);
  add_launcher<T>("experts_grouped_" + format, launch<T, std::remove_pointer_t<decltype(reader)>>);
});

}  // namespace
}  // namespace warpnet
