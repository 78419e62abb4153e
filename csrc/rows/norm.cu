// LayerNorm, RMSNorm and L2 normalisation of a row, or of the sum of up to three, each of which may be gathered from a
// table. That covers a norm with its residual, and an embedding lookup with or without its norm.
//
// A row is read once and held in registers, kVectors vectors a thread, so memory bandwidth is the bound. The variance
// is taken about the mean, never as a difference of squares. Rows too wide for a block's registers take norm_streaming,
// which reads them again from L2 for each pass.
#include "rows/row.cuh"

namespace warpnet {
namespace {

// `pass` picks a buffer, so that one barrier is enough.
DEVICE float row_sum(float value, int row_threads, int pass) {
  __shared__ float partial[2][kMaxRowThreads / 32];
  value = lanes_sum(value, row_threads);
  if (row_threads <= 32) return value;
  if (lane_index() == 0) partial[pass][threadIdx.x / 32] = value;
  __syncthreads();
  const int slot = lane_index() % (kMaxRowThreads / 32);
  return lanes_sum(slot < row_threads / 32 ? partial[pass][slot] : 0, kMaxRowThreads / 32);
}

DEVICE float inverse_scale(const RowParams& p, float squares) {
  if (p.norm == NormKind::kL2) return 1 / fmaxf(sqrtf(squares), p.eps);
  return rsqrtf(squares / p.width + p.eps);
}

// kVectors vectors of a thread's share, the first of which starts at column `first`. A single source is held as it was
// stored and unpacked for each pass, which keeps twice the bytes in flight; a sum is held as float32.
// kAligned promises that every row of every operand is whole, aligned vectors.
template <class T, int kVectors, bool kSummed, bool kAligned>
class Values {
  static constexpr int kSize = Vector<T>::kSize;

 public:
  DEVICE Values(const RowParams& p, const RowShare<T>& share, int first) : share_(share), first_(first) {
    const T* rows[] = {share.source(p, 0), kSummed ? share.source(p, 1) : nullptr,
                       kSummed ? share.source(p, 2) : nullptr};
    load_all(stored_, rows[0]);
    if constexpr (kSummed) {
      Vector<T> second[kVectors] = {}, third[kVectors] = {};
      if (p.sources[1]) load_all(second, rows[1]);
      if (p.sources[2]) load_all(third, rows[2]);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
#pragma unroll
        for (int i = 0; i < kSize; ++i) sums_[v][i] = stored_[v][i] + second[v][i] + third[v][i];
      }
    }
  }

  DEVICE float sum() {
    float total[2] = {};
    each([&](int, const auto& values) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) total[i % 2] += values[i];
    });
    return total[0] + total[1];
  }

  DEVICE float squares(float mean) {
    float total[2] = {};
    each([&](int column, auto& values) {
      if (!kAligned && (column < 0 || column + kSize > share_.width)) {
#pragma unroll
        for (int i = 0; i < kSize; ++i) values[i] = unsigned(column + i) < unsigned(share_.width) ? values[i] : mean;
        __syncwarp(__activemask());  // keeps this a branch, which most vectors skip
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) total[i % 2] += (values[i] - mean) * (values[i] - mean);
    });
    return total[0] + total[1];
  }

  DEVICE void store(const RowParams& p, float mean, float scale) {
    each([&](int column, auto& values) {
      const auto weight = p.weight ? load(static_cast<const T*>(p.weight), column) : Vector<T>::filled(1);
      const auto bias = p.bias ? load(static_cast<const T*>(p.bias), column) : Vector<T>{};
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = (values[i] - mean) * scale * weight[i] + bias[i];
      if constexpr (kAligned) {
        Vector<T>::from(values).store(share_.out + column);
      } else {
        Vector<T>::from(values).store(share_.out, column, share_.width);
      }
    });
  }

 private:
  DEVICE Vector<T> load(const T* row, int column) const {
    if constexpr (kAligned) return Vector<T>::load(row + column);
    return RaggedRow<T>(row, first_, share_.width).at(column);
  }

  DEVICE void load_all(Vector<T> (&vectors)[kVectors], const T* row) const {
    if constexpr (!kAligned) return RaggedRow<T>(row, first_, share_.width).load(vectors, first_, share_.step, 0);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int column = first_ + v * share_.step;
      vectors[v] = column < share_.width ? load(row, column) : Vector<T>{};
    }
  }

  // Calls `function` with the first column and the values of each vector that reaches into the row.
  template <class Function>
  DEVICE void each(Function function) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (!kSummed) stored_[v].forget_unpacked();
      float values[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = kSummed ? sums_[v][i] : stored_[v][i];
      if (const int column = first_ + v * share_.step; column < share_.width) function(column, values);
    }
  }

  const RowShare<T>& share_;
  const int first_;
  Vector<T> stored_[kVectors];
  float sums_[kVectors][kSize];
};

template <class T, int kVectors, bool kSummed, bool kAligned>
__global__ void __launch_bounds__(kMaxRowThreads, kAligned || (!kSummed && kVectors <= 4) ? 2 : 1)
    norm(const RowParams p) {
  const RowShare<T> share(p);
  wait_for_previous_kernel();
  Values<T, kVectors, kSummed, kAligned> row(p, share, share.first);
  const float mean = p.norm == NormKind::kLayer ? row_sum(row.sum(), p.row_threads, 0) / p.width : 0;
  row.store(p, mean, p.norm == NormKind::kNone ? 1 : inverse_scale(p, row_sum(row.squares(mean), p.row_threads, 1)));
}

template <class T>
__global__ void __launch_bounds__(kMaxRowThreads, 1) norm_streaming(const RowParams p) {
  const RowShare<T> share(p);
  wait_for_previous_kernel();
  float mean = 0, total = 0, squares = 0;
  const auto pass = [&](auto use) {
    for (int first = share.first; first < share.width; first += 2 * share.step)
      use(Values<T, 2, true, false>(p, share, first));
  };
  if (p.norm == NormKind::kLayer) {
    pass([&](auto part) { total += part.sum(); });
    mean = row_sum(total, p.row_threads, 0) / p.width;
  }
  pass([&](auto part) { squares += part.squares(mean); });
  const float scale = p.norm == NormKind::kNone ? 1 : inverse_scale(p, row_sum(squares, p.row_threads, 1));
  pass([&](auto part) { part.store(p, mean, scale); });
}

template <class T, int kVectors, bool kSummed>
void launch(const RowParams& p, Queue& queue) {
  bool aligned = p.width % Vector<T>::kSize == 0;
  for (const void* pointer : {p.sources[0], p.sources[1], p.sources[2], p.weight, p.bias})
    aligned &= is_aligned(pointer, 16);
  queue.launch(aligned && is_aligned(p.out, 16) ? norm<T, kVectors, kSummed, true> : norm<T, kVectors, kSummed, false>,
               row_grid(p), p);
}

template <class T>
void launch_streaming(const RowParams& p, Queue& queue) {
  queue.launch(norm_streaming<T>, row_grid(p), p);
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<T, __VA_ARGS__, false>);
  WARPNET_NORMS(ADD)
#undef ADD
#define ADD(name, ...) add_launcher<T>(name, launch<T, __VA_ARGS__, true>);
  WARPNET_SUM_NORMS(ADD)
#undef ADD
  add_launcher<T>("norm_streaming", launch_streaming<T>);
  add_launcher<T>("sumnorm_streaming", launch_streaming<T>);
});

}  // namespace
}  // namespace warpnet
