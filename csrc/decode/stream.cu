// Into and out of a decoder's float32 stream: the sum of embeddings that starts it, and its norm as 16-bit rows for
// a GEMM. Memory bandwidth bounds both.
#include "decode/stream_norm.cuh"

namespace warpnet {
namespace {

constexpr int kEmbedThreads = 128;

// A thread takes one vector of a row.
template <class T>
__global__ void __launch_bounds__(kEmbedThreads) stream_embed(const RowParams p) {
  begin_overlap({true, p.early});
  const int across = ceil_div(p.width, 8);
  const int64_t index = int64_t(blockIdx.x) * kEmbedThreads + threadIdx.x, row = index / across;
  const int first = (index - row * across) * 8;
  wait_for_previous_kernel();
  if (row >= p.rows) return;
  int ids[3];
  Vector<T> parts[3] = {};
#pragma unroll
  for (int i = 0; i < 3; ++i) ids[i] = p.ids[i] ? __ldcg(p.ids[i] + row) : 0;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    if (p.ids[i])
      parts[i] = Vector<T>::load(static_cast<const T*>(p.sources[i]) + int64_t(ids[i]) * p.width, first, p.width);
  }
#pragma unroll
  for (int start = 0; start < 8; start += 4) {
    float sums[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = parts[0][start + i] + parts[1][start + i] + parts[2][start + i];
    Vector<float>::from(sums).store(static_cast<float*>(p.out) + row * p.width, first + start, p.width);
  }
}

template <class T, int kVectors>
__global__ void __launch_bounds__(kNormThreads, kVectors > 4 ? 2 : 4)
    stream_norm(const __grid_constant__ ProjectParams p) {
  __shared__ float2 moments[kNormWarps];
  begin_overlap(p.overlap);
  const StreamNorm<T, kVectors> norm(p);
  const int64_t row = int64_t(blockIdx.x) * (kNormThreads / p.row_threads) + norm.row();
  wait_for_previous_kernel();
  norm(static_cast<const float*>(p.x) + row * p.k, static_cast<T*>(p.out) + row * p.k, row < p.m, moments);
}

template <class T, int kVectors>
void launch_norm(const ProjectParams& p, Queue& queue) {
  queue.launch(stream_norm<T, kVectors>,
               {ceil_div(p.m, kNormThreads / p.row_threads), kNormThreads, kNominalSharedBytes}, p);
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>("stream_norm_1", launch_norm<T, 1>);
  add_launcher<T>("stream_norm_2", launch_norm<T, 2>);
  add_launcher<T>("stream_norm_4", launch_norm<T, 4>);
  add_launcher<T>("stream_norm_8", launch_norm<T, 8>);
  add_launcher<T>(
      "stream_embed", +[](const RowParams& p, Queue& queue) {
        queue.launch(stream_embed<T>,
                     {ceil_div(p.rows * ceil_div(p.width, 8), kEmbedThreads), kEmbedThreads, kNominalSharedBytes}, p);
      });
});

}  // namespace
}  // namespace warpnet
