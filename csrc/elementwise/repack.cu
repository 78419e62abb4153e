// Copies matrices into the layout that the GEMM kernels read: aligned rows along k, padded with zeros.
//
// A block moves a 64 x 64 tile through shared memory, so that a transposing copy reads and writes whole sectors.
#include "common/ptx.cuh"
#include "interface/elementwise.h"

namespace warpnet {
namespace {

constexpr int kSide = 64, kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) repack(const RepackParams p) {
  constexpr int kSize = Vector<T>::kSize, kAcross = kSide / kSize;
  __shared__ T tile[kSide][kSide + 4 / sizeof(T)];
  const int across = ceil_div(p.pitch, kSide), down = ceil_div(p.rows, kSide);
  const int64_t matrix = blockIdx.x / (across * down);
  const int top = blockIdx.x / across % down * kSide, left = blockIdx.x % across * kSide;
  const T* in = static_cast<const T*>(p.source) + matrix * p.rows * p.columns;
  wait_for_previous_kernel();

#pragma unroll
  for (int step = 0; step < kSide; step += kThreads / kSide) {
    const int slow = step + threadIdx.x / kSide, fast = threadIdx.x % kSide;
    const int r = p.transposed ? fast : slow, c = p.transposed ? slow : fast;
    const int64_t row = top + r, column = left + c;
    tile[r][c] = row < p.rows && column < p.columns
                     ? in[p.transposed ? column * p.rows + row : row * p.columns + column]
                     : T(0.f);
  }
  __syncthreads();
  for (int r = threadIdx.x / kAcross; r < min(kSide, p.rows - top); r += kThreads / kAcross) {
    const int c = threadIdx.x % kAcross * kSize;
    float values[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = tile[r][c + i];
    Vector<T>::from(values).store(static_cast<T*>(p.out) + (matrix * p.rows + top + r) * p.pitch, left + c, p.pitch);
  }
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>(
      "repack", +[](const RepackParams& p, Queue& queue) {
        queue.launch(repack<T>, {int64_t(p.batch) * ceil_div(p.rows, kSide) * ceil_div(p.pitch, kSide), kThreads}, p);
      });
});

}  // namespace
}  // namespace warpnet
