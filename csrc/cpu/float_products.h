// The products, in floats, of a *block* of 16 rows of weights with a few vectors or with a panel.
#pragma once

#include "cpu/panel.h"
#include "cpu/rows.h"

namespace warpnet::cpu {
namespace {

constexpr long kBlock = kBandRows;
// Of a panel, which then stays in the L1 cache. AVX2's are narrow enough to be read from the L2.
constexpr long kDepthAtOnce = kLanes == 8 ? 384 : 128;

// Vectors meet a *quarter* of a block at a time, and as many of them together as there are registers for.
constexpr int kQuarter = kBlock / 4, kVectorsAtOnce = kRegisters / 8;

struct Vectors {
  const float* values;  // with zeros up to a whole vector
  long count, stride;
};

// The products of some vectors with a quarter's plain rows, which are widened in registers. For every `kLanes` columns
// it prefetches `lines` more from `upcoming`.
template <Type kType, int kVectors>
void quarter_sums(const char* const* rows, long depth, const Vectors& x, const char*& upcoming, long lines,
                  float* out) {
  Floats totals[round_up(kVectors * kQuarter, kLanes)] = {};
  const char* ahead = upcoming;
  const auto add = [&](long k, const auto& widened) {
    Floats values[kQuarter];
    WARPNET_UNROLL
    for (int r = 0; r < kQuarter; ++r) values[r] = widened(rows[r] + k * bytes_of(kType));
    WARPNET_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats elements = in_register(read<Floats>(x.values + v * x.stride + k));
      WARPNET_UNROLL
      for (int r = 0; r < kQuarter; ++r) {
        totals[v * kQuarter + r] = multiply_add(values[r], elements, totals[v * kQuarter + r]);
      }
    }
  };
  if (const long rest = depth % kLanes) {
    add(depth - rest, [&](const char* from) { return widen_some(from, kType, rest); });
  }
  for (long k = 0; k + kLanes <= depth; k += kLanes) {
    for (long line = 0; line < lines; ++line, ahead += 64) prefetch(ahead);
    add(k, [](const char* from) { return widen(from, kType); });
  }
  upcoming = ahead;
  WARPNET_UNROLL
  for (int first = 0; first < kVectors * kQuarter; first += kLanes) {
    const Floats sums = sum_each(totals + first);
    WARPNET_UNROLL
    for (int i = 0; i < kLanes; i += kQuarter) {
      const int v = (first + i) / kQuarter;
      if (v < kVectors) write(out + v * kBlock, read<FourFloats>((const float*)&sums + i));
    }
  }
}

template <Type kType>
constexpr decltype(&quarter_sums<kType, 1>) kQuarterSums[] = {quarter_sums<kType, 1>, quarter_sums<kType, 2>,
                                                              quarter_sums<kType, least(3, kVectorsAtOnce)>,
                                                              quarter_sums<kType, kVectorsAtOnce>};

// The products of `count` rows of plain values with each vector, as `[vectors][kBlock]`.
template <Type kType>
void plain_sums(const char* values, long stride, long count, long depth, const Vectors& x, float* out) {
  const long row_bytes = stride * bytes_of(kType), passes = ceil_div(x.count, kVectorsAtOnce);
  const long lines = ceil_div(kQuarter * kLanes * bytes_of(kType), 64 * passes);
  for (long first = 0; first < count; first += kQuarter) {
    const char* rows[kQuarter];
    for (int r = 0; r < kQuarter; ++r) rows[r] = values + least(first + r, count - 1) * row_bytes;
    const char *upcoming = rows[0] + kQuarter * row_bytes + kPrefetchBytes, *end = upcoming + kQuarter * row_bytes;
    for (long done = 0; done < x.count; done += kVectorsAtOnce) {
      const Vectors some{x.values + done * x.stride, least(kVectorsAtOnce, x.count - done), x.stride};
      kQuarterSums<kType>[some.count - 1](rows, depth, some, upcoming, upcoming < end ? lines : 0,
                                          out + done * kBlock + first);
    }
  }
}

// As `plain_sums`, for whole blocks. Each quarter has one row of every stream.
template <Type kType>
void streamed_sums(const Matrix& weight, const Streams& streams, const Vectors& x) {
  const long depth = weight.columns;
  for (long row = 0; row < kBlock; ++row) {
    const char *rows[kQuarter], *unused = nullptr;
    for (int s = 0; s < kQuarter; ++s) {
      rows[s] = weight.data.bytes + (streams.rows[s % kStreams] + row) * depth * bytes_of(kType);
    }
    for (long done = 0; done < x.count; done += kVectorsAtOnce) {
      const Vectors some{x.values + done * x.stride, least(kVectorsAtOnce, x.count - done), x.stride};
      float sums[kVectorsAtOnce][kBlock];
      kQuarterSums<kType>[some.count - 1](rows, depth, some, unused, 0, sums[0]);
      for (long v = 0; v < some.count; ++v) {
        for (int s = 0; s < kStreams; ++s) streams.sums[s][(done + v) * kBlock + row] = sums[v][s];
      }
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

// The sums of `count` rows of the weight with each vector, as `[vectors][kBlock]`.
void float_vector_sums(const Matrix& weight, long first, long count, const Vectors& x, float* scratch, float* out) {
  const long depth = weight.columns;
  if (count < kBlock) std::memset(out, 0, x.count * kBlock * sizeof(float));
  if (has_fp8_tile_scales(weight) && first % kBandRows == 0 && x.count <= kVectorsAtOnce) {
    for (long i = 0; i < x.count; ++i) fp8_sums(weight, first / kBandRows, x.values + i * x.stride, out + i * kBlock);
  } else if (weight.bits || weight.data.type == Type::kFloat32) {
    const Strided values = float_rows(weight, first, count, scratch);
    plain_sums<Type::kFloat32>((const char*)values.values, values.row_stride, count, depth, x, out);
  } else {
    const auto sums_of = weight.data.type == Type::kFloat16 ? plain_sums<Type::kFloat16> : plain_sums<Type::kBfloat16>;
    sums_of(weight.data.bytes + first * depth * bytes_of(weight.data.type), depth, count, depth, x, out);
  }
}

// The sums of a whole block of each stream of a plain matrix with each vector.
void float_stream_sums(const Matrix& weight, const Streams& streams, const Vectors& x) {
  if (weight.data.type == Type::kFloat32) return streamed_sums<Type::kFloat32>(weight, streams, x);
  (weight.data.type == Type::kFloat16 ? streamed_sums<Type::kFloat16> : streamed_sums<Type::kBfloat16>)(weight, streams,
                                                                                                        x);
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
