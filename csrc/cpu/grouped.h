// Reads the matrices of other programs' formats. warpnet/formats/grouped.py describes their layout.
// Each lane is one of a band's 16 rows, so no sum crosses a vector.
#pragma once

#include "cpu/banded.h"

namespace warpnet::cpu {
namespace {

constexpr long kSliceColumns = 32, kSliceQuads = 8;

// Calls `body` with the bits of a grouped matrix's codes, as the type of its argument.
template <int kCount>
struct Bits {
  static constexpr int kValue = kCount;
};

template <class Body>
WARPNET_INLINE void with_bits(const Matrix& matrix, const Body& body) {
  if (matrix.bits == 4) return body(Bits<4>{});
  if (matrix.bits == 5) return body(Bits<5>{});
  if (matrix.bits == 6) return body(Bits<6>{});
  body(Bits<8>{});
}

// One of a slice's quads, of a vector of rows or of a single one. `slice` points at the first such row's word.
template <int kBits, class Quads>
WARPNET_INLINE Quads slice_quads(const char* slice, int quad) {
  if constexpr (kBits == 8) return read<Quads>(slice + 64 * quad);
  Quads quads = read<Quads>(slice + 64 * (quad % 4)) >> quad / 4 * 4 & 0x0F0F0F0F;
  if constexpr (kBits == 5 || kBits == 6) {
    constexpr int kWidth = kBits - 4;
    const Quads high = read<Quads>(slice + 64 * (4 + quad % kWidth));
    const int shift = quad / kWidth * kWidth - 4;
    quads |= (shift < 0 ? high << -shift : high >> shift) & ((1 << kWidth) - 1) * 0x10101010;
  }
  return quads;
}

// A group's scales and offsets, for a vector of rows from `lane` on.
struct Factors {
  Floats scales, offsets;
};

WARPNET_INLINE Factors group_factors(const Grouping& form, const char* band, long block, long group, long lane) {
  const long place = (block * kBandRows + lane) * bytes_of(form.floats);
  const auto steps = [&](long field) {
    return __builtin_convertvector((widen_bytes(band + field + group * kBandRows + lane) ^ 128) - 128, Floats);
  };
  Factors factors{widen(band + place, form.floats), {}};
  if (form.scale_steps) factors.scales *= steps(form.scale_steps);
  if (form.offsets) factors.offsets = widen(band + form.offsets + place, form.floats);
  if (form.offset_steps) factors.offsets *= steps(form.offset_steps);
  return factors;
}

void decode_grouped_row(const Matrix& matrix, long row, float* out) {
  const Grouping form = matrix.grouping;
  const long columns = matrix.columns, within = row % kBandRows, lane = within % kLanes;
  const char* band = band_of(matrix, row / kBandRows);

  // One byte for each code, in the last quarter of `out`. The values never overtake the codes that are still unread.
  char* codes = (char*)out + 3 * columns;
  with_bits(matrix, [&](auto bits) {
    const char* slice = band + form.codes + 4 * within;
    for (long column = 0; column < columns; column += kSliceColumns, slice += 64 * bits.kValue) {
      WARPNET_UNROLL
      for (int quad = 0; quad < kSliceQuads; ++quad) {
        write(codes + column + 4 * quad, slice_quads<decltype(bits)::kValue, uint32_t>(slice, quad));
      }
    }
  });

  const int32_t low = form.low;
  for (long block = 0, group = 0, column = 0; column < columns; ++block) {
    for (const long block_end = column + form.block; column < block_end; ++group) {
      const Factors factors = group_factors(form, band, block, group, within - lane);
      const float scale = factors.scales[lane], offset = factors.offsets[lane];
      for (const long group_end = column + form.group; column < group_end; column += kLanes) {
        const Floats values = __builtin_convertvector(widen_bytes(codes + column) + low, Floats);
        write(out + column, in_register(values * scale) + offset);  // not fused, so rounded as the format defines
      }
    }
  }
  round_all(out, columns, matrix.type);
}

// For each `step` columns of a band: 16 scales, and the 16 offsets that go with the operands of `add_dots`.
void decode_factors(const Matrix& matrix, const char* band, long step, float* scales, float* offsets) {
  const Grouping form = matrix.grouping;
  const long columns = matrix.columns;
  const Floats low = splat(form.low + code_bias(matrix.bits));
  for (long byte = 0; byte < form.codes; byte += 64) prefetch(band + matrix.band_bytes + byte);
  for (long block = 0, group = 0, column = 0; column < columns; ++block) {
    for (const long block_end = column + form.block; column < block_end; ++group) {
      for (const long group_end = column + form.group; column < group_end; column += step) {
        WARPNET_UNROLL
        for (int lane = 0; lane < kBandRows; lane += kLanes, scales += kLanes, offsets += kLanes) {
          const Factors factors = group_factors(form, band, block, group, lane);
          write(scales, factors.scales);
          write(offsets, multiply_add(factors.scales, low, factors.offsets));
        }
      }
    }
  }
}

// A slice's columns of a rounded vector. It has a block for each half if groups have 16 columns, and otherwise one.
struct RoundedSlice {
  uint32_t words[kSliceQuads][2];
  BlockFactors factors[2];
};

long slice_blocks(const Matrix& matrix) { return matrix.grouping.group < kSliceColumns ? 2 : 1; }

void round_slices(const Matrix& matrix, const float* x, RoundedSlice* out) {
  const long blocks = slice_blocks(matrix), size = kSliceColumns / blocks;
  for (long slice = matrix.columns / kSliceColumns; slice > 0; --slice, ++out) {
    for (long block = 0; block < blocks; ++block, x += size) {
      out->factors[block] = round_block(x, size, kInOrder, (char*)out->words + 2 * block * size);
    }
  }
}

// The products of a band's 16 rows with a rounded vector. The codes never leave the registers.
template <int kBits, int kBlocks>
void grouped_sums(const char* slice, long slices, const float* scales, const float* offsets, const RoundedSlice* x,
                  float* out) {
  Floats totals[kBandRows / kLanes] = {}, shifts[kBandRows / kLanes] = {};
  for (; slices > 0; --slices, slice += 64 * kBits, ++x) {
    WARPNET_UNROLL
    for (int line = 0; line < kBits; ++line) prefetch(slice + 64 * line + kPrefetchBytes);
    WARPNET_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      WARPNET_UNROLL
      for (int part = 0; part < kBandRows / kLanes; ++part, scales += kLanes, offsets += kLanes) {
        WideDots dots;
        WARPNET_UNROLL
        for (int i = 0; i < kSliceQuads / kBlocks; ++i) {
          const int quad = block * kSliceQuads / kBlocks + i;
          dots.add<kBits>(slice_quads<kBits, Words>(slice + part * sizeof(Words), quad), splat_word(x->words[quad]),
                          splat_word(x->words[quad] + 1));
        }
        totals[part] = multiply_add(dots.total(), read<Floats>(scales) * x->factors[block].scale, totals[part]);
        shifts[part] = multiply_add(read<Floats>(offsets), splat(x->factors[block].sum), shifts[part]);
      }
    }
  }
  WARPNET_UNROLL
  for (int part = 0; part < kBandRows / kLanes; ++part) write(out + part * kLanes, totals[part] + shifts[part]);
}

}  // namespace
}  // namespace warpnet::cpu
