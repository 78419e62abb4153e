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

WARPNET_INLINE Factors block_factors(const Grouping& form, const char* band, long block, long lane) {
  const long place = (block * kBandRows + lane) * bytes_of(form.floats);
  return {widen(band + place, form.floats), form.offsets ? widen(band + form.offsets + place, form.floats) : Floats{}};
}

WARPNET_INLINE Factors with_steps(Factors factors, const Grouping& form, const char* band, long group, long lane) {
  const auto steps = [&](long field) {
    return __builtin_convertvector(widen_signed_bytes(band + field + group * kBandRows + lane), Floats);
  };
  if (form.scale_steps) factors.scales *= steps(form.scale_steps);
  if (form.offset_steps) factors.offsets *= steps(form.offset_steps);
  return factors;
}

WARPNET_INLINE Factors group_factors(const Grouping& form, const char* band, long block, long group, long lane) {
  return with_steps(block_factors(form, band, block, lane), form, band, group, lane);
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

template <bool kNarrow>
void round_slices(const Matrix& matrix, const float* x, RoundedSlice* out) {
  const long blocks = slice_blocks(matrix), size = kSliceColumns / blocks;
  for (long slice = matrix.columns / kSliceColumns; slice > 0; --slice, ++out) {
    for (long block = 0; block < blocks; ++block, x += size) {
      out->factors[block] = round_block(x, size, kInOrder, kNarrow, (char*)out->words + 2 * block * size);
    }
  }
}

// The dot products of one of a slice's `kBlocks`, for a vector of rows.
template <int kBits, int kBlocks, class Dots>
WARPNET_INLINE Floats slice_dots(const char* slice, int block, const RoundedSlice& x) {
  Dots dots;
  WARPNET_UNROLL
  for (int i = 0; i < kSliceQuads / kBlocks; ++i) {
    const int quad = block * kSliceQuads / kBlocks + i;
    dots.template add<kBits>(slice_quads<kBits, Words>(slice, quad), x.words[quad][0], x.words[quad][1]);
  }
  return dots.total();
}

// Prefetches each stream's bytes in order, fields and codes alike, at the pace at which its slices are used.
class BandsAhead {
 public:
  BandsAhead(const Matrix& matrix, const Streams& streams)
      : step_(ceil_div(matrix.band_bytes, matrix.columns / kSliceColumns)),
        ahead_(matrix.grouping.codes + kStreamPrefetchBytes) {
    for (int s = 0; s < kStreams; ++s) bands[s] = band_of(matrix, streams.rows[s] / kBandRows);
  }

  // Called for each stream of each slice. Memory is quickest when one request after another goes to another stream.
  template <int kBits>
  WARPNET_INLINE void advance(int stream) {
    WARPNET_UNROLL
    for (int i = stream * (kBits + 1); i < (stream + 1) * (kBits + 1); ++i) {
      prefetch(bands[i % kStreams] + ahead_ + 64 * (i / kStreams));
    }
    if (stream == kStreams - 1) ahead_ += step_;
  }

  const char* bands[kStreams];

 private:
  long step_, ahead_;
};

// Whether a slice's only field is a float16 scale, as in Q4_0, Q5_0 and Q8_0.
bool has_scales_alone(const Grouping& form) {
  const bool others = form.scale_steps || form.offsets || form.offset_steps;
  return !others && form.block == kSliceColumns && form.group == kSliceColumns && form.floats == Type::kFloat16;
}

// As `grouped_sums`, in fewer instructions, for a format that `has_scales_alone`.
template <int kBits, class Dots>
void scaled_sums(const Matrix& matrix, const Streams& streams, const RoundedSlice* x, long vector) {
  constexpr int kParts = kBandRows / kLanes;
  const long end = matrix.grouping.codes;
  const float low = matrix.grouping.low + code_bias(kBits);
  BandsAhead ahead(matrix, streams);
  Floats totals[kStreams][kParts] = {};
  for (long scales = 0, start = end; scales < end; scales += 2 * kBandRows, start += 64 * kBits, ++x) {
    const Floats x_scale = splat(x->factors->scale), shift = splat(low * x->factors->sum);
    WARPNET_UNROLL
    for (int s = 0; s < kStreams; ++s) {
      ahead.advance<kBits>(s);
      const char* band = ahead.bands[s];
      WARPNET_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const Floats dots = slice_dots<kBits, 1, Dots>(band + start + part * sizeof(Words), 0, *x);
        const Floats scale = widen(band + scales + part * sizeof(Halves), Type::kFloat16);
        totals[s][part] = multiply_add(multiply_add(dots, x_scale, shift), scale, totals[s][part]);
      }
    }
  }
  for (int s = 0; s < kStreams; ++s) std::memcpy(streams.sums[s] + vector * kBandRows, totals[s], sizeof totals[s]);
}

