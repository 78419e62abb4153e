// AVX2's products of a band of quantised weights with many rows of input that are rounded to 8 bits.
//
// Each lane is one of the band's rows, and a quad of input is broadcast. An input's scale is chosen so that no chain
// (see dots.h) can overflow, whatever the codes are.
#pragma once

#include "cpu/integer_products.h"

namespace warpnet::cpu {
namespace {

#if defined(__AVX2__) && !defined(__AVX512F__)
constexpr int kShortChain = 2;  // of 8-bit codes. With fewer bits a chain is a whole block
constexpr int kByteRowsAtOnce = 4;

// A rounded row has its bytes, and then the `BlockFactors` of each block.
long byte_row_floats(const IntegerLayout& layout) { return round_up(layout.blocks * (layout.block / 4 + 2), kLanes); }

// The sum of a vector's lanes that meet in the same 16 bits, in each of those lanes.
WARPNET_INLINE Floats chain_sums(Floats x) {
  x += __builtin_shuffle(x, lane_numbers() ^ 1);
  return x + __builtin_shuffle(x, lane_numbers() ^ 4);
}

template <int kBlockVectors, int kChainVectors>
void round_byte_blocks(const IntegerLayout& layout, long largest_code, const float* x, char* bytes) {
  // Rounding may add a half to each of a chain's numbers.
  const float chain_weight = 127.0f / (32767 / largest_code - 2 * kChainVectors);
  const Ints order = widen_bytes((const char*)*layout.order);
  BlockFactors* factors = (BlockFactors*)(bytes + layout.blocks * layout.block);
  float whole = 0;
  for (long block = 0; block < layout.blocks; ++block) {
    Floats values[kBlockVectors], chain_peak{}, positive, negative;
    Ints peaks{};
    WARPNET_UNROLL
    for (int i = 0; i < kBlockVectors; ++i, x += kLanes) {
      values[i] = __builtin_shuffle(read<Floats>(x), order);
      peaks = larger_magnitude(peaks, values[i]);
      const Floats above = _mm256_max_ps(values[i], Floats{}), below = above - values[i];
      positive = i % kChainVectors ? positive + above : above;
      negative = i % kChainVectors ? negative + below : below;
      if ((i + 1) % kChainVectors) continue;
      chain_peak = _mm256_max_ps(chain_peak, _mm256_max_ps(chain_sums(positive), chain_sums(negative)));
    }
    peaks = larger_magnitude(peaks, chain_peak * chain_weight);
    peaks = across_lanes(peaks, [](Ints a, Ints b) { return b > a ? b : a; });
    const Rounding rounding = rounding_of((Floats)peaks, 127);
    Words total{};
    WARPNET_UNROLL
    for (int i = 0; i < kBlockVectors; i += 2, bytes += 2 * kLanes) {
      const Words a = nearest_integers(values[i], rounding.inverse);
      const Words b = nearest_integers(values[i + 1], rounding.inverse);
      total += a + b;
      const __m256i shorts = _mm256_packs_epi32((__m256i)a, (__m256i)b);
      const Words quads = __builtin_shuffle((Words)_mm256_packs_epi16(shorts, shorts), Ints{0, 4, 1, 5, 0, 4, 1, 5});
      write(bytes, _mm256_castsi256_si128((__m256i)quads));
    }
    factors[block] = {rounding.scale[0], rounding.scale[0] * sum(__builtin_convertvector((Ints)total, Floats))};
    whole += factors[block].sum;
  }
  if (layout.row_scales) factors->sum = whole;
}

void round_byte_row(const Matrix& weight, const IntegerLayout& layout, const float* x, float* out) {
  constexpr int kShort = kShortChain / 2;
  constexpr decltype(&round_byte_blocks<2, 2>) kKernels[][3] = {
      {round_byte_blocks<2, 2>, round_byte_blocks<4, 4>, round_byte_blocks<8, 8>},
      {round_byte_blocks<2, kShort>, round_byte_blocks<4, kShort>, round_byte_blocks<8, kShort>}};
  const long largest_code = weight.format == Format::kMxfp4 ? 2 * kMxfp4Centre : (1 << weight.bits) - 1;
  kKernels[weight.bits == 8][layout.block / 32](layout, largest_code, x, (char*)out);
}

// Rewrites a tile of a banded matrix so that line q has quad q of every row.
template <int kBits, class Decode>
WARPNET_INLINE void transpose_tile(const char* codes, char* to, const Decode& decode) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Words))));  // a quad of each of two rows
  WARPNET_UNROLL
  for (int piece = 0; piece < 8; ++piece) {
    const int half = piece % 2, lane = piece / 2 % 2 * kLanes, g = piece / 4 * 4;
    Pairs lines[4], mixed[4];
    WARPNET_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Words quads = decode(tile_quads<kBits>(codes, half, g + i, lane));
      lines[i] = (Pairs)(kBits == 8 ? __builtin_shuffle(quads, Ints{0, 2, 1, 3, 4, 6, 5, 7}) : quads);
    }
    WARPNET_UNROLL
    for (int i = 0; i < 4; ++i) mixed[i] = __builtin_shuffle(lines[i & 2], lines[i | 1], Pairs{0, 4, 2, 6} + i % 2);
    WARPNET_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int quad = quad_at(kBits, half, lane + (kBits == 8 ? i / 2 * 4 + i % 2 : 2 * i));
      write(to + 64 * quad + 8 * g, __builtin_shuffle(mixed[i % 2], mixed[i % 2 + 2], Pairs{0, 1, 4, 5} + i / 2 * 2));
    }
  }
}

