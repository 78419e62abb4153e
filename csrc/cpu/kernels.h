// The params of the CPU's kernels, and the table of them that each instruction set fills.
// warpnet/backends/numpy defines what each computes. Sizes and offsets count elements.
#pragma once

#include <cstdint>

#include "cpu/team.h"

namespace warpnet::cpu {

// warpnet/backends/native/lowering.py lists the names of these three in the same order.
enum class Type { kFloat32, kFloat16, kBfloat16, kInt32, kUint8 };
enum class Activation { kNone, kGelu, kGeluTanh, kRelu, kSilu, kTanh };
enum class NormKind { kNone, kLayer, kRms, kL2 };

constexpr long kPageTokens = 64, kMaxHeadSize = 128;
constexpr long kLiveCount = 0, kStarts = 3;  // in the table of a packed batch

// A tensor's memory. One that an op lacks is null.
struct Data {
  char* bytes;
  Type type;
};

// The layout of a grouped format. A `group` of 0 marks any other matrix.
struct Grouping {
  long block, group, low, band_bytes;
  long scale_steps, offsets, offset_steps, codes;  // the byte of a band where each starts, or 0 if it is absent
  Type floats;
  Data places;  // of act-order
};

struct Matrix {
  Data data;
  long rows, columns;
  long bits;        // of a code, or 0 for plain values
  Type type;        // of the values, to which plain ones may be widened
  long input_bits;  // the fewest to which a product with codes may round its input, or 0
  Grouping grouping;
};

struct Norm {
  NormKind kind;
  float eps;
  Data weight, bias;
};

struct Heads {
  long count, kv_count, size;
};

struct Rotation {
  Data positions, table;
  long table_rows, width;
  Norm query_norm, key_norm;
};

struct Cache {
  Data pool, lengths, first_pages, pages;
  long pool_pages, layers, layer, listed_pages;
};

// Some columns of a matrix whose rows are `stride` apart.
struct Columns {
  Data data;
  long first, stride;
};

struct LinearParams {
  Data x, bias, residual, out;
  Matrix weight;
  Norm pre_norm;
  Activation activation;
  long rows;
  bool gated;
};

struct AttentionParams {
  Columns q, k, v;
  Data table, bias, out;
  Heads heads;
  long rows, key_rows, sequences, window, bias_reach;
  float scale;
  bool causal;
  Rotation rotation;  // only with a cache
  Cache cache;
};

struct RotaryParams {
  Data qkv, out;
  Heads heads;
  Rotation rotation;
  long rows;
};

struct NormalizeParams {
  Data x, residual, out;
  Norm norm;
  long rows, width;
};

struct EmbedParams {
  Matrix tables[3];
  Data ids[3], out;
  Norm norm;
  long lookups, rows;
};

struct Kernels {
  void (*linear)(const LinearParams&, Team&);
  void (*attention)(const AttentionParams&, Team&);
  void (*rotary)(const RotaryParams&, Team&);
  void (*normalize)(const NormalizeParams&, Team&);
  void (*embed)(const EmbedParams&, Team&);
};

struct Variant {
  const char* name;
  const Kernels* kernels;
};

// The variants that this processor runs, fastest first, and then one whose name is null.
const Variant* variants();

// Whether the processor has dot products of bfloat16 pairs that beat two fused multiply-adds.
bool has_fast_bfloat16();

// Throws std::out_of_range. A kernel checks its indices before it shares out any work.
[[noreturn]] void refuse_index(const char* what, long index, long count);

}  // namespace warpnet::cpu
