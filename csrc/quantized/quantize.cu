// Chooses the scales, offsets and codes of a quantised matrix, as warpnet/formats/int4.py and int8.py do.
//
// Four lanes share one row's group, each with two runs of every tile. The last row and column are repeated to fill
// whole tiles. Arithmetic bounds the 4-bit search, at about 300 operations for each weight.
#include "common/fragment.cuh"
#include "common/ptx.cuh"
#include "interface/project.h"

namespace warpnet {
namespace {

// Where headers (scales and offsets) and codes lie in a band, in bytes.
template <int kBits>
struct BandLayout {
  static constexpr int kRunWords = kBits / 4;
  static constexpr int kTileBytes = kBits == 4 ? 512 + kHeaderBytes : 1024;  // from one tile to the next

  static __host__ DEVICE int band_bytes(int tiles) { return tiles * kTileBytes + (kBits == 4 ? 0 : kHeaderBytes); }

  // These two count from the start of a band.
  static DEVICE int header(int tile) { return kBits == 4 ? tile * kTileBytes : 0; }
  static DEVICE int codes(int tile) { return kHeaderBytes + tile * kTileBytes; }

  // From the start of a tile's codes.
  static DEVICE int run(int row, int j, int t) {
    return 16 * (row / 2 * 4 + t) + (kBits == 4 ? 8 * j : 512 * j) + row % 2 * kBits;
  }
};

// Where code `c` of a run lies in its word, which is number c / 4 if codes are bytes.
template <int kBits>
DEVICE int code_shift(int c) {
  return kBits == 4 ? c / 2 * 4 + c % 2 * 16 : c % 4 * 8;
}

constexpr int kThreads = 4 * kBandRows, kOwn = 16;
constexpr int kStarts = 8, kRounds = 3;
__constant__ float kSpans[kStarts] = {15, 14, 14.5f, 15.5f, 16, 16.5f, 17, 18};
constexpr float kLeastVariance = 1e-4f;

DEVICE float rounded(float x) { return float(bfloat16(x)); }

// Unlike quad_max this keeps a NaN, so that it spoils its group rather than being given a code.
DEVICE float quad_max_or_nan(float x) {
  x = max_or_nan(x, __shfl_xor_sync(kAllLanes, x, 1));
  return max_or_nan(x, __shfl_xor_sync(kAllLanes, x, 2));
}

// The column of a lane's value `i` in a tile.
DEVICE int column_in(int tile, int i) { return tile * kTileColumns + i / 8 * 32 + threadIdx.x % 4 * 8 + i % 8; }

template <int kBits>
struct Fit {
  float scale, offset, inverse;

  DEVICE Fit(float new_scale, float new_offset)
      : scale(rounded(new_scale)), offset(rounded(new_offset)), inverse(scale > 1e-30f ? 1 / scale : 0) {}

  // Puts the middle of the range at the middle of the codes, which is -1/2.
  static DEVICE Fit spanning(float low, float high, float steps) {
    const float scale = rounded((high - low) / steps);
    return {scale, (low + high + scale) / 2};
  }

  DEVICE float steps(float weight) const { return (weight - offset) * inverse; }

