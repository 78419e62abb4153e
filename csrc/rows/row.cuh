// How threads share a row, for the softmax and norm kernels.
#pragma once

#include <algorithm>

#include "common/ptx.cuh"
#include "interface/rows.h"

namespace warpnet {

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
    if (p.backwards) row = p.rows - 1 - row;
    out = static_cast<T*>(p.out) + row * p.width;
    first = thread * Vector<T>::kSize - reinterpret_cast<uintptr_t>(out) % 16 / sizeof(T);
    step = p.row_threads * p.cluster * Vector<T>::kSize;
  }

  DEVICE const T* source(const RowParams& p, int index) const {
    return static_cast<const T*>(p.sources[index]) + (p.ids[index] && width ? p.ids[index][row] : row) * p.width;
  }
};

// Reads vectors of a row of any alignment and width without a branch, so that all are in flight at once. It loads the
// aligned vectors that overlap the row, which cannot reach another page, and shifts them into place.
template <class T>
class RaggedRow {
  static constexpr int kSize = Vector<T>::kSize;

 public:
  // Every column that is asked for lies a whole number of vectors from `first`.
  DEVICE RaggedRow(const T* row, int first, int width)
      : row_(row), width_(width), skew_(reinterpret_cast<uintptr_t>(row + first) % 16 / sizeof(T)) {}

  // Elements outside the row hold arbitrary bits.
  DEVICE Vector<T> at(int column) const { return shifted(aligned(column), aligned(column + kSize)); }

  // Elements outside the row hold `fill`.
  template <int kVectors>
  DEVICE void load(Vector<T> (&vectors)[kVectors], int first, int step, float fill) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) vectors[v] = aligned(first + v * step);
    if (skew_) {
      first = opaque(first);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) vectors[v] = shifted(vectors[v], aligned(first + v * step + kSize));
    }
    first = opaque(first);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (const int column = first + v * step; column < 0 || column + kSize > width_)
        fill_outside(vectors[v], column, fill);
    }
  }

 private:
  // Makes the compiler work the columns out again, rather than spill to keep them.
  static DEVICE int opaque(int value) {
    asm volatile("" : "+r"(value));
    return value;
  }

  DEVICE Vector<T> aligned(int column) const {
    column -= skew_;
    return column > -kSize && column < width_ && width_ ? Vector<T>::load(row_ + column) : Vector<T>{};
  }

  DEVICE Vector<T> shifted(Vector<T> low, Vector<T> high) const {
    const int bytes = skew_ * sizeof(T);
    uint32_t w[] = {low.words[0],  low.words[1],  low.words[2],  low.words[3],
                    high.words[0], high.words[1], high.words[2], high.words[3]};
#pragma unroll
    for (int i = 0; i < 6; ++i) w[i] = bytes & 8 ? w[i + 2] : w[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) w[i] = bytes & 4 ? w[i + 1] : w[i];
#pragma unroll
    for (int i = 0; i < 4; ++i) low.words[i] = __funnelshift_r(w[i], w[i + 1], bytes % 4 * 8);
    return low;
  }

  DEVICE void fill_outside(Vector<T>& vector, int column, float fill) const {
    const auto inside = [&](int byte) { return unsigned(column + byte / int(sizeof(T))) < unsigned(width_); };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t kept = (inside(4 * i) ? 0xffff : 0) | (inside(4 * i + 2) ? 0xffff0000 : 0);
      vector.words[i] = (vector.words[i] & kept) | (Vector<T>::filled(fill).words[0] & ~kept);
    }
  }

  const T* row_;
  int width_, skew_;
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
