// AMX's products of a band of quantised weights with many rows of input that are rounded to 8 bits.
//
// One instruction multiplies a block of columns of 16 rows of input by the same block of a band. Each block has scales
// of its own, so its 16 x 16 integers are stored, and then scaled and summed in vectors.
#pragma once

#include "cpu/byte_bands.h"

namespace warpnet::cpu {
namespace {

#if defined(WARPNET_AMX)
constexpr bool kAmx = true;

// Gives AMX's registers their shapes while it lives. Then it restores the earlier ones, since other libraries set
// theirs only once for each thread. Registers 0 and 1 hold dot products, 2 and 3 input, and 4 and 5 codes.
class AmxShapes {
 public:
  explicit AmxShapes(const IntegerLayout& layout) {
    Config own{1};
    for (int i = 0; i < 6; ++i) {
      own.row_bytes[i] = i / 2 == 1 ? layout.block : 64;
      own.rows[i] = i / 2 == 2 ? layout.block / 4 : kLanes;
    }
    asm volatile("sttilecfg %0\n ldtilecfg %1" : "=m"(before_) : "m"(own));
  }
  ~AmxShapes() { asm volatile("ldtilecfg %0" : : "m"(before_)); }

 private:
  struct alignas(64) Config {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } before_;
};

// Rows are rounded 16 at a time. Each block then has these, and after them the bytes of one row after another.
struct AmxFactors {
  float scales[kLanes], sums[kLanes];  // of the rounded values. With `row_scales`, of the row up to here
};

long byte_row_floats(const IntegerLayout& layout) { return layout.blocks * (layout.block / 4 + 2); }

template <int kBlockVectors, bool kNibbles>
void round_amx_blocks(const IntegerLayout& layout, const float* x, long stride, long count, char* to) {
  const __m128i nibble_order = _mm_setr_epi8(0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15);
  Floats sums{};
  for (long b = layout.blocks; b > 0; --b, x += kBlockVectors * kLanes) {
    Floats each[kLanes];
    WARPNET_UNROLL
    for (int r = 0; r < kLanes; ++r) {
      const float* row = x + least(r, count - 1) * stride;
      Ints peaks{};
      WARPNET_UNROLL
      for (int i = 0; i < kBlockVectors; ++i) peaks = larger_magnitude(peaks, read<Floats>(row + i * kLanes));
      each[r] = (Floats)peaks;
    }
    const auto larger_bits = [](Floats a, Floats b) { return (Floats)((Ints)b > (Ints)a ? (Ints)b : (Ints)a); };
    const Rounding rounding = rounding_of(combine_each(each, larger_bits), 127);
    AmxFactors* factors = (AmxFactors*)to;
    to += sizeof(AmxFactors);
    write(factors->sums, rounding.inverse);  // until the sums are known
    for (int r = 0; r < kLanes; ++r) {
      const float* row = x + least(r, count - 1) * stride;
      const Floats inverse = splat(factors->sums[r]);
      Words total{};
      WARPNET_UNROLL
      for (int i = 0; i < kBlockVectors; ++i, to += kLanes) {
        const Words integers = nearest_integers(read<Floats>(row + i * kLanes), inverse);
        const __m128i bytes = _mm512_maskz_cvtepi32_epi8(-1, (__m512i)integers);
        write(to, kNibbles ? _mm_shuffle_epi8(bytes, nibble_order) : bytes);
        total += integers;
      }
      each[r] = __builtin_convertvector((Ints)total, Floats);
    }
    sums = sum_each(each) * rounding.scale + (layout.row_scales ? sums : Floats{});
    write(factors->scales, rounding.scale);
    write(factors->sums, sums);
  }
}

// Rounds `count` rows, which are `stride` apart. The last one is repeated up to 16.
void round_byte_rows(const Matrix&, const IntegerLayout& layout, const float* x, long stride, long count, float* out) {
  constexpr decltype(&round_amx_blocks<2, false>) kKernels[][2] = {
      {round_amx_blocks<2, false>, round_amx_blocks<4, false>}, {round_amx_blocks<2, true>, round_amx_blocks<4, true>}};
  kKernels[layout.order == &kNibbleOrder][layout.block == kTileColumns](layout, x, stride, count, (char*)out);
}

// Starts a block's dot products in one of the two sets of registers.
template <int kSet>
WARPNET_INLINE void start_dots(const char* x, long block, const char* codes) {
  asm volatile(
      "tilezero %%tmm%c0\n tileloadd (%3,%4), %%tmm%c1\n tileloadd (%5,%6), %%tmm%c2\n"
      "tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0"
      :
      : "i"(kSet), "i"(2 + kSet), "i"(4 + kSet), "r"(x), "r"(block), "r"(codes), "r"(64L));
}

template <int kSet>
WARPNET_INLINE void store_dots(Ints (&dots)[kLanes]) {
  asm volatile("tilestored %%tmm%c1, (%2,%3)" : "=m"(dots) : "i"(kSet), "r"(dots), "r"(64L));
}

// Each stage takes long to finish. So one block is multiplied while the last is stored and an earlier one is summed.
template <bool kRowScales>
void amx_sums(const IntegerLayout& layout, const float* band, const char* x, long rows, NextBand& upcoming,
              float* out) {
  constexpr long kLag = 2, kRing = 4;
  const long blocks = layout.blocks, block = layout.block, x_bytes = sizeof(AmxFactors) + kLanes * block;
  const long count = ceil_div(rows, kLanes) * blocks;
  const float *scales = band + byte_codes_floats(layout), *offsets = scales + blocks * kBandRows;
  Floats totals[kLanes] = {};
  Ints dots[kRing][kLanes];
  NextBand ahead = upcoming;
  for (long i = 0, started = 0, b = 0; i < count + kLag; ++i) {
    if (i < count) {
      const char *own = x + i * x_bytes + sizeof(AmxFactors), *codes = (const char*)band + started * block * kBandRows;
      i % 2 ? start_dots<1>(own, block, codes) : start_dots<0>(own, block, codes);
      if (++started == blocks) started = 0;
    }
    if (i > 0 && i <= count) i % 2 ? store_dots<0>(dots[(i - 1) % kRing]) : store_dots<1>(dots[(i - 1) % kRing]);
    prefetch_step(ahead);
    if (i < kLag) continue;
    const AmxFactors* factors = (const AmxFactors*)(x + (i - kLag) * x_bytes);
    WARPNET_UNROLL
    for (int r = 0; r < kLanes; ++r) {
      const Floats own = __builtin_convertvector(dots[(i - kLag) % kRing][r], Floats),
                   x_scale = splat(factors->scales[r]);
      if (kRowScales) {
        totals[r] = multiply_add(own, x_scale, totals[r]);
      } else {
        totals[r] = multiply_add(own * x_scale, read<Floats>(scales + b * kBandRows), totals[r]);
        totals[r] = multiply_add(read<Floats>(offsets + b * kBandRows), splat(factors->sums[r]), totals[r]);
      }
    }
    if (++b < blocks) continue;
    WARPNET_UNROLL
    for (int r = 0; r < kLanes; ++r, out += kBandRows) {
      write(out, kRowScales ? multiply_add(totals[r], read<Floats>(scales), read<Floats>(offsets) * factors->sums[r])
                            : totals[r]);
      totals[r] = Floats{};
    }
    b = 0;
  }
  upcoming = ahead;
}

// The sums of an unpacked band with `rows` rounded rows, as `[rows][kBandRows]`. `out` needs rows up to a multiple
// of 16.
void byte_row_sums(const Matrix&, const IntegerLayout& layout, const float* band, const float* x, long rows,
                   NextBand& upcoming, float* out) {
  asm volatile("" : : : "memory");  // the compiler does not know that AMX reads the band and the rows
  (layout.row_scales ? amx_sums<true> : amx_sums<false>)(layout, band, (const char*)x, rows, upcoming, out);
  asm volatile("" : : : "memory");
}
#else
constexpr bool kAmx = false;
struct AmxShapes {
  explicit AmxShapes(const IntegerLayout&) {}
};
#endif

}  // namespace
}  // namespace warpnet::cpu
