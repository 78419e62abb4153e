// A tensor-core GEMM written with the WMMA API, which `use_kernels("wmma")` selects. mma.cu is the faster one.
//
// A block of four warps computes one tile, a quarter each. Slices of x and the weight arrive through a ring filled by
// cp.async; rows are padded by 16 bytes so that fragment loads meet no bank conflict. A WMMA fragment's layout is
// opaque, so the sums pass through shared memory to an epilogue in which each thread owns 16 bytes of output.
// The rate of mma.sync and the fragment loads bound it: on an H100, at about half of what wgmma reaches.
#include <mma.h>

#include <algorithm>

#include "gemm/epilogue.cuh"

namespace warpnet {
namespace {

namespace wmma = nvcuda::wmma;

template <int kSide_, int kDepth_, int kStages_>
struct Tile {
  static constexpr int kSide = kSide_, kDepth = kDepth_, kStages = kStages_;
  static constexpr int kThreads = 128, kFragments = kSide / 32;  // along each side of a warp's quarter
  static constexpr int kPitch = kDepth + 8, kSumPitch = kSide + 4;
  static constexpr int kStageElements = 2 * kSide * kPitch;
  static constexpr int kSharedBytes = std::max(kStages * kStageElements * 2, kSide * kSumPitch * 4);
  static_assert(kSharedBytes <= 99 * 1024, "must fit the RTX cards");
};

template <class Fragment>
DEVICE void load_shared(Fragment& fragment, const half* from, int pitch) {
  wmma::load_matrix_sync(fragment, from, pitch);
}

// For bfloat16, load_matrix_sync overlooks that its source is shared memory and makes word loads instead of ldmatrix.
template <class Use, class Layout>
DEVICE void load_shared(wmma::fragment<Use, 16, 16, 16, bfloat16, Layout>& fragment, const bfloat16* from, int pitch) {
  auto* r = reinterpret_cast<uint32_t*>(fragment.x);
#define WARPNET_LOAD(operand)                                                                         \
  asm volatile("wmma.load." operand ".sync.aligned.m16n16k16.shared.bf16 {%0, %1, %2, %3}, [%4], %5;" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                                       \
               : "r"(shared_address(from)), "r"(pitch)                                                \
               : "memory")
  if constexpr (std::is_same_v<Use, wmma::matrix_a>) {
    WARPNET_LOAD("a.row");
  } else {
    WARPNET_LOAD("b.col");
  }
#undef WARPNET_LOAD
}

template <class T, class C>
DEVICE void finish_tile(const GemmParams& p, const TileGrid<C::kSide, C::kSide>& tile, const float* sums) {
  const int across = output_width<C::kSide>(p) / 8, within = threadIdx.x % across * 8, column = tile.column + within;
  if (column >= p.n) return;
  for (int r = threadIdx.x / across; r < min(C::kSide, p.m - tile.row); r += C::kThreads / across) {
    const float* sum = static_cast<const float*>(__builtin_assume_aligned(sums + r * C::kSumPitch + within, 16));
    finish_vector<T>(p, int64_t(tile.product) * p.m + tile.row + r, column, sum, sum + C::kSide / 2);
  }
}

template <class T, class C>
__global__ void __launch_bounds__(C::kThreads, 2) gemm_wmma(const GemmParams p) {
  extern __shared__ __align__(128) char shared[];
  T* ring = reinterpret_cast<T*>(shared);
  const TileGrid<C::kSide, C::kSide> tile(p);

  // Each thread copies the same 16-byte column of every kRowStep-th row.
  constexpr int kAcross = C::kDepth / 8, kRowStep = C::kThreads / kAcross;
  const int copy_row = threadIdx.x / kAcross, copy_column = threadIdx.x % kAcross * 8;
  const T* x = static_cast<const T*>(p.x) + int64_t(tile.product) * p.m * p.k;
  const T* weight = static_cast<const T*>(p.weight) + int64_t(tile.product) * p.n * p.k;
  // Rows past the edge are filled with zeros. A gated tile's second half comes from n rows further on.
  const int64_t row_step = int64_t(kRowStep) * p.k, half_step = int64_t(p.gated ? p.n : C::kSide / 2) * p.k;
  int x_rows = p.m - tile.row - copy_row, weight_rows = p.n - tile.column - copy_row;
  x += int64_t(tile.row + copy_row) * p.k + copy_column;
  weight += int64_t(tile.column + copy_row) * p.k + copy_column;
  const auto fetch = [&](int slice, int stage) {
    const bool inside = slice * C::kDepth < p.k - copy_column;
    const uint32_t to = shared_address(ring + stage * C::kStageElements + copy_row * C::kPitch + copy_column);
    asm volatile("" : "+r"(x_rows), "+r"(weight_rows));  // or each row's bounds check would keep a register
    const T *x_from = x, *weight_from = weight;
#pragma unroll
    for (int r = 0; r < C::kSide; r += kRowStep, x_from += row_step, weight_from += row_step) {
      if (r == C::kSide / 2) weight_from = weight + half_step;
      copy_async(to + r * C::kPitch * 2, x_from, inside && r < x_rows);
      copy_async(to + (C::kSide + r) * C::kPitch * 2, weight_from,
                 inside && r - (r >= C::kSide / 2 && p.gated ? C::kSide / 2 : 0) < weight_rows);
    }
    copy_async_commit();
    x += C::kDepth, weight += C::kDepth;
  };

  const int warp_row = warp_index() / 2 * (C::kSide / 2), warp_column = warp_index() % 2 * (C::kSide / 2);
  wmma::fragment<wmma::matrix_a, 16, 16, 16, T, wmma::row_major> a[2][C::kFragments];
  wmma::fragment<wmma::matrix_b, 16, 16, 16, T, wmma::col_major> b[2][C::kFragments];
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums[C::kFragments][C::kFragments];
  const auto load_fragments = [&](int stage, int step) {
    const T* from = ring + stage * C::kStageElements + step * 16;
#pragma unroll
    for (int i = 0; i < C::kFragments; ++i) {
      load_shared(a[step % 2][i], from + (warp_row + i * 16) * C::kPitch, C::kPitch);
      load_shared(b[step % 2][i], from + (C::kSide + warp_column + i * 16) * C::kPitch, C::kPitch);
    }
  };
#pragma unroll
  for (int i = 0; i < C::kFragments * C::kFragments; ++i)
    wmma::fill_fragment(sums[i / C::kFragments][i % C::kFragments], 0);

  wait_for_previous_kernel();
#pragma unroll
  for (int stage = 0; stage < C::kStages; ++stage) fetch(stage, stage);
  copy_async_wait<C::kStages - 1>();
  __syncthreads();
  load_fragments(0, 0);

  // Fragments are loaded one step ahead, so a stage is free to refill before its last products are done.
  constexpr int kSteps = C::kDepth / 16;
  for (int slice = 0, stage = 0; slice * C::kDepth < p.k; ++slice) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step == kSteps - 1) {
        copy_async_wait<C::kStages - 2>();
        __syncthreads();
        fetch(slice + C::kStages, stage);
        stage = stage + 1 == C::kStages ? 0 : stage + 1;
      }
      load_fragments(stage, (step + 1) % kSteps);
#pragma unroll
      for (int i = 0; i < C::kFragments; ++i) {
#pragma unroll
        for (int j = 0; j < C::kFragments; ++j) wmma::mma_sync(sums[i][j], a[step % 2][i], b[step % 2][j], sums[i][j]);
      }
    }
  }

  copy_async_wait<0>();  // the sums overwrite the ring, into which the last fetches still write zeros
  __syncthreads();
  float* staged = reinterpret_cast<float*>(shared);
#pragma unroll
  for (int i = 0; i < C::kFragments; ++i) {
#pragma unroll
    for (int j = 0; j < C::kFragments; ++j) {
      float* to = staged + (warp_row + i * 16) * C::kSumPitch + warp_column + j * 16;
      wmma::store_matrix_sync(to, sums[i][j], C::kSumPitch, wmma::mem_row_major);
    }
  }
  __syncthreads();
  finish_tile<T, C>(p, tile, staged);
}

template <class T, class C>
void launch(const GemmParams& p, Queue& queue) {
  static_assert(C::kSharedBytes <= kPortableSharedBytes);
  queue.launch(gemm_wmma<T, C>, {TileGrid<C::kSide, C::kSide>::blocks(p), C::kThreads, C::kSharedBytes}, p);
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<T, Tile<__VA_ARGS__>>);
  WARPNET_WMMA_GEMMS(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
