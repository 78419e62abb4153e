// The products, in integers, of a band of quantised weights with a few rounded vectors or with a rounded panel.
#pragma once

#include "cpu/grouped.h"
#include "cpu/mxfp4.h"
#include "cpu/panel.h"

namespace warpnet::cpu {
namespace {

// Without `sdot`, NEON multiplies floats faster than integers.
constexpr bool kIntegerPanels = kByteDots || kLanes > 4;
constexpr int kPanelBits = kByteDots ? 8 : 16;

long rounded_vector_floats(const Matrix& weight) {
  const long bytes = weight.format == Format::kGrouped ? weight.columns / kSliceColumns * sizeof(RoundedSlice)
                                                       : ceil_div(weight.columns, kTileColumns) * sizeof(SpreadTile);
  return round_up(bytes / sizeof(float), kLineWords);
}

void round_vector(const Matrix& weight, const float* x, float* out) {
  const bool narrow = has_narrow_vectors(weight);
  if (weight.format == Format::kGrouped) {
    return (narrow ? round_slices<kChains> : round_slices<false>)(weight, x, (RoundedSlice*)out);
  }
  const auto spread_tiles = weight.bits == 8 ? spread<8, false> : narrow ? spread<4, kChains> : spread<4, false>;
  spread_tiles(x, ceil_div(weight.columns, kTileColumns), (SpreadTile*)out);
}

// The sums of each stream's band with each of `count` rounded vectors.
void integer_vector_sums(const Matrix& weight, const Streams& streams, const float* x, long x_stride, long count) {
  const bool narrow = has_narrow_vectors(weight);
  for (long vector = 0; vector < count; ++vector, x += x_stride) {
    if (weight.format == Format::kMxfp4) {
      for (int s = 0; s < kStreams; ++s) {
        mxfp4_sums(weight, streams.rows[s] / kBandRows, (const SpreadTile*)x, streams.sums[s] + vector * kBandRows);
      }
    } else if (weight.format == Format::kBanded) {
      const auto sums_of = weight.bits == 8 ? banded_sums<8, WideDots>
                           : narrow         ? banded_sums<4, NarrowDots>
                                            : banded_sums<4, WideDots>;
      sums_of(weight, streams, (const SpreadTile*)x, vector);
    } else {
      with_bits(weight, [&](auto bits) {
        grouped_kernel<decltype(bits)::kValue>(weight)(weight, streams, (const RoundedSlice*)x, vector);
      });
    }
  }
}

constexpr long kTileWords = kTileColumns / 4 * kQuadWords, kUnpackedTileBytes = 64 * kTileWords;

// How a weight's rounded panels and unpacked bands are laid out.
//
// For each of its tokens, a panel has the words of every block, then the blocks' scales, then their sums. A band has
// its operands tile by tile, then 16 scales for every block, then as many offsets.
struct IntegerLayout {
  long block, blocks, block_words;
  bool row_scales;  // there is one scale and offset for a whole row, and so one sum for a token
  const RunOrder* order;
  int pair_stride, row_stride;  // in bytes: between an operand of row r and that of r + 2, and of r + 1 if r is even
  int places[kTileWords];       // in bytes: where each of the first row's operands is in a tile

  explicit IntegerLayout(const Matrix& weight) {
    const long group = weight.grouping.group;
    block = weight.format == Format::kMxfp4 ? kMxfp4Block
            : group % kTileColumns == 0     ? kTileColumns
                                            : least(group, kSliceColumns);
    // Their short chains make the steps coarser. Smaller blocks win that back.
    if (kChains && weight.bits == 8) block = least(block, kSliceColumns);
    blocks = ceil_div(weight.columns, block);
    block_words = block / 4 * kQuadWords;
    row_scales = !group && weight.bits == 8;
    order = group || row_scales ? &kInOrder : &kNibbleOrder;
    pair_stride = group ? 8 : 64;
    row_stride = row_scales ? 8 : 4;
    for (int word = 0; word < kTileWords; ++word) {
      const int quad = word / kQuadWords, j = quad / 8, t = quad / 2 % 4, h = quad % 2;
      const int place = group ? 64 * quad : 16 * t + (row_scales ? 512 * j + 4 * h : 512 * h + 8 * j);
      places[word] = place + word % kQuadWords * 1024;
    }
  }

