// Portable flash attention on mma.sync.
//
// A block of four warps takes one tile of queries of one head and walks its keys in blocks; a warp owns 16 or 32
// queries. V is fetched by cp.async while Q K^T runs, and the next K while P V does. Scores never leave registers, so
// memory is linear in length. Heads are padded with zeros to kSize in shared memory, and so are rows past a sequence's
// end, which may hold NaN. The rate of mma.sync and the exponentials, which it does not overlap, bound it.
//
// The outputs of the widest heads do not fit in registers, so a tile walks its keys once for each half of the values.
#include "attention/fp8_cache.cuh"
#include "attention/softmax.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 128;

// In shared memory. The padding keeps ldmatrix free of bank conflicts.
__host__ DEVICE constexpr int row_bytes(int width) { return 2 * width + 16; }

template <int kSize_, int kQueries_, int kKeys_, int kBlocksPerSm_, bool kGeneral_>
struct Tile {
  static constexpr bool kGeneral = kGeneral_;  // it takes soft caps, sinks and an FP8 cache
  static constexpr int kSize = kSize_, kQueries = kQueries_, kKeys = kKeys_, kBlocksPerSm = kBlocksPerSm_;
  static constexpr int kSlices = kQueries / 64;  // of 16 queries, for each warp
  // Its sums leave it few registers, so it keeps nothing else in them that it can read or work out again.
  static constexpr bool kTight = kSlices * kSize >= 256 && kSlices > 1;
  static constexpr int kValues = kSize < kMostValues ? kSize : kMostValues;
  static constexpr int kRowBytes = row_bytes(kSize), kValueBytes = row_bytes(kValues);
  static constexpr int kSharedBytes = (kQueries + kKeys) * kRowBytes + kKeys * kValueBytes;
};

// With kFresh, what derives from it is worked out where it is used, and not once before the walk over the keys.
template <bool kFresh>
DEVICE unsigned thread_index() {
  if (!kFresh) return threadIdx.x;
  unsigned index;
  asm volatile("mov.u32 %0, %tid.x;" : "=r"(index));
  return index;
}

// Starts copying the first `rows` of kRows rows of one head. An FP8 cache's codes are widened on the way, and so
// have arrived when it returns.
template <class T, int kWidth, int kRows, bool kAligned, class Stored>
DEVICE void fetch(char* tile, const Stored* from, int64_t pitch, int rows, int head_size, unsigned thread) {
  constexpr int kAcross = kWidth % 64 ? 4 : 8, kDown = kThreads / kAcross;
  const int row = thread / kAcross, column = thread % kAcross * 8;
  tile += row * row_bytes(kWidth) + 2 * column;
  from += row * pitch + column;
#pragma unroll
  for (int r = 0; r < kRows; r += kDown, from += kDown * pitch) {
#pragma unroll
    for (int c = 0; c < kWidth; c += 8 * kAcross) {
      T* to = reinterpret_cast<T*>(tile + r * row_bytes(kWidth)) + c;
      if constexpr (sizeof(Stored) == 1) {
        const bool inside = r < rows - row && c < head_size - column;
        from_codes<T>(inside ? __ldcg(reinterpret_cast<const uint2*>(from + c)) : uint2{}).store(to);
      } else if constexpr (kAligned) {
        copy_async(shared_address(to), from + c, r < rows - row && c < head_size - column);
      } else {
#pragma unroll 1
        for (int i = 0; i < 8; ++i) to[i] = r < rows - row && c + i < head_size - column ? from[c + i] : T(0.f);
      }
    }
  }
  copy_async_commit();
}

template <int kCount>
DEVICE void scale_and_bias(float (&scores)[kCount], const AttentionParams& p, const QueryTile& tile, int row, int key) {
  const int ahead = key + lane_index() % 4 * 2 - tile.position(row + lane_index() / 4);
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    scores[i] = score_of(p.scores, scores[i], tile.head, ahead + column_of(i) - 8 * half_of(i));
}

