// Quantised matrices, laid out as docs/quantization.md says, and how their codes become 16-bit values.
//
// A band is 16 rows, a tile is 64 columns of a band, and a run is eight consecutive codes of one row. Lane 4g + t finds
// in a tile the runs of rows 2g + r and columns 32j + 8t, for r and j of 0 and 1. No code is converted as an integer:
// its bits are set in the mantissa of a power of two, which is then subtracted, exactly. One fused multiply-add applies
// the scale and the offset.
#pragma once

#include "common/ptx.cuh"
#include "interface/project.h"

namespace warpnet {

// (x & mask) | bits and (~x & mask) | bits. Given two constants, the compiler would spend two instructions on each.
DEVICE uint32_t and_or(uint32_t x, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}

DEVICE uint32_t not_and_or(uint32_t x, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xae;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}

// Where headers (scales and offsets) and codes lie in a band, in bytes.
template <int kBits>
struct BandLayout {
  static constexpr int kRunWords = kBits / 4;
  static constexpr int kTileBytes = kBits == 4 ? 512 + kHeaderBytes : 1024;  // from one tile to the next

  static __host__ DEVICE int band_bytes(int tiles) { return tiles * kTileBytes + (kBits == 4 ? 0 : kHeaderBytes); }

  // These two count from the start of a band.
  static DEVICE int header(int tile) { return kBits == 4 ? tile * kTileBytes : 0; }
  static DEVICE int codes(int tile) { return kHeaderBytes + tile * kTileBytes; }

  // From the start of a tile's codes.
  static DEVICE int run(int row, int j, int t) {
    return 16 * (row / 2 * 4 + t) + (kBits == 4 ? 8 * j : 512 * j) + row % 2 * kBits;
  }
};

// A lane's part of a tile: the headers of its two rows, and its four runs.
template <int kBits>
struct LaneTile {
  uint32_t headers[2];
  uint32_t words[kBits];

  DEVICE void load(const char* header, const char* codes) {
    const uint2 both = reinterpret_cast<const uint2*>(header)[lane_index() / 4];
    headers[0] = both.x, headers[1] = both.y;
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i) {
      const uint4 v = reinterpret_cast<const uint4*>(codes)[32 * i + lane_index()];
      words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
    }
  }

  DEVICE const uint32_t* run(int j, int r) const { return words + (2 * j + r) * BandLayout<kBits>::kRunWords; }
};

// The scale and offset of one group.
template <class T, int kBits>
class Unpacker {
 public:
  DEVICE explicit Unpacker(uint32_t header) {
    if constexpr (kIsHalf<T>) {
      const float2 both = unpack<bfloat16>(header);
      scale_ = pack<T>(both.x, both.x), offset_ = pack<T>(both.y, both.y);
    } else {
      scale_ = __byte_perm(header, 0, 0x1010), offset_ = __byte_perm(header, 0, 0x3232);
    }
  }

  DEVICE Vector<T> operator()(const uint32_t* run) const {
    constexpr uint32_t kUnit = kIsHalf<T> ? 0x64006400 : 0x43004300;  // 1024 and 128, whose last place is 1
    Vector<T> values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t raised, base;
      if constexpr (kBits == 4) {
        raised = and_or(run[0] >> 4 * i, 0x000f000f, kUnit), base = kUnit | 0x00080008;
      } else {
        // A bfloat16 has room for seven bits. Where the eighth is clear, the base grows by 128.
        const uint32_t spread = __byte_perm(run[i / 2], 0, i % 2 ? 0x4342 : 0x4140);
        raised = and_or(spread, 0x007f007f, kUnit), base = not_and_or(spread, 0x00800080, kUnit);
      }
      const Pair pair = __hfma2(__hsub2(as_pair(raised), as_pair(base)), as_pair(scale_), as_pair(offset_));
      values.words[i] = reinterpret_cast<const uint32_t&>(pair);
    }
    return values;
  }

 private:
  using Pair = std::conditional_t<kIsHalf<T>, half2, __nv_bfloat162>;
  static DEVICE Pair as_pair(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }

  uint32_t scale_, offset_;
};

// Where code `c` of a run lies in its word, which is number c / 4 if codes are bytes.
template <int kBits>
DEVICE int code_shift(int c) {
  return kBits == 4 ? c / 2 * 4 + c % 2 * 16 : c % 4 * 8;
}

// Writes a run of a matrix of T to the columns from `first` of `row`, as far as `width`.
template <class T, int kBits, class Out>
DEVICE void store_run(const uint32_t* run, uint32_t header, Out* row, int first, int width) {
  if constexpr (sizeof(Out) == 2) {
    Unpacker<T, kBits>{header}(run).store(row, first, width);
  } else {
    float values[2][4];
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      if constexpr (sizeof(T) == 2) {
        values[c / 4][c % 4] = Unpacker<T, kBits>{header}(run)[c];
      } else {
        const int code = run[kBits == 4 ? 0 : c / 4] >> code_shift<kBits>(c) & ((1 << kBits) - 1);
        const float2 both = unpack<bfloat16>(header);
        values[c / 4][c % 4] = fmaf(code - (1 << (kBits - 1)), both.x, both.y);
      }
    }
    Vector<float>::from(values[0]).store(row, first, width);
    Vector<float>::from(values[1]).store(row, first + 4, width);
  }
}

}  // namespace warpnet