  long token_floats() const { return blocks * (block_words + 2); }
  long operand_floats() const { return round_up(blocks * block_words, kTileWords) * kBandRows; }
  long band_floats() const { return operand_floats() + 2 * blocks * kBandRows; }
};

// Rounds a vector of tokens, whose rows are `stride` apart, into its lanes of a panel.
void round_tokens(const IntegerLayout& layout, const float* rows, long stride, float* panel, long width) {
  constexpr int kBits = kPanelBits, kEach = 32 / kBits;
  const long block = layout.block, blocks = layout.blocks;
  float *scales = panel + blocks * layout.block_words * width, *sums = scales + blocks * width;
  Floats columns[kTileColumns], whole{};
  for (long b = 0; b < blocks; ++b) {
    for (long i = 0; i < block; i += kLanes) {
      transpose_square(rows + b * block + i, stride, (float*)(columns + i), kLanes);
    }
    Ints peaks{};
    for (long i = 0; i < block; ++i) peaks = larger_magnitude(peaks, columns[i]);
    // Sixty-four products of 255 with 32,767 still fit in a total.
    const Rounding rounding = rounding_of((Floats)peaks, (1 << (kBits - 1)) - 1);
    Words total{};
    for (long run = 0; run < block; run += 8) {
      WARPNET_UNROLL
      for (int word = 0; word < 2 * kQuadWords; ++word, panel += width) {
        Words packed{};
        WARPNET_UNROLL
        for (int i = 0; i < kEach; ++i) {
          const int column = (*layout.order)[word / kQuadWords * 4 + word % kQuadWords + i * kQuadWords];
          const Words integers = nearest_integers(columns[run + column], rounding.inverse);
          total += integers;
          packed |= (integers & ((1 << kBits) - 1)) << i * kBits;
        }
        write(panel, packed);
      }
    }
    const Floats block_sum = __builtin_convertvector((Ints)total, Floats) * rounding.scale;
    whole += block_sum;
    write(scales + b * width, rounding.scale);
    write(sums + b * width, block_sum);
  }
  if (layout.row_scales) write(sums, whole);
}

template <int kBits>
WARPNET_INLINE void write_operands(char* to, Words quads) {
  WARPNET_UNROLL
  for (int word = 0; word < kQuadWords; ++word) write(to + 1024 * word, operand<kBits>(quads, word));
}

// Writes 16 scales for each block of a band, and then as many offsets.
void unpack_factors(const Matrix& weight, const IntegerLayout& layout, const char* band, float* scales) {
  float* offsets = scales + layout.blocks * kBandRows;
  if (weight.format == Format::kGrouped) return decode_factors(weight, band, layout.block, scales, offsets);
  for (long block = 0; block < (layout.row_scales ? 1 : layout.blocks); ++block) {
    for (int lane = 0; lane < kBandRows; lane += kLanes, scales += kLanes, offsets += kLanes) {
      if (weight.format == Format::kMxfp4) {
        const char* header = band + block / 2 * kMxfp4TileBytes;
        Words exponents;
        WARPNET_UNROLL
        for (int i = 0; i < kLanes; ++i) exponents[i] = header[mxfp4_scale_byte(lane + i, block % 2)];
        const Floats own = mxfp4_scales(exponents) * 0.5f;
        write(scales, own);
        write(offsets, own * float(-kMxfp4Centre));
      } else {
        const Words header = read<Words>(band + block * tile_bytes(4) + 4 * lane);
        write(scales, scales_of(header));
        write(offsets, weight.bits == 8 ? uncentred_offsets<8>(header) : uncentred_offsets<4>(header));
      }
    }
  }
}

// Calls `body(bits, tile, codes, decode)` for each tile of a band of int8, int4 or MXFP4.
template <class Body>
WARPNET_INLINE void for_each_tile(const Matrix& weight, const char* band, const Body& body) {
  const auto unchanged = [](Words quads) { return quads; };
  for (long tile = 0, tiles = ceil_div(weight.columns, kTileColumns); tile < tiles; ++tile) {
    if (weight.format == Format::kMxfp4) {
      const auto looked_up = [](Words quads) { return mxfp4_integers(quads); };
      body(Bits<4>{}, tile, band + kMxfp4HeaderBytes + tile * kMxfp4TileBytes, looked_up);
    } else if (weight.bits == 8) {
      body(Bits<8>{}, tile, band + kHeaderBytes + tile * tile_bytes(8), unchanged);
    } else {
      body(Bits<4>{}, tile, band + kHeaderBytes + tile * tile_bytes(4), unchanged);
    }
  }
}

void unpack_band(const Matrix& weight, const IntegerLayout& layout, long band, float* out) {
  const char* bytes = band_of(weight, band);
  unpack_factors(weight, layout, bytes, out + layout.operand_floats());
  if (weight.format != Format::kGrouped) {
    return for_each_tile(weight, bytes, [&](auto bits, long tile, const char* codes, const auto& decode) {
      constexpr int kBits = decltype(bits)::kValue;
      char* to = (char*)out + tile * kUnpackedTileBytes;
      for (int lane = 0; lane < kLineWords; lane += kLanes) {
        WARPNET_UNROLL
        for (int line = 0; line < 16; ++line) {
          write_operands<kBits>(to + 64 * line + 4 * lane, decode(tile_quads<kBits>(codes, line / 8, line % 8, lane)));
        }
      }
    });
  }
  with_bits(weight, [&](auto bits) {
    constexpr int kBits = decltype(bits)::kValue;
    const char* from = bytes + weight.grouping.codes;
    for (long slice = 0, slices = weight.columns / kSliceColumns; slice < slices; ++slice, from += 64 * kBits) {
      char* to = (char*)out + slice / 2 * kUnpackedTileBytes + slice % 2 * 512;
      for (int lane = 0; lane < kLineWords; lane += kLanes) {
        WARPNET_UNROLL
        for (int quad = 0; quad < kSliceQuads; ++quad) {
          write_operands<kBits>(to + 64 * quad + 4 * lane, slice_quads<kBits, Words>(from + 4 * lane, quad));
        }
      }
    }
  });
}

// Bytes that a product prefetches a few at a time, as it goes.
struct Upcoming {
  const char* next;
  long step;
};

// Adds the products of the blocks from `first` to `stop`, without their offsets, to `out`.
template <int kVectors, bool kRowScales>
void add_blocks(const IntegerLayout& layout, const float* band, const float* panel, long first, long stop,
                Upcoming& upcoming, float* out) {
  constexpr int kRows = kRegisters == 32 || kVectors < 3 ? 4 : 2, kWidth = kVectors * kLanes;
  const long block_words = layout.block_words, ahead_step = upcoming.step * kRows / 2;
  const float *scales = band + layout.operand_floats(), *x_scales = panel + layout.blocks * block_words * kWidth;
  const char* ahead = upcoming.next;
  for (int row = 0; row < kBandRows; row += kRows, out += kRows * kWidth) {
    const float* x = panel + first * block_words * kWidth;
    const char* rows[kRows];
    WARPNET_UNROLL
    for (int r = 0; r < kRows; ++r) {
      rows[r] = (const char*)band + (row + r) / 2 * layout.pair_stride + r % 2 * layout.row_stride;
    }
    for (unsigned long b = first; b < (unsigned long)stop; ++b) {
      const int* places = layout.places + b * block_words % kTileWords;
      const long tile = b * block_words / kTileWords * kUnpackedTileBytes;
      Ints dots[kRows][kVectors] = {};
      for (long word = 0; word < block_words; word += 4, ahead += ahead_step) {
        prefetch(ahead);
        WARPNET_UNROLL
        for (int i = 0; i < 4; ++i, x += kWidth) {
          const long place = tile + places[word + i];
          Words tokens[kVectors];
          WARPNET_UNROLL
          for (int v = 0; v < kVectors; ++v) tokens[v] = in_register(read<Words>(x + v * kLanes));
          WARPNET_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Words codes = splat_word(rows[r] + place);
            WARPNET_UNROLL
            for (int v = 0; v < kVectors; ++v) dots[r][v] = add_dots(dots[r][v], codes, tokens[v]);
          }
        }
      }
      WARPNET_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats x_scale = read<Floats>(x_scales + b * kWidth + v * kLanes);
        WARPNET_UNROLL
        for (int r = 0; r < kRows; ++r) {
          float* total = out + r * kWidth + v * kLanes;
          const Floats scale = kRowScales ? x_scale : x_scale * scales[b * kBandRows + row + r];
          write(total, multiply_add(__builtin_convertvector(dots[r][v], Floats), scale, read<Floats>(total)));
        }
      }
    }
  }
  upcoming.next = ahead;
}

