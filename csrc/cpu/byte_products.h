// AVX2's products of a band of quantised weights with many rows of input that are rounded to 8 bits.
//
// Each lane is one of the band's rows, and a quad of input is broadcast.
#pragma once

#include "cpu/byte_bands.h"
#include "cpu/byte_rows.h"

namespace warpnet::cpu {
namespace {

#if defined(__AVX2__) && !defined(__AVX512F__)
constexpr int kByteRowsAtOnce = 4;

// Adds a short chain of each row of `x` to its `dots`, times its multiplier. This needs every register, and g++ would
// spill some.
template <int kRows>
WARPNET_INLINE void add_short_chains(const char* codes, const char* x, long stride, const Words* multipliers,
                                     Ints (&dots)[kRows][2]) {
  Words lines[2 * kShortChain], a, b, c, d;
  WARPNET_UNROLL
  for (int i = 0; i < 2 * kShortChain; ++i) lines[i] = in_register(read<Words>(codes + i * sizeof(Words)));
  WARPNET_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const uint32_t* quads = (const uint32_t*)(x + r * stride);
    asm volatile(
        "vpbroadcastd %[x0], %[b]\n vpmaddubsw %[b], %[low0], %[a]\n vpmaddubsw %[b], %[high0], %[b]\n"
        "vpbroadcastd %[x1], %[d]\n vpmaddubsw %[d], %[low1], %[c]\n vpmaddubsw %[d], %[high1], %[d]\n"
        "vpaddw %[c], %[a], %[a]\n vpaddw %[d], %[b], %[b]\n"
        "vpmaddwd %[times], %[a], %[a]\n vpmaddwd %[times], %[b], %[b]\n"
        "vpaddd %[a], %[low], %[low]\n vpaddd %[b], %[high], %[high]"
        : [low] "+x"(dots[r][0]), [high] "+x"(dots[r][1]), [a] "=&x"(a), [b] "=&x"(b), [c] "=&x"(c), [d] "=&x"(d)
        : [low0] "x"(lines[0]), [high0] "x"(lines[1]), [low1] "x"(lines[2]), [high1] "x"(lines[3]), [x0] "m"(quads[0]),
          [x1] "m"(quads[1]), [times] "m"(multipliers[r]));
  }
}

// The dot products of a block's `quads` lines of codes with each row of `x`.
template <int kRows, bool kShortChains>
WARPNET_INLINE void block_dots(const char* codes, long quads, const char* x, long stride, Ints (&dots)[kRows][2]) {
  if constexpr (kShortChains) {
    const Words one = Words{} + 0x10001, ones[kByteRowsAtOnce] = {one, one, one, one};
    for (; quads > 0; quads -= kShortChain, codes += kShortChain * 64, x += kShortChain * 4) {
      add_short_chains<kRows>(codes, x, stride, ones, dots);
    }
    return;
  }
  Chain chains[kRows][2];
  const auto add_four = [&](bool first) __attribute__((always_inline)) {
    WARPNET_UNROLL
    for (int quad = 0; quad < 4; ++quad, codes += 64, x += 4) {
      const Words line[2] = {in_register(read<Words>(codes)), in_register(read<Words>(codes + sizeof(Words)))};
      WARPNET_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Words input = splat_word(x + r * stride);
        WARPNET_UNROLL
        for (int half = 0; half < 2; ++half) {
          const Chain products = start_chain(line[half], input);
          chains[r][half] = in_register(first && quad == 0 ? products : chains[r][half] + products);
        }
      }
    }
  };
  for (add_four(true); quads > 4; quads -= 4) add_four(false);
  WARPNET_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) dots[i / 2][i % 2] = widen_chain(chains[i / 2][i % 2]);
}

