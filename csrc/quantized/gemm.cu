// The portable GEMM for a weight of integer codes, which is read packed, once for every 128 rows of x.
//
// A block takes eight bands and a part of k, fed by a `cp.async` ring. A warp unpacks one band in registers as the left
// operand of mma.sync. The sums of each part of k go to memory, and a second kernel adds them in a fixed order.
// Memory bandwidth bounds it with few rows, and reading x from shared memory with many.
#include "decode/overlap.cuh"
#include "quantized/ending.cuh"
#include "quantized/tiles.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 32 * kMmaBands, kRowBytes = 2 * kTileColumns;

// Where a piece of 16 bytes lies in a tile of x. A quarter of a warp reads half of two rows, in different banks.
DEVICE int piece_at(int row, int piece) { return row * kRowBytes + 16 * (piece ^ row % 2 * 4); }

// The grid is (bands, part of k, rows of x). A stage has x, and then a tile of each band with its header.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) tiled_mma(const __grid_constant__ TiledGemmParams p) {
  extern __shared__ __align__(128) char shared[];
  const TileFormat& format = p.format;
  const int warp = warp_index(), lane = lane_index(), tiles = ceil_div(p.k, kTileColumns);
  const int band = blockIdx.x * kMmaBands + warp, top = blockIdx.z * p.tile_rows, rows = min(p.tile_rows, p.m - top);
  const int begin = blockIdx.y * tiles / p.split, end = (blockIdx.y + 1) * tiles / p.split;
  const int own = p.tile_rows * kRowBytes + warp * p.band_pitch;
  const int stage_bytes = p.tile_rows * kRowBytes + kMmaBands * p.band_pitch;
  const char* weight =
      static_cast<const char*>(p.weight) + int64_t(min(band, p.n / kBandRows - 1)) * band_bytes(format, tiles);

  const auto fetch = [&](int tile) {
    const uint32_t stage = shared_address(shared) + (tile - begin) % kMmaStages * stage_bytes;
    if (tile < end) {
      copy_tiles(format, tile, 1, [&](int to, int from, int bytes) {
#pragma unroll 1
        for (int at = 16 * lane; at < bytes; at += 16 * 32) copy_async(stage + own + to + at, weight + from + at, true);
      });
      const int piece = threadIdx.x % 8, column = tile * kTileColumns + 8 * piece;
#pragma unroll 1
      for (int row = threadIdx.x / 8; row < rows; row += kThreads / 8) {
        const T* from = static_cast<const T*>(p.x) + int64_t(top + row) * p.k + min(column, p.k - 8);
        copy_async(stage + piece_at(row, piece), from, column < p.k);
      }
    }
    copy_async_commit();
  };

  wait_for_previous_kernel();
  float sums[kMmaRows / 8][4] = {};
#pragma unroll 1
  for (int tile = begin - (kMmaStages - 1); tile < end; ++tile) {
    copy_async_wait<kMmaStages - 2>();
    __syncthreads();  // this tile has landed, and the one before has been read
    fetch(tile + kMmaStages - 1);
    if (tile < begin) continue;
    const char* stage = shared + (tile - begin) % kMmaStages * stage_bytes;
    Vector<T> runs[2][2];
    with_codec<T>(format, [&](auto codec) {
      codec.runs(format, stage + own, stage + own + format.header_bytes, lane / 4, lane % 4, runs);
    });
#pragma unroll
    for (int first = 0; first < kMmaRows; first += 16) {
      if (first >= rows) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = first + i % 2 * 8, j = i / 2;
        const auto x = Vector<T>::load(reinterpret_cast<const T*>(stage + piece_at(row + lane / 4, 4 * j + lane % 4)));
        multiply_runs<T>(sums[row / 8], runs[j], x.words);
      }
    }
  }
  if (band * kBandRows >= p.n) return;
  float* out = static_cast<float*>(p.out) + (int64_t(blockIdx.y) * p.m + top) * p.n + band * kBandRows + lane / 4 * 2;
#pragma unroll
  for (int i = 0; i < kMmaRows / 4; ++i) {
    const int row = i / 2 * 8 + lane % 4 * 2 + i % 2;
    if (row < rows) *reinterpret_cast<float2*>(out + int64_t(row) * p.n) = {sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]};
  }
}

// A thread takes four columns of a row.
template <class T>
__global__ void __launch_bounds__(kThreads) finish_sums(const __grid_constant__ TiledGemmParams p) {
  const int across = ceil_div(p.n, 4), pitch = ceil_div(p.n, kBandRows) * kBandRows << p.gated;
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int row = index / across, column = index % across * 4;
  wait_for_previous_kernel();
  finish<T, 1>(p, row, 1, p.m, column, [&](float (&values)[4], bool up) {
    const float* from = static_cast<const float*>(p.x) + int64_t(row) * pitch + column + up * p.n;
    values[0] = values[1] = values[2] = values[3] = 0;
#pragma unroll 4
    for (int part = 0; part < p.split; ++part) {
      const Vector<float> four = load_fresh(from + int64_t(part) * p.m * pitch);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] += four[i];
    }
  });
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>(
      "tiled_mma", +[](const TiledGemmParams& p, Queue& queue) {
        const int across = ceil_div(p.n, kMmaBands * kBandRows), down = ceil_div(p.m, p.tile_rows);
        queue.launch(tiled_mma<T>, {across, kThreads, p.shared_bytes, 1, p.split, down}, p);
      });
  add_launcher<T>(
      "finish_sums", +[](const TiledGemmParams& p, Queue& queue) {
        queue.launch(finish_sums<T>, {ceil_div(int64_t(p.m) * ceil_div(p.n, 4), kThreads), kThreads}, p);
      });
});

}  // namespace
}  // namespace warpnet
