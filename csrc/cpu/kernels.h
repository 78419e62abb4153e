// The params of the CPU's kernels, and the table of them that each instruction set fills.
// warpnet/backends/numpy defines what each computes. Sizes and offsets count elements.
#pragma once

#include <cstdint>

#include "cpu/team.h"

// Older compilers come with assemblers that do not know AMX. Their `amx` variant has none of it, and is never offered.
#if defined(__x86_64__) && defined(__linux__) && __GNUC__ >= 11
#define WARPNET_BUILDS_AMX 1
#else
#define WARPNET_BUILDS_AMX 0
#undef WARPNET_AMX
#endif

namespace warpnet::cpu {

// warpnet/backends/native lists the names of these in the same order.
enum class Type { kFloat32, kFloat16, kBfloat16, kInt32, kUint8 };
enum class Activation { kNone, kGelu, kGeluTanh, kRelu, kSilu, kTanh };
enum class NormKind { kNone, kLayer, kRms, kL2 };
enum class Format { kPlain, kBanded, kGrouped, kFp8, kMxfp4 };
enum class Pooling { kFirst, kLast, kMax, kMean, kMeanSqrtLength, kWeightedMean };
enum class Combine { kNone, kAdd, kMultiply };

constexpr long kPageTokens = 64;
constexpr long kLiveCount = 0, kPoolSkip = 2, kStarts = 3;  // in the table of a packed batch

// A tensor's memory. One that an op lacks is null.
struct Data {
  char* bytes;
  Type type;
};

// The layout of a grouped format. An FP8 matrix has only a `group`.
struct Grouping {
  long block, group, low;
  long scale_steps, offsets, offset_steps, codes;  // the byte of a band where each starts, or 0 if it is absent
  Type floats;
  Data places;  // of act-order
};

struct Matrix {
  Data data;
  long rows, columns;
  Format format;
  long band_bytes;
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

constexpr long kMostHeadSize = 512;  // Python's MAX_HEAD_SIZE, which every op checks before it gets here

// Without a `table`, its rows are computed from the next three fields, which are those of Python's `Angles`.
struct Rotation {
  Data positions;
  long table_rows, width;
  Data table, speeds;
  long short_rows;
  float gain;
  Norm query_norm, key_norm, value_norm;
};

struct Sequences {
  long count;
  Data table;
};

struct BlockTable {
  Sequences sequences;
  Data lengths, first_pages, pages;
  long listed_pages;
};

struct Cache {
  Data pool;  // of uint8 if it holds FP8
  BlockTable table;
  long pool_pages, layers, layer;
};

struct History {
  Data tokens;
  BlockTable table;
  long pool_pages;
};

// gpt-oss's gate. A `limit` of 0 stands for none.
struct Clamp {
  float limit, alpha;
};

// How a window moves along one axis of an image, and the number of `places` that it takes.
struct Slide {
  long size, places, window, stride, before, dilation;
};

struct Windows {
  long images, channels;
  Slide down, across;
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
  Data bias, sinks, out;
  Sequences sequences;
  Heads heads;
  long rows, key_rows, window, bias_reach;
  float scale, cap;  // a `cap` of 0 stands for none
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

struct PostNormParams {
  Data x, residual, out;
  Norm norm;
  long rows, width;
  float scale;
};

struct EmbedParams {
  Matrix tables[3];
  Data ids[3], out;
  Norm norm;
  long lookups, rows;
};

struct PoolParams {
  Data x, out;
  Sequences sequences;
  long rows, width, mode_count;
  Pooling modes[6];
};

struct MapParams {
  Data x, other, out;  // without `other`, `number` serves
  float number;
  Combine combine;
  Activation activation;
  long size;
};

struct ExpertsParams {
  Data x, router_bias, scales, up_bias, down_bias, shared, residual, out;
  Matrix router, up, down;  // the router has one row more than there are experts if it gates the shared one
  Norm router_norm, pre_norm;
  Activation activation;
  Clamp clamp;
  long rows, experts, active;
  bool renormalize;
};

struct DeltaParams {
  Columns x, steps;  // `steps` has `b` and then `a`
  Data filters, log_rates, step_bias, out;
  Sequences sequences;
  Norm norm;
  long rows, count, key_count, size, key_size, taps;
  bool tiled;
  float l2_eps;
  Data pool, lengths, slots;
  long pool_slots, layers, record_size, layer, most_drafts, drafts;
};

struct GatesParams {
  Data projected, mixed, out;
  Heads heads;
  long rows;
};

struct ConvolveParams {
  Data x, bias, residual, out;
  Matrix weight;
  Windows windows;
  Activation activation;
  long groups, x_size;
};

struct PoolWindowsParams {
  Data x, out;
  Windows windows;
  bool mean;
};

struct FeedParams {
  History history;
  Data ids, out;
  long rows;
};

struct SampleParams {
  History history;
  Data logits, parameters, output_rows, targets, bias_starts, biases, masks, out;
  long rows, vocab, bias_capacity;
};

// Each kernel's name, and its params.
#define WARPNET_CPU_KERNELS(X)       \
  X(linear, LinearParams)            \
  X(attention, AttentionParams)      \
  X(rotary, RotaryParams)            \
  X(normalize, NormalizeParams)      \
  X(post_norm, PostNormParams)       \
  X(embed, EmbedParams)              \
  X(pool, PoolParams)                \
  X(map, MapParams)                  \
  X(experts, ExpertsParams)          \
  X(gated_delta, DeltaParams)        \
  X(gates, GatesParams)              \
  X(convolve, ConvolveParams)        \
  X(pool_windows, PoolWindowsParams) \
  X(feed, FeedParams)                \
  X(sample, SampleParams)

struct Kernels {
#define WARPNET_MEMBER(name, Params) void (*name)(const Params&, Team&);
  WARPNET_CPU_KERNELS(WARPNET_MEMBER)
#undef WARPNET_MEMBER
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
