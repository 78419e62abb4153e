// Reads MXFP4 matrices. warpnet/formats/mxfp4.py describes their layout, whose codes lie as int4's do.
//
// Twice a code's value is an integer from -12 to 12. With `kMxfp4Centre` added, it suits the dot products of integers.
#pragma once

#include "cpu/banded.h"

namespace warpnet::cpu {
namespace {

constexpr long kMxfp4Block = 32, kMxfp4HeaderBytes = 32, kMxfp4TileBytes = kMxfp4HeaderBytes + 512;
constexpr int kMxfp4Centre = 12;

// From a code in each byte to twice its value, plus the centre.
WARPNET_INLINE Words mxfp4_integers(Words codes) {
  static constexpr uint8_t kTable[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  return look_up_bytes(kTable, codes);
}

// The powers of two whose exponents are in the low byte of each word.
WARPNET_INLINE Floats mxfp4_scales(Words bytes) {
  bytes &= 255;
  return (Floats)(bytes << 23 | ((bytes == 0) | (bytes == 255) ? Words{} + 0x400000 : Words{}));
}

WARPNET_INLINE int mxfp4_scale_byte(int row, int j) { return row / 2 * 4 + 2 * j + row % 2; }

void decode_mxfp4_row(const Matrix& matrix, long row, float* out) {
  const char* tile = band_of(matrix, row / kBandRows);
  const int within = row % kBandRows;
  for (long first = 0; first < matrix.columns; first += kTileColumns, tile += kMxfp4TileBytes) {
    WARPNET_UNROLL
    for (int column = 0; column < kTileColumns; column += kLanes) {
      const Words exponent = uint8_t(tile[mxfp4_scale_byte(within, column / kMxfp4Block)]) + Words{};
      const Words integers = mxfp4_integers((Words)codes_of<4>(tile + kMxfp4HeaderBytes, within, column)) & 255;
      const Floats values = __builtin_convertvector((Ints)integers - kMxfp4Centre, Floats) * 0.5f;
      write(out + first + column, values * rounded(mxfp4_scales(exponent), matrix.type));
    }
  }
  round_all(out, round_up(matrix.columns, kLanes), matrix.type);
}

// The products of a band's 16 rows with a vector that is spread for int4. The codes never leave the registers.
void mxfp4_sums(const Matrix& matrix, long band, const SpreadTile* x, float* out) {
  const char* tile = band_of(matrix, band);
  Floats totals[kBandRows / 2] = {};
  for (long left = ceil_div(matrix.columns, kTileColumns); left > 0; --left, ++x, tile += kMxfp4TileBytes) {
    const auto tile_dots = [&](const auto& quads_at) {
      WideDots dots;
      WARPNET_UNROLL
      for (int lane = 0; lane < kLineWords; lane += kLanes) {
        WARPNET_UNROLL
        for (int half = 0; half < 2; ++half) {
          dots.add<4>(quads_at(half, lane), read<Words>(x->words[half][0] + lane),
                      read<Words>(x->words[half][1] + lane));
        }
      }
      return dots.total();
    };
    const Floats centre = tile_dots([](int, int) { return Words{} + kMxfp4Centre * 0x01010101; });
    prefetch(tile + 512 + kPrefetchBytes);
    WARPNET_UNROLL
    for (int g = 0; g < kBandRows / 2; ++g) {
      prefetch(tile + 64 * g + kPrefetchBytes);
      const Floats dots = tile_dots(
          [&](int half, int lane) { return mxfp4_integers(tile_quads<4>(tile + kMxfp4HeaderBytes, half, g, lane)); });
      const Floats scales = mxfp4_scales(splat_word(tile + 4 * g) >> (Words)(lane_numbers() % 4 * 8));
      totals[g] = multiply_add((dots - centre) * x->factors.scale, scales, totals[g]);
    }
  }
  WARPNET_UNROLL
  for (int g = 0; g < kBandRows / 2; ++g) {
    const FourFloats four = fold(totals[g]) * 0.5f;
    out[2 * g] = four[0] + four[2];
    out[2 * g + 1] = four[1] + four[3];
  }
}

}  // namespace
}  // namespace warpnet::cpu
