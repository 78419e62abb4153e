// Attention for a step that brings one token for each sequence, with its norm, rotation and write to the cache.
//
// A block serves up to eight query heads of one KV head over one split of the history, which is cut into slices of 16
// keys. Warps take slices in turn, each through a ring of its own and with a softmax of its own; the first two arrive
// while the previous kernel runs. The new token is one more slice, read from where the prologue left it. The warps'
// results are merged in order, and so are the splits', by whichever block ends last.
//
// Reading the cache once bounds a long history or a large batch, and the path from the wait to the store the rest.
#include <cfloat>

#include "attention/scores.cuh"
#include "common/fragment.cuh"
#include "common/paging.cuh"
#include "common/rotation.cuh"
#include "decode/overlap.cuh"

namespace warpnet {
namespace {

constexpr int kGroup = kDecodeQueries, kSlice = kDecodeSlice;

// Heads are padded with zeros to kSize. Shared memory has the new key, value and queries, a flag, and each warp's ring.
template <int kSize_, int kMaxWarps_, int kRowBytes_, int kFixedBytes, int kRingBytes_, int kRecord_>
struct Layout {
  static constexpr int kSize = kSize_, kMaxWarps = kMaxWarps_, kRowBytes = kRowBytes_, kRingBytes = kRingBytes_;
  static constexpr int kLanes = kSize / 8;  // that copy or rotate one row
  static constexpr int kRings = kFixedBytes, kFlag = kRings - 16, kStageBytes = kRingBytes / 2;
  // A record is one head's result over some keys: kSize unscaled outputs, the highest score and the weights' sum.
  static constexpr int kRecord = kRecord_;
  static_assert(kGroup * kRecord * 4 <= kRingBytes, "a warp's records take the place of its ring");
};

// A block's heads and slices.
struct Task {
  int sequence, kv_head, first_head, heads;
  const int* pages;
  int begin, place;  // the old keys that the query sees are those from the first up to the second, its own place
  int old;           // their slices; the new token's has this index
  int start, stop;   // the block's slices
  int splits;        // that have any; a padding row has one, without slices

  DEVICE explicit Task(const DecodeParams& p) {
    const RotaryParams& s = p.step;
    const int group = s.heads / s.kv_heads, parts = ceil_div(group, kGroup), part = blockIdx.x / s.kv_heads % parts;
    sequence = blockIdx.x / s.kv_heads / parts, kv_head = blockIdx.x % s.kv_heads;
    first_head = kv_head * group + part * kGroup, heads = min(kGroup, group - part * kGroup);
    const History history(s.paging, sequence);
    pages = s.paging.pages + history.first_page();
    place = history.length() - 1, begin = first_visible_key(p.scores, place);
    old = begin < place ? ceil_div(place, kSlice) - begin / kSlice : 0;
    const int slices = old + (place >= 0), each = max(ceil_div(slices, p.splits), p.least_slices);
    splits = max(ceil_div(slices, each), 1);
    start = blockIdx.y * each, stop = min(start + each, slices);
  }

  DEVICE int first_key(int slice) const { return (begin & -kSlice) + slice * kSlice; }
  DEVICE bool fetches(int slice) const { return slice < min(stop, old); }
  DEVICE int page(int slice) const { return fetches(slice) ? pages[unsigned(first_key(slice)) / kPageTokens] : 0; }

