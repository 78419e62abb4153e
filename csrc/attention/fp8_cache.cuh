// To and from the codes of an FP8 cache: e4m3 without a scale, as PagedKV in warpnet/core/paging.py defines them.
#pragma once

#include <cuda_fp8.h>

#include "common/types.cuh"

namespace warpnet {

// A vector's codes, the first in the lowest byte. Four floats fill only `x`.
template <class T>
DEVICE uint2 to_codes(const Vector<T>& values) {
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < Vector<T>::kSize; i += 2) {
    const uint32_t pair = __nv_cvt_float2_to_fp8x2({values[i], values[i + 1]}, __NV_SATFINITE, __NV_E4M3);
    words[i / 4] |= pair << (i % 4 * 8);
  }
  return {words[0], words[1]};
}

// The values of the two codes in the lower (0) or upper (1) half of a word, packed.
//
// Without an instruction for it, a code's bits are placed in T's fields and the difference of the exponents' biases is
// multiplied in. That reads the code of NaN as 480, which must not hide an overflow of float16.
template <class T, int kHalf>
DEVICE uint32_t from_codes(uint32_t codes) {
  uint32_t bits;
#if __CUDA_ARCH__ >= 890
  if constexpr (kIsHalf<T>) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"(uint16_t(codes >> 16 * kHalf)));
    return bits;
  }
#endif
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(bits) : "r"(codes), "n"(kHalf ? 0xb3a2 : 0x9180));  // extends each one's sign
  if constexpr (kIsHalf<T>) {
    bits = bits << 7 & 0xbf80bf80;
    half2 pair = __hmul2(reinterpret_cast<const half2&>(bits), __float2half2_rn(0x1p8f));
    pair = __hfma2(__hmul2(pair, __float2half2_rn(140)), __float2half2_rn(0), pair);  // only 480 overflows
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    bits = bits << 4 & 0x87f087f0;
    const auto pair = __hmul2(reinterpret_cast<const __nv_bfloat162&>(bits), __float2bfloat162_rn(0x1p120f));
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class T>
DEVICE Vector<T> from_codes(uint2 codes) {
  return {from_codes<T, 0>(codes.x), from_codes<T, 1>(codes.x), from_codes<T, 0>(codes.y), from_codes<T, 1>(codes.y)};
}

}  // namespace warpnet
