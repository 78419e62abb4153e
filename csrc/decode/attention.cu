// Attention for a step's decodes, with their norm, rotation and write to the cache. A decode brings one row, or a few
// when drafts are verified. A *query* is one head of one such row.
//
// A block serves up to eight queries of one KV head over one split of the cached keys, which are cut into slices of 16.
// Warps take slices in turn, each with its own ring buffer and online softmax; the slices that first fill a ring
// arrive while the previous kernel runs. The step's new keys are one more slice, which Prologue leaves in shared
// memory. The warps' results are merged in order, and so are the splits', by whichever block ends last.
//
// An FP8 cache's codes stay as they are in shared memory. They are widened in registers and multiplied in float16,
// which holds them exactly and is the quickest to convert to.
//
// Reading the cache once bounds a long context or a large batch. Otherwise the bound is the latency from the previous
// kernel's end to this one's store.
#include <cfloat>

#include "attention/fp8_cache.cuh"
#include "attention/scores.cuh"
#include "common/fragment.cuh"
#include "common/paging.cuh"
#include "common/rotation.cuh"
#include "decode/overlap.cuh"

namespace warpnet {
namespace {

constexpr int kGroup = kDecodeQueries, kSlice = kDecodeSlice;

// Heads are padded with zeros to kSize. Shared memory has kRows new keys, as many values, the queries, a flag, and each
// warp's ring.
template <int kSize_, int kMaxWarps_, int kRows_, int kStages_, bool kFp8_, int kRowBytes_, int kFixedBytes,
          int kRingBytes_, int kRecord_>
struct Layout {
  static constexpr int kSize = kSize_, kMaxWarps = kMaxWarps_, kRows = kRows_, kStages = kStages_;
  static constexpr bool kFp8 = kFp8_, kGeneral = kRows > 1;  // the latter takes caps, sinks and a norm of the values
  // Small rings need more warps to keep memory busy, but the widest heads need all the registers that a warp can have.
  static constexpr int kBlocksPerSm = (kFp8 || kStages == 1) && kSize <= 256 ? 2 : 1;
  template <class T>
  using Stored = std::conditional_t<kFp8, uint8_t, T>;
  static constexpr int kRowBytes = kRowBytes_, kRingBytes = kRingBytes_;
  static constexpr int kQueriesAt = 2 * kRows * kRowBytes, kQueryBytes = 2 * kSize + 16;
  static constexpr int kLanes = kSize / 8;  // that rotate one row
  static constexpr int kRings = kFixedBytes, kFlag = kRings - 16, kStageBytes = kRingBytes / kStages;
  // A record is one query's result over some keys: kSize unscaled outputs, the highest score and the weights' sum.
  static constexpr int kRecord = kRecord_;
  static_assert(kGroup * kRecord * 4 <= kRingBytes, "a warp's records take the place of its ring");
};

// A block's queries and slices.
struct Task {
  int sequence, kv_head, group;
  int rows;                  // new rows of the sequence
  int first_query, queries;  // the sequence's are ordered by row, then by head
  const int* pages;
  int begin, place;  // the first new row is at position `place`, and sees the cached keys [begin, place)
  int old;           // slices of cached keys, and so the index of the new keys' slice
  int start, stop;   // the block's slices
  int splits;        // splits that have slices: 0 for padding, and for a mixed step's prompt chunks

  DEVICE Task(const DecodeParams& p, int rows) : rows(rows) {
    const RotaryParams& s = p.step;
    group = s.heads / s.kv_heads;
    const int parts = ceil_div(rows * group, kGroup);
    sequence = blockIdx.x / s.kv_heads / parts, kv_head = blockIdx.x % s.kv_heads;
    first_query = blockIdx.x / s.kv_heads % parts * kGroup, queries = min(kGroup, rows * group - first_query);
    pages = pages_of(s.paging, sequence);
    place = s.paging.lengths[sequence] - rows, begin = first_visible_key(p.scores, place);
    old = begin < place ? ceil_div(place, kSlice) - begin / kSlice : 0;
    const int slices = old + 1, wanted = slices <= p.unsplit_slices ? 1 : ceil_div(slices, p.least_slices);
    const int each = ceil_div(slices, min(wanted, p.splits));
    const bool is_decode = place >= 0 && (!s.sequences.table || sequence < decode_count(s.paging));
    splits = is_decode ? ceil_div(slices, each) : 0;
    start = blockIdx.y * each, stop = min(start + each, slices);
  }

