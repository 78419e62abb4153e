// Into and out of a decoder's float32 residual stream: the sum of embeddings that starts it, and its norm as 16-bit
// rows for a GEMM. Memory bandwidth bounds both.
#include "decode/pre_norm.cuh"
#include "interface/rows.h"

namespace warpnet {
namespace {

constexpr int kEmbedThreads = 128;

// A thread takes one vector of a row.
template <class T>
__global__ void __launch_bounds__(kEmbedThreads) embed_fp32(const EmbedParams p) {
  begin_overlap(p.overlap);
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
    Vector<float>::from(sums).store(p.out + row * p.width, first + start, p.width);
  }
}

template <class T, int kVectors>
__global__ void __launch_bounds__(kNormThreads, kVectors > 4 ? 2 : 4)
    pre_norm(const __grid_constant__ ProjectParams p) {
  __shared__ float2 moments[kNormWarps];
  begin_overlap(p.overlap);
  const PreNorm<T, kVectors> norm(p);
  const int64_t row = int64_t(blockIdx.x) * (kNormThreads / p.row_threads) + norm.row();
  wait_for_previous_kernel();
  norm(static_cast<const float*>(p.x) + row * p.k, static_cast<T*>(p.out) + row * p.k, row < p.m, moments);
}

template <class T, int kVectors>
void launch_norm(const ProjectParams& p, Queue& queue) {
  queue.launch(pre_norm<T, kVectors>, {ceil_div(p.m, kNormThreads / p.row_threads), kNormThreads, kNominalSharedBytes},
               p);
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch_norm<T, __VA_ARGS__>);
  WARPNET_PRE_NORMS(ADD)
#undef ADD
  add_launcher<T>(
      "embed_fp32", +[](const EmbedParams& p, Queue& queue) {
        queue.launch(embed_fp32<T>,
                     {ceil_div(p.rows * ceil_div(p.width, 8), kEmbedThreads), kEmbedThreads, kNominalSharedBytes}, p);
      });
});

}  // namespace
}  // namespace warpnet
