// How a tile of MXFP4, laid out as docs/quantization.md says, becomes 16-bit values.
//
// A code is a float of four bits. Its exponent and mantissa are set at the foot of a 16-bit float's exponent, where
// even its subnormal value is right but for a power of two. One product corrects that, and another applies the scale.
#pragma once

#include "common/ptx.cuh"

namespace warpnet {

constexpr int kMxfp4HeaderBytes = 32, kMxfp4TileBytes = kMxfp4HeaderBytes + 512;

// 2 ^ (byte - 127), or NaN for 255.
DEVICE float mxfp4_scale(uint32_t byte) { return __uint_as_float(byte << 23 | (byte == 0 || byte == 255) << 22); }

// Lane 4g + t's runs, of rows 2g + r and columns 32j + 8t, by j and r. Without `scaled`, the bare codes.
template <class T>
DEVICE void unpack_mxfp4(const char* tile, Vector<T> (&values)[2][2], bool scaled = true) {
  using Pair = std::conditional_t<kIsHalf<T>, half2, __nv_bfloat162>;
  constexpr int kFoot = kIsHalf<T> ? 9 : 6;                               // the place of a code's lowest bit
  constexpr uint32_t kCorrection = kIsHalf<T> ? 0x74007400 : 0x7e807e80;  // 2 ^ 14 and 2 ^ 126
  const auto as_pair = [](uint32_t bits) { return reinterpret_cast<const Pair&>(bits); };
  const uint32_t scales = reinterpret_cast<const uint32_t*>(tile)[lane_index() / 4];
  const auto codes = Vector<T>::load(reinterpret_cast<const T*>(tile + kMxfp4HeaderBytes + 16 * lane_index()));
#pragma unroll
  for (int run = 0; run < 4; ++run) {
    // The byte is the exponent of a float32 or a bfloat16. The least scale thus flushes to 0, and NaN becomes infinite.
    const uint32_t word = codes.words[run], exponent = scaled ? __byte_perm(scales, 0, 0x4440 + run) : 127;
    const float scale = __uint_as_float(exponent << 23);
    const uint32_t both = kIsHalf<T> ? pack<T>(scale, scale) : exponent * 0x00800080;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t moved = kFoot >= 4 * i ? word << (kFoot - 4 * i & 31) : word >> (4 * i - kFoot & 31);
      const uint32_t bits = (moved & 0x00070007 << kFoot) | (word << (12 - 4 * i) & 0x80008000);
      const Pair pair = __hmul2(__hmul2(as_pair(bits), as_pair(kCorrection)), as_pair(both));
      values[run / 2][run % 2].words[i] = reinterpret_cast<const uint32_t&>(pair);
    }
  }
}

}  // namespace warpnet