  // Of one of the block's queries: its row within the sequence, and its head.
  DEVICE int row_of(int query) const { return rows == 1 ? 0 : (first_query + query) / group; }
  DEVICE int head_of(int query) const { return kv_head * group + first_query + query - row_of(query) * group; }

  DEVICE int first_key(int slice) const { return (begin & -kSlice) + slice * kSlice; }
  DEVICE bool fetches(int slice) const { return slice < min(stop, old); }
  DEVICE int page(int slice) const { return fetches(slice) ? pages[unsigned(first_key(slice)) / kPageTokens] : 0; }

  // The head's key at position `at`, which lies in this page. Its value is kPageTokens rows on.
  template <class T>
  DEVICE T* key(const RotaryParams& s, int page, unsigned at) const {
    const int64_t row = int64_t(page) * s.paging.page_rows + at % kPageTokens;
    return static_cast<T*>(s.cache) + (row * s.kv_heads + kv_head) * s.head_size;
  }
};

// Starts copying a slice's keys, then its values, with zeros for positions that the query does not see.
template <class T, class L>
DEVICE void fetch(const RotaryParams& s, const Task& task, int slice, int page, uint32_t to) {
  using Stored = typename L::template Stored<T>;
  constexpr int kEach = 16 / sizeof(Stored), kAcross = L::kSize < 32 * kEach ? L::kSize / kEach : 32;
  if (task.fetches(slice)) {
    const int row = lane_index() / kAcross, column = lane_index() % kAcross * kEach, key = task.first_key(slice) + row;
    const int pitch = s.kv_heads * s.head_size;
    const Stored* from = task.key<Stored>(s, page, key) + column;
    to += row * L::kRowBytes + int(sizeof(Stored)) * column;
#pragma unroll(L::kSize > 128 ? 4 : kSlice)
    for (int r = 0; r < kSlice; r += 32 / kAcross) {
#pragma unroll
      for (int c = 0; c < L::kSize; c += kAcross * kEach) {
        const bool seen = key + r >= task.begin && key + r < task.place && column + c < s.head_size;
        const uint32_t at = to + r * L::kRowBytes + int(sizeof(Stored)) * c;
        copy_async(at, from + r * pitch + c, seen);
        copy_async(at + kSlice * L::kRowBytes, from + (kPageTokens + r) * pitch + c, seen);
      }
    }
  }
  copy_async_commit();
}

// A warp's attention so far.
//
// The left operand of mma has 16 rows and there are only eight queries. So its upper rows hold 16 elements of each
// query and its lower rows the next 16, and each half is multiplied by the keys' matching elements in a product of its
// own. The softmax weights then already have the layout of the right operand of V^T P^T.
//
// ldmatrix moves codes in pairs. So a lane gets four adjacent elements of a key, for which Prologue reorders the
// queries, and the values' elements arrive in the order 0, 2, ..., 14, 1, 3, ..., 15, which `store` undoes.
template <class T, class L>
struct WarpAttention {
  static constexpr int kSize = L::kSize;
  using Operand = std::conditional_t<L::kFp8, half, T>;
  float peak = -FLT_MAX, sum = 0;  // of query lane / 4; the sum is this lane's share
  float out[kSize / 16][4] = {};   // value i is element lane / 4 + 8 * (i / 2), of query 2 * (lane % 4) + i % 2

