// What the kernels that read a step's logits share: which sequence a row belongs to, and how to find a row's largest
// values.
#pragma once

#include "common/paging.cuh"
#include "interface/tokens.h"

namespace warpnet {

// PARAMETERS of warpnet/core/sampling.py.
struct Parameters {
  int top_k;
  float temperature, top_p, min_p, penalty, presence_penalty, frequency_penalty;
  int reply_start;
  uint64_t seed;
  int top_logprobs, masked;
};
static_assert(sizeof(Parameters) == 4 * kParameterColumns);

// One row of the logits. It follows `length` tokens, and its target is a token, kDraw or kSkip.
struct LogitRow {
  int sequence, length, target;

  DEVICE LogitRow(const LogitParams& p, int row) {
    const Place place(p.paging, p.sequences, p.output_rows ? p.output_rows[row] : row);
    sequence = place.sequence, length = place.index + 1;
    target = length <= 0 ? kSkip : p.targets ? p.targets[row] : kDraw;
  }

  DEVICE const Parameters& parameters(const LogitParams& p) const {
    return static_cast<const Parameters*>(p.parameters)[sequence];
  }
};

// A float's rank is an unsigned integer that sorts in the same order. The lowest rank stands for no value, and the
// highest marks a row with an infinity or a NaN.
constexpr uint32_t kNoRank = 0, kNotFinite = 0xffffffff;

DEVICE uint32_t rank_of(float x) {
  const uint32_t bits = __float_as_uint(x == 0 ? 0 : x);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE float value_of(uint32_t rank) { return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }

constexpr int kRowWarps = 32, kRowThreads = 32 * kRowWarps;  // of a block that has a whole row

// The highest rank so far, and the lowest token that has it.
struct alignas(8) Peak {
  uint32_t rank, token;

  static DEVICE Peak none() { return {kNoRank, 0xffffffff}; }

  DEVICE bool beats(Peak other) const { return rank > other.rank || (rank == other.rank && token < other.token); }

  DEVICE void add(Peak other) {
    if (other.beats(*this)) *this = other;
  }

  DEVICE Peak of_warp() const {
    const uint32_t highest = __reduce_max_sync(kAllLanes, rank);
    return {highest, __reduce_min_sync(kAllLanes, rank == highest ? token : 0xffffffff)};
  }

  DEVICE Peak of_block() const {
    __shared__ Peak parts[kRowWarps];
    Peak peak = of_warp();
    if (lane_index() == 0) parts[threadIdx.x / 32] = peak;
    __syncthreads();
    peak = parts[lane_index()].of_warp();
    __syncthreads();  // the next call reuses the parts
    return peak;
  }
};

// Two sums over a block of kRowThreads, in a fixed order.
DEVICE float2 block_sums(float2 sums) {
  __shared__ float2 parts[kRowWarps];
  const auto of_warp = [](float2 v) {
    for (int d = 16; d; d /= 2)
      v = {v.x + __shfl_xor_sync(kAllLanes, v.x, d), v.y + __shfl_xor_sync(kAllLanes, v.y, d)};
    return v;
  };
  sums = of_warp(sums);
  if (lane_index() == 0) parts[threadIdx.x / 32] = sums;
  __syncthreads();
  sums = of_warp(parts[lane_index()]);
  __syncthreads();  // the next call reuses the parts
  return sums;
}

}  // namespace warpnet
