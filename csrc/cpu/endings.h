// The ending of a matrix product, which turns a block's sums into results: bias, activation, gate and residual.
#pragma once

#include "cpu/activation.h"
#include "cpu/float_products.h"

namespace warpnet::cpu {
namespace {

// Rows of the input and the output that meet the same weights: those of one expert, say.
struct Span {
  long row, rows;
  long weight_row;  // where the weights start, and their biases. Those of an up projection follow the gate's
  long column;      // of the output
};

struct Product {
  Matrix weight;
  long outputs, out_stride;
  bool gated, residual_first;  // the residual is otherwise added after the activation
  Activation activation;
  Data bias, residual, out;
  Clamp clamp;
  const float* rows;  // the input, if it is float32 rows that are multiplied as they lie
};

WARPNET_INLINE Floats gate(Floats gate, Floats up, Clamp clamp) {
  if (!clamp.limit) return gate * up;
  const Floats limit = splat(clamp.limit);
  gate = gate > limit ? limit : gate;
  return times_sigmoid(gate, gate * clamp.alpha) * (larger(up > limit ? limit : up, -limit) + 1.0f);
}

// Calls `body(data, index, left, sums)` for each vector of a block's sums, and the `count` columns that go with them.
// Whole blocks of float32 have a loop of their own, from which the compiler drops every branch.
template <class Body>
WARPNET_INLINE void for_each_vector(Columns columns, long rows, long count, float* sums, const Body& body) {
  const auto loop = [&](Data data, long width) __attribute__((always_inline)) {
    for (long index = columns.first; rows > 0; --rows, index += columns.stride, sums += kBlock) {
      WARPNET_UNROLL
      for (long i = 0; i < kBlock; i += kLanes) {
        if (i < width) body(data, index + i, width - i, sums + i);
      }
    }
  };
  const Data data = columns.data;
  count == kBlock&& data.type == Type::kFloat32 ? loop({data.bytes, Type::kFloat32}, kBlock) : loop(data, count);
}

void add_rows(const Columns& from, long rows, long count, float* sums) {
  for_each_vector(from, rows, count, sums, [](Data data, long i, long left, float* own) {
    write(own, read<Floats>(own) + load(data, i, left));
  });
}

// Their rows lie too far apart for the processor to foresee.
void prefetch_results(const Product& p, const Span& span, long token, long rows, long first) {
  const long size = bytes_of(p.out.type), stride = p.out_stride * size;
  long byte = (span.row + token) * stride + (span.column + first) * size;
  for (; rows > 0; --rows, byte += stride) {
    prefetch(p.out.bytes + byte);
    if (p.residual.bytes) prefetch(p.residual.bytes + byte);
  }
}

void activate_and_gate(const Product& p, long count, float* sums, const float* ups) {
  activate_all(sums, count, p.activation);
  if (!p.gated) return;
  const Clamp clamp = p.clamp;
  for (long i = 0; i < count; i += kLanes) write(sums + i, gate(read<Floats>(sums + i), read<Floats>(ups + i), clamp));
}

// Writes the results of the block that starts at output `first`, for `rows` of the span from `token` on. The sums are
// `[rows][kBlock]`. With a gate, `ups` are the up projection's.
void finish(const Product& p, const Span& span, long token, long rows, long first, float* sums, float* ups) {
  const long count = least(kBlock, p.outputs - first), stride = p.out_stride;
  const long index = (span.row + token) * stride + span.column + first, weight_row = span.weight_row + first;
  if (p.bias.bytes) add_rows({p.bias, weight_row, 0}, rows, count, sums);
  if (p.bias.bytes && p.gated) add_rows({p.bias, weight_row + p.outputs, 0}, rows, count, ups);
  if (p.residual.bytes && p.residual_first) add_rows({p.residual, index, stride}, rows, count, sums);
  activate_and_gate(p, rows * kBlock, sums, ups);
  if (p.residual.bytes && !p.residual_first) add_rows({p.residual, index, stride}, rows, count, sums);
  for_each_vector({p.out, index, stride}, rows, count, sums,
                  [](Data out, long i, long left, float* own) { store(out, i, left, read<Floats>(own)); });
}

#if defined(__AVX512F__)
void add_panel_bias(Data bias, long first, long width, float* sums) {
  alignas(64) float values[kBlock];
  write(values, load(bias, first, kBlock));
  for (const float value : values) {
    for (long lane = 0; lane < width; lane += kLanes, sums += kLanes) write(sums, read<Floats>(sums) + value);
  }
}

// A vector holds a whole block, so the sums are transposed last, in registers, on their way to float32 results.
void finish_in_registers(const Product& p, const Span& span, long token, long rows, long first, float* sums, float* ups,
                         long width) {
  if (p.bias.bytes) add_panel_bias(p.bias, span.weight_row + first, width, sums);
  if (p.bias.bytes && p.gated) add_panel_bias(p.bias, span.weight_row + first + p.outputs, width, ups);
  activate_and_gate(p, kBlock * width, sums, ups);
  float* out = (float*)p.out.bytes;
  const float* residual = (const float*)p.residual.bytes;
  const long stride = p.out_stride;
  for (long lane = 0, index = (span.row + token) * stride + span.column + first; lane < rows; lane += kLanes) {
    Floats square[kLanes];
    WARPNET_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = read<Floats>(sums + i * width + lane);
    transpose(square);
    WARPNET_UNROLL
    for (int i = 0; i < kLanes; ++i, index += stride) {
      if (lane + i == rows) return;
      write(out + index, residual ? square[i] + read<Floats>(residual + index) : square[i]);
    }
  }
}
#endif

// As `finish`, for the sums of a panel, which are `[kBlock][width]`.
void finish_panel(const Product& p, const Span& span, long token, long rows, long first, float* sums, float* ups,
                  long width) {
#if defined(__AVX512F__)
  const bool plain_residual = !p.residual.bytes || (p.residual.type == Type::kFloat32 && !p.residual_first);
  if (p.out.type == Type::kFloat32 && plain_residual && first + kBlock <= p.outputs) {
    return finish_in_registers(p, span, token, rows, first, sums, ups, width);
  }
#endif
  alignas(64) float by_row[2][kPanelTokens * kBlock];
  for (long half = 0; half <= p.gated; ++half) {
    for (long lane = 0; lane < width; lane += kLanes) {
      for (long i = 0; i < kBlock; i += kLanes) {
        transpose_square((half ? ups : sums) + i * width + lane, width, by_row[half] + lane * kBlock + i, kBlock);
      }
    }
  }
  finish(p, span, token, rows, first, by_row[0], by_row[1]);
}

}  // namespace
}  // namespace warpnet::cpu
