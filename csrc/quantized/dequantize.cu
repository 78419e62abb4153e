// The values of a quantised matrix: all of them, for a GEMM, or the rows that some ids name, in float32.
//
// Writing the result bounds both.
#include "decode/overlap.cuh"
#include "quantized/banded.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 256;

// A warp takes one tile, and a block's tiles lie side by side.
template <class T, int kBits>
__global__ void __launch_bounds__(kThreads) dequantize(const QuantizeParams p) {
  using Format = BandLayout<kBits>;
  const int tiles = ceil_div(p.columns, kTileColumns), index = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  const int band = index / tiles, tile = index % tiles;
  wait_for_previous_kernel();
  if (band * kBandRows >= p.rows) return;
  const char* from = static_cast<const char*>(p.source) + int64_t(band) * Format::band_bytes(tiles);
  LaneTile<kBits> own;
  own.load(from + Format::header(tile), from + Format::codes(tile));
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = band * kBandRows + lane_index() / 4 * 2 + r;
    if (row >= p.rows) return;
    T* to = static_cast<T*>(p.out) + int64_t(row) * p.columns;
#pragma unroll
    for (int j = 0; j < 2; ++j)
      store_run<T, kBits>(own.run(j, r), own.headers[r], to, tile * kTileColumns + 32 * j + lane_index() % 4 * 8,
                          p.columns);
  }
}

// A thread takes one run.
template <class T, int kBits>
__global__ void __launch_bounds__(kThreads) lookup(const QuantizeParams p) {
  using Format = BandLayout<kBits>;
  const int across = ceil_div(p.columns, 8);
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x, row = index / across;
  const int run = index - row * across, tile = run / 8;
  wait_for_previous_kernel();
  if (row >= p.rows) return;
  const int id = __ldcg(p.ids + row), within = id % kBandRows;
  const char* from = static_cast<const char*>(p.source) +
                     int64_t(id / kBandRows) * Format::band_bytes(ceil_div(p.columns, kTileColumns));
  const auto* codes =
      reinterpret_cast<const uint32_t*>(from + Format::codes(tile) + Format::run(within, run / 4 % 2, run % 4));
  const uint32_t words[] = {codes[0], codes[Format::kRunWords - 1]};
  const uint32_t header = reinterpret_cast<const uint32_t*>(from + Format::header(tile))[within];
  store_run<T, kBits>(words, header, static_cast<float*>(p.out) + row * p.columns, 8 * run, p.columns);
}

template <class T, int kBits>
void add_launchers() {
  add_launcher<T>(
      "dequantize_int" + std::to_string(kBits), +[](const QuantizeParams& p, Queue& queue) {
        const int64_t tiles = int64_t(ceil_div(p.rows, kBandRows)) * ceil_div(p.columns, kTileColumns);
        queue.launch(dequantize<T, kBits>, {ceil_div(tiles, kThreads / 32), kThreads, kNominalSharedBytes}, p);
      });
  add_launcher<T>(
      "lookup_int" + std::to_string(kBits), +[](const QuantizeParams& p, Queue& queue) {
        queue.launch(lookup<T, kBits>,
                     {ceil_div(int64_t(p.rows) * ceil_div(p.columns, 8), kThreads), kThreads, kNominalSharedBytes}, p);
      });
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  add_launchers<decltype(value), 4>();
  add_launchers<decltype(value), 8>();
});

}  // namespace
}  // namespace warpnet
