// Vectors of the widest kind that this build has. Only conversions and fused products name an instruction set.
#pragma once

#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#include "cpu/kernels.h"

#define WARPNET_INLINE inline __attribute__((always_inline))
#define WARPNET_UNROLL _Pragma("GCC unroll 16")

namespace warpnet::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 32;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using FourFloats = float __attribute__((vector_size(16)));

constexpr float kInfinity = __builtin_inff(), kLowest = -__FLT_MAX__;

constexpr long least(long a, long b) { return a < b ? a : b; }
constexpr long most(long a, long b) { return a > b ? a : b; }
constexpr long ceil_div(long a, long b) { return (a + b - 1) / b; }
constexpr long round_up(long a, long b) { return ceil_div(a, b) * b; }
constexpr long bytes_of(Type type) {
  return type == Type::kFloat16 || type == Type::kBfloat16 ? 2 : type == Type::kUint8 ? 1 : 4;
}

// Calls `body(item, scratch)` for each item, on the team's threads.
template <class Body>
void for_each(Team& team, long count, long cost, const Body& body) {
  const auto task = [](const void* context, long item, float* scratch) {
    (*static_cast<const Body*>(context))(item, scratch);
  };
  team.run(count, cost, task, &body);
}

// These two need no alignment.
template <class T>
WARPNET_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
WARPNET_INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// `value`, computed at this point and kept in a register. The compiler would otherwise reload or reorder it.
template <class Vector>
WARPNET_INLINE Vector in_register(Vector value) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
  return value;
}

// A core with AVX2 reads memory up to a half faster from several distant *streams* at once than from one.
constexpr int kStreams = kLanes == 8 ? 4 : 1;

// Weights are asked for this far ahead, since the processor's own prefetcher stops at the end of each page.
constexpr long kPrefetchBytes = 4096, kStreamPrefetchBytes = kPrefetchBytes / kStreams;
WARPNET_INLINE void prefetch(const void* line) {
  __builtin_prefetch(line, 0, 2);
  asm volatile("");  // g++ drops the calls of a function that does nothing but prefetch
}

WARPNET_INLINE long integer(Data data, long index) { return read<int32_t>(data.bytes + 4 * index); }
WARPNET_INLINE Data floats(const float* values) { return {(char*)values, Type::kFloat32}; }
WARPNET_INLINE Floats splat(float value) { return value - Floats{}; }
WARPNET_INLINE Words splat_word(const void* from) { return read<uint32_t>(from) + Words{}; }

// These two give `a` if either is NaN. g++ would spend a comparison and a blend on each.
#if defined(__AVX2__) && !defined(__AVX512F__)
WARPNET_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(b, a); }
WARPNET_INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(b, a); }
#else
WARPNET_INLINE Floats larger(Floats a, Floats b) { return b > a ? b : a; }
WARPNET_INLINE Floats smaller(Floats a, Floats b) { return b < a ? b : a; }
#endif
WARPNET_INLINE Floats larger_or_nan(Floats a, Floats b) { return b == b ? larger(a, b) : b; }

WARPNET_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kNumbers);
}

#if defined(__AVX512F__)
WARPNET_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
WARPNET_INLINE Words zero_extend(Halves x) { return (Words)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)x); }
WARPNET_INLINE Ints widen_bytes(const char* x) { return (Ints)_mm512_maskz_cvtepu8_epi32(-1, read<__m128i>(x)); }
WARPNET_INLINE Ints widen_signed_bytes(const char* x) { return (Ints)_mm512_maskz_cvtepi8_epi32(-1, read<__m128i>(x)); }
WARPNET_INLINE Halves sign_extend(const char* x) { return (Halves)_mm256_cvtepi8_epi16(read<__m128i>(x)); }
WARPNET_INLINE Words look_up_bytes(const uint8_t* table, Words x) {
  return (Words)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(-1, read<__m128i>(table)), (__m512i)x);
}
WARPNET_INLINE Floats from_float16(Halves x) { return _mm512_maskz_cvtph_ps(-1, (__m256i)x); }
WARPNET_INLINE Halves to_float16(Floats x) { return (Halves)_mm512_maskz_cvtps_ph(-1, x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__AVX2__)
WARPNET_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
WARPNET_INLINE Words zero_extend(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
WARPNET_INLINE Ints widen_bytes(const char* x) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(x)); }
WARPNET_INLINE Ints widen_signed_bytes(const char* x) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(x)); }
WARPNET_INLINE Halves sign_extend(const char* x) { return (Halves)_mm_cvtepi8_epi16(_mm_loadu_si64(x)); }
WARPNET_INLINE Words look_up_bytes(const uint8_t* table, Words x) {
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (__m256i)x);
}
WARPNET_INLINE Floats from_float16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
WARPNET_INLINE Halves to_float16(Floats x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#else
WARPNET_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
WARPNET_INLINE Words zero_extend(Halves x) { return (Words)vmovl_u16((uint16x4_t)x); }
WARPNET_INLINE Ints widen_bytes(const char* x) {
  return (Ints)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(read<uint32_t>(x)))));
}
WARPNET_INLINE Halves sign_extend(const char* x) {
  return (Halves)vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(x))));
}
WARPNET_INLINE Ints widen_signed_bytes(const char* x) { return (Ints)vmovl_s16((int16x4_t)sign_extend(x)); }
WARPNET_INLINE Words look_up_bytes(const uint8_t* table, Words x) {
  return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)x);
}
WARPNET_INLINE Floats from_float16(Halves x) { return (Floats)vcvt_f32_f16((float16x4_t)x); }
WARPNET_INLINE Halves to_float16(Floats x) { return (Halves)vcvt_f16_f32((float32x4_t)x); }
#endif