// What a block is at. It lies in shared memory.
struct Job {
  int64_t index, count;  // of the tiles
  QueryTile tile;
  int kv_column, end;  // where its head lies in k and v, and one past the last key that it sees

  template <int kQueries, bool kPaged>
  DEVICE void start(const AttentionParams& p, int64_t at) {
    const QueryTiles<kQueries, kPaged> tiles(p);
    index = at, count = int64_t(tiles.head_count) * tiles.per_head;
    if (at >= count) return;
    // Later queries go first, since a causal mask gives them the most keys.
    tile = tiles(at / tiles.per_head, tiles.per_head - 1 - at % tiles.per_head);
    kv_column = tile.head * p.kv_heads / p.heads * p.head_size;
    end = tile.end(p, min(tile.queries.length - tile.first, kQueries) - 1);
  }
};

// kAligned: every head starts on 16 bytes. kBiased: there is a relative bias, or a scale that is not positive.
template <class T, class C, bool kAligned, bool kBiased, bool kPaged>
DEVICE void attend(const AttentionParams& p, const Job& shared_job, int first_value, char* shared) {
  const std::conditional_t<C::kTight, const Job&, Job> job = shared_job;
  const QueryTile& tile = job.tile;
  char *q_tile = shared, *k_tile = q_tile + C::kQueries * C::kRowBytes, *v_tile = k_tile + C::kKeys * C::kRowBytes;
  const auto warp_row = [] { return int(__shfl_sync(kAllLanes, thread_index<C::kTight>() / 32, 0)) * 16 * C::kSlices; };
  const int lane = lane_index(), first_row = warp_row();
  const int rows = min(tile.queries.length - tile.first, C::kQueries);
  const auto fetch_block = [&](auto width, char* to, const void* from, int key, int column) {
    const int64_t corner = tile.key_row<kPaged>(p, key) * p.kv_pitch + job.kv_column + column;
    const auto fetch_from = [&](auto* stored) {
      fetch<T, decltype(width)::value, C::kKeys, kAligned>(to, stored + corner, p.kv_pitch, tile.keys.length - key,
                                                           p.head_size - column, thread_index<C::kTight>());
    };
    if constexpr (C::kGeneral && kPaged && kAligned) {
      if (p.paging.fp8) return fetch_from(static_cast<const uint8_t*>(from));
    }
    fetch_from(static_cast<const T*>(from));
  };
  const auto fetch_keys = [&](int key) { fetch_block(std::integral_constant<int, C::kSize>{}, k_tile, p.k, key, 0); };
  const T* q = static_cast<const T*>(p.q) + (tile.queries.start + tile.first) * p.q_pitch + tile.head * p.head_size;
  const int begin = tile.first_key<kPaged>(p);
  fetch<T, C::kSize, C::kQueries, kAligned>(q_tile, q, p.q_pitch, rows, p.head_size, threadIdx.x);
  fetch_keys(begin);

  const uint32_t q_lane = shared_address(q_tile) + (first_row + lane % 16) * C::kRowBytes + lane / 16 * 16;
  const uint32_t k_lane = shared_address(k_tile) + (lane % 8 + lane / 16 * 8) * C::kRowBytes + lane / 8 % 2 * 16;
  const uint32_t v_lane = shared_address(v_tile) + lane % 16 * C::kValueBytes + lane / 16 * 16;
  OnlineSoftmax softmax[C::kSlices];
  float out[C::kSlices][C::kValues / 2] = {};

  for (int key = begin; key < job.end; key += C::kKeys) {
    const int row = C::kTight ? warp_row() : first_row;
    const bool busy =
        C::kTight || (tile.first + row < tile.queries.length && key < tile.end(p, row + 16 * C::kSlices - 1));
    copy_async_wait<0>();
    __syncthreads();  // K has landed, and every warp is done with the last V
    fetch_block(std::integral_constant<int, C::kValues>{}, v_tile, p.v, key, first_value);

    float scores[C::kSlices][C::kKeys / 2] = {};
    if (busy) {
#pragma unroll 8
      for (int d = 0; d < C::kSize; d += 16) {
        uint32_t a[C::kSlices][4], b[4];
#pragma unroll
        for (int s = 0; s < C::kSlices; ++s) load_matrices(a[s], q_lane + 16 * s * C::kRowBytes + 2 * d);
#pragma unroll
        for (int n = 0; n < C::kKeys; n += 16) {
          load_matrices(b, k_lane + n * C::kRowBytes + 2 * d);
#pragma unroll
          for (int s = 0; s < C::kSlices; ++s) {
            mma<T>(&scores[s][n / 2], a[s], b[0], b[1]);
            mma<T>(&scores[s][n / 2 + 4], a[s], b[2], b[3]);
          }
        }
      }
    }
    copy_async_wait<0>();
    __syncthreads();  // V has landed, and every warp is done with K
    if (key + C::kKeys < job.end) fetch_keys(key + C::kKeys);
    if (!busy) continue;

    uint32_t weights[C::kSlices][C::kKeys / 4];
#pragma unroll
    for (int s = 0; s < C::kSlices; ++s) {
      if (C::kGeneral && p.scores.cap) soft_cap(scores[s], p.scores.cap);
      if constexpr (kBiased) scale_and_bias(scores[s], p, tile, row + 16 * s, key);
      mask_scores(scores[s], p, tile, row + 16 * s, key);
      softmax[s].weigh(scores[s], kBiased ? kLog2E : p.scores.scale * kLog2E);
      softmax[s].correct(out[s]);
      pack_all<T>(weights[s], scores[s]);  // already in the layout of P V's left operand
    }
#pragma unroll
    for (int n = 0; n < C::kKeys; n += 16) {
#pragma unroll
      for (int d = 0; d < C::kValues; d += 16) {
        uint32_t b[4];
        load_matrices_transposed(b, v_lane + n * C::kValueBytes + 2 * d);
#pragma unroll
        for (int s = 0; s < C::kSlices; ++s) {
          mma<T>(&out[s][d / 2], &weights[s][n / 4], b[0], b[1]);
          mma<T>(&out[s][d / 2 + 4], &weights[s][n / 4], b[2], b[3]);
        }
      }
    }
  }
  copy_async_wait<0>();  // a tile that sees no key has not waited for its fetches
#pragma unroll
  for (int s = 0; s < C::kSlices; ++s)
    softmax[s].template store<T, kAligned, C::kGeneral>(out[s], p, tile, warp_row() + 16 * s, first_value);
}

