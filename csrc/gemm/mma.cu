// The tensor-core GEMM for cards other than Hopper, on ldmatrix and mma.sync.
//
// A block computes one tile, and each warp a rectangle of it. Slices of x and the weight arrive through a ring filled
// by cp.async, with the copies spread among the products. A problem with few tiles is split along k among several
// blocks, whose sums a second kernel adds in a fixed order. Large tiles are bound by mma.sync and shared memory's
// bandwidth.
#include <algorithm>

#include "common/fragment.cuh"
#include "gemm/epilogue.cuh"
#include "interface/mma_gemm.h"

namespace warpnet {
namespace {

template <int kM_, int kN_, int kWarpsDown, int kWarpsAcross_, int kDepth_, int kStages_>
struct Tile {
  static constexpr int kM = kM_, kN = kN_, kWarpsAcross = kWarpsAcross_, kDepth = kDepth_, kStages = kStages_;
  static constexpr int kThreads = 32 * kWarpsDown * kWarpsAcross;
  static constexpr int kWarpM = kM / kWarpsDown, kWarpN = kN / kWarpsAcross;
  // A warp's columns are a strip in each half of the tile, so that it holds both values of a gated weight's column.
  static constexpr int kStrip = kWarpN / 2;
  static constexpr int kRowBytes = 2 * kDepth, kStageBytes = (kM + kN) * kRowBytes;
  static constexpr int kSteps = kDepth / 16;  // of mma.sync, in a slice
  // Each thread copies the same 16 bytes of every kRowStep-th row of a stage: x's rows, and then the weight's.
  static constexpr int kAcross = kDepth / 8, kRowStep = kThreads / kAcross, kCopies = (kM + kN) / kRowStep;
  static constexpr int kCopiesEachStep = ceil_div(kCopies, kSteps);
  static constexpr int kSumPitch = kWarpN + 8;
  static constexpr int kSharedBytes = std::max(kStages * kStageBytes, kThreads / 32 * 16 * kSumPitch * 4);
  static_assert(kM % kRowStep == 0 && kN / 2 % kRowStep == 0 && kRowStep % 8 == 0 &&
                kSharedBytes <= kPortableSharedBytes);

  // Where a row's `vector`-th 16 bytes lie. The swizzle puts those of any eight rows in different banks.
  static DEVICE uint32_t offset(int row, int vector) {
    return row * kRowBytes + (vector ^ (row / (128 / kRowBytes) % kAcross)) * 16;
  }
};

// A warp's sums pass through shared memory 16 rows at a time, so that each lane finishes eight neighbouring columns.
template <class T, class C>
DEVICE void finish_rectangle(const GemmParams& p, const float (&sums)[C::kWarpM / 16][C::kWarpN / 2], float* staged,
                             int64_t first_row, int rows, int first_column) {
  const int lane = lane_index(), across = output_width<C::kWarpN>(p) / 8;
  const int within = lane % across * 8, column = first_column + within / C::kStrip * (C::kN / 2) + within % C::kStrip;
#pragma unroll 1
  for (int top = 0; top < min(C::kWarpM, rows); top += 16) {
#pragma unroll
    for (int i = 0; i < C::kWarpM / 16; ++i) {
      if (top != 16 * i) continue;
#pragma unroll
      for (int j = 0; j < C::kWarpN / 2; j += 2) {
        float* to = staged + (lane / 4 + 8 * half_of(j)) * C::kSumPitch + lane % 4 * 2 + column_of(j);
        *reinterpret_cast<float2*>(to) = {moved(sums[i][j]), moved(sums[i][j + 1])};
      }
    }
    __syncwarp();
    for (int r = lane / across; r < min(16, rows - top) && column < p.n; r += 32 / across) {
      const float* sum = static_cast<const float*>(__builtin_assume_aligned(staged + r * C::kSumPitch + within, 16));
      finish_vector<T>(p, first_row + top + r, column, sum, sum + C::kStrip);
    }
    __syncwarp();
  }
}

template <class T, class C>
__global__ void __launch_bounds__(C::kThreads, 256 / C::kThreads) gemm_mma(const GemmParams p) {
  extern __shared__ __align__(128) char shared[];
  const TileGrid<C::kM, C::kN> tile(p);
  const int lane = lane_index(), warp = warp_index();
  const int share = ceil_div(ceil_div(p.k, C::kDepth), int(gridDim.y)) * C::kDepth;
  const int first_k = blockIdx.y * share, length = min(share, p.k - first_k);

  // Rows past an edge repeat the last one, and are never stored.
  const int copy_row = threadIdx.x / C::kAcross, copy_vector = threadIdx.x % C::kAcross;
  int x_row = tile.row + copy_row, column = tile.column + copy_row;
  const uint32_t pitch = 2 * uint32_t(p.k), start = 2 * uint32_t(first_k) + 16 * copy_vector;
  const char* x = static_cast<const char*>(p.x) + uint64_t(tile.product) * p.m * pitch + start;
  const char* weight = static_cast<const char*>(p.weight) + uint64_t(tile.product) * p.n * pitch + start;
  const uint32_t ring = shared_address(shared), copy_to = ring + C::offset(copy_row, copy_vector);
  int left = length - 8 * copy_vector;  // past the end of k, zeros are written
  const auto copy = [&](int stage, int step) {
    asm volatile("" : "+r"(x_row), "+r"(column));  // or the compiler keeps each row's offset in two registers
#pragma unroll
    for (int i = step * C::kCopiesEachStep; i < min((step + 1) * C::kCopiesEachStep, C::kCopies); ++i) {
      const int row = i * C::kRowStep;
      const uint32_t source = row < C::kM ? min(x_row + row, p.m - 1) : weight_row<C::kN>(p, column, row - C::kM);
      const char* from = (row < C::kM ? x : weight) + uint64_t(source) * pitch;
      copy_async(copy_to + stage * C::kStageBytes + row * C::kRowBytes, from, left > 0);
    }
  };
  const auto end_slice = [&] {
    copy_async_commit();
    x += C::kRowBytes, weight += C::kRowBytes, left -= C::kDepth;
  };

  const int warp_row = warp / C::kWarpsAcross * C::kWarpM, warp_column = warp % C::kWarpsAcross * C::kStrip;
  const uint32_t a_from = C::offset(warp_row + lane % 16, lane / 16);
  const uint32_t b_from = C::offset(C::kM + lane / 16 * (C::kN / 2) + warp_column + lane % 8, lane / 8 % 2);
  uint32_t a[2][C::kWarpM / 16][4], b[2][C::kWarpN / 16][4];
  const auto load_fragments = [&](int stage, int step) {
    const uint32_t from = ring + stage * C::kStageBytes;
#pragma unroll
    for (int i = 0; i < C::kWarpM / 16; ++i)
      load_matrices(a[step % 2][i], from + (a_from ^ 32 * step) + 16 * i * C::kRowBytes);
#pragma unroll
    for (int j = 0; j < C::kWarpN / 16; ++j)
      load_matrices(b[step % 2][j], from + (b_from ^ 32 * step) + 8 * j * C::kRowBytes);
  };

  wait_for_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < C::kStages - 1; ++stage) {
#pragma unroll
    for (int step = 0; step < C::kSteps; ++step) copy(stage, step);
    end_slice();
  }
  int reading = 0, filling = C::kStages - 1;
  copy_async_wait<C::kStages - 2>();
  __syncthreads();
  load_fragments(reading, 0);
  copy(filling, 0);

