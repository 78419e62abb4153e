// The portable implicit GEMM on tensor cores: a row for each place of the window, and a column for each output channel.
//
// A block of four warps computes 128 places by 64 outputs, 32 places a warp. cp.async gathers each slice of the
// windows into a ring, 8 channels at a time and with zeros for the padding. Rows of the ring are padded by 16 bytes, so
// that ldmatrix meets no bank conflict. The rate of mma.sync and the fragment loads bound it.
#include "common/fragment.cuh"
#include "convolution/window.cuh"

namespace warpnet {
namespace {

constexpr int kM = 128, kN = 64, kDepth = 32, kStages = 3, kThreads = 128;
constexpr int kPitch = kDepth + 8, kRowsAtOnce = kThreads / (kDepth / 8);

template <class T>
DEVICE void finish(const ConvParams& p, const ConvTile<kM, kN>& tile, int top, float (&sums)[kN / 2]) {
  const int rows = place_count(p) - top, columns = p.outputs - tile.column;
  const int first = tile.group * p.outputs + tile.column, pitch = p.groups * p.outputs;
#pragma unroll
  for (int i = 0; i < kN / 2; ++i) {
    const int row = lane_index() / 4 + 8 * half_of(i), column = lane_index() % 4 * 2 + column_of(i);
    if (row < rows && column < columns) sums[i] += bias_and_residual<T>(p, top + row, first + column);
  }
  activate<T>(p.activation, sums);
  uint32_t packed[kN / 4];
  pack_all<T>(packed, sums);
  T* out = static_cast<T*>(p.out) + int64_t(top) * pitch + first;
  if (p.outputs % 4 == 0 && is_aligned(p.out, 8)) return store_fragment<kN, true>(packed, out, pitch, rows, columns);
  store_fragment<kN, false>(packed, out, pitch, rows, columns);
}

template <class T>
__global__ void __launch_bounds__(kThreads) conv_mma(const __grid_constant__ ConvParams p) {
  __shared__ __align__(16) uint16_t ring[kStages][kM + kN][kPitch];
  const ConvTile<kM, kN> tile(p);
  const int k = p.down.window * p.across.window * p.channels, slices = ceil_div(k, kDepth);
  const int first_row = threadIdx.x / (kDepth / 8), within = threadIdx.x % (kDepth / 8) * 8;
  const T* x = static_cast<const T*>(p.x) + tile.group * p.channels;
  const T* weight = static_cast<const T*>(p.weight) + int64_t(tile.group) * p.outputs * k;
  Window windows[kM / kRowsAtOnce];  // rows past the edge, which are never stored, repeat the last
#pragma unroll
  for (int i = 0; i < kM / kRowsAtOnce; ++i)
    windows[i] = Window(p, min(tile.row + first_row + i * kRowsAtOnce, place_count(p) - 1));

  const auto fetch = [&](int slice) {
    const int column = slice * kDepth + within;
    const Tap tap(p, column);
    const auto place = [&](int row) { return shared_address(&ring[slice % kStages][first_row + row][within]); };
#pragma unroll
    for (int i = 0; i < kM / kRowsAtOnce; ++i) {
      const int64_t pixel = column < k ? windows[i].pixel(p, tap.row, tap.column) : -1;
      copy_async(place(i * kRowsAtOnce), pixel < 0 ? x : x + pixel + tap.channel, pixel >= 0);
    }
#pragma unroll
    for (int row = 0; row < kN; row += kRowsAtOnce) {
      const int64_t output = min(tile.column + first_row + row, p.outputs - 1);
      copy_async(place(kM + row), column < k ? weight + output * k + column : weight, column < k);
    }
  };

  wait_for_previous_kernel();
  const int lane = lane_index(), warp_row = threadIdx.x / 32 * 32;
  float sums[2][kN / 2] = {};
#pragma unroll 1
  for (int slice = 1 - kStages; slice < slices; ++slice) {
    copy_async_wait<kStages - 2>();
    __syncthreads();  // this slice has landed, and every warp is done with the stage that is filled next
    if (slice + kStages - 1 < slices) fetch(slice + kStages - 1);
    copy_async_commit();
    if (slice < 0) continue;
    const auto& stage = ring[slice % kStages];
#pragma unroll
    for (int step = 0; step < kDepth; step += 16) {
      uint32_t a[2][4], b[4];
#pragma unroll
      for (int h = 0; h < 2; ++h)
        load_matrices(a[h], shared_address(&stage[warp_row + 16 * h + lane % 16][step + lane / 16 * 8]));
#pragma unroll
      for (int n = 0; n < kN; n += 16) {
        load_matrices(b, shared_address(&stage[kM + n + lane / 16 * 8 + lane % 8][step + lane / 8 % 2 * 8]));
#pragma unroll
        for (int h = 0; h < 2; ++h)
          mma<T>(&sums[h][n / 2], a[h], b[0], b[1]), mma<T>(&sums[h][n / 2 + 4], a[h], b[2], b[3]);
      }
    }
  }
#pragma unroll 1
  for (int h = 0; h < 2; ++h) {
    finish<T>(p, tile, tile.row + warp_row + 16 * h, sums[0]);
#pragma unroll
    for (int i = 0; i < kN / 2; ++i) sums[0][i] = moved(sums[1][i]);
  }
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>(
      "conv_mma", +[](const ConvParams& p, Queue& queue) {
        queue.launch(conv_mma<T>, {ConvTile<kM, kN>::blocks(p), kThreads}, p);
      });
});

}  // namespace
}  // namespace warpnet
