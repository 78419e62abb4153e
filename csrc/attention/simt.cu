// True float32 attention on the CUDA cores, written for exactness rather than speed.
//
// A block takes 16 queries of one head, four for each warp, and walks keys in blocks of 32 through shared memory. Each
// lane scores one key, then sums every 32nd element of the output.
#include "attention/tiles.cuh"
#include "common/ptx.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 128, kQueries = 16, kEach = 4, kKeys = 32, kMaxSize = 128;

struct Shared {
  float q[kQueries][kMaxSize + 1], k[kKeys][kMaxSize + 1], v[kKeys][kMaxSize + 1];
};

template <int kRows>
DEVICE void load_rows(float (&to)[kRows][kMaxSize + 1], const float* from, int64_t pitch, int rows, int head_size) {
  for (int r = warp_index(); r < kRows; r += kThreads / 32) {
    for (int c = lane_index(); c < kMaxSize; c += 32) to[r][c] = r < rows && c < head_size ? from[r * pitch + c] : 0;
  }
}

template <bool kPaged>
DEVICE void attend(const AttentionParams& p, const QueryTile& tile, Shared& shared) {
  const int lane = lane_index(), row = warp_index() * kEach, rows = min(tile.queries.length - tile.first, kQueries);
  const int64_t q_row = tile.queries.start + tile.first;
  const int kv_column = tile.head / (p.heads / p.kv_heads) * p.head_size;
  load_rows(shared.q, static_cast<const float*>(p.q) + q_row * p.q_pitch + tile.head * p.head_size, p.q_pitch, rows,
            p.head_size);
  float peak[kEach] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY}, sum[kEach] = {}, out[kEach][kMaxSize / 32] = {};

  for (int key = tile.first_key<kPaged>(p); key < tile.end(p, rows - 1); key += kKeys) {
    const int64_t offset = tile.key_row<kPaged>(p, key) * p.kv_pitch + kv_column;
    load_rows(shared.k, static_cast<const float*>(p.k) + offset, p.kv_pitch, tile.keys.length - key, p.head_size);
    load_rows(shared.v, static_cast<const float*>(p.v) + offset, p.kv_pitch, tile.keys.length - key, p.head_size);
    __syncthreads();
    float weight[kEach] = {};
    for (int d = 0; d < p.head_size; ++d) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) weight[i] += shared.q[row + i][d] * shared.k[lane][d];
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      float score = score_of(p.scores, weight[i], tile.head, key + lane - tile.position(row + i));
      if (key + lane < tile.begin(p, row + i) || key + lane >= tile.end(p, row + i)) score = -INFINITY;
      float highest = fmaxf(score, peak[i]);
      for (int distance = 16; distance; distance /= 2)
        highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, distance));
      const float shift = highest == -INFINITY ? 0 : highest, correction = expf(peak[i] - shift);
      peak[i] = highest;
      weight[i] = expf(score - shift);
      sum[i] *= correction;
#pragma unroll
      for (float& value : out[i]) value *= correction;
    }
    for (int j = 0; j < kKeys; ++j) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const float w = __shfl_sync(kAllLanes, weight[i], j);
        sum[i] += w;
#pragma unroll
        for (int c = 0; c < kMaxSize / 32; ++c) out[i][c] += w * shared.v[j][32 * c + lane];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    float* to = static_cast<float*>(p.out) + ((q_row + row + i) * p.heads + tile.head) * p.head_size;
#pragma unroll
    for (int c = 0; c < kMaxSize / 32; ++c) {
      if (row + i < rows && 32 * c + lane < p.head_size) to[32 * c + lane] = sum[i] == 0 ? 0 : out[i][c] / sum[i];
    }
  }
}

template <bool kPaged>
__global__ void __launch_bounds__(kThreads, 4) attention_simt(const AttentionParams p) {
  __shared__ Shared shared;
  const QueryTiles<kQueries, kPaged> tiles(p);
  wait_for_previous_kernel();
  for (int64_t index = blockIdx.x; index < int64_t(tiles.head_count) * tiles.per_head; index += gridDim.x) {
    const QueryTile tile = tiles(index / tiles.per_head, index % tiles.per_head);
    if (tile.exists()) attend<kPaged>(p, tile, shared);
    __syncthreads();  // the next tile reuses shared memory
  }
}

template <int kTileSize, int kTileQueries, int kTileKeys, int kBlocksPerSm, bool kPaged>
void launch(const AttentionParams& p, Queue& queue) {
  static_assert(kTileSize == kMaxSize && kTileQueries == kQueries && kTileKeys == kKeys);
  queue.launch(attention_simt<kPaged>, {p.blocks, kThreads}, p);
}

const bool registered = for_each_type<float>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<__VA_ARGS__>);
  WARPNET_SIMT_TILES(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