  // The addresses are this lane's for ldmatrix. The slice's keys from `low` up to `high` count.
  DEVICE void add(uint32_t queries, uint32_t keys, uint32_t values, int low, int high, const ScoreParams& s) {
    float upper[2][4] = {}, lower[2][4] = {}, scores[4];
#pragma unroll 4
    for (int d = 0; d < kSize; d += 32) {
      uint32_t q[4], first[4], second[4];
      load_matrices(q, queries + 2 * d);
      if constexpr (L::kFp8) {
        uint32_t codes[4];
        load_matrices(codes, keys + d);
#pragma unroll
        for (int n = 0; n < 4; n += 2) {
          first[n] = from_codes<half, 0>(codes[n]), first[n + 1] = from_codes<half, 1>(codes[n]);
          second[n] = from_codes<half, 0>(codes[n + 1]), second[n + 1] = from_codes<half, 1>(codes[n + 1]);
        }
      } else {
        load_matrices(first, keys + 2 * d);
        load_matrices(second, keys + 2 * d + 32);
      }
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        mma<Operand>(upper[n], q, first[2 * n], first[2 * n + 1]);
        mma<Operand>(lower[n], q, second[2 * n], second[2 * n + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = upper[i / 2][i % 2] + lower[i / 2][2 + i % 2];
    if (L::kGeneral && s.cap) soft_cap(scores, s.cap);
    const int pair = lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = i / 2 * 8 + pair + i % 2;
      scores[i] = key >= low && key < high ? scores[i] * (s.scale * kLog2E) : -INFINITY;
    }
    const float highest = fmaxf(peak, quad_max(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]))));
    const float correction = fast_exp2(peak - highest);
    const float corrections[] = {__shfl_sync(kAllLanes, correction, 4 * pair),
                                 __shfl_sync(kAllLanes, correction, 4 * pair + 4)};
#pragma unroll
    for (float& score : scores) score = fast_exp2(score - highest);
    peak = highest, sum = sum * correction + ((scores[0] + scores[1]) + (scores[2] + scores[3]));
    [[maybe_unused]] uint32_t codes[4];
#pragma unroll
    for (int d = 0; d < kSize / 16; ++d) {
      uint32_t v[4];
      if constexpr (L::kFp8) {
        if (d % 2 == 0) load_matrices_transposed(codes, values + 16 * d);
#pragma unroll
        for (int n = 0; n < 4; n += 2) {
          const uint32_t by_element = __byte_perm(codes[n + d % 2], 0, 0x3120);
          v[n] = from_codes<half, 0>(by_element), v[n + 1] = from_codes<half, 1>(by_element);
        }
      } else {
        load_matrices_transposed(v, values + 32 * d);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) out[d][i] *= corrections[i % 2];
      mma<Operand>(out[d], v, pack<Operand>(scores[0], scores[1]), pack<Operand>(scores[2], scores[3]));
    }
  }

  DEVICE void store(float* records, bool wanted) const {
    constexpr int kRecord = L::kRecord;
    const int lane = lane_index();
    const float total = quad_sum(sum);
    if (wanted && lane % 4 == 0) *reinterpret_cast<float2*>(records + lane / 4 * kRecord + kSize) = {peak, total};
#pragma unroll
    for (int i = 0; i < kSize / 4; ++i) {
      const int element = L::kFp8 ? i / 4 * 16 + lane / 4 * 2 + i / 2 % 2 : i / 2 * 8 + lane / 4;
      if (wanted) records[(lane % 4 * 2 + i % 2) * kRecord + element] = out[i / 4][i % 4];
    }
  }
};

// Four output elements, merged from `count` records that lie `stride` floats apart.
template <class L>
struct Merged {
  float4 out = {};
  float peak = -FLT_MAX, sum = 0;

