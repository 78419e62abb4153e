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
// out overlaps no input, since tiles may overlap and so compute an element twice.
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
  int blocks, cluster;
  int cluster_across;     // a cluster's tiles that lie side by side and share x; not for gemm_split
  int band;               // rows of clusters (gemm_persistent) or columns (gemm_swapped) that run together
  bool backwards;         // gemm_persistent: start with the last rows
  int tile_rows, stages;  // gemm_split, gemm_swapped
  int tile_columns;       // gemm_swapped: rows of the weight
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

// Where sequences live in a decoder's cache; see Histories in warpnet/core/paging.py. Written as the table above is.
struct PagingParams {
  const int *histories, *pages;
  int page_rows;  // of keys and values, from one page to the next
  bool decoding;
};

struct AttentionParams {
  const void *q, *k, *v;
  void* out;
  int64_t q_pitch, kv_pitch;
  SequenceParams sequences;
  PagingParams paging;  // with pages, k and v are those of the first page
  int key_length;       // without a table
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
  bool backwards;   // start with the last row
  bool early;       // stream_embed: as in OverlapParams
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

// Rotates joined queries, keys and values. With a cache the keys and values go there, and `out` has only the queries.
struct RotaryParams {
  const void* qkv;
  void *out, *cache;  // the second points at one layer of the first page
  int rows, heads, kv_heads, head_size;
  const int* positions;
  const float* angles;  // [positions, rotated]
  int rotated;
  const void* gains[2];  // of the RMS norms of the queries' heads and the keys'
  float eps[2];
  SequenceParams sequences;
  PagingParams paging;
};

// How a kernel of a decoder's step overlaps its neighbours; see decode/overlap.cuh.
struct OverlapParams {
  bool constants;  // no kernel still running writes the weights, tables or old places that it reads
  bool early;      // the next kernel may start before the previous one has ended
  bool rehearse;
};

// Project of warpnet/core/decoder_ops.py, for 16-bit weights. stream_norm writes only the normalised x.
// Everything but bias, residual and out is aligned to 16 bytes; k is a multiple of 32, or of 4 for stream_norm.
struct ProjectParams {
  const void *x, *weight, *bias;
  const float* residual;
  void* out;
  int m, n, k;
  Activation activation;
  bool gated, wide;  // as in GemmParams
  NormKind norm;
  float eps;
  const void *gain, *shift;
  int row_threads;  // that share the norm of a row: 32, 64, 128 or 256

  OverlapParams overlap;
  int blocks;
  int tile_columns;   // of out: up to 32, or 16 if gated
  int chunk, stages;  // the ring has `stages` tiles of `chunk` elements of k, a multiple of 32
  bool bulk;          // fetch with the copy engine of sm_90
  bool evict_first;
};

// Attention for a step that brings one token for each sequence. Every head is whole, aligned vectors, and so is
// each half of its rotated part.
struct DecodeParams {
  RotaryParams step;  // but `out` is the attention's result
  float scale;
  int window;  // 0: none

  OverlapParams overlap;
  int warps;
  int splits, least_slices;  // a history is cut into at most `splits` parts, none under that many slices of 16 keys
  float* partials;           // with splits: [blocks of one split, splits, 8, the kernel's head size + 4]
  unsigned* counters;        // with splits: [blocks of one split], zero before and after
};

// Recall and Sample of warpnet/core/decoder_ops.py.
struct TokenParams {
  const int* ids;
  const float* logits;
  int *out, *tokens, *latest;
  int rows, vocab;
  float* penalised;  // [rows, vocab], from sample_scan to sample_pick
  void* peaks;       // likewise: 8 bytes for each 128 logits of each row
  SequenceParams sequences;
  PagingParams paging;
  OverlapParams overlap;
};

// To or from a quantised matrix of `rows` and `columns`, whose bytes start on 16. A lookup gives `rows` of its rows.
// Its projections take ProjectParams: k is then a multiple of 64 and chunk of 512, and tile_columns is a multiple of
// 16 up to 64. If gated, that is up to 32, and n is a multiple of 16.
struct PackedParams {
  const void* in;
  void* out;
  int rows, columns;
  const int* ids;
  const float* importance;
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
                 Launcher<MapParams>, Launcher<RepackParams>, Launcher<RotaryParams>, Launcher<PatchParams>,
                 Launcher<ProjectParams>, Launcher<DecodeParams>, Launcher<TokenParams>, Launcher<PackedParams>>;

// Every compiled kernel, by "name.dtype". Each source file adds its own when the module loads.
inline std::map<std::string, AnyLauncher>& launchers() {
  static std::map<std::string, AnyLauncher> all;
  return all;
}

}  // namespace warpnet
