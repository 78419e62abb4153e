// All the values of an MXFP4 matrix, for a GEMM. A warp takes one tile, and writing the result bounds it.
#include "decode/overlap.cuh"
#include "interface/project.h"
#include "interface/tiles.h"
#include "quantized/mxfp4.cuh"

namespace warpnet {
namespace {

constexpr int kWarps = 8;

template <class T>
__global__ void __launch_bounds__(32 * kWarps) dequantize_mxfp4(const QuantizeParams p) {
  constexpr bool kWide = sizeof(T) == 4;
  const int tiles = ceil_div(p.columns, kTileColumns), index = blockIdx.x * kWarps + threadIdx.x / 32;
  const int row = index / tiles * kBandRows + lane_index() / 4 * 2;
  const int column = index % tiles * kTileColumns + lane_index() % 4 * 8;
  wait_for_previous_kernel();
  if (row >= p.rows) return;
  const char* tile = static_cast<const char*>(p.source) + int64_t(index) * kMxfp4TileBytes;
  Vector<std::conditional_t<kWide, half, T>> values[2][2];
  unpack_mxfp4(tile, values, !kWide);
#pragma unroll
  for (int run = 0; run < 4; ++run) {
    const int j = run / 2, r = run % 2;
    if (row + r >= p.rows) continue;
    T* to = static_cast<T*>(p.out) + int64_t(row + r) * p.columns;
    if constexpr (kWide) {
      const float scale = mxfp4_scale(uint8_t(tile[lane_index() / 4 * 4 + run]));
#pragma unroll
      for (int first = 0; first < 8; first += 4) {
        float four[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) four[i] = values[j][r][first + i] * scale;
        Vector<float>::from(four).store(to, column + 32 * j + first, p.columns);
      }
    } else {
      values[j][r].store(to, column + 32 * j, p.columns);
    }
  }
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>(
      "dequantize_mxfp4", +[](const QuantizeParams& p, Queue& queue) {
        const int64_t tiles = int64_t(ceil_div(p.rows, kBandRows)) * ceil_div(p.columns, kTileColumns);
        queue.launch(dequantize_mxfp4<T>, {ceil_div(tiles, kWarps), 32 * kWarps, kNominalSharedBytes}, p);
      });
});

}  // namespace
}  // namespace warpnet