// The products of each stream's 16 rows with a rounded vector. The codes never leave the registers.
template <int kBits, int kBlocks, class Dots>
void grouped_sums(const Matrix& matrix, const Streams& streams, const RoundedSlice* x, long vector) {
  constexpr int kParts = kBandRows / kLanes;
  const Grouping form = matrix.grouping;
  const long slices = matrix.columns / kSliceColumns, block_slices = form.block / kSliceColumns;
  const long group_slices = ceil_div(form.group, kSliceColumns);
  BandsAhead ahead(matrix, streams);
  long start = form.codes;
  const Floats low = splat(form.low + code_bias(kBits));
  Floats totals[kStreams][kParts] = {}, shifts[kStreams][kParts] = {};
  Factors of_block[kStreams][kParts] = {};
  for (long done = 0, block = 0, group = 0, left = group_slices; done < slices; done += block_slices, ++block) {
    for (long i = 0; i < block_slices; ++i, start += 64 * kBits, ++x) {
      WARPNET_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        const char *band = ahead.bands[s], *slice = band + start;
        ahead.advance<kBits>(s);
        WARPNET_UNROLL
        for (int part = 0; part < kParts; ++part) {
          if (i == 0) of_block[s][part] = block_factors(form, band, block, part * kLanes);
          WARPNET_UNROLL
          for (int half = 0; half < kBlocks; ++half) {
            const Floats dots = slice_dots<kBits, kBlocks, Dots>(slice + part * sizeof(Words), half, *x);
            const Factors own = with_steps(of_block[s][part], form, band, group + half, part * kLanes);
            totals[s][part] = multiply_add(dots, own.scales * x->factors[half].scale, totals[s][part]);
            const Floats offsets = multiply_add(own.scales, low, own.offsets);
            shifts[s][part] = multiply_add(offsets, splat(x->factors[half].sum), shifts[s][part]);
          }
        }
      }
      if (--left == 0) left = group_slices, group += kBlocks;
    }
  }
  for (int s = 0; s < kStreams; ++s) {
    float* out = streams.sums[s] + vector * kBandRows;
    WARPNET_UNROLL
    for (int part = 0; part < kParts; ++part) write(out + part * kLanes, totals[s][part] + shifts[s][part]);
  }
}

using GroupedKernel = void (*)(const Matrix&, const Streams&, const RoundedSlice*, long);

template <int kBits, class Dots>
GroupedKernel grouped_kernel(const Matrix& matrix) {
  return slice_blocks(matrix) == 2 ? grouped_sums<kBits, 2, Dots> : grouped_sums<kBits, 1, Dots>;
}

// The kernel for a matrix's products with a rounded vector.
template <int kBits>
GroupedKernel grouped_kernel(const Matrix& matrix) {
  if constexpr (kChains && kBits == 8) {
    if (has_scales_alone(matrix.grouping)) return scaled_sums<kBits, WideDots>;
  } else if constexpr (kChains) {
    if (has_narrow_vectors(matrix)) {
      return has_scales_alone(matrix.grouping) ? scaled_sums<kBits, NarrowDots>
                                               : grouped_kernel<kBits, NarrowDots>(matrix);
    }
  }
  return grouped_kernel<kBits, WideDots>(matrix);
}

}  // namespace
}  // namespace warpnet::cpu