  static DEVICE float nearest(float steps) {
    return fminf(fmaxf(rintf(steps), -(1 << (kBits - 1))), (1 << (kBits - 1)) - 1);
  }
};

DEVICE Fit<4> search(const float (&weights)[kOwn], const float (&shares)[kOwn], float low, float high) {
  Fit<4> best = Fit<4>::spanning(low, high, kSpans[0]);
  float least = INFINITY;
#pragma unroll 1
  for (int start = 0; start < kStarts; ++start) {
    Fit<4> fit = Fit<4>::spanning(low, high, kSpans[start]);
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      float code = 0, miss = 0, code_code = 0, code_miss = 0, miss_miss = 0;  // weighted means
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const float exact = fit.steps(weights[i]), c = Fit<4>::nearest(exact), d = exact - c;
        const float shared_c = shares[i] * c, shared_d = shares[i] * d;
        code += shared_c, miss += shared_d;
        code_code += shared_c * c, code_miss += shared_c * d, miss_miss += shared_d * d;
      }
      code = quad_sum(code), miss = quad_sum(miss);
      const float error = quad_sum(miss_miss) * fit.scale * fit.scale;
      const float variance = quad_sum(code_code) - code * code, covariance = quad_sum(code_miss) - code * miss;
      if (error < least) least = error, best = fit;
      const float slope = variance > kLeastVariance ? fminf(fmaxf(covariance / variance, -0.5f), 0.5f) : 0;
      fit = {fit.scale + fit.scale * slope, fit.offset + fit.scale * (miss - slope * code)};
    }
  }
  return best;
}

// A block takes one group of a band: a tile with four bits, and all of them with eight.
template <class T, int kBits>
__global__ void __launch_bounds__(kThreads) quantize(const QuantizeParams p) {
  using Format = BandLayout<kBits>;
  const int tiles = ceil_div(p.columns, kTileColumns), row = threadIdx.x / 4;
  const int band = kBits == 4 ? blockIdx.x / tiles : blockIdx.x;
  const int begin = kBits == 4 ? blockIdx.x % tiles : 0, end = kBits == 4 ? begin + 1 : tiles;
  const T* from = static_cast<const T*>(p.source) + int64_t(min(band * kBandRows + row, p.rows - 1)) * p.columns;
  char* to = static_cast<char*>(p.out) + int64_t(band) * Format::band_bytes(tiles);
  wait_for_previous_kernel();

  float weights[kOwn], high = -INFINITY, negated_low = -INFINITY;
  const auto load = [&](int tile) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) weights[i] = float(from[min(column_in(tile, i), p.columns - 1)]);
  };
  for (int tile = begin; tile < end; ++tile) {
    load(tile);
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      high = max_or_nan(high, weights[i]), negated_low = max_or_nan(negated_low, -weights[i]);
  }
  high = quad_max_or_nan(high);
  const float low = -quad_max_or_nan(negated_low);

  const Fit<kBits> fit = [&] {
    if constexpr (kBits == 8) {
      return Fit<8>::spanning(low, high, 255);
    } else {
      float shares[kOwn], total = 0;
#pragma unroll
      for (int i = 0; i < kOwn; ++i)
        total += shares[i] = column_in(begin, i) < p.columns ? p.importance[column_in(begin, i)] : 0;
      total = quad_sum(total);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) shares[i] /= total;
      return search(weights, shares, low, high);
    }
  }();

  if (threadIdx.x % 4 == 0)
    reinterpret_cast<uint32_t*>(to + Format::header(begin))[row] = pack<bfloat16>(fit.scale, fit.offset);
  for (int tile = begin; tile < end; ++tile) {
    if (kBits == 8) load(tile);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      uint32_t words[Format::kRunWords] = {};
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const uint32_t code = int(fit.nearest(fit.steps(weights[8 * j + c]))) + (1 << (kBits - 1));
        words[kBits == 4 ? 0 : c / 4] |= code << code_shift<kBits>(c);
      }
      auto* run = reinterpret_cast<uint32_t*>(to + Format::codes(tile) + Format::run(row, j, threadIdx.x % 4));
#pragma unroll
      for (int i = 0; i < Format::kRunWords; ++i) run[i] = words[i];
    }
  }
}

template <class T, int kBits>
void launch(const QuantizeParams& p, Queue& queue) {
  const int64_t groups = kBits == 4 ? ceil_div(p.columns, kTileColumns) : 1;
  queue.launch(quantize<T, kBits>, {groups * ceil_div(p.rows, kBandRows), kThreads}, p);
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>("quantize_int4", launch<T, 4>);
  add_launcher<T>("quantize_int8", launch<T, 8>);
});

}  // namespace
}  // namespace warpnet
