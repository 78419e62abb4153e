// Pools each sequence's rows into one float32 row.
//
// A block takes eight vectors' worth of columns of one sequence; 32 groups of threads take turns over its rows, and
// their results are combined in a fixed order. It reads the hidden states once, usually from L2.
#include "common/ptx.cuh"
#include "common/sequences.cuh"
#include "interface/rows.h"

namespace warpnet {
namespace {

constexpr int kAcross = 8, kDown = 32;

template <class T>
__global__ void __launch_bounds__(kAcross* kDown) pool(const PoolParams p) {
  constexpr int kSize = Vector<T>::kSize, kColumns = kAcross * kSize;
  __shared__ float partial[kDown][kColumns + 1];
  const int parts = ceil_div(p.width, kColumns), sequence = blockIdx.x / parts, first = blockIdx.x % parts * kColumns;
  const int across = threadIdx.x % kAcross * kSize, down = threadIdx.x / kAcross;
  const Sequences sequences{p.sequences};
  const Span span = sequence < sequences.count() ? sequences[sequence] : Span{};
  int begin = sequences.pool_skip(), end = span.length;
  if (p.mode == Pooling::kFirst) end = min(end, begin + 1);
  if (p.mode == Pooling::kLast) begin = max(begin, end - 1);
  const bool takes_max = p.mode == Pooling::kMax, weighted = p.mode == Pooling::kWeightedMean;
  const auto combine = [&](float a, float b) { return takes_max ? max_or_nan(a, b) : a + b; };
  wait_for_previous_kernel();

  float values[kSize];
#pragma unroll
  for (float& value : values) value = takes_max ? -INFINITY : 0;
  for (int start = begin + down; start < end; start += 4 * kDown) {
    Vector<T> rows[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const T* row = static_cast<const T*>(p.x) + int64_t(span.start + start + r * kDown) * p.width;
      rows[r] = start + r * kDown < end ? Vector<T>::load(row, first + across, p.width)
                                        : Vector<T>::filled(takes_max ? -INFINITY : 0);
    }
#pragma unroll
    for (int i = 0; i < 4 * kSize; ++i) {
      values[i % kSize] =
          combine(values[i % kSize], rows[i / kSize][i % kSize] * (weighted ? start + i / kSize * kDown + 1 : 1));
    }
  }
#pragma unroll
  for (int i = 0; i < kSize; ++i) partial[down][across + i] = values[i];
  __syncthreads();

  if (threadIdx.x >= kColumns || first + threadIdx.x >= p.width) return;
  float value = partial[0][threadIdx.x];
#pragma unroll
  for (int d = 1; d < kDown; ++d) value = combine(value, partial[d][threadIdx.x]);
  const float count = end - begin;
  if (p.mode == Pooling::kMean) value /= count;
  if (p.mode == Pooling::kMeanSqrtLen) value /= sqrtf(count);
  if (weighted) value /= count * (begin + end + 1) / 2;
  p.out[sequence * p.out_pitch + first + threadIdx.x] = count > 0 ? value : 0;
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>(
      "pool", +[](const PoolParams& p, Queue& queue) {
        queue.launch(pool<T>,
                     {int64_t(p.sequences.count) * ceil_div(p.width, kAcross * Vector<T>::kSize), kAcross * kDown}, p);
      });
});

}  // namespace
}  // namespace warpnet
