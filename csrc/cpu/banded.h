// Reads int8 and int4 matrices. warpnet/formats/banded.py describes their layout, and names g, r, j and t.
#pragma once

#include "cpu/dots.h"

namespace warpnet::cpu {
namespace {

constexpr long kBandRows = 16, kTileColumns = 64, kHeaderBytes = 64;
constexpr long kLineWords = 16;  // a line of 64 bytes holds codes of the two rows of one value of g

constexpr long tile_bytes(long bits) { return bits == 8 ? 1024 : kHeaderBytes + 512; }

// This serves every format of codes.
const char* band_of(const Matrix& matrix, long band) { return matrix.data.bytes + band * matrix.band_bytes; }

// A header has one word for each row.
WARPNET_INLINE Floats scales_of(Words header) { return (Floats)(header << 16); }
WARPNET_INLINE Floats offsets_of(Words header) { return (Floats)(header & 0xFFFF0000); }

// The codes of `kLanes` columns of a row from `column` on, which is a multiple of `kLanes` within the tile.
template <int kBits>
WARPNET_INLINE Ints codes_of(const char* codes, int row, int column) {
  const Ints lanes = lane_numbers(), c = (lanes + column) & 7;
  const int g = row / 2, r = row % 2, j = column / 32, t = column / 8 % 4;
  const auto word = [](const char* at) { return read<int32_t>(at) + Ints{}; };
  if constexpr (kBits == 4) {
    const char* run = codes + 64 * g + 16 * t + 8 * j + 4 * r;
    const Ints words = kLanes > 8 ? (lanes < 8 ? word(run) : word(run + 16)) : word(run);
    return words >> ((c >> 1) * 4 + (c & 1) * 16) & 15;
  } else {
    const char* run = codes + 512 * j + 64 * g + 16 * t + 8 * r;
    Ints words = c < 4 ? word(run) : word(run + 4);
    if (kLanes > 8) words = lanes < 8 ? words : (c < 4 ? word(run + 16) : word(run + 20));
    return words >> (c & 3) * 8 & 255;
  }
}

template <int kBits>
void decode_banded_row(const Matrix& matrix, long row, float* out) {
  const char* band = band_of(matrix, row / kBandRows);
  const char* tile = band + kHeaderBytes;
  const Type type = matrix.type;
  const int within = row % kBandRows;
  for (long first = 0; first < matrix.columns; first += kTileColumns, tile += tile_bytes(kBits)) {
    const Words header = read<uint32_t>((kBits == 8 ? band : tile - kHeaderBytes) + 4 * within) + Words{};
    const Floats scale = rounded(scales_of(header), type), offset = rounded(offsets_of(header), type);
    WARPNET_UNROLL
    for (int column = 0; column < kTileColumns; column += kLanes) {
      const Floats codes = __builtin_convertvector(codes_of<kBits>(tile, within, column) - (1 << (kBits - 1)), Floats);
      write(out + first + column, multiply_add(codes, scale, offset));
    }
  }
  round_all(out, round_up(matrix.columns, kLanes), type);
}

// The offsets that go with codes which count from 0, less their `code_bias`.
template <int kBits>
WARPNET_INLINE Floats uncentred_offsets(Words header) {
  return multiply_add(scales_of(header), splat(code_bias(kBits) - (1 << (kBits - 1))), offsets_of(header));
}

// A tile makes two lines of quads for each g. In int8 they are those of each j, and in int4 the low and high nibbles.
template <int kBits>
WARPNET_INLINE Words tile_quads(const char* codes, int half, int g, int lane) {
  if (kBits == 8) return read<Words>(codes + 512 * half + 64 * g + 4 * lane);
  return read<Words>(codes + 64 * g + 4 * lane) >> 4 * half & 0x0F0F0F0F;
}

constexpr RunOrder kNibbleOrder = {0, 4, 1, 5, 2, 6, 3, 7};

// Which of a tile's 16 quads of columns a lane of `tile_quads` holds.
constexpr int quad_at(int bits, int half, int lane) {
  return bits == 8 ? 8 * half + lane / 4 * 2 + lane % 2 : 8 * (lane / 2 % 2) + lane / 4 * 2 + half;
}

// A tile's columns of a rounded vector, with each quad's words in the lanes where its codes will be found.
struct SpreadTile {
  uint32_t words[2][2][kLineWords];
  alignas(64) BlockFactors factors;
};

template <int kBits, bool kNarrow>
void spread(const float* x, long tiles, SpreadTile* out) {
  for (; tiles > 0; --tiles, x += kTileColumns, ++out) {
    alignas(64) uint32_t words[2 * kLineWords];
    out->factors = round_block(x, kTileColumns, kBits == 8 ? kInOrder : kNibbleOrder, kNarrow, (char*)words);
    WARPNET_UNROLL
    for (int line = 0; line < 4; ++line) {
      WARPNET_UNROLL
      for (int lane = 0; lane < kLineWords; ++lane) {
        out->words[line / 2][line % 2][lane] = words[2 * quad_at(kBits, line / 2, lane) + line % 2];
      }
    }
  }
}

// A band, or 16 plain rows, of each stream: the first of its rows, and where its sums with some vectors go.
struct Streams {
  long rows[kStreams];
  float* sums[kStreams];  // `[vectors][kBandRows]`
};

// The products of each stream's 16 rows with a spread vector. The codes never leave the registers.
template <int kBits, class Dots>
void banded_sums(const Matrix& matrix, const Streams& streams, const SpreadTile* x, long vector) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Words))));
  const char* bands[kStreams];
  for (int s = 0; s < kStreams; ++s) bands[s] = band_of(matrix, streams.rows[s] / kBandRows);
  Floats totals[kStreams][kBandRows / 2] = {}, offsets[kStreams][kBandRows / kLanes] = {};
  for (long tile = 0, tiles = ceil_div(matrix.columns, kTileColumns); tile < tiles; ++tile, ++x) {
    const long header = kBits == 4 ? tile * tile_bytes(4) : 0, start = kHeaderBytes + tile * tile_bytes(kBits);
    WARPNET_UNROLL
    for (int s = 0; s < kStreams; ++s) {
      if (kBits == 4) prefetch(bands[s] + header + kStreamPrefetchBytes);
      WARPNET_UNROLL
      for (int part = 0; part < kBandRows / kLanes; ++part) {
        const Floats offset = uncentred_offsets<kBits>(read<Words>(bands[s] + header + part * sizeof(Words)));
        offsets[s][part] = multiply_add(offset, splat(x->factors.sum), offsets[s][part]);
      }
    }
#pragma GCC unroll(kStreams == 1 ? 8 : 1)
    for (int g = 0; g < kBandRows / 2; ++g) {
      WARPNET_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        const char* codes = bands[s] + start;
        WARPNET_UNROLL
        for (int line = 0; line < kBits / 4; ++line)
          prefetch(codes + 64 * (kBits / 4 * g + line) + kStreamPrefetchBytes);
        Dots dots;
        WARPNET_UNROLL
        for (int lane = 0; lane < kLineWords; lane += kLanes) {
          WARPNET_UNROLL
          for (int half = 0; half < 2; ++half) {
            dots.template add<kBits>(tile_quads<kBits>(codes, half, g, lane), read<Words>(x->words[half][0] + lane),
                                     read<Words>(x->words[half][1] + lane));
          }
        }
        Floats scales = splat(x->factors.scale);
        if (kBits == 4) scales *= scales_of((Words)(read<uint64_t>(bands[s] + header + 8 * g) + Pairs{}));
        totals[s][g] = multiply_add(dots.total(), scales, totals[s][g]);
      }
    }
  }
  for (int s = 0; s < kStreams; ++s) {
    float* out = streams.sums[s] + vector * kBandRows;
    WARPNET_UNROLL
    for (int g = 0; g < kBandRows / 2; ++g) {
      const FourFloats four = fold(totals[s][g]);
      out[2 * g] = four[0] + four[kBits == 8 ? 1 : 2];
      out[2 * g + 1] = four[kBits == 8 ? 2 : 1] + four[3];
    }
    WARPNET_UNROLL
    for (int part = 0; part < kBandRows / kLanes; ++part) {
      const Floats scales = kBits == 8 ? scales_of(read<Words>(bands[s] + part * sizeof(Words))) : splat(1);
      write(out + part * kLanes, multiply_add(read<Floats>(out + part * kLanes), scales, offsets[s][part]));
    }
  }
}

}  // namespace
}  // namespace warpnet::cpu
