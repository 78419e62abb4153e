// How threads share a row, for the softmax and norm kernels.
#pragma once

#include <algorithm>

#include "common/ptx.cuh"

namespace warpnet {

constexpr int kMaxRowThreads = 512;
constexpr int kNarrowBlock = 128;  // threads in a block whose rows take a warp or less

inline Grid row_grid(const RowParams& p) {
  if (p.row_threads > 32) return {p.rows * p.cluster, p.row_threads, 0, p.cluster};
  return {ceil_div(p.rows, kNarrowBlock / p.row_threads), kNarrowBlock};
}

// A thread's share of a row: every `step`-th element from `first` starts one of its vectors. The vectors follow the
// 16-byte boundaries of the output, so at an odd width only the two at the row's ends are partial.
template <class T>
struct RowShare {
  int64_t row;
  T* out;
  int first, step;
  int width;  // 0 for a thread past the last row, which still takes part in shuffles

  DEVICE explicit RowShare(const RowParams& p) {
    int thread = threadIdx.x;
    if (p.row_threads > 32) {
      row = blockIdx.x / p.cluster;
      thread += blockIdx.x % p.cluster * p.row_threads;
    } else {
      row = (int64_t(blockIdx.x) * kNarrowBlock + thread) >> (__ffs(p.row_threads) - 1);
      thread &= p.row_threads - 1;
    }
    width = row < p.rows ? p.width : 0;
    out = static_cast<T*>(p.out) + row * p.width;
    first = thread * Vector<T>::kSize - reinterpret_cast<uintptr_t>(out) % 16 / sizeof(T);
    step = p.row_threads * p.cluster * Vector<T>::kSize;
  }

  DEVICE const T* source(const RowParams& p, int index) const {
    return static_cast<const T*>(p.sources[index]) + (p.ids[index] && width ? p.ids[index][row] : row) * p.width;
  }
};

// Combines `value` over each aligned group of `lanes` lanes, or over the warp if `lanes` is larger.
template <class Combine>
DEVICE float lanes_reduce(float value, int lanes, Combine combine) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

DEVICE float lanes_sum(float value, int lanes) {
  return lanes_reduce(value, lanes, [](float a, float b) { return a + b; });
}

}  // namespace warpnet