  // Fragments are loaded one step ahead, so a stage is free to refill before its last products are done.
  float sums[C::kWarpM / 16][C::kWarpN / 2] = {};
#pragma unroll 1
  for (int done = 0; done < length; done += C::kDepth) {
#pragma unroll
    for (int step = 0; step < C::kSteps; ++step) {
      if (step == C::kSteps - 1) {
        end_slice();
        copy_async_wait<C::kStages - 2>();
        __syncthreads();
        filling = reading;
        reading = reading + 1 == C::kStages ? 0 : reading + 1;
      }
      load_fragments(reading, (step + 1) % C::kSteps);
      copy(filling, (step + 1) % C::kSteps);
#pragma unroll
      for (int i = 0; i < C::kWarpM / 16; ++i) {
#pragma unroll
        for (int j = 0; j < C::kStrip / 8; ++j) {
          const uint32_t* both = b[step % 2][j];
          mma<T>(&sums[i][4 * j], a[step % 2][i], both[0], both[1]);
          mma<T>(&sums[i][4 * j + C::kStrip / 2], a[step % 2][i], both[2], both[3]);
        }
      }
    }
  }

  copy_async_commit();
  copy_async_wait<0>();  // the sums overwrite the ring, into which the last copies still write zeros
  __syncthreads();
  const int top = tile.row + warp_row;
  finish_rectangle<T, C>(p, sums, reinterpret_cast<float*>(shared) + warp * 16 * C::kSumPitch,
                         int64_t(tile.product + blockIdx.y) * p.m + top, p.m - top, tile.column + warp_column);
}

constexpr int kFinishThreads = 128;

// Each thread adds up eight columns of the blocks' sums, and finishes them.
template <class T>
__global__ void __launch_bounds__(kFinishThreads) finish_gemm(const GemmParams p) {
  const int across = ceil_div(p.n, 8), width = p.gated ? 2 * p.n : p.n;
  const int64_t index = int64_t(blockIdx.x) * kFinishThreads + threadIdx.x;
  const int row = index / across, column = index % across * 8;
  wait_for_previous_kernel();
  if (row >= p.m) return;
  float sums[16] = {};  // the gate's, and then the up projection's
  for (int part = 0; part < p.cluster; ++part) {
    const float* from = static_cast<const float*>(p.x) + (int64_t(part) * p.m + row) * width;
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      if (i >= 8 && !p.gated) break;
      const auto four = Vector<float>::load(from + i / 8 * p.n, column + i % 8, p.n);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] += four[j];
    }
  }
  finish_vector<T>(p, row, column, sums, sums + 8);
}

template <class T, class C>
void launch(const GemmParams& p, Queue& queue) {
  const Grid grid{TileGrid<C::kM, C::kN>::blocks(p), C::kThreads, C::kSharedBytes, 1, p.cluster};
  queue.launch(gemm_mma<T, C>, grid, p);
}

template <class T>
void launch_finish(const GemmParams& p, Queue& queue) {
  queue.launch(finish_gemm<T>, {ceil_div(int64_t(p.m) * ceil_div(p.n, 8), kFinishThreads), kFinishThreads}, p);
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>("finish_gemm", launch_finish<T>);
#define ADD(name, ...) add_launcher<T>(name, launch<T, Tile<__VA_ARGS__>>);
  WARPNET_MMA_GEMMS(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
