// The kernels that treat each row alone: norms, embeddings, rotation and arithmetic. Pooling is here too.
#pragma once

#include "cpu/activation.h"
#include "cpu/fp8.h"
#include "cpu/grouped.h"
#include "cpu/mxfp4.h"
#include "cpu/sequences.h"

namespace warpnet::cpu {
namespace {

constexpr long kRowCost = 16;  // an element of such a kernel takes as long as this many multiply-adds of a product

// The values of one row of any matrix, in the order in which its columns are stored. `out` needs room for whole tiles.
void read_row(const Matrix& matrix, long row, float* out) {
  if (matrix.format == Format::kGrouped) return decode_grouped_row(matrix, row, out);
  if (matrix.format == Format::kFp8) return decode_fp8_row(matrix, row, out);
  if (matrix.format == Format::kMxfp4) return decode_mxfp4_row(matrix, row, out);
  if (matrix.bits == 8) return decode_banded_row<8>(matrix, row, out);
  if (matrix.bits == 4) return decode_banded_row<4>(matrix, row, out);
  copy(matrix.data, row * matrix.columns, floats(out), 0, matrix.columns);
}

void normalize_row(float* values, long width, const Norm& norm, float gain = 1) {
  if (norm.kind == NormKind::kNone) return;
  const Data row = floats(values);
  if (norm.kind == NormKind::kLayer) {
    Floats total{};
    for_vectors(width, [&](long i, long left) __attribute__((always_inline)) { total += load(row, i, left); });
    const float mean = sum(total) / width;
    for_vectors(width, [&](long i, long left)
                           __attribute__((always_inline)) { store(row, i, left, load(row, i, left) - mean); });
  }
  Floats squares{};
  for (long first = 0; first < width; first += 64 * kLanes) {
    Floats run{};  // a single sum would lose digits along a very wide row
    for_vectors(least(width - first, 64 * kLanes), [&](long i, long left) __attribute__((always_inline)) {
      const Floats x = load(row, first + i, left);
      run = multiply_add(x, x, run);
    });
    squares += run;
  }
  float divisor = __builtin_sqrtf(norm.kind == NormKind::kL2 ? sum(squares) : sum(squares) / width + norm.eps);
  if (norm.kind == NormKind::kL2 && divisor < norm.eps) divisor = norm.eps;
  const float factor = gain / divisor;
  const auto finish = [&](Data weight, Data bias) __attribute__((always_inline)) {
    for_vectors(width, [&](long i, long left) __attribute__((always_inline)) {
      Floats y = load(row, i, left) * factor;
      if (weight.bytes) y *= load(weight, i, left);
      if (bias.bytes) y += load(bias, i, left);
      store(row, i, left, y);
    });
  };
  const auto is_float32 = [](Data data) { return !data.bytes || data.type == Type::kFloat32; };
  if (!is_float32(norm.weight) || !is_float32(norm.bias)) return finish(norm.weight, norm.bias);
  finish({norm.weight.bytes, Type::kFloat32}, {norm.bias.bytes, Type::kFloat32});
}

void add_row(float* values, Data other, long index, long width) {
  const Data row = floats(values);
  for (long i = 0; i < width; i += kLanes) {
    store(row, i, width - i, load(row, i, width - i) + load(other, index + i, width - i));
  }
}

// Row `row` of the rotary table: its cosines, then its sines.
void read_angles(const Rotation& rotation, long row, float* out) {
  if (rotation.table.bytes) return copy(rotation.table, row * rotation.width, floats(out), 0, rotation.width);
  const long half = rotation.width / 2, is_long = row >= rotation.short_rows;
  const float position = row - is_long * rotation.short_rows;
  copy(rotation.speeds, is_long * half, floats(out), 0, half);
  for (long i = 0; i < half; ++i) {
    const float angle = position * out[i];
    out[i] = __builtin_cosf(angle) * rotation.gain;
    out[half + i] = __builtin_sinf(angle) * rotation.gain;
  }
}

// Normalises and rotates the queries and keys of row `row`, whose values these are.
void rotate_row(float* values, long row, const Heads& heads, const Rotation& rotation) {
  const long half = rotation.width / 2;
  float angles[kMostHeadSize];
  read_angles(rotation, index_at(rotation.positions, row, rotation.table_rows), angles);
  for (long head = 0; head < heads.count + heads.kv_count; ++head, values += heads.size) {
    normalize_row(values, heads.size, head < heads.count ? rotation.query_norm : rotation.key_norm);
    const Data x = floats(values);
    for (long i = 0; i < half; i += kLanes) {
      const long left = half - i;
      const Floats cos = load(floats(angles), i, left), sin = load(floats(angles), half + i, left);
      const Floats low = load(x, i, left), high = load(x, half + i, left);
      store(x, i, left, low * cos - high * sin);
      store(x, half + i, left, high * cos + low * sin);
    }
  }
  for (long head = 0; head < heads.kv_count; ++head) {
    normalize_row(values + head * heads.size, heads.size, rotation.value_norm);
  }
}

void normalize(const NormalizeParams& p, Team& team) {
  team.reserve(0, p.width);
  for_each(team, p.rows, kRowCost * p.width, [&](long row, float* values) {
    copy(p.x, row * p.width, floats(values), 0, p.width);
    if (p.residual.bytes) add_row(values, p.residual, row * p.width, p.width);
    normalize_row(values, p.width, p.norm);
    copy(floats(values), 0, p.out, row * p.width, p.width);
  });
}

void post_norm(const PostNormParams& p, Team& team) {
  team.reserve(0, p.width);
  for_each(team, p.rows, kRowCost * p.width, [&](long row, float* values) {
    copy(p.x, row * p.width, floats(values), 0, p.width);
    normalize_row(values, p.width, p.norm);
    for (long i = 0; i < p.width; i += kLanes) {
      const long left = p.width - i, index = row * p.width + i;
      store(p.out, index, left, (load(floats(values), i, left) + load(p.residual, index, left)) * p.scale);
    }
  });
}

void embed(const EmbedParams& p, Team& team) {
  const long width = p.tables[0].columns, room = round_up(width, kTileColumns);
  for (long i = 0; i < p.lookups; ++i) check_indices("row", p.ids[i], p.rows, p.tables[i].rows);
  team.reserve(0, 3 * room);
  for_each(team, p.rows, kRowCost * width, [&](long row, float* total) {
    for (long i = 0; i < p.lookups; ++i) {
      const Data places = p.tables[i].grouping.places;
      float *values = i ? total + room : total, *stored = places.bytes ? total + 2 * room : values;
      read_row(p.tables[i], index_at(p.ids[i], row, p.tables[i].rows), stored);
      for (long column = 0; places.bytes && column < width; ++column) values[column] = stored[integer(places, column)];
      if (i) add_row(total, floats(total), room, width);
    }
    normalize_row(total, width, p.norm);
    copy(floats(total), 0, p.out, row * width, width);
  });
}

void rotary(const RotaryParams& p, Team& team) {
  const long width = (p.heads.count + 2 * p.heads.kv_count) * p.heads.size;
  check_indices("position", p.rotation.positions, p.rows, p.rotation.table_rows);
  team.reserve(0, width);
  for_each(team, p.rows, kRowCost * width, [&](long row, float* values) {
    copy(p.qkv, row * width, floats(values), 0, width);
    rotate_row(values, row, p.heads, p.rotation);
    copy(floats(values), 0, p.out, row * width, width);
  });
}

Floats pooled(const PoolParams& p, Pooling mode, Rows rows, long skip, long column) {
  const auto token = [&](long i) { return load(p.x, (rows.first + i) * p.width + column, p.width - column); };
  if (skip >= rows.count) return Floats{};
  if (mode == Pooling::kFirst || mode == Pooling::kLast) return token(mode == Pooling::kFirst ? skip : rows.count - 1);
  if (mode == Pooling::kMax) {
    Floats peak = token(skip);
    for (long i = skip + 1; i < rows.count; ++i) peak = larger_or_nan(peak, token(i));
    return peak;
  }
  Floats total{};
  double weights = 0;
  for (long i = skip; i < rows.count; ++i) {
    const float weight = mode == Pooling::kWeightedMean ? i + 1 : 1;
    total = multiply_add(token(i), splat(weight), total);
    weights += weight;
  }
  return total / float(mode == Pooling::kMeanSqrtLength ? __builtin_sqrt(weights) : weights);
}

void pool(const PoolParams& p, Team& team) {
  check_sequences(p.sequences, p.rows);
  const long skip = p.sequences.table.bytes ? most(integer(p.sequences.table, kPoolSkip), 0) : 0;
  for_each(team, p.sequences.count * p.mode_count, 4 * p.rows / p.sequences.count * p.width, [&](long item, float*) {
    const long sequence = item / p.mode_count;
    const Rows rows = sequence < live_count(p.sequences) ? rows_of(p.sequences, sequence, p.rows) : Rows{};
    for (long i = 0; i < p.width; i += kLanes) {
      store(p.out, item * p.width + i, p.width - i, pooled(p, p.modes[item % p.mode_count], rows, skip, i));
    }
  });
}

void map(const MapParams& p, Team& team) {
  constexpr long kPiece = 4096;
  for_each(team, ceil_div(p.size, kPiece), kRowCost * kPiece, [&](long piece, float*) {
    for (long i = piece * kPiece; i < least((piece + 1) * kPiece, p.size); i += kLanes) {
      const long left = p.size - i;
      const Floats x = load(p.x, i, left), other = p.other.bytes ? load(p.other, i, left) : splat(p.number);
      const Floats y = p.combine == Combine::kAdd ? x + other : p.combine == Combine::kMultiply ? x * other : x;
      store(p.out, i, left, activate(y, p.activation));
    }
  });
}

}  // namespace
}  // namespace warpnet::cpu
