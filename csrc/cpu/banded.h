// Reads int8 and int4 matrices. warpnet/formats/banded.py describes their layout, and names g, r, j and t.
#pragma once

#include "cpu/simd.h"

namespace warpnet::cpu {
namespace {

constexpr long kBandRows = 16, kTileColumns = 64, kHeaderBytes = 64;
constexpr long kLineWords = 16;  // a line of 64 bytes holds codes of the two rows of one value of g

constexpr long tile_bytes(long bits) { return bits == 8 ? 1024 : kHeaderBytes + 512; }

const char* band_of(const Matrix& matrix, long band) {
  const long tiles = ceil_div(matrix.columns, kTileColumns);
  return matrix.data.bytes + band * (tiles * tile_bytes(matrix.bits) + (matrix.bits == 8 ? kHeaderBytes : 0));
}

// A header has one word for each row.
WARPNET_INLINE Floats scales_of(Words header) { return (Floats)(header << 16); }
WARPNET_INLINE Floats offsets_of(Words header) { return (Floats)(header & 0xFFFF0000); }

// The codes of `kLanes` columns of a row from `column` on, which is a multiple of `kLanes` within the tile.
template <int kBits>
WARPNET_INLINE Ints codes_of(const char* tile, int row, int column) {
  const Ints lanes = lane_numbers(), c = (lanes + column) & 7;
  const int g = row / 2, r = row % 2, j = column / 32, t = column / 8 % 4;
  const auto word = [](const char* at) { return read<int32_t>(at) + Ints{}; };
  if constexpr (kBits == 4) {
    const char* run = tile + kHeaderBytes + 64 * g + 16 * t + 8 * j + 4 * r;
    const Ints words = kLanes > 8 ? (lanes < 8 ? word(run) : word(run + 16)) : word(run);
    return words >> ((c >> 1) * 4 + (c & 1) * 16) & 15;
  } else {
    const char* run = tile + 512 * j + 64 * g + 16 * t + 8 * r;
    Ints words = c < 4 ? word(run) : word(run + 4);
    if (kLanes > 8) words = lanes < 8 ? words : (c < 4 ? word(run + 16) : word(run + 20));
    return words >> (c & 3) * 8 & 255;
  }
}

template <int kBits>
void decode_banded_row(const Matrix& matrix, long row, float* out) {
  const char* band = band_of(matrix, row / kBandRows);
  const char* tile = band + (kBits == 8 ? kHeaderBytes : 0);
  const Type type = matrix.type;
  const int within = row % kBandRows;
  for (long first = 0; first < matrix.columns; first += kTileColumns, tile += tile_bytes(kBits)) {
    const Words header = read<uint32_t>((kBits == 8 ? band : tile) + 4 * within) + Words{};
    const Floats scale = rounded(scales_of(header), type), offset = rounded(offsets_of(header), type);
    WARPNET_UNROLL
    for (int column = 0; column < kTileColumns; column += kLanes) {
      const Floats codes = __builtin_convertvector(codes_of<kBits>(tile, within, column) - (1 << (kBits - 1)), Floats);
      write(out + first + column, multiply_add(codes, scale, offset));
    }
  }
  round_all(out, round_up(matrix.columns, kLanes), type);
}

// A vector is *spread* for `band_sums`. For each tile it then has 8 lines, whose elements lie in the lanes where
// their codes will be found, and a line that starts with the tile's sum.
constexpr long kSpreadLines = 8, kSpreadFloats = (kSpreadLines + 1) * kLineWords;

// A code is multiplied where it lies in its half of a word, so its element is divided by that power of two.
template <int kBits>
void spread(const float* x, long tiles, float* out) {
  for (long tile = 0; tile < tiles; ++tile, x += kTileColumns, out += kSpreadFloats) {
    WARPNET_UNROLL
    for (int line = 0; line < kSpreadLines; ++line) {
      const float factor = 1.0f / (1 << line * kBits % 16);
      WARPNET_UNROLL
      for (int lane = 0; lane < kLineWords; ++lane) {
        const int column = kBits == 8 ? line / 4 * 32 + lane / 4 * 8 + lane % 2 * 4 + line % 4
                                      : lane / 2 % 2 * 32 + lane / 4 * 8 + line % 4 * 2 + line / 4;
        out[line * kLineWords + lane] = x[column] * factor;
      }
    }
    Floats total{};
    for (int column = 0; column < kTileColumns; column += kLanes) total += read<Floats>(x + column);
    out[kSpreadLines * kLineWords] = sum(total);
  }
}

constexpr int kLinesAtOnce = 4;  // whose sums do not wait for one another

// Adds the products of some lines of codes with a spread vector to each line's total. Under the exponent of 2^23 a
// code's bits read as 2^23 plus the code, so one exact subtraction both converts and centres it.
template <int kBits>
WARPNET_INLINE void add_lines(const char* codes, const float* x, Floats* totals) {
  constexpr long kAhead = 4096;
  WARPNET_UNROLL
  for (int lane = 0; lane < kLineWords; lane += kLanes) {
    Words words[kLinesAtOnce];
    WARPNET_UNROLL
    for (int line = 0; line < kLinesAtOnce; ++line) {
      if (lane == 0) __builtin_prefetch(codes + 64 * line + kAhead);
      words[line] = in_register(read<Words>(codes + 64 * line + 4 * lane));
    }
    WARPNET_UNROLL
    for (int code = 0; code < 32 / kBits; ++code) {
      const int shift = code * kBits % 16;
      const Floats elements = read<Floats>(x + code * kLineWords + lane);
      WARPNET_UNROLL
      for (int line = 0; line < kLinesAtOnce; ++line) {
        if (code * kBits == 16) words[line] >>= 16;
        const Floats biased = (Floats)((words[line] & (((1u << kBits) - 1) << shift)) | 0x4B000000);
        const Floats centred = biased - (0x1p23f + (1 << (kBits - 1 + shift)));
        totals[line] = in_register(multiply_add(centred, elements, totals[line]));
      }
    }
  }
}

// The products of a band's 16 rows of float32 values with a spread vector. The codes never leave the registers.
template <int kBits>
void band_sums(const Matrix& matrix, long band, const float* x, float* out) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Words))));
  const char* header = band_of(matrix, band);
  const char* codes = header + kHeaderBytes;
  Floats totals[kBandRows / 2] = {}, offsets[kBandRows / kLanes] = {};
  for (long tile = ceil_div(matrix.columns, kTileColumns); tile > 0; --tile) {
    if (kBits == 4) header = codes - kHeaderBytes;
    WARPNET_UNROLL
    for (int g = 0; g < kBandRows / 2; g += kLinesAtOnce) {
      if constexpr (kBits == 8) {
        add_lines<8>(codes + 64 * g, x, totals + g);
        add_lines<8>(codes + 64 * g + 512, x + 4 * kLineWords, totals + g);
      } else {
        Floats unscaled[kLinesAtOnce] = {};
        add_lines<4>(codes + 64 * g, x, unscaled);
        WARPNET_UNROLL
        for (int line = 0; line < kLinesAtOnce; ++line) {
          const Floats scales = scales_of((Words)(read<uint64_t>(header + 8 * (g + line)) + Pairs{}));
          totals[g + line] = multiply_add(unscaled[line], scales, totals[g + line]);
        }
      }
    }
    WARPNET_UNROLL
    for (int part = 0; part < kBandRows / kLanes; ++part) {
      const Floats offset = offsets_of(read<Words>(header + part * sizeof(Words)));
      offsets[part] = multiply_add(offset, splat(x[kSpreadLines * kLineWords]), offsets[part]);
    }
    codes += tile_bytes(kBits);
    x += kSpreadFloats;
  }
  WARPNET_UNROLL
  for (int g = 0; g < kBandRows / 2; ++g) {
    const FourFloats four = fold(totals[g]);
    out[2 * g] = four[0] + four[kBits == 8 ? 1 : 2];
    out[2 * g + 1] = four[kBits == 8 ? 2 : 1] + four[3];
  }
  WARPNET_UNROLL
  for (int part = 0; part < kBandRows / kLanes; ++part) {
    const Floats scales = kBits == 8 ? scales_of(read<Words>(header + part * sizeof(Words))) : splat(1);
    write(out + part * kLanes, multiply_add(read<Floats>(out + part * kLanes), scales, offsets[part]));
  }
}

}  // namespace
}  // namespace warpnet::cpu