long byte_codes_floats(const IntegerLayout& layout) {
  return round_up(layout.blocks * layout.block, kTileColumns) / 4 * kBandRows;
}

// Writes a line for each quad of columns, and after those the scales and offsets of `unpack_factors`.
void unpack_byte_band(const Matrix& weight, const IntegerLayout& layout, long band, float* out) {
  const char* bytes = band_of(weight, band);
  char* to = (char*)out;
  unpack_factors(weight, layout, bytes, out + byte_codes_floats(layout));
  if (weight.format == Format::kGrouped) {
    return with_bits(weight, [&](auto bits) {
      constexpr int kBits = decltype(bits)::kValue;
      const char* from = bytes + weight.grouping.codes;
      for (long slices = weight.columns / kSliceColumns; slices > 0; --slices, from += 64 * kBits) {
        WARPNET_UNROLL
        for (int i = 0; i < 2 * kSliceQuads; ++i, to += sizeof(Words)) {
          write(to, slice_quads<kBits, Words>(from + i % 2 * sizeof(Words), i / 2));
        }
      }
    });
  }
  for_each_tile(weight, bytes, [&](auto bits, long tile, const char* codes, const auto& decode) {
    transpose_tile<decltype(bits)::kValue>(codes, to + tile * kTileColumns * kBandRows, decode);
  });
}

// Adds the products of a line's halves with a quad of input to a chain, which it starts if `first`.
WARPNET_INLINE void add_to_chain(const Words (&line)[2], const char* x, bool first, Chain (&chain)[2]) {
  const Words input = splat_word(x);
  WARPNET_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Chain products = start_chain(line[half], input);
    chain[half] = in_register(first ? products : chain[half] + products);
  }
}

// The dot products of `quads` lines of codes with each row of `x`.
template <int kRows, bool kShortChains>
WARPNET_INLINE void block_dots(const char* codes, long quads, const char* x, long stride, Ints (&dots)[kRows][2]) {
  constexpr int kLines = kShortChains ? kShortChain : 1;
  Chain chains[kRows][2];
  const auto add_four = [&](bool first) __attribute__((always_inline)) {
    WARPNET_UNROLL
    for (int quad = 0; quad < 4; quad += kLines) {
      const bool starts = first && quad == 0;
      Words lines[kLines][2];
      WARPNET_UNROLL
      for (int i = 0; i < 2 * kLines; ++i) lines[i / 2][i % 2] = in_register(read<Words>(codes + 64 * quad + 32 * i));
      WARPNET_UNROLL
      for (int r = 0; r < kRows; ++r) {
        WARPNET_UNROLL
        for (int i = 0; i < kLines; ++i) {
          add_to_chain(lines[i], x + r * stride + 4 * (quad + i), kShortChains ? i == 0 : starts, chains[r]);
        }
        WARPNET_UNROLL
        for (int half = 0; kShortChains && half < 2; ++half) {
          dots[r][half] = in_register(widen_chain(chains[r][half]) + (starts ? Ints{} : dots[r][half]));
        }
      }
    }
    codes += 4 * 64, x += 4 * 4;
  };
  for (add_four(true); quads > 4; quads -= 4) add_four(false);
  WARPNET_UNROLL
  for (int i = 0; !kShortChains && i < 2 * kRows; ++i) dots[i / 2][i % 2] = widen_chain(chains[i / 2][i % 2]);
}

