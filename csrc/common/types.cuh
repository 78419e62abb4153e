// Element types, 16-byte vectors of them, and the registration of a kernel for each.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "interface/common.h"
#include "launchers.h"

// A real call in a kernel would serialise its wgmma and put arrays in local memory.
#define DEVICE __device__ __forceinline__

namespace warpnet {

using bfloat16 = __nv_bfloat16;

constexpr unsigned kAllLanes = 0xffffffff;
constexpr float kLog2E = 1.4426950408889634f;

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, half>;

template <class A, class B>
__host__ __device__ constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

__host__ DEVICE bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

DEVICE int lane_index() { return threadIdx.x % 32; }

// The index is broadcast from lane 0, so that the compiler keeps whatever derives from it in uniform registers.
DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

// Two 16-bit values in one register, the first in the low half.
template <class T>
DEVICE uint32_t pack(float low, float high) {
  if constexpr (kIsHalf<T>) {
    const half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class T>
DEVICE float2 unpack(uint32_t bits) {
  if constexpr (kIsHalf<T>) {
    return __half22float2(reinterpret_cast<const half2&>(bits));
  } else {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
  }
}

// The unit in which memory-bound kernels move data.
template <class T>
struct Vector {
  static constexpr int kSize = 16 / sizeof(T);
  using Floats = float[kSize];
  uint32_t words[4];

  static DEVICE Vector load(const T* from) {
    const uint4 bits = *reinterpret_cast<const uint4*>(from);
    return {bits.x, bits.y, bits.z, bits.w};
  }

  // Elements [first, first + kSize) of a row of any alignment, with `fill` outside [0, width).
  static DEVICE Vector load(const T* row, int first, int width, float fill = 0) {
    if (first >= 0 && first + kSize <= width && is_aligned(row + first, 16)) return load(row + first);
    Floats values;
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = unsigned(first + i) < unsigned(width) ? float(row[first + i]) : fill;
    return from(values);
  }

  static DEVICE Vector from(const Floats& values) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kSize == 4) {
        vector.words[i] = __float_as_uint(values[i]);
      } else {
        vector.words[i] = pack<T>(values[2 * i], values[2 * i + 1]);
      }
    }
    return vector;
  }

  static DEVICE Vector filled(float value) {
    const uint32_t word = kSize == 4 ? __float_as_uint(value) : pack<T>(value, value);
    return {word, word, word, word};
  }

  DEVICE float max() const {
    if constexpr (kSize == 4) {
      return fmaxf(fmaxf((*this)[0], (*this)[1]), fmaxf((*this)[2], (*this)[3]));
    } else {
      const auto* pairs = reinterpret_cast<const std::conditional_t<kIsHalf<T>, half2, __nv_bfloat162>*>(words);
      const auto pair = __hmax2(__hmax2(pairs[0], pairs[1]), __hmax2(pairs[2], pairs[3]));
      return fmaxf(__low2float(pair), __high2float(pair));
    }
  }

  // Stops the compiler from keeping float32 copies from an earlier use alive, which would triple the registers.
  DEVICE void forget_unpacked() { asm volatile("" : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])); }

  DEVICE float operator[](int i) const {
    if constexpr (kSize == 4) {
      return __uint_as_float(words[i]);
    } else {
      const float2 pair = unpack<T>(words[i / 2]);
      return i % 2 ? pair.y : pair.x;
    }
  }

  DEVICE void store(T* to) const { *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]}; }

  DEVICE void store(T* row, int first, int width) const {
    if (first >= 0 && first + kSize <= width && is_aligned(row + first, 16)) return store(row + first);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (unsigned(first + i) < unsigned(width)) row[first + i] = T((*this)[i]);
    }
  }
};

// A type without a name here does not compile, so its kernels cannot take the place of another type's.
inline const char* dtype_name(float) { return "float32"; }
inline const char* dtype_name(half) { return "float16"; }
inline const char* dtype_name(bfloat16) { return "bfloat16"; }
template <class T>
const char* dtype_name(T) = delete;

template <class T, class Launch>
static void add_launcher(const std::string& name, Launch launch) {
  add_launcher(name + "." + dtype_name(T{}), launch);
}

// Calls `add` with a value of each type; a file's kernels register themselves through a static initialised by this.
template <class... Types, class Add>
bool for_each_type(Add add) {
  (add(Types{}), ...);
  return true;
}

}  // namespace warpnet
