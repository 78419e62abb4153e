// The matrix product under linear layers and attention.
//
// A *panel* holds up to three vectors of tokens, transposed, so that each lane is a token. The other operand is
// broadcast an element at a time, so weights, keys and values are read where they lie and are never repacked.
#pragma once

#include "cpu/simd.h"

namespace warpnet::cpu {
namespace {

constexpr long kPanelVectors = 3, kPanelTokens = kPanelVectors * kLanes;
constexpr long kMostRowsAtOnce = 8;

// Element (row, k) is at `values[row * row_stride + k * depth_stride]`.
struct Strided {
  const float* values;
  long rows, depth, row_stride, depth_stride;
};

#if defined(__AVX512VNNI__)
constexpr bool kBfloatDots = true;  // where `has_fast_bfloat16`
WARPNET_INLINE Floats add_pair_products(Floats a, Floats b, Floats totals) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(totals) : "v"(a), "v"(b));
  return totals;
}
#else
constexpr bool kBfloatDots = false;
WARPNET_INLINE Floats add_pair_products(Floats, Floats, Floats) { __builtin_trap(); }
#endif

// As `multiply_add`. AVX2's product needs every register, and g++ would move its totals about and spill them.
WARPNET_INLINE Floats add_products(Floats a, Floats b, Floats totals) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(totals) : "x"(a), "x"(b));
  return totals;
#else
  return multiply_add(a, b, totals);
#endif
}

template <int kVectors, bool kPairs, bool kDense>
void multiply_vectors(const Strided& a, const float* panel, float* out, bool add, const float* upcoming) {
  constexpr int kRows = kMostRowsAtOnce * kVectors < kRegisters ? kMostRowsAtOnce : kMostRowsAtOnce / 2;
  constexpr int kWidth = kVectors * kLanes;
  constexpr int kLines = kLanes == 8 ? 16 / kRows : 1;  // for each prefetch: AVX2 has few instructions to spare
  const long depth = a.depth, step = kDense ? 1 : a.depth_stride, upcoming_step = upcoming ? kRows * kLines : 0;
  if (!upcoming) upcoming = panel;
  for (long first = 0; first < a.rows; first += kRows, out += kRows * kWidth) {
    const float* rows[kRows];
    Floats totals[kRows][kVectors] = {};
    WARPNET_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = a.values + least(first + r, a.rows - 1) * a.row_stride;
    const auto add_line = [&](long k) __attribute__((always_inline)) {
      Floats tokens[kVectors];
      WARPNET_UNROLL
      for (int v = 0; v < kVectors; ++v) tokens[v] = read<Floats>(panel + k * kWidth + v * kLanes);
      WARPNET_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats element = (Floats)splat_word(rows[r] + k * step);
        WARPNET_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Floats& total = totals[r][v];
          total = kPairs ? add_pair_products(element, tokens[v], total) : add_products(element, tokens[v], total);
        }
      }
    };
    long k = 0;
    for (; k + kLines <= depth; k += kLines, upcoming += upcoming_step) {
      prefetch(upcoming);
      WARPNET_UNROLL
      for (int i = 0; i < kLines; ++i) add_line(k + i);
    }
    for (; kLines > 1 && k < depth; ++k) add_line(k);
    WARPNET_UNROLL
    for (int r = 0; r < kRows; ++r) {
      WARPNET_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* to = out + r * kWidth + v * kLanes;
        write(to, add ? totals[r][v] + read<Floats>(to) : totals[r][v]);
      }
    }
  }
}

// Writes or adds `a @ panel` to `out`. The panel and `out` are `width` wide, and `out` needs rows up to a multiple of
// `kMostRowsAtOnce`. Meanwhile as many floats as `a` has are prefetched from `upcoming`, if that is given.
// With `kPairs`, each element of both operands is two bfloat16 numbers.
template <bool kPairs = false>
void multiply(const Strided& a, const float* panel, long width, float* out, bool add, const float* upcoming = nullptr) {
  constexpr bool kOwn = kLanes == 8;  // whether rows without gaps have kernels of their own
  constexpr decltype(&multiply_vectors<1, kPairs, false>) kKernels[][kPanelVectors] = {
      {multiply_vectors<1, kPairs, false>, multiply_vectors<2, kPairs, false>, multiply_vectors<3, kPairs, false>},
      {multiply_vectors<1, kPairs, kOwn>, multiply_vectors<2, kPairs, kOwn>, multiply_vectors<3, kPairs, kOwn>}};
  kKernels[a.depth_stride == 1][width / kLanes - 1](a, panel, out, add, upcoming);
}

}  // namespace
}  // namespace warpnet::cpu
