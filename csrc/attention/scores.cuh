// Applies ScoreParams: which keys a query sees, and what becomes of their products. Positions count keys from the start
// of the sequence.
#pragma once

#include "common/ptx.cuh"
#include "interface/attention.h"

namespace warpnet {

DEVICE int first_visible_key(const ScoreParams& s, int position) {
  return s.window ? max(position - s.window + 1, 0) : 0;
}

// One past the last of a sequence's `keys` that the query sees.
DEVICE int end_of_visible_keys(const ScoreParams& s, int position, int keys) {
  const int reach = s.causal ? 1 : s.window;
  return reach ? min(position + reach, keys) : keys;
}

// Turns each product x into cap * tanh(x / cap). The hardware's own tanh has only 11 good bits.
template <int kCount>
DEVICE void soft_cap(float (&products)[kCount], float cap) {
  const float factor = 2 * kLog2E * fast_reciprocal(cap);
#pragma unroll
  for (float& x : products) x = cap - 2 * cap * fast_reciprocal(fast_exp2(x * factor) + 1);
}

// A query's sum of weights 2^(score - offset), with that of its head's sink.
DEVICE float with_sink(const ScoreParams& s, float sum, float offset, int head) {
  return s.sinks && sum != 0 ? sum + fast_exp2(s.sinks[head] * kLog2E - offset) : sum;
}

// The score of a key that is `ahead` positions past the query. Kernels without a bias fold the scale into their
// exponential instead.
DEVICE float score_of(const ScoreParams& s, float product, int head, int ahead) {
  const float* bias = s.bias + head * (2 * s.bias_reach + 1) + s.bias_reach;
  return product * s.scale + (s.bias ? bias[min(max(ahead, -s.bias_reach), s.bias_reach)] : 0);
}

}  // namespace warpnet