// The sums of an unpacked band with `kRows` rounded rows, which are `stride` bytes apart, as `[kRows][kBandRows]`.
template <int kRows, bool kShortChains>
void byte_sums_of(const IntegerLayout& layout, const float* band, const char* x, long stride, Upcoming& upcoming,
                  float* out) {
  const long blocks = layout.blocks, block = layout.block, ahead_step = upcoming.step;
  const float *scales = band + byte_codes_floats(layout), *offsets = scales + blocks * kBandRows;
  const char *codes = (const char*)band, *ahead = upcoming.next, *factors = x + blocks * block;
  const auto factors_of = [&](int r, long b) { return (const BlockFactors*)(factors + r * stride) + b; };
  Floats shifts[kRows][2] = {};
  for (long b = 0; b < (layout.row_scales ? 1 : blocks); ++b) {
    WARPNET_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      const Floats own = read<Floats>(offsets + b * kBandRows + i % 2 * kLanes);
      shifts[i / 2][i % 2] = multiply_add(own, splat(factors_of(i / 2, b)->sum), shifts[i / 2][i % 2]);
    }
  }
  WARPNET_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) write(out + i * kLanes, shifts[i / 2][i % 2]);
  const long scale_step = layout.row_scales ? 0 : kBandRows;
  for (long b = 0; b < blocks; ++b, codes += block * kBandRows, x += block, scales += scale_step, ahead += ahead_step) {
    prefetch(ahead);
    asm("" : "+r"(out));  // the compiler would otherwise keep a second copy of the sums on the stack
    Ints dots[kRows][2];
    block_dots<kRows, kShortChains>(codes, block / 4, x, stride, dots);
    WARPNET_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      const Floats scale = read<Floats>(scales + i % 2 * kLanes) * factors_of(i / 2, b)->scale;
      const Floats own = __builtin_convertvector(dots[i / 2][i % 2], Floats);
      write(out + i * kLanes, multiply_add(own, scale, read<Floats>(out + i * kLanes)));
    }
  }
  upcoming.next = ahead;
}

// The sums of an unpacked band with `rows` rounded rows, as `[rows][kBandRows]`.
void byte_row_sums(const Matrix& weight, const IntegerLayout& layout, const float* band, const float* x, long rows,
                   Upcoming& upcoming, float* out) {
  constexpr decltype(&byte_sums_of<1, false>) kKernels[][kByteRowsAtOnce] = {
      {byte_sums_of<1, false>, byte_sums_of<2, false>, byte_sums_of<3, false>, byte_sums_of<4, false>},
      {byte_sums_of<1, true>, byte_sums_of<2, true>, byte_sums_of<3, true>, byte_sums_of<4, true>}};
  const long stride = byte_row_floats(layout);
  for (long row = 0; row < rows; row += kByteRowsAtOnce) {
    const auto sums_of = kKernels[weight.bits == 8][least(kByteRowsAtOnce, rows - row) - 1];
    sums_of(layout, band, (const char*)(x + row * stride), stride * sizeof(float), upcoming, out + row * kBandRows);
  }
}

// The steps in which products with `rows` rows prefetch a band, or as much of it as they have steps for.
Upcoming upcoming_band(const Matrix& weight, const IntegerLayout& layout, long band, long rows) {
  return {band_of(weight, band),
          least(ceil_div(weight.band_bytes, layout.blocks * ceil_div(rows, kByteRowsAtOnce)), 64)};
}

#else
long byte_row_floats(const IntegerLayout&) { __builtin_trap(); }
void round_byte_row(const Matrix&, const IntegerLayout&, const float*, float*) { __builtin_trap(); }
void unpack_byte_band(const Matrix&, const IntegerLayout&, long, float*) { __builtin_trap(); }
void byte_row_sums(const Matrix&, const IntegerLayout&, const float*, const float*, long, Upcoming&, float*) {
  __builtin_trap();
}
Upcoming upcoming_band(const Matrix&, const IntegerLayout&, long, long) { __builtin_trap(); }
#endif

}  // namespace
}  // namespace warpnet::cpu
