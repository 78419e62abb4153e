// To and from FP8: a weight's codes and scales, its values again, and rows of activations with the norm before them.
//
// Memory bandwidth bounds all three.
#include "decode/overlap.cuh"
#include "interface/project.h"
#include "quantized/fp8.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = kFp8RowThreads;

// The largest over each aligned run of kLanes lanes. It keeps a NaN.
template <int kLanes>
DEVICE float lanes_peak(float peak) {
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2)
    peak = max_or_nan(peak, __shfl_xor_sync(kAllLanes, peak, distance));
  return peak;
}

// A warp takes a row, which it reads twice.
template <class T>
__global__ void __launch_bounds__(kThreads) quantize(const QuantizeParams p, const int band_bytes) {
  const int row = blockIdx.x * (kThreads / 32) + threadIdx.x / 32, tiles = ceil_div(p.columns, kFp8Slice);
  const int width = row < p.rows ? p.columns : 0, within = row % kFp8BandRows;
  const T* from = static_cast<const T*>(p.source) + int64_t(row) * p.columns;
  char* band = static_cast<char*>(p.out) + int64_t(row / kFp8BandRows) * band_bytes;
  wait_for_previous_kernel();
  float peak = kLeastPeak;
  for (int column = lane_index(); column < width; column += 32) peak = max_or_nan(peak, fabsf(float(from[column])));
  peak = lanes_peak<32>(peak);
  for (int first = 8 * lane_index(); first < tiles * kFp8Slice; first += 8 * 32) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = first + i < width ? float(from[first + i]) : 0;
    char* to = band + first / kFp8Slice * kFp8TileBytes + within * kFp8Slice + first % kFp8Slice;
    *reinterpret_cast<uint2*>(to) = narrow_eight(values, kLargestFp8 / peak);
  }
  float* scales = reinterpret_cast<float*>(band + tiles * kFp8TileBytes);  // and as many zeros, which pad them
  if (lane_index() < 2)
    scales[within + lane_index() * kFp8BandRows] = width && !lane_index() ? peak * (1 / kLargestFp8) : 0;
}

// A block takes a tile, and a thread eight codes.
template <class T>
__global__ void __launch_bounds__(kThreads) dequantize(const Fp8MatrixParams p) {
  const int tiles = ceil_div(p.columns, kFp8Slice), tile = blockIdx.x % tiles, within = threadIdx.x / 16;
  const int row = blockIdx.x / tiles * kFp8BandRows + within, first = tile * kFp8Slice + threadIdx.x % 16 * 8;
  const char* band = static_cast<const char*>(p.source) + int64_t(blockIdx.x / tiles) * p.band_bytes;
  wait_for_previous_kernel();
  if (row >= p.rows || first >= p.columns) return;
  const uint2 codes = reinterpret_cast<const uint2*>(band + tile * kFp8TileBytes)[threadIdx.x];
  const float* scales = reinterpret_cast<const float*>(band + tiles * kFp8TileBytes) + within;
  const float scale = scales[first / p.group * kFp8BandRows];
  constexpr int kSize = Vector<T>::kSize;
#pragma unroll
  for (int start = 0; start < 8; start += kSize) {
    float values[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const int at = start + i;
      const float2 pair =
          unpack<half>(widen_pair<half>(at < 4 ? codes.x : codes.y, 0, at & 2 ? kHighCodes : kLowCodes));
      const float own = p.group % 8 ? scales[min(first + at, p.columns - 1) / p.group * kFp8BandRows] : scale;
      values[i] = (at % 2 ? pair.y : pair.x) * kWideningFactor<half> * own;
    }
    Vector<T>::from(values).store(static_cast<T*>(p.out) + int64_t(row) * p.columns, first + start, p.columns);
  }
}

// `parts` is shared memory with a place for each warp.
DEVICE float row_sum(float value, int row_threads, float* parts) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  if (row_threads == 32) return value;
  const int warp = threadIdx.x / 32, warps = row_threads / 32;
  if (lane_index() == 0) parts[warp] = value;
  __syncthreads();
  value = 0;
#pragma unroll
  for (int w = 0; w < kThreads / 32; ++w) value += w < warps ? parts[(warp & -warps) + w] : 0;
  return value;
}