  // The head's key at a place of this page. Its value is kPageTokens rows on.
  template <class T>
  DEVICE T* key(const RotaryParams& s, int page, unsigned at) const {
    const int64_t row = int64_t(page) * s.paging.page_rows + at % kPageTokens;
    return static_cast<T*>(s.cache) + (row * s.kv_heads + kv_head) * s.head_size;
  }
};

// Starts copying a slice's keys, then its values, with zeros for places that the query does not see.
template <class T, class L>
DEVICE void fetch(const RotaryParams& s, const Task& task, int slice, int page, uint32_t to) {
  if (task.fetches(slice)) {
    const int row = lane_index() / L::kLanes, column = lane_index() % L::kLanes * 8, key = task.first_key(slice) + row;
    const int pitch = s.kv_heads * s.head_size;
    const T* from = task.key<T>(s, page, key) + column;
    to += row * L::kRowBytes + 2 * column;
#pragma unroll
    for (int r = 0; r < kSlice; r += 32 / L::kLanes) {
      const bool seen = key + r >= task.begin && key + r < task.place && column < s.head_size;
      copy_async(to + r * L::kRowBytes, from + r * pitch, seen);
      copy_async(to + (kSlice + r) * L::kRowBytes, from + (kPageTokens + r) * pitch, seen);
    }
  }
  copy_async_commit();
}

// A warp's attention so far.
//
// Scores are Q K^T with a head in each of the upper eight rows. The lower eight hold the same heads' next 16 elements,
// and meet those of the keys in a second product. As they lie, the weights are then the right operand of V^T P^T.
template <class T, class L>
struct Running {
  static constexpr int kSize = L::kSize;
  float peak = -FLT_MAX, sum = 0;  // of head lane / 4; the sum is this lane's share
  float out[kSize / 16][4] = {};   // value i is element lane / 4 + 8 * (i / 2), of head 2 * (lane % 4) + i % 2

  // The addresses are this lane's for ldmatrix. The slice's keys from `low` up to `high` count.
  DEVICE void add(uint32_t queries, uint32_t keys, uint32_t values, int low, int high, float scale) {
    float upper[2][4] = {}, lower[2][4] = {}, scores[4];
#pragma unroll
    for (int d = 0; d < kSize; d += 32) {
      uint32_t q[4], first[4], second[4];
      load_matrices(q, queries + 2 * d);
      load_matrices(first, keys + 2 * d);
      load_matrices(second, keys + 2 * d + 32);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        mma<T>(upper[n], q, first[2 * n], first[2 * n + 1]);
        mma<T>(lower[n], q, second[2 * n], second[2 * n + 1]);
      }
    }
    const int pair = lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = i / 2 * 8 + pair + i % 2;
      scores[i] = key >= low && key < high ? (upper[i / 2][i % 2] + lower[i / 2][2 + i % 2]) * scale : -INFINITY;
    }
    const float highest = fmaxf(peak, quad_max(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]))));
    const float correction = fast_exp2(peak - highest);
    const float corrections[] = {__shfl_sync(kAllLanes, correction, 4 * pair),
                                 __shfl_sync(kAllLanes, correction, 4 * pair + 4)};
#pragma unroll
    for (float& score : scores) score = fast_exp2(score - highest);
    peak = highest, sum = sum * correction + ((scores[0] + scores[1]) + (scores[2] + scores[3]));
#pragma unroll
    for (int d = 0; d < kSize / 16; ++d) {
      uint32_t v[4];
      load_matrices_transposed(v, values + 32 * d);
#pragma unroll
      for (int i = 0; i < 4; ++i) out[d][i] *= corrections[i % 2];
      mma<T>(out[d], v, pack<T>(scores[0], scores[1]), pack<T>(scores[2], scores[3]));
    }
  }

  DEVICE void store(float* records, bool wanted) const {
    constexpr int kRecord = L::kRecord;
    const int lane = lane_index();
    const float total = quad_sum(sum);
    if (wanted && lane % 4 == 0) *reinterpret_cast<float2*>(records + lane / 4 * kRecord + kSize) = {peak, total};
#pragma unroll
    for (int i = 0; i < kSize / 4; ++i) {
      if (wanted) records[(lane % 4 * 2 + i % 2) * kRecord + i / 2 * 8 + lane / 4] = out[i / 4][i % 4];
    }
  }
};

// Four elements of the merger of `count` records, which lie `stride` floats apart.
template <int kSize>
struct Merged {
  float4 out = {};
  float peak = -FLT_MAX, sum = 0;

