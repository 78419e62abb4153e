// Rounds rows of input to 8 bits for byte_products.h.
//
// A block's scale is chosen so that no chain (see dots.h) can overflow, whatever the codes are. Where the weights have
// one scale for each row, the scales of a *segment* of blocks are whole multiples of one number. The segment's products
// are then summed in integers, each chain times its block's *multiplier*.
#pragma once

#include "cpu/integer_products.h"

namespace warpnet::cpu {
namespace {

#if defined(__AVX2__) && !defined(__AVX512F__)
constexpr int kShortChain = 2;  // of 8-bit codes. With fewer bits a chain is a whole block
constexpr long kSegmentBlocks = 16, kMostMultiplier = 512;
static_assert(kSegmentBlocks * kSliceQuads / kShortChain * 2 * 32767 * kMostMultiplier <= INT32_MAX);

// A rounded row has its bytes, and then these for each segment.
struct SegmentFactors {
  float scales[kSegmentBlocks], sums[kSegmentBlocks];  // of each block. The sum is of the rounded values
  uint32_t multipliers[kSegmentBlocks];                // in both halves of the word
  float scale, sum;                                    // that goes with a multiplier of 1; of the row up to here
};

long byte_row_floats(const IntegerLayout& layout) {
  const long bytes = layout.blocks * layout.block + ceil_div(layout.blocks, kSegmentBlocks) * sizeof(SegmentFactors);
  return round_up(bytes / sizeof(float), kLanes);
}

WARPNET_INLINE Floats larger_bits(Floats a, Floats b) { return (Floats)_mm256_max_epu32((__m256i)a, (__m256i)b); }

// The largest lane is the magnitude that must be rounded to no more than 127. A NaN wins, as in `larger_magnitude`.
template <int kBlockVectors, int kChainVectors>
WARPNET_INLINE Floats block_peaks(const float* x, bool in_order, float chain_weight) {
  Floats peaks{}, chain_peaks{}, positive, negative;
  WARPNET_UNROLL
  for (int i = 0; i < kBlockVectors; ++i) {
    const Floats values = read<Floats>(x + i * kLanes);
    const Floats above = _mm256_max_ps(values, Floats{}), below = above - values;
    if (kChainVectors > 1) peaks = larger_bits(peaks, above + below);  // a short chain's limit is lower anyway
    positive = i % kChainVectors ? positive + above : above;
    negative = i % kChainVectors ? negative + below : below;
    if ((i + 1) % kChainVectors) continue;
    // The columns that meet in 16 bits are 0, 1, 4 and 5 of each eight, or in `kNibbleOrder` the even ones.
    const Floats pairs =
        in_order ? _mm256_shuffle_ps(positive, negative, 0x88) + _mm256_shuffle_ps(positive, negative, 0xDD)
                 : _mm256_shuffle_ps(positive, negative, 0x44) + _mm256_shuffle_ps(positive, negative, 0xEE);
    chain_peaks = larger_bits(chain_peaks, pairs + _mm256_permute2f128_ps(pairs, pairs, 1));
  }
  return larger_bits(peaks, chain_peaks * chain_weight);
}

// Writes a block's bytes. The lanes of the result add up to their sum.
template <int kBlockVectors>
WARPNET_INLINE Floats write_block(const float* x, Floats inverse, __m128i places, char* bytes) {
  Ints total{};
  WARPNET_UNROLL
  for (int i = 0; i < kBlockVectors; i += 2) {
    const __m256i a = _mm256_cvtps_epi32(read<Floats>(x + i * kLanes) * inverse);
    const __m256i b = _mm256_cvtps_epi32(read<Floats>(x + (i + 1) * kLanes) * inverse);
    const __m256i shorts = _mm256_packs_epi32(a, b);
    const __m128i packed = _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
    write(bytes + i * kLanes, _mm_shuffle_epi8(packed, places));
    total += widen_chain((Chain)shorts);
  }
  return __builtin_convertvector(total, Floats);
}

// Raises a segment's peaks to whole multiples of a fraction of the largest.
WARPNET_INLINE void choose_multipliers(Floats (&peaks)[kSegmentBlocks / kLanes], SegmentFactors& factors) {
  const Floats largest = across_lanes(larger_bits(peaks[0], peaks[1]), larger_bits);
  const Floats unit = largest * (1.0f / kMostMultiplier);
  factors.scale = rounding_of(unit, 127).scale[0];
  WARPNET_UNROLL
  for (int i = 0; i < kSegmentBlocks / kLanes; ++i) {
    const Floats multipliers = larger(splat(1), _mm256_ceil_ps(peaks[i] / largest * float(kMostMultiplier)));
    write(factors.multipliers + i * kLanes, __builtin_convertvector(multipliers, Ints) * 0x10001);
    peaks[i] = multipliers * unit;
  }
}

template <int kBlockVectors, int kChainVectors>
void round_byte_blocks(const IntegerLayout& layout, long largest_code, const float* x, char* bytes) {
  constexpr long kColumns = kBlockVectors * kLanes;
  // Rounding may add a half to each of a chain's numbers.
  const float chain_weight = 127.0f / (32767 / largest_code - 2 * kChainVectors);
  const bool in_order = kChainVectors == 1 || layout.order == &kInOrder;
  // Where packing leaves each column of two runs.
  const __m128i places = in_order ? _mm_setr_epi8(0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15)
                                  : _mm_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15);
  SegmentFactors* factors = (SegmentFactors*)(bytes + layout.blocks * kColumns);
  Floats whole{};
  for (long left = layout.blocks; left > 0; left -= kSegmentBlocks, ++factors) {
    Floats each[kSegmentBlocks], peaks[kSegmentBlocks / kLanes];
    for (long b = 0; b < kSegmentBlocks; ++b) {
      each[b] =
          b < left ? block_peaks<kBlockVectors, kChainVectors>(x + b * kColumns, in_order, chain_weight) : Floats{};
    }
    WARPNET_UNROLL
    for (int i = 0; i < kSegmentBlocks / kLanes; ++i) peaks[i] = combine_each(each + i * kLanes, larger_bits);
    if (layout.row_scales) choose_multipliers(peaks, *factors);
    const Rounding roundings[] = {rounding_of(peaks[0], 127), rounding_of(peaks[1], 127)};
    for (long b = 0; b < least(left, kSegmentBlocks); ++b, x += kColumns, bytes += kColumns) {
      each[b] = write_block<kBlockVectors>(x, splat(roundings[b / kLanes].inverse[b % kLanes]), places, bytes);
    }
    WARPNET_UNROLL
    for (int i = 0; i < kSegmentBlocks / kLanes; ++i) {
      const Floats sums = sum_each(each + i * kLanes) * roundings[i].scale;
      write(factors->scales + i * kLanes, roundings[i].scale);
      write(factors->sums + i * kLanes, sums);
      whole += sums;
    }
    factors->sum = sum(whole);
  }
}

// Rounds `count` rows, which are `stride` apart.
void round_byte_rows(const Matrix& weight, const IntegerLayout& layout, const float* x, long stride, long count,
                     float* out) {
  constexpr int kShort = kShortChain / 2;
  constexpr decltype(&round_byte_blocks<2, 2>) kKernels[][3] = {
      {round_byte_blocks<2, 2>, round_byte_blocks<4, 4>, round_byte_blocks<8, 8>},
      {round_byte_blocks<2, kShort>, round_byte_blocks<4, kShort>}};
  const long largest_code = weight.format == Format::kMxfp4 ? 2 * kMxfp4Centre : (1 << weight.bits) - 1;
  for (; count > 0; --count, x += stride, out += byte_row_floats(layout)) {
    kKernels[weight.bits == 8][layout.block / 32](layout, largest_code, x, (char*)out);
  }
}
#elif !defined(WARPNET_AMX)
long byte_row_floats(const IntegerLayout&) { __builtin_trap(); }
void round_byte_rows(const Matrix&, const IntegerLayout&, const float*, long, long, float*) { __builtin_trap(); }
#endif

}  // namespace
}  // namespace warpnet::cpu