// The nearest bfloat16, or the even one of two, in the high half of each word.
WARPNET_INLINE Words nearest_bfloat16(Floats x) {
  const Words bits = (Words)x;
  return (x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000) & 0xFFFF0000;
}

WARPNET_INLINE Floats rounded(Floats x, Type type) {
  if (type == Type::kFloat32) return x;
  return type == Type::kFloat16 ? from_float16(to_float16(x)) : (Floats)nearest_bfloat16(x);
}

WARPNET_INLINE Floats widen(const char* from, Type type) {
  if (type == Type::kFloat32) return read<Floats>(from);
  return type == Type::kFloat16 ? from_float16(read<Halves>(from)) : (Floats)(zero_extend(read<Halves>(from)) << 16);
}

WARPNET_INLINE void narrow(char* to, Type type, Floats x) {
  if (type == Type::kFloat32) return write(to, x);
  write(to, type == Type::kFloat16 ? to_float16(x) : __builtin_convertvector(nearest_bfloat16(x) >> 16, Halves));
}

__attribute__((noinline)) Floats widen_some(const char* from, Type type, long count) {
  char padded[sizeof(Floats)] = {};
  std::memcpy(padded, from, count * bytes_of(type));
  return widen(padded, type);
}

__attribute__((noinline)) void narrow_some(char* to, Type type, Floats x, long count) {
  char padded[sizeof(Floats)];
  narrow(padded, type, x);
  std::memcpy(to, padded, count * bytes_of(type));
}

// The elements from `index` on. Only `left` of them exist; any further lanes are zeros.
WARPNET_INLINE Floats load(Data data, long index, long left) {
  const char* from = data.bytes + index * bytes_of(data.type);
  return left >= kLanes ? widen(from, data.type) : widen_some(from, data.type, left);
}

WARPNET_INLINE void store(Data data, long index, long left, Floats x) {
  char* to = data.bytes + index * bytes_of(data.type);
  left >= kLanes ? narrow(to, data.type, x) : narrow_some(to, data.type, x, left);
}

// Calls `body(index, left)` for each vector of `count` elements. Whole ones have a loop that never tests `left`.
template <class Body>
WARPNET_INLINE void for_vectors(long count, const Body& body) {
  long index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, kLanes);
  if (index < count) body(index, count - index);
}

float element(Data data, long index) {
  return data.type == Type::kFloat32 ? read<float>(data.bytes + 4 * index) : load(data, index, 1)[0];
}

// Copies `count` elements, converting them.
void copy(Data from, long from_index, Data to, long to_index, long count) {
  const char* source = from.bytes + from_index * bytes_of(from.type);
  char* target = to.bytes + to_index * bytes_of(to.type);
  long i = 0;
  const auto whole_vectors = [&](Type from_type, Type to_type) __attribute__((always_inline)) {
    for (; i + kLanes <= count; i += kLanes) {
      narrow(target + i * bytes_of(to_type), to_type, widen(source + i * bytes_of(from_type), from_type));
    }
  };
  if (from.type == Type::kFloat32 && to.type == Type::kFloat32) whole_vectors(Type::kFloat32, Type::kFloat32);
  if (from.type == Type::kBfloat16 && to.type == Type::kFloat32) whole_vectors(Type::kBfloat16, Type::kFloat32);
  for (; i < count; i += kLanes) store(to, to_index + i, count - i, load(from, from_index + i, count - i));
}

