// What Python tells each kind of kernel. warpnet/backends/cuda fills these in and makes every choice of tile and grid.
//
// Matrices are row-major and contiguous unless a pitch is given. Pitches and strides count elements.
// A null pointer leaves out the step that it feeds.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>

#include "queue.h"

namespace warpnet {

enum class Dtype { kFloat32, kFloat16, kBfloat16, kInt32, kUint8 };
enum class Activation { kNone, kGelu, kGeluTanh, kSilu, kRelu, kTanh };
enum class Combine { kNone, kAdd, kMultiply };
enum class NormKind { kNone, kLayer, kRms, kL2 };
enum class Pooling { kFirst, kLast, kMax, kMean, kMeanSqrtLen, kWeightedMean };

// out[m, n] = activation(x[m, k] weight[n, k]^T + bias) + residual.
// The 16-bit kernels need x and weight aligned to 16 bytes and k a multiple of 8.
struct GemmParams {
  const void *x, *weight, *bias, *residual;
  void* out;
  int m, n, k;
  Activation activation;
  bool gated;               // weight and bias have 2n rows, and activation(gate) * up takes the activation's place
  bool wide;                // out and residual are float32, and there is no activation, gate or folded norm
  bool weight_is_constant;  // so it may be fetched while the previous kernel still runs
  int batch;                // independent products, laid end to end (gemm_wmma, gemm_simt)

  // The Hopper kernels' schedule.
  int cluster;
  int blocks, band;       // gemm_persistent: `band` rows of clusters are walked together, for reuse in L2
  bool backwards;         // gemm_persistent: start with the last rows
  bool side_by_side;      // gemm_persistent: a pair of blocks shares x rather than the weight
  int tile_rows, stages;  // gemm_split
  bool rows_aligned;      // every row of out and residual starts on 16 bytes
  int vector_pitch;       // from a gate's bias or shift to the up projection's; vectors are whole, aligned pairs

  // Norms folded into the Hopper kernels; hopper/folded_norm.cuh has the algebra.
  const void *stats_in, *shift;
  int stats_in_parts;
  bool stats_scale_residual;  // they describe the residual, not x
  NormKind norm;
  float eps;
  void* stats_out;
  const void* gain;
};

// How rows divide into sequences; see Sequences in warpnet/core/operands.py.
struct SequenceParams {
  const int* table;  // null: `count` sequences of `length` rows. Never written by the launch just before.
  int count, length;
};

struct AttentionParams {
  const void *q, *k, *v;
  void* out;
  int64_t q_pitch, kv_pitch;
  SequenceParams sequences;
  int key_length;  // without a table
  int heads, kv_heads, head_size;
  float scale;
  bool causal;
  int window;  // 0: none
  const float* relative_bias;
  int bias_reach;
  bool backwards;  // attention_wgmma: start with the last sequence
  int blocks;
};

// Softmax of sources[0], or the norm of the sum of the sources. A source with ids gathers its rows.
struct RowParams {
  const void* sources[3];
  const int* ids[3];
  const void *weight, *bias;
  void* out;
  int64_t rows;
  int width;
  NormKind norm;
  float eps;
  int row_threads;  // in each block: a power of two up to 32, or a multiple of 32
  int cluster;      // blocks that share a row
};

struct PoolParams {
  const void* x;
  float* out;
  int64_t out_pitch;
  int width;
  SequenceParams sequences;
  Pooling mode;
};

// out = activation(a <combine> b), where a null b stands for the scalar. Only map_strided reads the rest.
struct MapParams {
  static constexpr int kMaxRank = 8;
  const void *a, *b;
  void* out;
  int64_t count;
  double scalar;
  Combine combine;
  Activation activation;
  Dtype in_dtype, out_dtype;
  int rank;
  int64_t shape[kMaxRank], a_strides[kMaxRank], b_strides[kMaxRank];
};

// Copies `batch` matrices into out[batch, rows, pitch], with zeros past `columns`.
struct RepackParams {
  const void* in;
  void* out;
  int batch, rows, columns, pitch;
  bool transposed;  // the input is [batch, columns, rows]
};

struct RotaryParams {
  const void* qkv;
  const int* positions;
  const float* table;
  void* out;
  int rows, heads, rotated_heads, head_size;
};

struct PatchParams {
  const void* pixels;
  const float *scale, *offset;
  void* out;
  Dtype pixel_dtype;
  int images, height, width, channels, size;
};

template <class Params>
using Launcher = void (*)(const Params&, Queue&);
using AnyLauncher =
    std::variant<Launcher<GemmParams>, Launcher<AttentionParams>, Launcher<RowParams>, Launcher<PoolParams>,
                 Launcher<MapParams>, Launcher<RepackParams>, Launcher<RotaryParams>, Launcher<PatchParams>>;

// Every compiled kernel, by "name.dtype". Each source file adds its own when the module loads.
inline std::map<std::string, AnyLauncher>& launchers() {
  static std::map<std::string, AnyLauncher> all;
  return all;
}

}  // namespace warpnet
