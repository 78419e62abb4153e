// Unpacks a band of quantised weights for the products of AVX2 and AMX, in which each lane is one of its rows.
#pragma once

#include "cpu/integer_products.h"

namespace warpnet::cpu {
namespace {

// What is yet to be prefetched of it. That is done two lines at a time, since the processor drops most of a burst.
struct NextBand {
  const char *next, *end;
};

WARPNET_INLINE void prefetch_step(NextBand& upcoming) {
  if (upcoming.next >= upcoming.end) return;
  prefetch(upcoming.next);
  prefetch(upcoming.next + 64);
  upcoming.next += 128;
}

// Rewrites a tile of a banded matrix so that line q has quad q of every row.
#if defined(__AVX512F__)
template <int kBits, class Decode>
WARPNET_INLINE void transpose_tile(const char* codes, char* to, const Decode& decode) {
  // A line has eight quads of two rows. With each quad's two words side by side, eight lines are a square of pairs.
  using Pairs = int64_t __attribute__((vector_size(sizeof(Words))));
  const Pairs low = {0, 8, 1, 9, 2, 10, 3, 11}, high = low + 4;
  const Ints side_by_side = {0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15};
  WARPNET_UNROLL
  for (int half = 0; half < 2; ++half) {
    Pairs lines[4][8];
    WARPNET_UNROLL
    for (int g = 0; g < 8; ++g) {
      const Words quads = decode(tile_quads<kBits>(codes, half, g, 0));
      lines[0][g] = (Pairs)(kBits == 8 ? __builtin_shuffle(quads, side_by_side) : quads);
    }
    WARPNET_UNROLL
    for (int round = 0; round < 3; ++round) {
      WARPNET_UNROLL
      for (int i = 0; i < 8; ++i) {
        lines[round + 1][i] = __builtin_shuffle(lines[round][i / 2], lines[round][i / 2 + 4], i % 2 ? high : low);
      }
    }
    WARPNET_UNROLL
    for (int i = 0; i < 8; ++i)
      write(to + 64 * quad_at(kBits, half, kBits == 8 ? i / 2 * 4 + i % 2 : 2 * i), lines[3][i]);
  }
}
#elif defined(__AVX2__)
template <int kBits, class Decode>
WARPNET_INLINE void transpose_tile(const char* codes, char* to, const Decode& decode) {
  constexpr int kFirstQuad = kBits == 8 ? 0x88 : 0x44, kSecondQuad = kBits == 8 ? 0xDD : 0xEE;  // of two rows
  WARPNET_UNROLL
  for (int piece = 0; piece < 8; ++piece) {
    const int half = piece % 2, lane = piece / 2 % 2 * kLanes, g = piece / 4 * 4;
    Floats lines[4];
    WARPNET_UNROLL
    for (int i = 0; i < 4; ++i) lines[i] = (Floats)decode(tile_quads<kBits>(codes, half, g + i, lane));
    const auto write_quad = [&](int at, Floats first, Floats second) {
      write(to + 64 * quad_at(kBits, half, at) + 8 * g, _mm256_permute2f128_ps(first, second, 0x20));
      write(to + 64 * quad_at(kBits, half, at + 4) + 8 * g, _mm256_permute2f128_ps(first, second, 0x31));
    };
    write_quad(lane, _mm256_shuffle_ps(lines[0], lines[1], kFirstQuad),
               _mm256_shuffle_ps(lines[2], lines[3], kFirstQuad));
    write_quad(lane + 8 / kBits, _mm256_shuffle_ps(lines[0], lines[1], kSecondQuad),
               _mm256_shuffle_ps(lines[2], lines[3], kSecondQuad));
  }
}
#else
template <int kBits, class Decode>
void transpose_tile(const char*, char*, const Decode&) {
  __builtin_trap();
}
#endif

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
      constexpr int kBits = decltype(bits)::kValue, kParts = kBandRows / kLanes;
      const char* from = bytes + weight.grouping.codes;
      for (long slices = weight.columns / kSliceColumns; slices > 0; --slices, from += 64 * kBits) {
        WARPNET_UNROLL
        for (int i = 0; i < kParts * kSliceQuads; ++i, to += sizeof(Words)) {
          write(to, slice_quads<kBits, Words>(from + i % kParts * sizeof(Words), i / kParts));
        }
      }
    });
  }
  for_each_tile(weight, bytes, [&](auto bits, long tile, const char* codes, const auto& decode) {
    transpose_tile<decltype(bits)::kValue>(codes, to + tile * kTileColumns * kBandRows, decode);
  });
}

}  // namespace
}  // namespace warpnet::cpu
