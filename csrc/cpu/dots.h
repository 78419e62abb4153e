// Dot products of integers, within each lane of a vector. A lane's word of weights is a *quad*: four 8-bit codes.
//
// With VNNI or NEON's `sdot`, one instruction multiplies a quad by four bytes of input. Other processors multiply
// pairs of 16-bit numbers, and so take a quad's even codes and then its odd ones.
#pragma once

#include "cpu/simd.h"

namespace warpnet::cpu {
namespace {

#if defined(__AVX512VNNI__)
constexpr bool kByteDots = true, kSignedCodes = false;
WARPNET_INLINE Ints add_dots(Ints totals, Words codes, Words x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(totals) : "v"(codes), "v"(x));  // g++ 12 copies the intrinsic's totals each time
  return totals;
}
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr bool kByteDots = true, kSignedCodes = true;
WARPNET_INLINE Ints add_dots(Ints totals, Words codes, Words x) {
  return (Ints)vdotq_s32((int32x4_t)totals, (int8x16_t)codes, (int8x16_t)x);
}
#else
constexpr bool kByteDots = false, kSignedCodes = false;
WARPNET_INLINE Ints add_dots(Ints totals, Words codes, Words x) {
#if defined(__AVX512F__)
  return in_register(totals + (Ints)_mm512_madd_epi16((__m512i)codes, (__m512i)x));
#elif defined(__AVX2__)
  return in_register(totals + (Ints)_mm256_madd_epi16((__m256i)codes, (__m256i)x));
#else
  const int16x8_t a = (int16x8_t)codes, b = (int16x8_t)x;
  return totals + (Ints)vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#endif
}
#endif

// The same word of input in every lane.
WARPNET_INLINE Ints add_dots(Ints totals, Words codes, const uint32_t& x) {
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(totals) : "v"(codes), "m"(x));
  return totals;
#else
  return add_dots(totals, codes, x + Words{});
#endif
}

constexpr long kQuadWords = kByteDots ? 1 : 2;  // that the instruction needs for a quad

// What `operand` takes from each code, to suit an instruction that reads it as signed.
constexpr int code_bias(long bits) { return kSignedCodes && bits == 8 ? 128 : 0; }

// One of the `kQuadWords` words of each quad, as `add_dots` takes it.
template <int kBits>
WARPNET_INLINE Words operand(Words quads, int word) {
  using Shorts = uint16_t __attribute__((vector_size(sizeof(Words))));
  if (kByteDots) return code_bias(kBits) ? quads ^ 0x80808080 : quads;
  return word ? (Words)((Shorts)quads >> 8) : quads & 0x00FF00FF;
}

// The columns of a run of eight, as they lie in its two quads.
using RunOrder = uint8_t[8];
constexpr RunOrder kInOrder = {0, 1, 2, 3, 4, 5, 6, 7};

// An input is rounded in *blocks* of columns, each to integers of at most `limit` times a scale of its own.
struct Rounding {
  Floats scale, inverse;
};

// Compared as integers, so that a NaN wins, and reaches the results through the scale.
WARPNET_INLINE Ints larger_magnitude(Ints peak, Floats x) {
  const Ints magnitude = (Ints)x & 0x7FFFFFFF;
  return magnitude > peak ? magnitude : peak;
}

WARPNET_INLINE Rounding rounding_of(Floats peak, float limit) {
  return {peak * (1 / limit), peak > 1e-30f ? limit / peak : Floats{}};
}

WARPNET_INLINE Words nearest_integers(Floats x, Floats inverse) {
  constexpr float kRounder = 0x1.8p23f;  // a sum with this has the integer in its low bits
  return (Words)multiply_add(x, inverse, splat(kRounder)) - (Words)splat(kRounder);
}

// A single vector is rounded to 16 bits, which costs little beside reading the weights. That makes two words of
// input for each quad: its high bytes and its low ones, or its even columns and its odd ones.
struct WideDots {
  Ints first{}, second{};