// A thread holds kVectors vectors of eight values, so sixteen lanes hold a slice.
template <class T, int kVectors>
__global__ void __launch_bounds__(kThreads, 3) narrow_rows(const __grid_constant__ Fp8RowParams p) {
  __shared__ float parts[2][kThreads / 32];
  begin_overlap(p.overlap);
  const int shift = __ffs(p.row_threads) - 1, block = p.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int64_t row = int64_t(block) * (kThreads >> shift) + (threadIdx.x >> shift);
  const int width = row < p.m ? p.k : 0, padded = ceil_div(width, kFp8Slice) * kFp8Slice;
  const int first = 8 * (blockIdx.y * kVectors * p.row_threads + (threadIdx.x & p.row_threads - 1));
  const auto column = [&](int v) { return first + 8 * v * p.row_threads; };
  Vector<T> gains[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    gains[v] = Vector<T>::filled(1);
    if (p.gain && column(v) < width) gains[v] = Vector<T>::load(static_cast<const T*>(p.gain) + column(v));
  }
  wait_for_previous_kernel();

  float values[kVectors][8];
  if (p.fp32_x) {
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) {
      const float* from = static_cast<const float*>(p.x) + row * p.k + column(i / 2) + i % 2 * 4;
      const auto four = column(i / 2) < width ? load_fresh(from) : Vector<float>{};
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i / 2][i % 2 * 4 + j] = four[j];
    }
  } else {
    Vector<T> stored[kVectors] = {};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (column(v) < width) stored[v] = load_fresh(static_cast<const T*>(p.x) + row * p.k + column(v));
    }
#pragma unroll
    for (int i = 0; i < 8 * kVectors; ++i) values[i / 8][i % 8] = stored[i / 8][i % 8];
  }

  if (p.norm == NormKind::kLayer) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8 * kVectors; ++i) sum += values[i / 8][i % 8];
    const float mean = row_sum(sum, p.row_threads, parts[0]) / p.k;
#pragma unroll
    for (int i = 0; i < 8 * kVectors; ++i) values[i / 8][i % 8] -= column(i / 8) < width ? mean : 0;
  }
  if (p.norm != NormKind::kNone) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8 * kVectors; ++i) squares += values[i / 8][i % 8] * values[i / 8][i % 8];
    const float scale = rsqrtf(row_sum(squares, p.row_threads, parts[1]) / p.k + p.eps);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (column(v) >= width) continue;
      const auto shifts = p.shift ? Vector<T>::load(static_cast<const T*>(p.shift) + column(v)) : Vector<T>{};
#pragma unroll
      for (int i = 0; i < 8; ++i) values[v][i] = values[v][i] * scale * gains[v][i] + shifts[i];
      const auto rounded = Vector<T>::from(values[v]);
      if (p.out) rounded.store(static_cast<T*>(p.out) + row * p.k + column(v));
#pragma unroll
      for (int i = 0; i < 8; ++i) values[v][i] = rounded[i];
    }
  }

#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    float peak = kLeastPeak;
#pragma unroll
    for (int i = 0; i < 8; ++i) peak = max_or_nan(peak, fabsf(values[v][i]));
    peak = lanes_peak<kFp8Slice / 8>(peak);
    if (column(v) >= padded) continue;
    *reinterpret_cast<uint2*>(static_cast<char*>(p.codes) + row * padded + column(v)) =
        narrow_eight(values[v], kLargestFp8 / peak);
    if (column(v) % kFp8Slice == 0)
      p.scales[int64_t(column(v) / kFp8Slice) * p.padded_rows + row] = peak * (1 / kLargestFp8);
  }
}

template <class T, int kVectors>
void launch_rows(const Fp8RowParams& p, Queue& queue) {
  const int pieces = ceil_div(p.k, 8 * kVectors * p.row_threads);
  queue.launch(narrow_rows<T, kVectors>,
               {ceil_div(p.m, kThreads / p.row_threads), kThreads, kNominalSharedBytes, 1, pieces}, p);
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>(
      "quantize_fp8", +[](const QuantizeParams& p, Queue& queue) {
        const int blocks = ceil_div(p.rows, kFp8BandRows) * kFp8BandRows / (kThreads / 32);
        queue.launch(quantize<T>, {blocks, kThreads}, p, fp8_band_bytes(ceil_div(p.columns, kFp8Slice), 1));
      });
  add_launcher<T>(
      "fp8_dequantize", +[](const Fp8MatrixParams& p, Queue& queue) {
        const int64_t tiles = int64_t(ceil_div(p.rows, kFp8BandRows)) * ceil_div(p.columns, kFp8Slice);
        queue.launch(dequantize<T>, {tiles, kThreads, kNominalSharedBytes}, p);
      });
  if constexpr (sizeof(T) == 2) {
#define ADD(name, ...) add_launcher<T>(name, launch_rows<T, __VA_ARGS__>);
    WARPNET_FP8_ROWS(ADD)
#undef ADD
  }
});

}  // namespace
}  // namespace warpnet