  template <class Load>
  DEVICE Merged(const float* record, int element, int count, int stride, Load load) {
    constexpr int kBatch = L::kSize > 64 && !L::kFp8 ? 8 : 4;  // of loads in flight, as registers allow
#pragma unroll 1
    do {
      float4 parts[kBatch];
      float2 totals[kBatch];
      float highest = peak;
#pragma unroll
      for (int i = 0; i < kBatch; ++i, record += stride) {
        parts[i] = {}, totals[i] = {-FLT_MAX, 0};
        if (i < count) parts[i] = load(reinterpret_cast<const float4*>(record + element));
        if (i < count) totals[i] = load(reinterpret_cast<const float2*>(record + L::kSize));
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
  DEVICE void finish(const DecodeParams& p, const Task& task, int query, int element, bool wanted) const {
    const RotaryParams& s = p.step;
    const float total = L::kGeneral ? with_sink(p.scores, sum, peak, task.head_of(query)) : sum;
    const float inverse = sum == 0 ? 0 : fast_reciprocal(total);
    const int64_t row = task.sequence * task.rows + task.row_of(query);
    T* to = static_cast<T*>(s.out) + (row * s.heads + task.head_of(query)) * s.head_size + element;
    const uint2 four{pack<T>(out.x * inverse, out.y * inverse), pack<T>(out.z * inverse, out.w * inverse)};
    if (wanted && element < s.head_size) *reinterpret_cast<uint2*>(to) = four;
  }
};

// Merges the warps' records. Of the blocks that split these queries' keys, the last to get here then merges the
// splits'.
template <class T, class L>
DEVICE void merge(const DecodeParams& p, const Task& task, char* shared, bool live) {
  constexpr int kSize = L::kSize;
  constexpr int kSplitFloats = kGroup * L::kRecord;
  float* partials = p.partials + int64_t(blockIdx.x) * p.splits * kSplitFloats;
#pragma unroll 1
  for (unsigned index = 4 * threadIdx.x; index < task.queries * kSize; index += 4 * blockDim.x) {
    const int query = index / kSize, element = index % kSize;
    const float* records = reinterpret_cast<const float*>(shared + L::kRings) + query * L::kRecord;
    const Merged<L> merged(records, element, live ? p.warps : 0, L::kRingBytes / 4, [](auto* from) { return *from; });
    merged.template finish<T>(p, task, query, element, live && task.splits == 1);
    if (live && task.splits > 1) {
      float* record = partials + blockIdx.y * kSplitFloats + query * L::kRecord;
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
  for (unsigned index = 4 * threadIdx.x; index < task.queries * kSize; index += 4 * blockDim.x) {
    const int query = index / kSize, element = index % kSize;
    const Merged<L> merged(partials + query * L::kRecord, element, live ? task.splits : 0, kSplitFloats,
                           [](auto* from) { return __ldcg(from); });
    merged.template finish<T>(p, task, query, element, live);
  }
}

// Rotates one new key, value or query into shared memory, with L::kLanes threads. Keys and values also go to the cache.
// `index` counts the sequence's keys, then its values, then the block's queries.
template <class T, class L>
class Prologue {
 public:
  // Reads only what is safe before the previous kernel has ended.
  DEVICE Prologue(const RotaryParams& s, const Task& task, int index, char* shared)
      : s_(s), first_(threadIdx.x % L::kLanes * 8), rope_(s, first_) {
    const int query = min(index - 2 * task.rows, task.queries - 1);
    is_query_ = query >= 0, is_value_ = !is_query_ && index >= task.rows,
    exists_ = index < 2 * task.rows + task.queries;
    const int row = is_query_ ? task.row_of(query) : index - is_value_ * task.rows;
    const int head = is_query_ ? task.head_of(query) : s.heads + is_value_ * s.kv_heads + task.kv_head;
    const int64_t step_row = task.sequence * task.rows + row;
    in_ = static_cast<const T*>(s.qkv) + (step_row * (s.heads + 2 * s.kv_heads) + head) * s.head_size;
    out_ = shared + (is_query_ ? L::kQueriesAt + query * L::kQueryBytes : (is_value_ * L::kRows + row) * L::kRowBytes);
    gains_ = static_cast<const T*>(is_query_ ? s.gains[0] : s.gains[1]);
    rope_.load_angles(s, step_row);
    gain_ = rope_.load(gains_, gains_ != nullptr, 1);
    if (!is_query_ && first_ < s.head_size && task.stop > task.old &&
        task.first_query == 0) {  // one block for each head
      const int place = task.place + row;
      cached_ = task.key<Stored>(s, task.pages[place / kPageTokens], place) +
                is_value_ * kPageTokens * s.kv_heads * s.head_size + first_;
    }
  }

  // The whole warp must call it.
  DEVICE void run(bool live) const {
    const auto x = rope_.load(in_, live && exists_, 0, [](const T* from) { return load_fresh(from); });
    float scale = 1;
    if (L::kGeneral ? has_norms(s_) : s_.gains[0] || s_.gains[1]) {
      const float eps = is_query_ ? s_.eps[0] : L::kGeneral && is_value_ ? s_.eps[2] : s_.eps[1];
      const float others = rope_.other_squares(in_, L::kLanes > 32 && live && exists_);
      const float inverse = rope_.inverse_rms(x, L::kLanes, eps, others);
      if ((L::kGeneral && is_value_ ? s_.value_norm : gains_ != nullptr) && first_ < s_.head_size) scale = inverse;
    }
    const Vector<T> result = !is_value_ ? rope_(x, gain_, scale) : L::kGeneral ? rope_.scaled(x, scale) : x.own;
    if constexpr (!L::kFp8) {
      if (exists_) result.store(reinterpret_cast<T*>(out_) + first_);
      if (live && cached_) result.store(cached_);
    } else if (!is_query_) {
      const uint2 codes = to_codes(result);
      *reinterpret_cast<uint2*>(out_ + first_) = codes;
      if (live && cached_) *reinterpret_cast<uint2*>(cached_) = codes;
    } else if (exists_) {  // of each 16 elements, the even pairs and then the odd ones
      uint2* to = reinterpret_cast<uint2*>(out_) + first_ / 16 * 4 + first_ / 8 % 2;
      to[0] = {pack<half>(result[0], result[1]), pack<half>(result[4], result[5])};
      to[2] = {pack<half>(result[2], result[3]), pack<half>(result[6], result[7])};
    }
  }

 private:
  using Stored = typename L::template Stored<T>;
  const RotaryParams& s_;
  const int first_;
  Rope<T, true> rope_;
  typename Rope<T, true>::Pair gain_;
  bool is_query_, is_value_, exists_;
  const T *in_, *gains_;
  char* out_;
  Stored* cached_ = nullptr;
};

template <class T, class L>
__global__ void __launch_bounds__(32 * L::kMaxWarps, L::kBlocksPerSm)
    decode_attention(const __grid_constant__ DecodeParams p) {
  extern __shared__ __align__(128) char shared[];
  begin_overlap(p.overlap);
  const RotaryParams& s = p.step;
  const Task task(p, L::kRows == 1 ? 1 : p.rows_each);
  if (blockIdx.y >= task.splits) {
    // The next kernel takes this one's end to mean that the previous has ended too, so some block must always wait.
    if (blockIdx.x == 0 && blockIdx.y == 0) wait_for_previous_kernel();
    return;
  }
  const int warp = warp_index(), lane = lane_index(), first_slice = task.start + warp;
  const uint32_t base = shared_address(shared), ring = base + L::kRings + warp * L::kRingBytes;
  const int pages[] = {task.page(first_slice), task.page(first_slice + p.warps)};
  fetch<T, L>(s, task, first_slice, pages[0], ring);
  if constexpr (L::kStages > 1) fetch<T, L>(s, task, first_slice + p.warps, pages[1], ring + L::kStageBytes);
  const Prologue<T, L> prologue(s, task, threadIdx.x / L::kLanes, shared);

  // This lane's addresses for ldmatrix. Where there are fewer than 8 queries or 16 new rows, the last one repeats.
  const int key_row = lane % 8 + lane / 16 * 8;
  const uint32_t queries =
      base + L::kQueriesAt + min(lane % 8, task.queries - 1) * L::kQueryBytes + lane / 8 % 2 * 32 + lane / 16 * 16;
  const uint32_t old_keys = ring + key_row * L::kRowBytes + lane / 8 % 2 * 16;
  const uint32_t new_keys = base + min(key_row, task.rows - 1) * L::kRowBytes + lane / 8 % 2 * 16;
  // The keys that this lane's query sees.
  const int own_end = task.place + task.row_of(min(lane / 4, task.queries - 1)) + 1;
  const int own_begin = first_visible_key(p.scores, own_end - 1);

  after_previous_kernel(p.overlap, [&](bool live) {
    if constexpr (!L::kFp8) prologue.run(live);  // else the registers that it holds are better spent on more warps
    if constexpr (L::kRows > 1) {
      const int at_once = blockDim.x / L::kLanes;
#pragma unroll 1
      for (int done = L::kFp8 ? 0 : at_once; done < 2 * task.rows + task.queries; done += at_once) {
        Prologue<T, L>(s, task, done + threadIdx.x / L::kLanes, shared).run(live);
      }
    }
    __syncthreads();

    // A dry run takes the new rows' slice alone, which needs nothing from global memory.
    WarpAttention<T, L> running;
    const int stop = live ? task.stop : task.old + 1;
#pragma unroll 1
    for (int slice = live ? first_slice : task.old, stage = 0; slice < stop;
         slice += p.warps, stage ^= L::kRingBytes - L::kStageBytes) {
      const bool is_new = slice == task.old;
      const int next = slice + L::kStages * p.warps, page = task.page(next);
      const int key = is_new ? task.place : task.first_key(slice);
      const uint32_t keys = is_new ? new_keys : old_keys + stage;
      if (!is_new) copy_async_wait<L::kStages - 1>();
      __syncwarp();  // every lane's copies have landed
      running.add(queries, keys, keys + (is_new ? L::kRows : kSlice) * L::kRowBytes, own_begin - key,
                  (is_new ? own_end : task.place) - key, p.scores);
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
  const int queries = p.rows_each * s.heads / s.kv_heads;
  const int64_t blocks = int64_t(s.sequences.count) * s.kv_heads * ceil_div(queries, kGroup);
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
