// What the kernels on whole tensors share: elements of any dtype, and the places of a strided view's.
#pragma once

#include <algorithm>

#include "common/ptx.cuh"
#include "interface/tensors.h"

namespace warpnet {

// How elements of type T are stored and computed with. An int32 travels in a vector as the bits of a float.
template <class T>
struct Elements {
  static constexpr bool kWhole = std::is_same_v<T, int>;
  using Stored = std::conditional_t<kWhole, float, T>;
  using Number = std::conditional_t<kWhole, int, float>;
  using Vec = Vector<Stored>;
  static constexpr int kSize = Vec::kSize;

  static DEVICE Number number(float stored) {
    if constexpr (kWhole)
      return __float_as_int(stored);
    else
      return stored;
  }

  static DEVICE float stored(Number number) {
    if constexpr (kWhole)
      return __int_as_float(number);
    else
      return number;
  }

  static std::string name() {
    if constexpr (kWhole)
      return "int32";
    else
      return dtype_name(T{});
  }
};

// Integers wrap around, as they do in NumPy.
DEVICE int plus(int a, int b) { return unsigned(a) + unsigned(b); }
DEVICE float plus(float a, float b) { return a + b; }

// Stores the first `count` values at `index`, in `dtype`.
template <class Number, int kCount>
DEVICE void store_numbers(void* out, Dtype dtype, int64_t index, const Number (&values)[kCount], int count) {
  constexpr int kPairs = (kCount + 1) / 2;
  uint32_t words[kCount];
  if (dtype == Dtype::kFloat16 || dtype == Dtype::kBfloat16) {
    if (dtype == Dtype::kFloat16) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) words[i] = pack<half>(values[2 * i], values[(2 * i + 1) % kCount]);
    } else {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) words[i] = pack<bfloat16>(values[2 * i], values[(2 * i + 1) % kCount]);
    }
    uint16_t* to = static_cast<uint16_t*>(out) + index;
    if (count == kCount && is_aligned(to, 2 * kCount)) {
      if constexpr (kCount == 8) return void(*reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]});
      if constexpr (kCount == 4) return void(*reinterpret_cast<uint2*>(to) = {words[0], words[1]});
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) to[i] = words[i / 2] >> i % 2 * 16;
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    words[i] = dtype == Dtype::kInt32 ? int(values[i]) : __float_as_int(float(values[i]));
  uint32_t* to = static_cast<uint32_t*>(out) + index;
  if constexpr (kCount % 4 == 0) {
    if (count == kCount && is_aligned(to, 16)) {
#pragma unroll
      for (int i = 0; i < kCount; i += 4)
        *reinterpret_cast<uint4*>(to + i) = {words[i], words[i + 1], words[i + 2], words[i + 3]};
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < count) to[i] = words[i];
  }
}

// Division by a number that the host knows, as a multiplication. `split` leaves the quotient in `number`, which is not
// negative, and returns the remainder.
template <class Index>
struct IndexDivisor {
  using Unsigned = std::make_unsigned_t<Index>;
  Index value;
  Unsigned multiplier;

  explicit IndexDivisor(int64_t divisor = 1) : value(divisor), multiplier(~Unsigned{} / value) {}

  DEVICE Index split(Index& number) const {
    Index quotient = sizeof(Index) == 4 ? __umulhi(number, multiplier) : __umul64hi(number, multiplier);
    Index rest = number - quotient * value;
    if (rest >= value) ++quotient, rest -= value;  // the quotient is at most one too small
    number = quotient;
    return rest;
  }
};

// A strided view. Its axes are listed from the last, so that a kernel finds each at a fixed place.
template <class Index>
struct View {
  int rank;
  IndexDivisor<Index> sizes[kMostAxes];
  Index strides[kMostAxes] = {};

  View(int rank, const int64_t* shape, const int64_t* steps) : rank(rank) {
    for (int axis = 0; axis < rank; ++axis)
      sizes[axis] = IndexDivisor<Index>(shape[rank - 1 - axis]), strides[axis] = steps[rank - 1 - axis];
  }

  // The offset of the element with this row-major index in all but the last `skipped` axes.
  DEVICE Index offset(Index index, int skipped = 0) const {
    Index total = 0;
#pragma unroll
    for (int axis = skipped; axis < kMostAxes; ++axis) {
      if (axis + 1 >= rank) return total + index * strides[axis];
      total += sizes[axis].split(index) * strides[axis];
    }
    return total;
  }
};

// How many elements lie between a view's two ends.
inline int64_t reach(int rank, const int64_t* shape, const int64_t* strides) {
  int64_t total = 0;
  for (int axis = 0; axis < rank; ++axis) total += shape[axis] * std::abs(strides[axis]);
  return total;
}

// Calls `function` with a value of a type in which to count up to `most`, with room to overshoot. Arithmetic in 64
// bits would take a kernel that only moves data as long as memory does.
template <class Function>
void with_index(int64_t most, Function function) {
  most < 1 << 30 ? function(int{}) : function(int64_t{});
}

}  // namespace warpnet