  template <class Load>
  DEVICE Merged(const float* record, int element, int count, int stride, Load load) {
    constexpr int kBatch = kSize / 16;  // of loads in flight, as registers allow
#pragma unroll 1
    do {
      float4 parts[kBatch];
      float2 totals[kBatch];
      float highest = peak;
#pragma unroll
      for (int i = 0; i < kBatch; ++i, record += stride) {
        parts[i] = {}, totals[i] = {-FLT_MAX, 0};
        if (i < count) parts[i] = load(reinterpret_cast<const float4*>(record + element));
        if (i < count) totals[i] = load(reinterpret_cast<const float2*>(record + kSize));
        highest = fmaxf(highest, totals[i].x);
      }
      const float kept = fast_exp2(peak - highest);
      out = {out.x * kept, out.y * kept, out.z * kept, out.w * kept}, sum *= kept, peak = highest;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = fast_exp2(totals[i].x - highest);
        out = {out.x + weight * parts[i].x, out.y + weight * parts[i].y, out.z + weight * parts[i].z,
               out.w + weight * parts[i].w};
        sum += weight * totals[i].y;
      }
    } while ((count -= kBatch) > 0);
  }

  template <class T>
  DEVICE void finish(const RotaryParams& s, const Task& task, int head, int element, bool wanted) const {
    const float inverse = sum == 0 ? 0 : fast_reciprocal(sum);
    T* to =
        static_cast<T*>(s.out) + (int64_t(task.sequence) * s.heads + task.first_head + head) * s.head_size + element;
    const uint2 four{pack<T>(out.x * inverse, out.y * inverse), pack<T>(out.z * inverse, out.w * inverse)};
    if (wanted && element < s.head_size) *reinterpret_cast<uint2*>(to) = four;
  }
};

// Merges the warps' records, and then, in the last block of a history to get here, the splits'.
template <class T, class L>
DEVICE void merge(const DecodeParams& p, const Task& task, char* shared, bool live) {
  constexpr int kSize = L::kSize;
  constexpr int kSplitFloats = kGroup * L::kRecord;
  float* partials = p.partials + int64_t(blockIdx.x) * p.splits * kSplitFloats;
#pragma unroll 1
  for (unsigned index = 4 * threadIdx.x; index < task.heads * kSize; index += 4 * blockDim.x) {
    const int head = index / kSize, element = index % kSize;
    const float* records = reinterpret_cast<const float*>(shared + L::kRings) + head * L::kRecord;
    const Merged<kSize> merged(records, element, live ? p.warps : 0, L::kRingBytes / 4,
                               [](auto* from) { return *from; });
    merged.template finish<T>(p.step, task, head, element, live && task.splits == 1);
    if (live && task.splits > 1) {
      float* record = partials + blockIdx.y * kSplitFloats + head * L::kRecord;
      *reinterpret_cast<float4*>(record + element) = merged.out;
      if (element == 0) *reinterpret_cast<float2*>(record + kSize) = {merged.peak, merged.sum};
    }
  }
  if (task.splits == 1) return;

  bool& is_last = *reinterpret_cast<bool*>(shared + L::kFlag);
  __syncthreads();
  if (threadIdx.x == 0 && live) {
    __threadfence();
    is_last = atomicInc(reinterpret_cast<unsigned*>(p.counters) + blockIdx.x, task.splits - 1) ==
              task.splits - 1;  // which leaves it at 0
    __threadfence();
  }
  __syncthreads();
  if (live && !is_last) return;
#pragma unroll 1
  for (unsigned index = 4 * threadIdx.x; index < task.heads * kSize; index += 4 * blockDim.x) {
    const int head = index / kSize, element = index % kSize;
    const Merged<kSize> merged(partials + head * L::kRecord, element, live ? task.splits : 0, kSplitFloats,
                               [](auto* from) { return __ldcg(from); });
    merged.template finish<T>(p.step, task, head, element, live);
  }
}