void round_all(float* values, long count, Type type) {
  if (type == Type::kFloat32) return;
  const Data data = floats(values);
  for (long i = 0; i < count; i += kLanes) store(data, i, count - i, rounded(load(data, i, count - i), type));
}

// Lane i of the result is the sum of the lanes i, i + 4, i + 8 and so on.
WARPNET_INLINE FourFloats fold(Floats x) {
  FourFloats total = read<FourFloats>(&x);
  WARPNET_UNROLL
  for (int part = 1; part < kLanes / 4; ++part) total += read<FourFloats>((const char*)&x + 16 * part);
  return total;
}

WARPNET_INLINE float sum(Floats x) {
  const FourFloats four = fold(x);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

// Combines all the lanes, and gives the result in each.
template <class Vector, class Combine>
WARPNET_INLINE Vector across_lanes(Vector x, const Combine& combine) {
  WARPNET_UNROLL
  for (int step = kLanes / 2; step > 0; step /= 2) x = combine(x, __builtin_shuffle(x, lane_numbers() ^ step));
  return x;
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// As the functions below, for AVX2, whose shuffles are quick only within each half of a vector.
template <class Combine>
WARPNET_INLINE Floats combine_each(const Floats* rows, const Combine& combine) {
  const auto pairs = [&](Floats a, Floats b) {
    return combine(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xDD));
  };
  const Floats low = pairs(pairs(rows[0], rows[1]), pairs(rows[2], rows[3]));
  const Floats high = pairs(pairs(rows[4], rows[5]), pairs(rows[6], rows[7]));
  return combine(_mm256_blend_ps(low, high, 0xF0), _mm256_permute2f128_ps(low, high, 0x21));
}

void transpose_square(const float* from, long from_stride, float* to, long to_stride) {
  WARPNET_UNROLL
  for (int half = 0; half < 2; ++half, from += 4) {
    Floats rows[4];
    WARPNET_UNROLL
    for (int i = 0; i < 4; ++i) rows[i] = _mm256_loadu2_m128(from + (i + 4) * from_stride, from + i * from_stride);
    const Floats pairs[2][2] = {{_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])},
                                {_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])}};
    WARPNET_UNROLL
    for (int i = 0; i < 2; ++i, to += 2 * to_stride) {
      write(to, _mm256_shuffle_ps(pairs[i][0], pairs[i][1], 0x44));
      write(to + to_stride, _mm256_shuffle_ps(pairs[i][0], pairs[i][1], 0xEE));
    }
  }
}
#else
// Lane i of the result combines the lanes of `rows[i]`, which it overwrites.
template <class Combine>
WARPNET_INLINE Floats combine_each(Floats* rows, const Combine& combine) {
  const Ints even = 2 * lane_numbers();
  WARPNET_UNROLL
  for (int round = 1; round <= __builtin_ctz(kLanes); ++round) {
    WARPNET_UNROLL
    for (int i = 0; i < kLanes >> round; ++i) {
      const Floats a = rows[2 * i], b = rows[2 * i + 1];
      rows[i] = combine(__builtin_shuffle(a, b, even), __builtin_shuffle(a, b, even + 1));
    }
  }
  return rows[0];
}

// Interleaving the two halves of the rows, once for each bit of a lane's number, swaps rows and columns.
WARPNET_INLINE void transpose(Floats (&rows)[kLanes]) {
  const Ints low = (lane_numbers() >> 1) + (lane_numbers() & 1) * kLanes, high = low + kLanes / 2;
  WARPNET_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Floats mixed[kLanes];
    WARPNET_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = __builtin_shuffle(rows[i], rows[i + kLanes / 2], low);
      mixed[2 * i + 1] = __builtin_shuffle(rows[i], rows[i + kLanes / 2], high);
    }
    WARPNET_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

// Transposes a square of `kLanes` rows from one matrix into another.
void transpose_square(const float* from, long from_stride, float* to, long to_stride) {
  Floats rows[kLanes];
  WARPNET_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = read<Floats>(from + i * from_stride);
  transpose(rows);
  WARPNET_UNROLL
  for (int i = 0; i < kLanes; ++i) write(to + i * to_stride, rows[i]);
}
#endif

WARPNET_INLINE Floats sum_each(Floats* rows) {
  return combine_each(rows, [](Floats a, Floats b) { return a + b; });
}

}  // namespace
}  // namespace warpnet::cpu
