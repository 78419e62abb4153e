// Linear layers, with their norm, bias, activation, gate and residual. Work is shared out by *blocks* of 16 outputs.
#pragma once

#include "cpu/activation.h"
#include "cpu/banded.h"
#include "cpu/panel.h"
#include "cpu/rows.h"

namespace warpnet::cpu {
namespace {

constexpr long kBlock = kBandRows;
constexpr long kMostVectorRows = kLanes == 16 ? 4 : 3;  // more rows than this fill enough of a panel to be faster there
constexpr long kDepthAtOnce = 128;                      // of a panel, which then stays in the L1 cache
constexpr long kGroupFloats = 1 << 17;                  // of the panels that meet each block: they stay in the L2 cache
constexpr long kSlabGroups = 8;                         // transposed at a time, which bounds the scratch

long outputs_of(const LinearParams& p) { return p.gated ? p.weight.rows / 2 : p.weight.rows; }

// Row `row` of the input after its norm, with zeros up to `room`.
void prepare_row(const LinearParams& p, long row, float* out, long room) {
  const long depth = p.weight.columns;
  copy(p.x, row * depth, floats(out), 0, depth);
  std::memset(out + depth, 0, (room - depth) * sizeof(float));
  if (p.pre_norm.kind == NormKind::kNone) return;
  normalize_row(out, depth, p.pre_norm);
  round_all(out, depth, p.weight.type);
}

// Turns the sums of a block, `[rows][kBlock]`, into results. With a gate, `ups` are the up projection's sums.
void finish_block(const LinearParams& p, long first_row, long rows, long first, const float* sums, const float* ups) {
  const long outputs = outputs_of(p);
  const Data residual = p.residual, out = p.out;
  const Activation activation = p.activation;
  const bool gated = p.gated;
  for (long i = 0; i < least(kBlock, outputs - first); i += kLanes) {
    const long column = first + i, left = outputs - column;
    const Floats bias = p.bias.bytes ? load(p.bias, column, left) : Floats{};
    const Floats up_bias = p.bias.bytes && gated ? load(p.bias, outputs + column, left) : Floats{};
    for (long row = 0; row < rows; ++row) {
      const long index = (first_row + row) * outputs + column;
      Floats y = activate(read<Floats>(sums + row * kBlock + i) + bias, activation);
      if (gated) y *= read<Floats>(ups + row * kBlock + i) + up_bias;
      if (residual.bytes) y += load(residual, index, left);
      store(out, index, left, y);
    }
  }
}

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
    const char* upcoming = rows[0] + 2 * kRows * stride * kBytes;
    long k = 0;
    for (; k + kLanes <= depth; k += kLanes, upcoming += kRows * kLanes * kBytes) {
      WARPNET_UNROLL
      for (int line = 0; line < kRows * kLanes * kBytes; line += 64) __builtin_prefetch(upcoming + line);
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
  if (matrix.data.type == Type::kFloat32)
    return {(const float*)matrix.data.bytes + first * depth, count, depth, depth, 1};
  for (long row = 0; row < count; ++row) read_row(matrix, first + row, scratch + row * room);
  return {scratch, count, depth, room, 1};
}

// Whether `band_sums` serves. It takes each scale out of its sum, so it cannot round each weight to 16 bits.
bool sums_codes(const Matrix& matrix) { return matrix.bits && !matrix.grouping.group && matrix.type == Type::kFloat32; }

// The sums of `count` rows of the weight with each of `rows` prepared vectors, as `[rows][kBlock]`.
void vector_sums(const Matrix& weight, long first, long count, const float* x, long x_stride, long rows, float* scratch,
                 float* out) {
  const long depth = weight.columns;
  if (sums_codes(weight)) {
    const auto sums_of = weight.bits == 8 ? band_sums<8> : band_sums<4>;
    const long band = first / kBandRows, skipped = first % kBandRows;  // an up projection may start within a band
    for (long row = 0; row < rows; ++row) {
      float sums[2 * kBandRows];
      sums_of(weight, band, x + row * x_stride, sums);
      if (skipped + count > kBandRows) sums_of(weight, band + 1, x + row * x_stride, sums + kBandRows);
      std::memcpy(out + row * kBlock, sums + skipped, count * sizeof(float));
    }
  } else if (weight.bits || weight.type == Type::kFloat32) {
    const Strided values = float_rows(weight, first, count, scratch);
    for (long row = 0; row < rows; ++row) {
      plain_sums<Type::kFloat32>((const char*)values.values, values.row_stride, count, depth, x + row * x_stride,
                                 out + row * kBlock);
    }
  } else {
    const auto sums_of = weight.type == Type::kFloat16 ? plain_sums<Type::kFloat16> : plain_sums<Type::kBfloat16>;
    const char* values = weight.data.bytes + first * depth * bytes_of(weight.type);
    for (long row = 0; row < rows; ++row) sums_of(values, depth, count, depth, x + row * x_stride, out + row * kBlock);
  }
}

// A few rows, as in a decoder's step: the time goes to reading the weights.
void linear_on_vectors(const LinearParams& p, Team& team) {
  const Matrix& weight = p.weight;
  const long outputs = outputs_of(p), tiles = ceil_div(weight.columns, kTileColumns), room = tiles * kTileColumns;
  const bool spreads = sums_codes(weight);
  const long stride = spreads ? tiles * kSpreadFloats : room;
  float* x = team.reserve(p.rows * stride + room, weight.bits && !spreads ? kBlock * room : 0);
  for (long row = 0; row < p.rows; ++row) {
    float* plain = x + (spreads ? p.rows : row) * stride;
    prepare_row(p, row, plain, room);
    if (spreads) (weight.bits == 8 ? spread<8> : spread<4>)(plain, tiles, x + row * stride);
  }
  for_each(team, ceil_div(outputs, kBlock), p.rows * kBlock * room, [&](long block, float* scratch) {
    const long first = block * kBlock, count = least(kBlock, outputs - first);
    float sums[2][kMostVectorRows * kBlock];
    for (long half = 0; half <= p.gated; ++half) {
      if (count < kBlock) std::memset(sums[half], 0, sizeof sums[half]);
      vector_sums(weight, half * outputs + first, count, x, stride, p.rows, scratch, sums[half]);
    }
    finish_block(p, 0, p.rows, first, sums[0], sums[1]);
  });
}

// The sums of a block of weights with a panel, as `[width][kBlock]`.
void panel_sums(const Strided& weights, const float* panel, long width, const float* upcoming, float* out) {
  alignas(64) float tile[kBlock * kPanelTokens];
  if (weights.rows < kBlock) std::memset(tile, 0, sizeof tile);
  for (long k = 0; k < weights.depth; k += kDepthAtOnce) {
    const Strided part{weights.values + k, weights.rows, least(kDepthAtOnce, weights.depth - k), weights.row_stride, 1};
    multiply(part, panel + k * width, width, tile, k > 0, upcoming ? upcoming + k * kBlock : nullptr);
  }
  for (long token = 0; token < width; token += kLanes) {
    for (long i = 0; i < kBlock; i += kLanes) {
      transpose_square(tile + i * width + token, width, out + token * kBlock + i, kBlock);
    }
  }
}

// Many rows: the time goes to arithmetic. Each block of weights is decoded once for a group of panels.
void linear_on_panels(const LinearParams& p, Team& team) {
  const Matrix& weight = p.weight;
  const long outputs = outputs_of(p), blocks = ceil_div(outputs, kBlock), room = round_up(weight.columns, kTileColumns);
  const long group = most(kGroupFloats / (room * kPanelTokens), 2) * kPanelTokens, slab = kSlabGroups * group;
  float* panels = team.reserve(round_up(least(p.rows, slab), kLanes) * room, 2 * kBlock * room);
  for (long start = 0; start < p.rows; start += slab) {
    const long rows = least(slab, p.rows - start);
    const auto width_at = [&](long token) { return least(kPanelTokens, round_up(rows - token, kLanes)); };

    for_each(team, ceil_div(rows, kLanes), kRowCost * kLanes * room, [&](long vector, float* scratch) {
      const long token = vector * kLanes, live = least(kLanes, rows - token);
      for (long i = 0; i < live; ++i) prepare_row(p, start + token + i, scratch + i * room, room);
      std::memset(scratch + live * room, 0, (kLanes - live) * room * sizeof(float));
      const long lane = token % kPanelTokens, width = width_at(token - lane);
      float* to = panels + (token - lane) * room + lane;
      for (long k = 0; k < room; k += kLanes) transpose_square(scratch + k, room, to + k * width, width);
    });

    for_each(team, ceil_div(rows, group) * blocks, least(rows, group) * kBlock * room, [&](long item, float* scratch) {
      const long first = item % blocks * kBlock, count = least(kBlock, outputs - first), begin = item / blocks * group;
      Strided weights[2];
      for (long half = 0; half <= p.gated; ++half) {
        weights[half] = float_rows(weight, half * outputs + first, count, scratch + half * kBlock * room);
      }
      for (long token = begin; token < least(begin + group, rows); token += kPanelTokens) {
        alignas(64) float sums[2][kPanelTokens * kBlock];
        const bool prefetches = token == begin && weight.data.type == Type::kFloat32;
        for (long half = 0; half <= p.gated; ++half) {
          const float* next_block = prefetches ? weights[half].values + kBlock * weight.columns : nullptr;
          panel_sums(weights[half], panels + token * room, width_at(token), next_block, sums[half]);
        }
        finish_block(p, start + token, least(kPanelTokens, rows - token), first, sums[0], sums[1]);
      }
    });
  }
}

void linear(const LinearParams& p, Team& team) {
  p.rows <= kMostVectorRows ? linear_on_vectors(p, team) : linear_on_panels(p, team);
}

}  // namespace
}  // namespace warpnet::cpu
