// Matrices of integer codes, laid out as docs/quantization.md says, and how their codes become 16-bit values.
//
// A band is 16 rows, a tile is 64 columns of a band, and a run is eight consecutive codes of one row. Lane 4g + t finds
// in a tile the runs of rows 2g + r and columns 32j + 8t, for r and j of 0 and 1. No code is converted as an integer:
// its bits are set in the mantissa of a power of two, which is then subtracted, exactly. One fused multiply-add applies
// the scale and the offset.
#pragma once

#include "common/ptx.cuh"
#include "interface/tiles.h"

namespace warpnet {

// Where things lie, in bytes from the start of a band.
__host__ DEVICE int header_at(const TileFormat& f, int tile) {
  const int span = tile >> f.span_shift;
  return span * f.header_bytes + (span << f.span_shift) * f.tile_bytes;
}

__host__ DEVICE int tile_at(const TileFormat& f, int tile) {
  return ((tile >> f.span_shift) + 1) * f.header_bytes + tile * f.tile_bytes;
}

__host__ DEVICE int band_bytes(const TileFormat& f, int tiles) { return tile_at(f, tiles - 1) + f.tile_bytes; }

// Calls `copy(to, from, bytes)` to make a narrower band of `count` tiles from `first`, which start a span or stay in
// one.
template <class Copy>
DEVICE void copy_tiles(const TileFormat& f, int first, int count, Copy copy) {
  const int header = header_at(f, first), tiles = tile_at(f, first), bytes = band_bytes(f, count);
  if (tiles == header + f.header_bytes) return copy(0, header, bytes);
  copy(0, header, f.header_bytes);
  copy(f.header_bytes, tiles, bytes - f.header_bytes);
}

// For one thread of each block to call. Memory then stays busy while one kernel ends and the next starts.
DEVICE void look_ahead([[maybe_unused]] const Lookahead& ahead) {
#if __CUDA_ARCH__ >= 900
#pragma unroll 1
  for (int piece = blockIdx.y * gridDim.x + blockIdx.x; piece < ahead.pieces; piece += gridDim.x * gridDim.y) {
    const char* from = static_cast<const char*>(ahead.first) + int64_t(piece) * ahead.pitch;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(ahead.bytes));
  }
#endif
}

// Any function of three words, bit by bit. Given two constants, the compiler would spend two instructions.
template <int kTable>
DEVICE uint32_t bitwise(uint32_t a, uint32_t b, uint32_t c) {
  asm("lop3.b32 %0, %0, %1, %2, %3;" : "+r"(a) : "r"(b), "r"(c), "n"(kTable));
  return a;
}

constexpr int kAndOr = 0xea, kNotAndOr = 0xae, kSelect = 0xe4;  // (a & b) | c, (~a & b) | c, and c ? a : b

// Unpacks tiles to T. `header` and `tile` point to a tile's header and to the tile, in any kind of memory.
template <class T, int kBits, Factors kFactors>
class Codec {
 public:
  // Lane 4g + t's runs, by j and r.
  static DEVICE void runs(const TileFormat& f, const char* header, const char* tile, int g, int t,
                          Vector<T> (&values)[2][2]) {
    const Codes codes(codes_at(f, tile), 4 * g + t);
    Rounded groups[2][2];
    round_groups(f, header, tile, g, kFine ? t / 2 : 0, groups);
#pragma unroll
    for (int i = 0; i < 16; ++i)
      values[i / 8][i / 4 % 2].words[i % 4] = groups[i / 8][i / 4 % 2](codes.own_pair(i / 8, i / 4 % 2, i % 4));
  }