  template <int kBits, class Input>
  WARPNET_INLINE void add(Words quads, const Input& first_x, const Input& second_x) {
    first = add_dots(first, operand<kBits>(quads, 0), first_x);
    second = add_dots(second, operand<kBits>(quads, 1), second_x);
  }

  WARPNET_INLINE Floats total() const {
    return __builtin_convertvector((Ints)(((Words)first << (kByteDots ? 8 : 0)) + (Words)second), Floats);
  }
};

#if defined(__AVX2__) && !defined(__AVX512F__)
// `vpmaddubsw` multiplies twice as many numbers as any other instruction of AVX2, but leaves two 16-bit sums in each
// lane. A *chain* is the quads that are added in those sums before they are widened.
constexpr bool kChains = true;
using Chain = int16_t __attribute__((vector_size(sizeof(Words))));

WARPNET_INLINE Chain start_chain(Words quads, Words x) {
  return (Chain)_mm256_maddubs_epi16((__m256i)quads, (__m256i)x);
}
WARPNET_INLINE Ints widen_chain(Chain chain) { return (Ints)_mm256_madd_epi16((__m256i)chain, _mm256_set1_epi16(1)); }

// As `WideDots`, for a vector that is rounded to 8 bits, and so has only low bytes. With codes of under 8 bits, AVX2
// could not otherwise keep up with the memory.
struct NarrowDots {
  Ints widened{};
  Chain chain{};
  int quads_added = 0;

  template <int kBits, class Input>
  WARPNET_INLINE void add(Words quads, const Input&, const Input& low_x) {
    constexpr int kLongestChain = 32767 / (2 * 127 * ((1 << kBits) - 1));
    if (quads_added == kLongestChain) widened += widen_chain(chain), chain = Chain{}, quads_added = 0;
    chain = in_register(chain + start_chain(quads, low_x + Words{}));
    ++quads_added;
  }

  WARPNET_INLINE Floats total() const { return __builtin_convertvector(widened + widen_chain(chain), Floats); }
};
#else
constexpr bool kChains = false;
using NarrowDots = WideDots;
#endif

bool has_narrow_vectors(const Matrix& matrix) {
  return kChains && matrix.bits < 8 && matrix.input_bits <= 8 && matrix.format != Format::kMxfp4;
}

struct BlockFactors {
  float scale, sum;  // the sum is of the rounded values
};

// Rounds a block to 16 bits, or to 8 if `narrow`, and writes the two words of each of its quads.
WARPNET_INLINE BlockFactors round_block(const float* x, long count, const RunOrder& order, bool narrow, char* words) {
  using Run = uint8_t __attribute__((vector_size(16)));
  const bool in_bytes = kByteDots || narrow;
  Ints peaks{};
  for (long i = 0; i < count; i += kLanes) peaks = larger_magnitude(peaks, read<Floats>(x + i));
  peaks = across_lanes(peaks, [](Ints a, Ints b) { return b > a ? b : a; });
  const Rounding rounding = rounding_of((Floats)peaks, narrow ? 127 : 127 * 256);
  Floats total{};
  for (long i = 0; i < count; i += kLanes) {
    const Words integers = nearest_integers(read<Floats>(x + i), rounding.inverse);
    total += __builtin_convertvector((Ints)integers, Floats);
    // Both bytes are read as signed, so the high one is raised where the low one is negative.
    write(words + 2 * i, __builtin_convertvector(kByteDots ? (integers + 128) ^ 128 : integers, Halves));
  }
  Run places;
  WARPNET_UNROLL
  for (int byte = 0; byte < 16; ++byte) {
    const int quad = byte / 8, word = byte / 4 % 2, i = byte % 4;
    places[byte] = in_bytes ? 2 * order[4 * quad + i] + 1 - word : 2 * order[4 * quad + i / 2 * 2 + word] + i % 2;
  }
  for (long i = 0; i < count; i += 8) write(words + 2 * i, __builtin_shuffle(read<Run>(words + 2 * i), places));
  return {rounding.scale[0], rounding.scale[0] * sum(total)};
}

}  // namespace
}  // namespace warpnet::cpu
