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

template <int kVectors>
void multiply_vectors(const Strided& a, const float* panel, float* out, bool add, const float* upcoming) {
  constexpr int kRows = kMostRowsAtOnce * kVectors < kRegisters ? kMostRowsAtOnce : kMostRowsAtOnce / 2;
  constexpr int kWidth = kVectors * kLanes;
  const long depth = a.depth, step = a.depth_stride, upcoming_step = upcoming ? kRows : 0;
  if (!upcoming) upcoming = panel;
  for (long first = 0; first < a.rows; first += kRows, out += kRows * kWidth) {
    const float* rows[kRows];
    Floats totals[kRows][kVectors] = {};
    WARPNET_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = a.values + least(first + r, a.rows - 1) * a.row_stride;
    for (long k = 0; k < depth; ++k, upcoming += upcoming_step) {
      __builtin_prefetch(upcoming, 0, 2);
      Floats tokens[kVectors];
      WARPNET_UNROLL
      for (int v = 0; v < kVectors; ++v) tokens[v] = read<Floats>(panel + k * kWidth + v * kLanes);
      WARPNET_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats element = splat(read<float>(rows[r] + k * step));
        WARPNET_UNROLL
        for (int v = 0; v < kVectors; ++v) totals[r][v] = multiply_add(element, tokens[v], totals[r][v]);
      }
    }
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
void multiply(const Strided& a, const float* panel, long width, float* out, bool add, const float* upcoming = nullptr) {
  if (width == kLanes) return multiply_vectors<1>(a, panel, out, add, upcoming);
  if (width == 2 * kLanes) return multiply_vectors<2>(a, panel, out, add, upcoming);
  multiply_vectors<3>(a, panel, out, add, upcoming);
}

}  // namespace
}  // namespace warpnet::cpu
