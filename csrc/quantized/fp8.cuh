// FP8 matrices, laid out as docs/quantization.md says, and conversions to and from e4m3 codes.
#pragma once

#include <cuda_fp8.h>

#include "common/ptx.cuh"
#include "interface/fp8.h"

namespace warpnet {

constexpr float kLargestFp8 = 448;
constexpr float kLeastPeak = 1e-30f;               // stands for the largest magnitude of values that are all zero
constexpr int kFp8HeaderBytes = 4 * kFp8BandRows;  // the scales of one group of a band

// A band's bytes, if its rows have `groups` scales each.
constexpr int fp8_band_bytes(int tiles, int groups) { return tiles * kFp8TileBytes + ceil_div(groups, 2) * 128; }

// Two codes in the low 16 bits, the first lowest.
DEVICE uint32_t narrow_pair(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
}

DEVICE uint2 narrow_eight(const float (&values)[8], float factor) {
  const auto pair = [&](int i) { return narrow_pair(values[i] * factor, values[i + 1] * factor); };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

// Selectors for `widen_pair`: bytes 0 and 1 of its first word, or 2 and 3. An XOR with kOtherWord takes the second's.
constexpr uint32_t kLowCodes = 0x9180, kHighCodes = 0xb3a2, kOtherWord = 0x4444;

// Two codes as two values of T, but divided by kWideningFactor. A code's exponent and mantissa are set in the low bits
// of T's exponent and the high ones of its mantissa, which is right for subnormal codes too. A NaN code gives a number.
template <class T>
DEVICE uint32_t widen_pair(uint32_t first, uint32_t second, uint32_t selector) {
  uint32_t extended;  // each code's sign fills the byte above it
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(extended) : "r"(first), "r"(second), "r"(selector));
  return kIsHalf<T> ? extended << 7 & 0xbf80bf80 : extended << 4 & 0x87f087f0;
}

template <class T>
constexpr float kWideningFactor = kIsHalf<T> ? 0x1p8f : 0x1p120f;

}  // namespace warpnet
