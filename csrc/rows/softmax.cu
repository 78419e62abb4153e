// Softmax over rows, bound by memory bandwidth.
//
// A row is read once and held in registers as it was stored, kVectors vectors a thread; taking each exponential twice
// is cheaper than doubling the registers. On sm_90 a cluster of up to eight blocks shares a vocabulary-wide row and
// exchanges its totals through shared memory. Rows wider still take softmax_streaming, which reads them twice.
// That kernel also gives the logarithm.
#include "common/cluster.cuh"
#include "rows/row.cuh"

namespace warpnet {
namespace {

constexpr int kMaxCluster = 8;

template <class T>
DEVICE float exponential(float x) {
  return sizeof(T) == 4 ? expf(x) : fast_exp2(x * kLog2E);
}

// The largest of some values, and the sum of their exponentials relative to it.
template <class T>
struct Total {
  float peak = -3.4028234e38f, sum = 0;  // a finite floor, so that a row of -inf never meets inf - inf

  DEVICE void raise(float higher) {
    sum *= exponential<T>(peak - higher);
    peak = higher;
  }

  template <int kVectors>
  DEVICE void add(const Vector<T> (&vectors)[kVectors]) {
    constexpr int kSize = Vector<T>::kSize;
    float highest = peak;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) highest = fmaxf(highest, vectors[v].max());
    raise(highest);
#pragma unroll
    for (int i = 0; i < kVectors * kSize; ++i) sum += exponential<T>(vectors[i / kSize][i % kSize] - peak);
  }

  DEVICE void merge_lanes(int lanes) {
    raise(lanes_reduce(peak, lanes, [](float a, float b) { return fmaxf(a, b); }));
    sum = lanes_sum(sum, lanes);
  }

  // Gives every thread of the row the whole row's total.
  DEVICE void merge_row(const RowParams& p) {
    __shared__ float2 partial[kMaxCluster * kMaxRowThreads / 32];
    merge_lanes(p.row_threads);
    if (p.row_threads <= 32) return;
    const int warps = p.row_threads / 32, slot = blockIdx.x % p.cluster * warps + threadIdx.x / 32;
    if (p.cluster == 1) {
      if (lane_index() == 0) partial[slot] = {peak, sum};
      __syncthreads();
    } else {
#if __CUDA_ARCH__ >= 900
      cluster_wait();  // every block has started, so its shared memory exists
      if (lane_index() < p.cluster)
        store_to_peer(peer_address(shared_address(&partial[slot]), lane_index()), {peak, sum});
      cluster_arrive();
      cluster_wait();
#endif
    }
    *this = {};
    for (int i = lane_index(); i < warps * p.cluster; i += 32) {
      raise(fmaxf(peak, partial[i].x));
      sum += partial[i].y * exponential<T>(partial[i].x - peak);
    }
    merge_lanes(32);
  }
};

template <class T, int kVectors>
DEVICE void load(Vector<T> (&vectors)[kVectors], const RowParams& p, const RowShare<T>& share, int first) {
  const T* row = static_cast<const T*>(p.sources[0]) + share.row * p.width;
  RaggedRow<T>(row, first, share.width).load(vectors, first, share.step, -INFINITY);
}

template <bool kLog = false, class T, int kVectors>
DEVICE void store(Vector<T> (&vectors)[kVectors], const Total<T>& total, const RowShare<T>& share, int first) {
  const float inverse = total.sum == 0 ? 0 : 1 / total.sum;
  const float log_sum = total.sum == 0 ? 0 : logf(total.sum);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (first + v * share.step >= share.width) break;
    vectors[v].forget_unpacked();
    float values[Vector<T>::kSize];
#pragma unroll
    for (int i = 0; i < Vector<T>::kSize; ++i) {
      const float shifted = vectors[v][i] - total.peak;
      values[i] = kLog ? shifted - log_sum : exponential<T>(shifted) * inverse;
    }
    Vector<T>::from(values).store(share.out, first + v * share.step, share.width);
  }
}

// Two blocks of the widest kernel share an SM wherever their registers allow it.
#if __CUDA_ARCH__ >= 900
template <class T>
constexpr int kLargeBlocks = sizeof(T) == 2 ? 2 : 1;
#else
template <class T>
constexpr int kLargeBlocks = 1;
#endif

template <class T, int kVectors>
__global__ void __launch_bounds__(kMaxRowThreads, kVectors < 8 ? 2 : kLargeBlocks<T>) softmax(const RowParams p) {
#if __CUDA_ARCH__ >= 900
  if (p.cluster > 1) cluster_arrive_relaxed();
#endif
  const RowShare<T> share(p);
  wait_for_previous_kernel();
  Vector<T> vectors[kVectors];
  Total<T> total;
  load(vectors, p, share, share.first);
  total.add(vectors);
  total.merge_row(p);
  store(vectors, total, share, share.first);
}

template <class T, bool kLog>
__global__ void __launch_bounds__(kMaxRowThreads, 2) softmax_streaming(const RowParams p) {
  const RowShare<T> share(p);
  wait_for_previous_kernel();
  Vector<T> vectors[4];
  Total<T> total;
  for (int first = share.first; first < share.width; first += 4 * share.step) {
    load(vectors, p, share, first);
    total.add(vectors);
  }
  total.merge_row(p);
  for (int first = share.first; first < share.width; first += 4 * share.step) {
    load(vectors, p, share, first);
    store<kLog>(vectors, total, share, first);
  }
}

template <void (*kKernel)(RowParams)>
void launch(const RowParams& p, Queue& queue) {
  queue.launch(kKernel, row_grid(p), p);
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<softmax<T, __VA_ARGS__>>);
  WARPNET_SOFTMAXES(ADD)
#undef ADD
  add_launcher<T>("softmax_streaming", launch<softmax_streaming<T, false>>);
  add_launcher<T>("logsoftmax_streaming", launch<softmax_streaming<T, true>>);
});

}  // namespace
}  // namespace warpnet
