// The accumulator layout that mma.sync and wgmma share.
//
// A warp holds 16 rows. In lane l, value i is row l / 4 + 8 * half_of(i) and column 2 * (l % 4) + column_of(i), so
// a row lives in the four lanes of a quad. Packed, register i / 2 holds values i and i + 1.
#pragma once

#include "common/types.cuh"

namespace warpnet {

DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

template <class T, int kCount>
DEVICE void pack_all(uint32_t (&packed)[kCount / 2], const float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) packed[i / 2] = pack<T>(values[i], values[i + 1]);
}

// Writes the first `rows` x `columns` of a packed 16 x kWidth fragment whose corner is `out`. Neighbouring lanes swap
// halves first, so that a quad fills a whole 32-byte sector with each store. kAligned promises that `out`, the pitch
// and `columns` are multiples of four elements.
template <int kWidth, bool kAligned>
DEVICE void store_fragment(const uint32_t* packed, void* out, int64_t pitch, int rows, int columns) {
  const int lane = lane_index(), first = lane % 2 * 8 + lane % 4 / 2 * 4;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = lane / 4 + 8 * h;
    uint16_t* to = static_cast<uint16_t*>(out) + row * pitch + first;
    const int room = row < rows ? columns - first : 0;
#pragma unroll
    for (int c = 0; c < kWidth; c += 16) {
      const uint32_t left = packed[c / 4 + h], right = packed[c / 4 + 2 + h];
      const uint32_t received = __shfl_xor_sync(kAllLanes, lane % 2 ? left : right, 1);
      const uint2 four = lane % 2 ? uint2{received, right} : uint2{left, received};
      if constexpr (kAligned) {
        if (c < room) *reinterpret_cast<uint2*>(to + c) = four;
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (c + i < room) to[c + i] = (i < 2 ? four.x : four.y) >> (i % 2 * 16);
        }
      }
    }
  }
}

}  // namespace warpnet
