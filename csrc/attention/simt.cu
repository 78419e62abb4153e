// True float32 attention on the CUDA cores, written for exactness rather than speed. It also takes the 16-bit
// heads that suit no other kernel.
//
// A block takes 16 queries of one head, four for each warp, and walks keys in blocks of 32 through shared memory. Each
// lane scores one key, then sums every 32nd element of the output.
#include "attention/fp8_cache.cuh"
#include "attention/tiles.cuh"
#include "common/ptx.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 128, kQueries = 16, kEach = 4, kKeys = 32;

// `block` holds a block's keys, and then its values.
template <int kMaxSize>
struct Shared {
  float q[kQueries][kMaxSize + 1], block[kKeys][kMaxSize + 1];
};

template <int kRows, int kPitch, class Stored>
DEVICE void load_rows(float (&to)[kRows][kPitch], const Stored* from, int64_t pitch, int rows, int head_size) {
  for (int r = warp_index(); r < kRows; r += kThreads / 32) {
#pragma unroll 4
    for (int c = 0; c < kPitch - 1; c += 32) {
      const int column = c + lane_index();
      to[r][column] = r < rows && column < head_size ? float(from[r * pitch + column]) : 0;
    }
  }
}

template <class T, bool kPaged, int kMaxSize>
DEVICE void attend(const AttentionParams& p, const QueryTile& tile, Shared<kMaxSize>& shared) {
  const int lane = lane_index(), row = warp_index() * kEach, rows = min(tile.queries.length - tile.first, kQueries);
  const int64_t q_row = tile.queries.start + tile.first;
  const int kv_column = tile.head / (p.heads / p.kv_heads) * p.head_size;
  load_rows(shared.q, static_cast<const T*>(p.q) + q_row * p.q_pitch + tile.head * p.head_size, p.q_pitch, rows,
            p.head_size);
  float peak[kEach] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY}, sum[kEach] = {}, out[kEach][kMaxSize / 32] = {};

  for (int key = tile.first_key<kPaged>(p); key < tile.end(p, rows - 1); key += kKeys) {
    const int64_t offset = tile.key_row<kPaged>(p, key) * p.kv_pitch + kv_column;
    const auto load_block = [&](const void* from) {
      const int keys = tile.keys.length - key;
      if (kPaged && p.paging.fp8) {
        load_rows(shared.block, static_cast<const __nv_fp8_e4m3*>(from) + offset, p.kv_pitch, keys, p.head_size);
      } else {
        load_rows(shared.block, static_cast<const T*>(from) + offset, p.kv_pitch, keys, p.head_size);
      }
      __syncthreads();
    };
    load_block(p.k);
    float weight[kEach] = {};
    for (int d = 0; d < p.head_size; ++d) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) weight[i] += shared.q[row + i][d] * shared.block[lane][d];
    }
    __syncthreads();
    load_block(p.v);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (p.scores.cap) weight[i] = p.scores.cap * tanhf(weight[i] / p.scores.cap);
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
#pragma unroll(512 / kMaxSize)
    for (int j = 0; j < kKeys; ++j) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const float w = __shfl_sync(kAllLanes, weight[i], j);
        sum[i] += w;
#pragma unroll
        for (int c = 0; c < kMaxSize / 32; ++c) out[i][c] += w * shared.block[j][32 * c + lane];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (p.scores.sinks && sum[i] != 0) sum[i] += expf(p.scores.sinks[tile.head] - peak[i]);
    const float inverse = sum[i] == 0 ? 0 : 1 / sum[i];
    T* to = static_cast<T*>(p.out) + ((q_row + row + i) * p.heads + tile.head) * p.head_size;
#pragma unroll
    for (int c = 0; c < kMaxSize / 32; ++c) {
      if (row + i < rows && 32 * c + lane < p.head_size) to[32 * c + lane] = T(out[i][c] * inverse);
    }
  }
}

template <class T, int kMaxSize, int kBlocksPerSm, bool kPaged>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) attention_simt(const AttentionParams p) {
  extern __shared__ __align__(16) char memory[];
  auto& shared = *reinterpret_cast<Shared<kMaxSize>*>(memory);
  const QueryTiles<kQueries, kPaged> tiles(p);
  wait_for_previous_kernel();
  for (int64_t index = blockIdx.x; index < int64_t(tiles.head_count) * tiles.per_head; index += gridDim.x) {
    const QueryTile tile = tiles(index / tiles.per_head, index % tiles.per_head);
    if (tile.exists()) attend<T, kPaged>(p, tile, shared);
    __syncthreads();  // the next tile reuses shared memory
  }
}

template <class T, int kSize, int kTileQueries, int kTileKeys, int kBlocksPerSm, bool kPaged>
void add_tile(const char* name) {
  static_assert(kTileQueries == kQueries && kTileKeys == kKeys && sizeof(Shared<kSize>) <= kPortableSharedBytes);
  if constexpr (sizeof(T) == 4 || kSize > kMostValues) {
    add_launcher<T>(
        name, +[](const AttentionParams& p, Queue& queue) {
          queue.launch(attention_simt<T, kSize, kBlocksPerSm, kPaged>, {p.blocks, kThreads, sizeof(Shared<kSize>)}, p);
        });
  }
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_tile<T, __VA_ARGS__>(name);
  WARPNET_SIMT_TILES(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
