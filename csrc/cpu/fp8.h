// 8-bit floats, e4m3, in weights and in the cache. warpnet/formats/fp8.py describes the layout of a matrix.
#pragma once

#include "cpu/banded.h"

namespace warpnet::cpu {
namespace {

constexpr long kFp8TileColumns = 128, kFp8TileBytes = kBandRows * kFp8TileColumns;
constexpr float kFp8Factor = 256, kLargestFp8 = 448;

// Under its sign and a zero, a code's other bits make a float16 that is its value over `kFp8Factor`.
WARPNET_INLINE Halves fp8_as_float16(const char* codes) { return sign_extend(codes) << 7 & 0xBFFF; }

WARPNET_INLINE Floats widen_fp8(const char* codes) {
  const Floats values = from_float16(fp8_as_float16(codes)) * kFp8Factor;
  return (Floats)((Words)values & 0x7FFFFFFF) > kLargestFp8 ? splat(__builtin_nanf("")) : values;
}

// The nearest codes, or the even one of two. Larger values become the largest.
WARPNET_INLINE Words nearest_fp8(Floats x) {
  Floats size = (Floats)((Words)x & 0x7FFFFFFF);
  size = size > kLargestFp8 ? splat(kLargestFp8) : size;
  const Words bits = (Words)size, normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const Words codes = size < 0x1p-6f ? nearest_integers(size, splat(512)) : normal;
  return (x == x ? codes : Words{} + 0x7F) | ((Words)x >> 24 & 0x80);
}

void copy_from_fp8(const char* codes, float* to, long count) {
  long i = 0;
  for (; i + kLanes <= count; i += kLanes) write(to + i, widen_fp8(codes + i));
  if (i == count) return;
  char padded[kLanes] = {};
  std::memcpy(padded, codes + i, count - i);
  store(floats(to), i, count - i, widen_fp8(padded));
}

void copy_to_fp8(const float* values, char* to, long count) {
  for (long i = 0; i < count; i += kLanes) {
    const Words codes = nearest_fp8(load(floats(values), i, count - i));
    for (long lane = 0; lane < least(kLanes, count - i); ++lane) to[i + lane] = codes[lane];
  }
}

WARPNET_INLINE const char* fp8_scales(const Matrix& matrix, const char* band) {
  return band + ceil_div(matrix.columns, kFp8TileColumns) * kFp8TileBytes;
}

void decode_fp8_row(const Matrix& matrix, long row, float* out) {
  const long columns = matrix.columns, group = matrix.grouping.group, within = row % kBandRows;
  const char* band = band_of(matrix, row / kBandRows);
  for (unsigned long column = 0; column < (unsigned long)columns; column += kLanes) {
    const long byte = column / kFp8TileColumns * kFp8TileBytes + within * kFp8TileColumns + column % kFp8TileColumns;
    write(out + column, from_float16(fp8_as_float16(band + byte)) * kFp8Factor);
  }
  const char* scale = fp8_scales(matrix, band) + 4 * within;
  for (long first = 0; first < columns; first += group, scale += 4 * kBandRows) {
    for (long i = first, stop = least(first + group, columns); i < stop; i += kLanes) {
      store(floats(out), i, stop - i, load(floats(out), i, stop - i) * read<float>(scale));
    }
  }
}

// Whether `fp8_sums` serves: no tile has two scales for a row.
bool has_fp8_tile_scales(const Matrix& matrix) {
  const long group = matrix.grouping.group;
  return matrix.format == Format::kFp8 && (group % kFp8TileColumns == 0 || group >= matrix.columns);
}

// The products of a band's 16 rows with `x`, which has zeros up to a whole vector. The codes never leave the registers.
void fp8_sums(const Matrix& matrix, long band, const float* x, float* out) {
  constexpr int kRows = 4;
  const char* codes = band_of(matrix, band);
  const char* scales = fp8_scales(matrix, codes);
  Floats totals[kBandRows] = {};
  for (long first = 0; first < matrix.columns; first += kFp8TileColumns) {
    const long width = least(kFp8TileColumns, matrix.columns - first);
    const char* own_scales = scales + first / matrix.grouping.group * 4 * kBandRows;
    for (int row = 0; row < kBandRows; row += kRows, codes += kRows * kFp8TileColumns) {
      Floats sums[kRows] = {};
      WARPNET_UNROLL
      for (int line = 0; line < kRows * kFp8TileColumns; line += 64) prefetch(codes + line + kPrefetchBytes);
      for (long k = 0; k < width; k += kLanes) {
        WARPNET_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Floats values = from_float16(fp8_as_float16(codes + r * kFp8TileColumns + k));
          sums[r] = multiply_add(values, read<Floats>(x + first + k), sums[r]);
        }
      }
      WARPNET_UNROLL
      for (int r = 0; r < kRows; ++r) {
        totals[row + r] = multiply_add(sums[r], (Floats)splat_word(own_scales + 4 * (row + r)), totals[row + r]);
      }
    }
  }
  for (int row = 0; row < kBandRows; row += kLanes) write(out + row, sum_each(totals + row) * kFp8Factor);
}

}  // namespace
}  // namespace warpnet::cpu