  // The same for a matrix of float32, in which nothing is rounded.
  static DEVICE void runs(const TileFormat& f, const char* header, const char* tile, int g, int t,
                          float (&values)[2][2][8]) {
    const Codes codes(codes_at(f, tile), 4 * g + t);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const Groups groups = read_groups(f, header, tile, g, j, kFine ? t / 2 : 0);
#pragma unroll
      for (int c = 0; c < 16; ++c) {
        const Group& group = groups.rows[c / 8];
        const int code = codes.own_pair(j, c / 8, c % 8 / 2) >> c % 2 * 16 & (2 * kMiddle - 1);
        values[j][c / 8][c % 8] = fmaf(code - int(group.zero) + f.centre, group.scale, group.offset);
      }
    }
  }

  // Calls `use(i, j, runs)` with the lane's runs of both rows, in each of the kTogether tiles of `band` from `first`.
  // Where steps make the groups' numbers costly, the lanes of a quad share out the tiles, and pass the results round.
  static constexpr int kTogether = kBits == 8 ? 2 : 4;

  template <class Use>
  static DEVICE void neighbours(const TileFormat& f, const char* band, int first, int g, int t, Use use) {
    constexpr int kSharing = kFactors != Factors::kSteps ? 1 : kFine ? 2 : 4;
    Rounded own[2][2];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int rounding = first + i + t % kSharing;
      if (i % kSharing == 0)
        round_groups(f, band + header_at(f, rounding), band + tile_at(f, rounding), g, kFine ? t / 2 : 0, own);
      const Codes codes(codes_at(f, band + tile_at(f, first + i)), 4 * g + t);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        Vector<T> values[2];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const Rounded group = kSharing > 1 ? own[j][r].of_lane(i % kSharing, kSharing) : own[j][r];
#pragma unroll
          for (int w = 0; w < 4; ++w) values[r].words[w] = group(codes.own_pair(j, r, w));
        }
        use(i, j, values);
      }
    }
  }

  // A lane's registers of a left operand, for four products of 16 columns each in their own order. That takes pair t of
  // every run of rows 2g and 2g + 1, which become the product's rows lane / 4 and lane / 4 + 8.
  static DEVICE void fragments(const TileFormat& f, const char* header, const char* tile, int g, int t,
                               uint32_t (&a)[4][4]) {
    Rounded groups[2][2];
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const Codes codes(codes_at(f, tile), 4 * g + run);
      if (run == 0 || (kFine && run == 2)) round_groups(f, header, tile, g, run / 2, groups);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int j = i / 2, r = i % 2;
        a[2 * j + run / 2][run % 2 * 2 + r] = groups[j][r](codes.any_pair(j, r, t));
      }
    }
  }

 private:
  static constexpr int kMiddle = 1 << (kBits - 1), kHighBits = kBits == 8 ? 0 : kBits - 4;
  static constexpr bool kZeros = kFactors == Factors::kZeros || kFactors == Factors::kAnyZeros;
  static constexpr bool kStepped = kFactors == Factors::kSteps || kFactors == Factors::kOffsets;
  static constexpr bool kFine = kStepped && kBits >= 6;  // a group may be 16 columns

  static DEVICE const char* codes_at(const TileFormat& f, const char* tile) {
    return kStepped ? tile + f.step_bytes : tile;
  }

  // A lane's codes. A pair is two neighbours of a run, in the low bits of a word's halves, under arbitrary bits.
  class Codes {
   public:
    DEVICE Codes(const char* codes, int lane) {
#pragma unroll
      for (int i = 0; i < kBits / 4; ++i) {
        const uint4 v = reinterpret_cast<const uint4*>(codes)[32 * i + lane];
        low_[4 * i] = v.x, low_[4 * i + 1] = v.y, low_[4 * i + 2] = v.z, low_[4 * i + 3] = v.w;
      }
#pragma unroll
      for (int i = 0; i < kHighBits; ++i) high_[i] = reinterpret_cast<const uint32_t*>(codes + 512)[32 * i + lane];
    }

    // Pair `i`, which may differ from lane to lane.
    DEVICE uint32_t any_pair(int j, int r, int i) const {
      if constexpr (kBits == 8) {
        return __byte_perm(low_[4 * j + 2 * r], low_[4 * j + 2 * r + 1], 0x0100 + 0x0202 * i);
      } else if constexpr (kBits == 4) {
        return low_[2 * j + r] >> 4 * i;
      } else {
        const int place = kBits == 5 ? 4 * j + 2 * r : 4 * r;
        const uint32_t high = high_[j % kHighBits], turn = place + i % 2 * kHighBits + i / 2 * 8 - 4;
        return bitwise<kSelect>(low_[2 * j + r] >> 4 * i, __funnelshift_r(high, high, turn), 0x0f0f0f0f);
      }
    }

    // For a lane that takes all four: joining the planes for one pair joins them for another, a byte further on.
    DEVICE uint32_t own_pair(int j, int r, int i) const {
      return kHighBits ? any_pair(j, r, i % 2) >> i / 2 * 8 : any_pair(j, r, i);
    }

   private:
    uint32_t low_[kBits / 4 * 4], high_[2];
  };

  struct Group {
    float scale, offset;
    uint32_t zero, word;
  };

  struct Groups {
    Group rows[2];
  };

  // The groups of rows 2g and 2g + 1 that hold column 32j + 16h.
  static DEVICE Groups read_groups(const TileFormat& f, const char* header, const char* tile, int g, int j, int h) {
    if (kFactors == Factors::kAnyZeros || kFactors == Factors::kOffsets) header += j * f.half_stride;
    const uint2 words = reinterpret_cast<const uint2*>(header)[g];
    uint32_t steps = 0x01010101;
    if (kFactors == Factors::kSteps || (kStepped && f.step_bytes)) {
      const uint2 both = reinterpret_cast<const uint2*>(tile + h * (f.step_bytes - kHeaderBytes))[g];
      steps = (j ? both.y : both.x) >> h * f.step_shift;
    }
    Groups groups;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint32_t word = r ? words.y : words.x;
      const bool halves = kStepped || (kFactors != Factors::kOwn && f.floats == Dtype::kFloat16);
      const float2 as_halves = unpack<half>(word), as_bfloats = unpack<bfloat16>(word);
      const float2 both{halves ? as_halves.x : as_bfloats.x, halves ? as_halves.y : as_bfloats.y};
      Group& group = groups.rows[r] = {both.x, both.y, kMiddle, word};
      if (kStepped) group.scale *= int8_t(steps >> 16 * r), group.offset *= int8_t(steps >> (16 * r + 8));
      if (kFactors == Factors::kScales) group.scale = j ? both.y : both.x, group.offset = 0;
      if (kZeros) group.offset = 0, group.zero = word >> 16;
      if (kFactors == Factors::kAnyZeros && f.floats == Dtype::kFloat32) {
        group.scale = __uint_as_float(word);
        group.zero = reinterpret_cast<const uint32_t*>(header + kHeaderBytes)[2 * g + r] >> 16;
      }
    }
    return groups;
  }

  // A group's numbers in T. The offset is that of the middle code, so that rounding the scale costs least.
  class Rounded {
   public:
    Rounded() = default;

    DEVICE Rounded(const TileFormat& f, const Group& group) {
      const float offset = kStepped ? fmaf(f.centre, group.scale, group.offset) : group.offset;
      both_ = as_pair(kFactors == Factors::kOwn && !kIsHalf<T> ? group.word : pack<T>(group.scale, offset));
      const float above_middle = int(group.zero) - kMiddle;
      zero_ = as_pair(kNarrow ? pack<T>(above_middle, above_middle) : group.zero * 0x10001 + kUnit);
    }

    // With the scale and offset that this lane of every `width` has.
    DEVICE Rounded of_lane(int lane, int width) const {
      Rounded other = *this;
      other.both_ = as_pair(__shfl_sync(kAllLanes, reinterpret_cast<const uint32_t&>(both_), lane, width));
      return other;
    }

    DEVICE uint32_t operator()(uint32_t pair) const {
      Pair value;
      if constexpr (kNarrow) {  // where the eighth bit is clear, the base grows by 128
        value = __hsub2(as_pair(bitwise<kAndOr>(pair, 0x007f007f, kUnit)),
                        as_pair(bitwise<kNotAndOr>(pair, 0x00800080, kUnit)));
        if (kZeros) value = __hsub2(value, zero_);
      } else {
        value = __hsub2(as_pair(bitwise<kAndOr>(pair, (2 * kMiddle - 1) * 0x10001, kUnit)), zero_);
      }
      const Pair scale{both_.x, both_.x}, offset{both_.y, both_.y};
      value = kStepped || kFactors == Factors::kOwn ? __hfma2(value, scale, offset) : __hmul2(value, scale);
      return reinterpret_cast<const uint32_t&>(value);
    }

   private:
    using Pair = std::conditional_t<kIsHalf<T>, half2, __nv_bfloat162>;
    static constexpr uint32_t kUnit = kIsHalf<T> ? 0x64006400 : 0x43004300;  // 1024 and 128, whose last place is 1
    static constexpr bool kNarrow = kBits == 8 && !kIsHalf<T>;               // a bfloat16 has room for seven bits
    static DEVICE Pair as_pair(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }

    Pair both_, zero_;
  };

  // By j and r.
  static DEVICE void round_groups(const TileFormat& f, const char* header, const char* tile, int g, int h,
                                  Rounded (&rounded)[2][2]) {
    constexpr bool kAlike = kFactors == Factors::kOwn || kFactors == Factors::kZeros;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const Groups groups = read_groups(f, header, tile, g, j, h);
#pragma unroll
      for (int r = 0; r < 2; ++r) rounded[j][r] = j && kAlike ? rounded[0][r] : Rounded(f, groups.rows[r]);
    }
  }
};

// Adds the product of a lane's runs of two rows with the same eight columns of a row of x. The order of k within a
// product is free, so each half of a run meets those columns as they come. Its rows g and g + 8 are 2g and 2g + 1.
template <class T>
DEVICE void multiply_runs(float (&sums)[4], const Vector<T> (&runs)[2], const uint32_t (&x)[4]) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const uint32_t a[] = {runs[0].words[i], runs[1].words[i], runs[0].words[i + 1], runs[1].words[i + 1]};
    mma<T>(sums, a, x[i], x[i + 1]);
  }
}

// Calls `function` with the format's codec. Without kOwn, the format is neither int4 nor int8.
template <class T, bool kOwn = true, class Function>
DEVICE void with_codec(const TileFormat& f, Function function) {
  switch (f.codec) {
#define CASE(name, number, bits, factors)                                                \
  case number:                                                                           \
    if constexpr (kOwn || factors != Factors::kOwn) function(Codec<T, bits, factors>{}); \
    break;
    WARPNET_CODECS(CASE)
#undef CASE
    default:
      __builtin_unreachable();
  }
}

}  // namespace warpnet