template <class T, class C, bool kAligned, bool kBiased, bool kPaged>
__global__ void __launch_bounds__(kThreads, C::kBlocksPerSm) attention_mma(const AttentionParams p) {
  extern __shared__ __align__(128) char shared[];
  __shared__ Job job;
  wait_for_previous_kernel();
  if (!threadIdx.x) job.start<C::kQueries, kPaged>(p, blockIdx.x);
  __syncthreads();
  while (job.index < job.count) {
#pragma unroll 1
    for (int first_value = 0; first_value < C::kSize; first_value += C::kValues) {
      if (job.tile.exists()) attend<T, C, kAligned, kBiased, kPaged>(p, job, first_value, shared);
      __syncthreads();  // the next tile reuses shared memory
    }
    if (!threadIdx.x) job.start<C::kQueries, kPaged>(p, job.index + gridDim.x);
    __syncthreads();
  }
}

template <class T, int kSize, int kQueries, int kKeys, int kBlocksPerSm, bool kPaged, bool kAligned, bool kBiased,
          bool kGeneral>
void launch(const AttentionParams& p, Queue& queue) {
  using C = Tile<kSize, kQueries, kKeys, kBlocksPerSm, kGeneral>;
  static_assert(C::kSharedBytes <= kPortableSharedBytes);
  queue.launch(attention_mma<T, C, kAligned, kBiased, kPaged>, {p.blocks, kThreads, C::kSharedBytes}, p);
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<T, __VA_ARGS__>);
  WARPNET_MMA_TILES(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
