// CrossAttention and StoreEncoded of warpnet/core/ops/cross_attention.py. A head's keys lie together, as do its values.
//
// A block of cross_attention has one head of one row. A *group* of lanes takes one key at a time, a vector each, and
// keeps its own online softmax; the groups are merged in order. With a single query to a key there is no work for
// tensor cores, and reading the slot once bounds the kernel. The rows of a prompt find it in L2.
#include <cfloat>

#include "common/paging.cuh"
#include "decode/overlap.cuh"
#include "interface/speech.h"

namespace warpnet {
namespace {

constexpr int kMostWarps = 32, kMostSize = 128, kStoreThreads = 256;

// The lanes of a group: a power of two that covers a head.
template <class T>
int lanes_for(const EncodedParams& p) {
  int lanes = 1;
  while (lanes * Vector<T>::kSize < p.head_size) lanes *= 2;
  return lanes;
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(32 * kMostWarps, 1) cross_attention(const CrossAttentionParams p, const int lanes) {
  constexpr int kSize = Vector<T>::kSize, kBatch = kAligned ? 3 : 1;  // keys in flight, as registers allow
  __shared__ float outputs[kMostWarps][kMostSize], peaks[kMostWarps], sums[kMostWarps];
  const int size = p.encoded.head_size, count = p.encoded.keys, head = blockIdx.x % p.encoded.heads;
  const Place place(p.paging, p.sequences, blockIdx.x / p.encoded.heads);
  if (place.index < 0) return wait_for_previous_kernel();

  const int first = threadIdx.x % lanes * kSize, groups = blockDim.x / lanes;
  const T* keys = static_cast<const T*>(p.pool) + p.encoded.slots[place.sequence] * p.encoded.slot_size +
                  int64_t(head) * count * size;
  const T* values = keys + int64_t(p.encoded.heads) * count * size;
  // A key past the last, or a lane past the head, reads something harmless.
  const auto load = [&](const T* rows, int key) {
    const T* row = rows + min(key, count - 1) * size;
    if constexpr (!kAligned) return Vector<T>::load(row, first, size);
    const uint4 bits = load_streaming(row + (first < size ? first : 0));
    return Vector<T>{bits.x, bits.y, bits.z, bits.w};
  };
  // With few blocks, the time goes in waiting for memory, and that can begin while the previous kernel runs.
  if (p.warps == kMostWarps) {
    for (int at = threadIdx.x * 8 * kSize; at < count * size; at += blockDim.x * 8 * kSize) {
      prefetch_to_l2(keys + at), prefetch_to_l2(values + at);
    }
  }
  wait_for_previous_kernel();

  const Vector<T> query = Vector<T>::load(static_cast<const T*>(p.q) + int64_t(blockIdx.x) * size, first, size);
  const float scale = rsqrtf(size) * kLog2E;
  float out[kSize] = {}, peak = -FLT_MAX, sum = 0;
  const auto raise_peak = [&](float highest) {
    const float kept = fast_exp2(peak - highest);
#pragma unroll
    for (float& x : out) x *= kept;
    sum *= kept, peak = highest;
  };
#pragma unroll 1
  for (int start = 0; start < count; start += kBatch * groups) {
    const int key = start + threadIdx.x / lanes;
    Vector<T> k[kBatch], v[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) k[i] = load(keys, key + i * groups), v[i] = load(values, key + i * groups);
    float scores[kBatch] = {}, highest = peak;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
#pragma unroll
      for (int j = 0; j < kSize; ++j) scores[i] += query[j] * k[i][j];
    }
    for (int d = lanes / 2; d; d /= 2) {
#pragma unroll
      for (float& score : scores) score += __shfl_xor_sync(kAllLanes, score, d);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      scores[i] = key + i * groups < count ? scores[i] * scale : -INFINITY;
      highest = fmaxf(highest, scores[i]);
    }
    raise_peak(highest);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = fast_exp2(scores[i] - peak);
      sum += weight;
#pragma unroll
      for (int j = 0; j < kSize; ++j) out[j] += weight * v[i][j];
    }
  }

  float highest = peak;
  for (int d = lanes; d < 32; d *= 2) highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, d));
  raise_peak(highest);
  for (int d = lanes; d < 32; d *= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, d);
#pragma unroll
    for (float& x : out) x += __shfl_xor_sync(kAllLanes, x, d);
  }
  const int warp = threadIdx.x / 32;
  if (lane_index() == 0) peaks[warp] = peak, sums[warp] = sum;
#pragma unroll
  for (int j = 0; j < kSize; ++j) {
    if (lane_index() < lanes) outputs[warp][first + j] = out[j];
  }
  __syncthreads();
  if (threadIdx.x >= size) return;
  float mixed = 0, total = 0;
  for (int w = 0; w < p.warps; ++w) highest = fmaxf(highest, peaks[w]);
  for (int w = 0; w < p.warps; ++w) {
    const float weight = fast_exp2(peaks[w] - highest);
    mixed += weight * outputs[w][threadIdx.x], total += weight * sums[w];
  }
  static_cast<T*>(p.out)[int64_t(blockIdx.x) * size + threadIdx.x] = T(mixed / total);
}

// A block moves one row of one input. `Unit` is 16 bytes, or one element where heads are not aligned.
template <class T, class Unit>
__global__ void __launch_bounds__(kStoreThreads) store_encoded(const StoreEncodedParams p) {
  const EncodedParams& e = p.encoded;
  const int units = e.head_size * sizeof(T) / sizeof(Unit), row_units = 2 * e.heads * units, key = blockIdx.x % e.keys;
  wait_for_previous_kernel();
  const Unit* from = static_cast<const Unit*>(p.kv) + int64_t(blockIdx.x) * row_units;
  Unit* to = reinterpret_cast<Unit*>(static_cast<T*>(p.pool) + e.slots[blockIdx.x / e.keys] * e.slot_size);
  for (int i = threadIdx.x; i < row_units; i += kStoreThreads) {
    to[(int64_t(i / units) * e.keys + key) * units + i % units] = from[i];
  }
}

template <class T>
void launch_attention(const CrossAttentionParams& p, Queue& queue) {
  const Grid grid{int64_t(p.rows) * p.encoded.heads, 32 * p.warps, kNominalSharedBytes};
  queue.launch(p.encoded.aligned ? cross_attention<T, true> : cross_attention<T, false>, grid, p,
               lanes_for<T>(p.encoded));
}

template <class T>
void launch_store(const StoreEncodedParams& p, Queue& queue) {
  const Grid grid{int64_t(p.inputs) * p.encoded.keys, kStoreThreads};
  queue.launch(p.encoded.aligned ? store_encoded<T, uint4> : store_encoded<T, T>, grid, p);
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>("cross_attention", launch_attention<T>);
  add_launcher<T>("store_encoded", launch_store<T>);
});

}  // namespace
}  // namespace warpnet
