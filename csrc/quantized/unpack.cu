// The values of a matrix of integer codes: all of them, for a GEMM, or the rows that some ids name, in float32. And the
// columns of x in the order of a matrix's own. Writing the result bounds each.
#include "decode/overlap.cuh"
#include "quantized/tiles.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 256;

// Four lanes take a tile of two rows. Without ids, a warp has a whole tile, and a block's tiles lie side by side.
template <class T>
__global__ void __launch_bounds__(kThreads) unpack_tiles(const __grid_constant__ UnpackParams p) {
  const int tiles = ceil_div(p.columns, kTileColumns), t = threadIdx.x % 4;
  const int quad = blockIdx.x * (kThreads / 4) + threadIdx.x / 4, place = p.ids ? quad : quad / 8;
  const int tile = place % tiles, to = p.ids ? place / tiles : place / tiles * kBandRows + quad % 8 * 2;
  wait_for_previous_kernel();
  if (to >= p.rows) return;
  const int row = p.ids ? __ldcg(p.ids + to) : to;
  const char* band = static_cast<const char*>(p.source) + int64_t(row / kBandRows) * band_bytes(p.format, tiles);
  std::conditional_t<sizeof(T) == 4, float[2][2][8], Vector<T>[2][2]> runs;
  with_codec<T>(p.format, [&](auto codec) {
    codec.runs(p.format, band + header_at(p.format, tile), band + tile_at(p.format, tile), row % kBandRows / 2, t,
               runs);
  });
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int r = i / 2, column = tile * kTileColumns + i % 2 * 32 + 8 * t;
    if (p.ids ? r != row % 2 : to + r >= p.rows) continue;
    const int64_t start = int64_t(p.ids ? to : to + r) * p.columns;
    const auto& run = runs[i % 2][r];
    if constexpr (sizeof(T) == 2) {
      if (!p.ids) {
        run.store(static_cast<T*>(p.out) + start, column, p.columns);
        continue;
      }
    }
#pragma unroll
    for (int c = 0; c < 8; c += 4) {
      Vector<float>::from({run[c], run[c + 1], run[c + 2], run[c + 3]})
          .store(static_cast<float*>(p.out) + start, column + c, p.columns);
    }
  }
}

constexpr int kReorderedRows = 8;

// A thread takes one column of a few rows.
template <class Bits>
__global__ void __launch_bounds__(kThreads) reorder(const __grid_constant__ ReorderParams p) {
  begin_overlap(p.overlap);
  const int across = ceil_div(p.columns, kThreads);
  const int column = blockIdx.x % across * kThreads + threadIdx.x, top = blockIdx.x / across * kReorderedRows;
  const int from = column < p.columns ? p.order[column] : 0;
  wait_for_previous_kernel();
  Bits values[kReorderedRows] = {};
#pragma unroll
  for (int i = 0; i < kReorderedRows; ++i) {
    if (top + i < p.rows) values[i] = static_cast<const Bits*>(p.source)[int64_t(top + i) * p.columns + from];
  }
#pragma unroll
  for (int i = 0; i < kReorderedRows; ++i) {
    if (top + i < p.rows && column < p.columns)
      static_cast<Bits*>(p.out)[int64_t(top + i) * p.columns + column] = values[i];
  }
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>(
      "unpack", +[](const UnpackParams& p, Queue& queue) {
        const int64_t pairs = p.ids ? p.rows : ceil_div(p.rows, kBandRows) * 8;
        const int64_t blocks = ceil_div(pairs * ceil_div(p.columns, kTileColumns), kThreads / 4);
        queue.launch(unpack_tiles<T>, {blocks, kThreads, kNominalSharedBytes}, p);
      });
  add_launcher<T>(
      "reorder", +[](const ReorderParams& p, Queue& queue) {
        const int64_t blocks = int64_t(ceil_div(p.rows, kReorderedRows)) * ceil_div(p.columns, kThreads);
        queue.launch(reorder<std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>>,
                     {blocks, kThreads, kNominalSharedBytes}, p);
      });
});

}  // namespace
}  // namespace warpnet