template <class T, class L>
__global__ void __launch_bounds__(32 * L::kMaxWarps, 1) decode_attention(const __grid_constant__ DecodeParams p) {
  extern __shared__ __align__(128) char shared[];
  begin_overlap(p.overlap);
  const RotaryParams& s = p.step;
  const Task task(p);
  if (blockIdx.y >= task.splits) return;  // the first split waits for the previous kernel on its behalf
  const int warp = warp_index(), lane = lane_index(), first_slice = task.start + warp;
  const uint32_t base = shared_address(shared), ring = base + L::kRings + warp * L::kRingBytes;
  const int pages[] = {task.page(first_slice), task.page(first_slice + p.warps)};
  fetch<T, L>(s, task, first_slice, pages[0], ring);
  fetch<T, L>(s, task, first_slice + p.warps, pages[1], ring + L::kStageBytes);

  // In the prologue kLanes threads take each row: the key, the value, then the queries.
  const int row = threadIdx.x / L::kLanes, first = threadIdx.x % L::kLanes * 8;
  const bool is_query = row >= 2, has_row = row < 2 + task.heads;
  const int head = is_query ? task.first_head + row - 2 : s.heads + row * s.kv_heads + task.kv_head;
  const T* in =
      static_cast<const T*>(s.qkv) + (int64_t(task.sequence) * (s.heads + 2 * s.kv_heads) + head) * s.head_size;
  const T* gains = static_cast<const T*>(is_query ? s.gains[0] : s.gains[1]);
  Rope<T, true> rope(s, first);
  rope.load_angles(s, task.sequence);
  const auto gain = rope.load(gains, gains != nullptr, 1);
  T* stored = nullptr;
  if (!is_query && first < s.head_size && task.stop > task.old &&
      task.first_head * s.kv_heads == task.kv_head * s.heads) {
    stored = task.key<T>(s, task.pages[task.place / kPageTokens], task.place) +
             row * kPageTokens * s.kv_heads * s.head_size + first;
  }
  const uint32_t queries =
      base + (2 + min(lane % 8, task.heads - 1)) * L::kRowBytes + lane / 8 % 2 * 32 + lane / 16 * 16;
  const uint32_t across = lane / 8 % 2 * 16, down = (lane % 8 + lane / 16 * 8) * L::kRowBytes;

  after_previous_kernel(p.overlap, [&](bool live) {
    const auto x = rope.load(in, live && has_row, 0, [](const T* from) { return load_fresh(from); });
    float scale = 1;
    if (s.gains[0] || s.gains[1]) {
      const float inverse = rope.inverse_rms(x, L::kLanes, is_query ? s.eps[0] : s.eps[1]);
      if (gains && first < s.head_size) scale = inverse;
    }
    const Vector<T> result = row == 1 ? x.own : rope(x, gain, scale);
    if (has_row) result.store(reinterpret_cast<T*>(shared + row * L::kRowBytes) + first);
    if (live && stored) result.store(stored);
    __syncthreads();

    // A dry run takes only the new token's slice, whose 16 rows are all the same one.
    Running<T, L> running;
    const int stop = live ? task.stop : task.old + 1;
#pragma unroll 1
    for (int slice = live ? first_slice : task.old, stage = 0; slice < stop;
         slice += p.warps, stage ^= L::kStageBytes) {
      const bool is_new = slice == task.old;
      const int next = slice + 2 * p.warps, page = task.page(next), key = task.first_key(slice);
      const uint32_t keys = across + (is_new ? base : ring + stage + down);
      if (!is_new) copy_async_wait<1>();
      __syncwarp();  // every lane's copies have landed
      running.add(queries, keys, keys + (is_new ? 1 : kSlice) * L::kRowBytes, is_new ? 0 : task.begin - key,
                  is_new ? 1 : task.place - key, p.scores.scale * kLog2E);
      __syncwarp();  // every lane is done with the stage
      fetch<T, L>(s, task, next, page, ring + stage);
    }
    running.store(reinterpret_cast<float*>(shared + L::kRings + warp * L::kRingBytes), live);
    __syncthreads();
    merge<T, L>(p, task, shared, live);
  });
}

template <class T, class L>
void launch(const DecodeParams& p, Queue& queue) {
  const RotaryParams& s = p.step;
  const int64_t blocks = int64_t(s.rows) * s.kv_heads * ceil_div(s.heads / s.kv_heads, kGroup);
  queue.launch(decode_attention<T, L>, {blocks, 32 * p.warps, L::kRings + p.warps * L::kRingBytes, 1, p.splits}, p);
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<T, Layout<__VA_ARGS__>>);
  WARPNET_DECODE_KERNELS(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