// The sums of an unpacked band with a rounded panel, as `[kBandRows][width]`.
template <int kVectors>
void integer_sums_of(const IntegerLayout& layout, const float* band, const float* panel, Upcoming upcoming,
                     float* out) {
  constexpr long kWidth = kVectors * kLanes, kWordsAtOnce = 96;  // of the panel, which then stay in the L1 cache
  const long blocks = layout.blocks, blocks_at_once = kWordsAtOnce / layout.block_words;
  const float *scales = band + layout.operand_floats(), *offsets = scales + blocks * kBandRows;
  const float* sums = panel + blocks * (layout.block_words + 1) * kWidth;
  if (layout.row_scales) {
    std::memset(out, 0, kBandRows * kWidth * sizeof(float));
  } else {
    multiply({offsets, kBandRows, blocks, 1, kBandRows}, sums, kWidth, out, false);
  }
  const auto add = layout.row_scales ? add_blocks<kVectors, true> : add_blocks<kVectors, false>;
  for (long b = 0; b < blocks; b += blocks_at_once) {
    add(layout, band, panel, b, least(b + blocks_at_once, blocks), upcoming, out);
  }
  for (long row = 0; layout.row_scales && row < kBandRows; ++row) {
    WARPNET_UNROLL
    for (int token = 0; token < kWidth; token += kLanes, out += kLanes) {
      write(out, multiply_add(read<Floats>(out), splat(scales[row]), read<Floats>(sums + token) * offsets[row]));
    }
  }
}

// Meanwhile it prefetches the weight's band `next`, unless that is 0.
void integer_panel_sums(const Matrix& weight, const IntegerLayout& layout, const float* band, const float* panel,
                        long width, long next, float* out) {
  Upcoming upcoming{(const char*)panel, 0};
  // A step is for 4 words of 2 rows.
  if (next) upcoming = {band_of(weight, next), ceil_div(weight.band_bytes, 2 * layout.blocks * layout.block_words)};
  if (width == kLanes) return integer_sums_of<1>(layout, band, panel, upcoming, out);
  if (width == 2 * kLanes) return integer_sums_of<2>(layout, band, panel, upcoming, out);
  integer_sums_of<3>(layout, band, panel, upcoming, out);
}

}  // namespace
}  // namespace warpnet::cpu