// The sums of an unpacked band with `kRows` rounded rows, which are `stride` bytes apart, as `[kRows][kBandRows]`.
template <int kRows, bool kShortChains>
void sums_by_block(const IntegerLayout& layout, const float* band, const char* x, long stride, NextBand& upcoming,
                   float* out) {
  const unsigned long blocks = layout.blocks, block = layout.block;
  const float *scales = band + byte_codes_floats(layout), *offsets = scales + blocks * kBandRows;
  const char *codes = (const char*)band, *factors = x + blocks * block;
  const auto factors_of = [&](int r, unsigned long b) {
    return (const SegmentFactors*)(factors + r * stride) + b / kSegmentBlocks;
  };
  Floats shifts[kRows][2] = {};
  for (unsigned long b = 0; b < blocks; ++b) {
    WARPNET_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      const Floats own = read<Floats>(offsets + b * kBandRows + i % 2 * kLanes);
      const float x_sum = factors_of(i / 2, b)->sums[b % kSegmentBlocks];
      shifts[i / 2][i % 2] = multiply_add(own, splat(x_sum), shifts[i / 2][i % 2]);
    }
  }
  WARPNET_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) write(out + i * kLanes, shifts[i / 2][i % 2]);
  NextBand ahead = upcoming;
  for (unsigned long b = 0; b < blocks; ++b, codes += block * kBandRows, x += block, scales += kBandRows) {
    prefetch_step(ahead);
    asm("" : "+r"(out));  // the compiler would otherwise keep a second copy of the sums on the stack
    Ints dots[kRows][2] = {};
    block_dots<kRows, kShortChains>(codes, block / 4, x, stride, dots);
    WARPNET_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      const Floats scale = read<Floats>(scales + i % 2 * kLanes) * factors_of(i / 2, b)->scales[b % kSegmentBlocks];
      const Floats own = __builtin_convertvector(dots[i / 2][i % 2], Floats);
      write(out + i * kLanes, multiply_add(own, scale, read<Floats>(out + i * kLanes)));
    }
  }
  upcoming = ahead;
}

// The same, for weights that have one scale for each row.
template <int kRows>
void sums_by_segment(const IntegerLayout& layout, const float* band, const char* x, long stride, NextBand& upcoming,
                     float* out) {
  const long blocks = layout.blocks, segments = ceil_div(blocks, kSegmentBlocks);
  const float *scales = band + byte_codes_floats(layout), *offsets = scales + blocks * kBandRows;
  const char *codes = (const char*)band, *factors = x + blocks * kSliceColumns;
  const auto factors_of = [&](int r) { return (const SegmentFactors*)(factors + r * stride); };
  NextBand ahead = upcoming;
  for (long segment = 0; segment < segments; ++segment, factors += sizeof(SegmentFactors)) {
    Ints dots[kRows][2] = {};
    for (long b = 0, count = least(blocks - segment * kSegmentBlocks, kSegmentBlocks); b < count; ++b) {
      prefetch_step(ahead);
      Words multipliers[kRows];
      WARPNET_UNROLL
      for (int r = 0; r < kRows; ++r) multipliers[r] = splat_word(factors_of(r)->multipliers + b);
      WARPNET_UNROLL
      for (int quad = 0; quad < kSliceQuads; quad += kShortChain, codes += kShortChain * 64, x += kShortChain * 4) {
        add_short_chains<kRows>(codes, x, stride, multipliers, dots);
      }
    }
    WARPNET_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      const SegmentFactors* own = factors_of(i / 2);
      const Floats before =
          segment ? read<Floats>(out + i * kLanes) : read<Floats>(offsets + i % 2 * kLanes) * own[segments - 1].sum;
      const Floats scale = read<Floats>(scales + i % 2 * kLanes) * own->scale;
      write(out + i * kLanes, multiply_add(__builtin_convertvector(dots[i / 2][i % 2], Floats), scale, before));
    }
  }
  upcoming = ahead;
}

// The sums of an unpacked band with `rows` rounded rows, as `[rows][kBandRows]`.
void byte_row_sums(const Matrix& weight, const IntegerLayout& layout, const float* band, const float* x, long rows,
                   NextBand& upcoming, float* out) {
  constexpr decltype(&sums_by_segment<1>) kKernels[][kByteRowsAtOnce] = {
      {sums_by_block<1, false>, sums_by_block<2, false>, sums_by_block<3, false>, sums_by_block<4, false>},
      {sums_by_block<1, true>, sums_by_block<2, true>, sums_by_block<3, true>, sums_by_block<4, true>},
      {sums_by_segment<1>, sums_by_segment<2>, sums_by_segment<3>, sums_by_segment<4>}};
  const long stride = byte_row_floats(layout);
  for (long row = 0; row < rows; row += kByteRowsAtOnce) {
    const auto sums_of = kKernels[layout.row_scales ? 2 : weight.bits == 8][least(kByteRowsAtOnce, rows - row) - 1];
    sums_of(layout, band, (const char*)(x + row * stride), stride * sizeof(float), upcoming, out + row * kBandRows);
  }
}

#elif !defined(WARPNET_AMX)
void byte_row_sums(const Matrix&, const IntegerLayout&, const float*, const float*, long, NextBand&, float*) {
  __builtin_trap();
}
#endif

}  // namespace
}  // namespace warpnet::cpu
