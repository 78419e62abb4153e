// LayerNorm, RMSNorm and L2 normalisation of the sum of up to three rows, each of which may be gathered from a table.
// That covers a norm with its residual, and an embedding lookup with or without its norm.
//
// A row is read once and held in registers as float32, kVectors vectors a thread, so memory bandwidth is the bound.
// The variance is taken about the mean, never as a difference of squares. Rows too wide for a block's registers take
// norm_streaming, which reads them again from L2 for each pass.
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

// kVectors vectors of a thread's share, the first of which starts at column `first`.
// kSummed allows a second and a third source, which costs registers that a plain norm spends on more blocks.
template <class T, int kVectors, bool kSummed>
struct Values {
  static constexpr int kSize = Vector<T>::kSize;
  const RowShare<T>& share;
  int first;
  float values[kVectors][kSize];

  DEVICE Values(const RowParams& p, const RowShare<T>& share, int first) : share(share), first(first) {
    Vector<T> loaded[2][kVectors];  // two sources are in flight before either is used
    load(loaded[0], share.source(p, 0));
    if (kSummed && p.sources[1]) load(loaded[1], share.source(p, 1));
    each([&](float& value, int v, int i) { value = loaded[0][v][i]; });
    if (!kSummed || !p.sources[1]) return;
    if (p.sources[2]) load(loaded[0], share.source(p, 2));
    each([&](float& value, int v, int i) { value += loaded[1][v][i]; });
    if (p.sources[2]) each([&](float& value, int v, int i) { value += loaded[0][v][i]; });
  }

  DEVICE int column(int v) const { return first + v * share.step; }

  DEVICE void load(Vector<T> (&vectors)[kVectors], const void* row) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      vectors[v] = column(v) < share.width ? Vector<T>::load(static_cast<const T*>(row), column(v), share.width) : Vector<T>{};
    }
  }

  template <class Function>
  DEVICE void each(Function function) {
#pragma unroll
    for (int i = 0; i < kVectors * kSize; ++i) function(values[i / kSize][i % kSize], i / kSize, i % kSize);
  }

  DEVICE float sum() {
    float total = 0;
    each([&](float value, int, int) { total += value; });
    return total;
  }

  // Subtracts the mean from the elements inside the row; those outside stay 0.
  DEVICE void centre(float mean) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const bool whole = column(v) >= 0 && column(v) + kSize <= share.width;
      if (whole) {
#pragma unroll
        for (int i = 0; i < kSize; ++i) values[v][i] -= mean;
      } else {
#pragma unroll
        for (int i = 0; i < kSize; ++i) values[v][i] -= unsigned(column(v) + i) < unsigned(share.width) ? mean : 0;
      }
    }
  }

  DEVICE float squares() {
    float total = 0;
    each([&](float value, int, int) { total += value * value; });
    return total;
  }

  DEVICE void store(const RowParams& p, float scale) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (column(v) >= share.width) break;
      const auto weight = p.weight ? Vector<T>::load(static_cast<const T*>(p.weight), column(v), share.width) : Vector<T>::filled(1);
      const auto bias = p.bias ? Vector<T>::load(static_cast<const T*>(p.bias), column(v), share.width) : Vector<T>{};
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[v][i] = values[v][i] * scale * weight[i] + bias[i];
      Vector<T>::from(values[v]).store(share.out, column(v), share.width);
    }
  }
};

template <class T, int kVectors, bool kSummed>
__global__ void __launch_bounds__(kMaxRowThreads, kVectors > (kSummed ? 2 : 3) ? 1 : 2) norm(const RowParams p) {
  const RowShare<T> share(p);
  wait_for_previous_kernel();
  Values<T, kVectors, kSummed> row(p, share, share.first);
  if (p.norm == NormKind::kLayer) row.centre(row_sum(row.sum(), p.row_threads, 0) / p.width);
  row.store(p, p.norm == NormKind::kNone ? 1 : inverse_scale(p, row_sum(row.squares(), p.row_threads, 1)));
}

template <class T>
__global__ void __launch_bounds__(kMaxRowThreads, 1) norm_streaming(const RowParams p) {
  const RowShare<T> share(p);
  wait_for_previous_kernel();
  float mean = 0, total = 0, squares = 0;
  const auto pass = [&](auto use) {
    for (int first = share.first; first < share.width; first += 2 * share.step) {
      Values<T, 2, true> part(p, share, first);
      part.centre(mean);
      use(part);
    }
  };
  if (p.norm == NormKind::kLayer) {
    pass([&](auto& part) { total += part.sum(); });
    mean = row_sum(total, p.row_threads, 0) / p.width;
  }
  pass([&](auto& part) { squares += part.squares(); });
  const float scale = p.norm == NormKind::kNone ? 1 : inverse_scale(p, row_sum(squares, p.row_threads, 1));
  pass([&](auto& part) { part.store(p, scale); });
}

template <class T, int... kVectors>
void add() {
  (add_launcher<T>("norm_" + std::to_string(kVectors),
                   +[](const RowParams& p, Queue& queue) { queue.launch(p.sources[1] ? norm<T, kVectors, true> : norm<T, kVectors, false>, row_grid(p), p); }),
   ...);
  add_launcher<T>("norm_streaming",
                  +[](const RowParams& p, Queue& queue) { queue.launch(norm_streaming<T>, row_grid(p), p); });
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) { add<decltype(value), 1, 2, 3, 4>(); });

}  // namespace
}  // namespace warpnet
