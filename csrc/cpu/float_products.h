// The products, in floats, of a *block* of 16 rows of weights with a few vectors or with a panel.
#pragma once

#include "cpu/panel.h"
#include "cpu/rows.h"

namespace warpnet::cpu {
namespace {

constexpr long kBlock = kBandRows;
constexpr long kDepthAtOnce = 128;  // of a panel, which then stays in the L1 cache

// The products of `x` with `count` rows of plain values, which are widened in registers.
template <Type kType>
void plain_sums(const char* values, long stride, long count, long depth, const float* x, float* out) {
  constexpr int kRows = 4;
  constexpr long kBytes = bytes_of(kType);
  for (long first = 0; first < count; first += kRows) {
    const char* rows[kRows];
    Floats totals[kRows] = {};
    WARPNET_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = values + least(first + r, count - 1) * stride * kBytes;
    const char* upcoming = rows[0] + kRows * stride * kBytes + kPrefetchBytes;
    long k = 0;
    for (; k + kLanes <= depth; k += kLanes, upcoming += kRows * kLanes * kBytes) {
      WARPNET_UNROLL
      for (int line = 0; line < kRows * kLanes * kBytes; line += 64) prefetch(upcoming + line);
      WARPNET_UNROLL
      for (int r = 0; r < kRows; ++r) {
        totals[r] = multiply_add(widen(rows[r] + k * kBytes, kType), read<Floats>(x + k), totals[r]);
      }
    }
    WARPNET_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (k < depth) totals[r] += widen_some(rows[r] + k * kBytes, kType, depth - k) * read<Floats>(x + k);
      out[first + r] = sum(totals[r]);
    }
  }
}

// `count` rows of a matrix as float32: where they lie if they can be, and otherwise decoded into `scratch`.
Strided float_rows(const Matrix& matrix, long first, long count, float* scratch) {
  const long depth = matrix.columns, room = round_up(depth, kTileColumns);
  if (matrix.data.type == Type::kFloat32) {
    return {(const float*)matrix.data.bytes + first * depth, count, depth, depth, 1};
  }
  for (long row = 0; row < count; ++row) read_row(matrix, first + row, scratch + row * room);
  return {scratch, count, depth, room, 1};
}

// The sums of `count` rows of the weight with each of `rows` vectors, as `[rows][kBlock]`.
void float_vector_sums(const Matrix& weight, long first, long count, const float* x, long x_stride, long rows,
                       float* scratch, float* out) {
  const long depth = weight.columns;
  if (count < kBlock) std::memset(out, 0, rows * kBlock * sizeof(float));
  if (has_fp8_tile_scales(weight) && first % kBandRows == 0) {
    for (long row = 0; row < rows; ++row) fp8_sums(weight, first / kBandRows, x + row * x_stride, out + row * kBlock);
  } else if (weight.bits || weight.data.type == Type::kFloat32) {
    const Strided values = float_rows(weight, first, count, scratch);
    for (long row = 0; row < rows; ++row) {
      plain_sums<Type::kFloat32>((const char*)values.values, values.row_stride, count, depth, x + row * x_stride,
                                 out + row * kBlock);
    }
  } else {
    const auto sums_of = weight.data.type == Type::kFloat16 ? plain_sums<Type::kFloat16> : plain_sums<Type::kBfloat16>;
    const char* values = weight.data.bytes + first * depth * bytes_of(weight.data.type);
    for (long row = 0; row < rows; ++row) sums_of(values, depth, count, depth, x + row * x_stride, out + row * kBlock);
  }
}

// The sums of a block of weights with a panel, as `[kBlock][width]`.
template <bool kPairs>
void float_panel_sums(const Strided& weights, const float* panel, long width, const float* upcoming, float* out) {
  if (weights.rows < kBlock) std::memset(out, 0, kBlock * width * sizeof(float));
  for (long k = 0; k < weights.depth; k += kDepthAtOnce) {
    const Strided part{weights.values + k, weights.rows, least(kDepthAtOnce, weights.depth - k), weights.row_stride, 1};
    multiply<kPairs>(part, panel + k * width, width, out, k > 0, upcoming ? upcoming + k * kBlock : nullptr);
  }
}

}  // namespace
}  // namespace warpnet::cpu
