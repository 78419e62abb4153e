// Matrix-vector products for 1 to 8 rows of x, or with two kHalves up to 16, bound by reading the weight once.
//
// A block takes 16 weight rows and its warps take turns along k. The weight is the 16-row operand of mma.sync and x
// the 8-column one, so eight rows cost what one does. A dot product does not care about the order of k, so each lane
// uses the 16 contiguous bytes it loaded as its own fragment, and nothing passes through shared memory until the
// warps' sums are added, in a fixed order.
#include "common/fragment.cuh"
#include "gemm/epilogue.cuh"

namespace warpnet {
namespace {

constexpr int kRows = 16;
constexpr int kLoads = 4;           // of each weight row, in flight for each lane
constexpr int kTurn = 32 * kLoads;  // elements of k that a warp takes at a time

template <class T, int kWarps, int kHalves>
__global__ void __launch_bounds__(32 * kWarps, (kHalves == 1 ? 24 : 16) / kWarps) gemv(const GemmParams p) {
  __shared__ float partial[kWarps][kRows][8 * kHalves];
  const int warp = warp_index(), group = lane_index() / 4, first = blockIdx.x * output_width<kRows>(p);
  const int start = warp * kTurn + lane_index() % 4 * 8;
  const T* top = static_cast<const T*>(p.weight) + int64_t(weight_row<kRows>(p, first, group)) * p.k;
  const T* bottom = static_cast<const T*>(p.weight) + int64_t(weight_row<kRows>(p, first, group + 8)) * p.k;
  const T* x = static_cast<const T*>(p.x) + int64_t(group) * p.k;

  if (const int k = warp * kTurn + lane_index() % 4 * 32; p.weight_is_constant && k < p.k) {
    prefetch_to_l2(top + k);
    prefetch_to_l2(bottom + k);
  }
  wait_for_previous_kernel();

  float sums[kHalves][4] = {};
  for (int turn = 0; turn + warp * kTurn < p.k; turn += kWarps * kTurn) {
    uint4 a[kLoads] = {}, b[kLoads] = {}, v[kHalves][kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (const int k = turn + start + 32 * i; k < p.k) {
        a[i] = load_streaming(top + k);
        b[i] = load_streaming(bottom + k);
#pragma unroll
        for (int h = 0; h < kHalves; ++h) {
          if (group + 8 * h < p.m) v[h][i] = *reinterpret_cast<const uint4*>(x + int64_t(8 * h) * p.k + k);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint32_t low[] = {a[i].x, b[i].x, a[i].y, b[i].y}, high[] = {a[i].z, b[i].z, a[i].w, b[i].w};
#pragma unroll
      for (int h = 0; h < kHalves; ++h) {
        mma<T>(sums[h], low, v[h][i].x, v[h][i].y);
        mma<T>(sums[h], high, v[h][i].z, v[h][i].w);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * kHalves; ++i)
    partial[warp][group + 8 * half_of(i)][lane_index() % 4 * 2 + column_of(i)] = sums[i / 4][i % 4];
  __syncthreads();

  const int column = threadIdx.x % kRows, row = threadIdx.x / kRows;
  if (row >= p.m || column >= output_width<kRows>(p) || first + column >= p.n) return;
  float sum = 0, up = 0;
#pragma unroll
  for (int w = 0; w < kWarps; ++w) {
    sum += partial[w][column][row];
    up += partial[w][column % 8 + 8][row];
  }
  finish_element<T>(p, row, first + column, sum, up);
}

template <class T, int kWarps, int kHalves = 1>
void launch(const GemmParams& p, Queue& queue) {
  static_assert(32 * kWarps >= kGemvMaxRows * kHalves * kRows, "one thread finishes each output");
  queue.launch(gemv<T, kWarps, kHalves>, {ceil_div(p.n, output_width<kRows>(p)), 32 * kWarps}, p);
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<T, __VA_ARGS__>);
  WARPNET_GEMVS(ADD)
#undef ADD
  add_launcher<T>("gemv_wide", launch<T, 8, 2>);
});

}  // namespace
}  // namespace warpnet
