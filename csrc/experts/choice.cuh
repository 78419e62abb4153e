// How a warp chooses one row's experts from the router's logits.
#pragma once

#include "common/ptx.cuh"
#include "interface/experts.h"

namespace warpnet {

// In lane s, the expert with the s-th largest logit and its share. Other lanes have a share of 0.
struct Choice {
  int expert;
  float share;
};

DEVICE float warp_total(float x) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

// Floats as integers of the same order, since only those have a one-step reduction. None becomes 0.
DEVICE uint32_t ordered(float x) {
  const uint32_t bits = __float_as_uint(x + 0.f);
  return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

DEVICE float from_ordered(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

DEVICE const float* logits_of(const ChoiceParams& p, int row) {
  return p.logits + int64_t(row) * (p.experts + p.gates_shared);
}

// Each lane holds kEach logits. Whatever their bits, the experts are distinct and exist.
template <int kEach>
DEVICE Choice choose_among(const ChoiceParams& p, int row, int rounds, bool with_shares) {
  const int lane = lane_index();
  float logits[kEach];
  uint32_t keys[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) logits[i] = 32 * i + lane < p.experts ? __ldcg(logits_of(p, row) + 32 * i + lane) : 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) keys[i] = 32 * i + lane < p.experts ? ordered(logits[i]) : 0;
  int expert = 0;
  float logit = -INFINITY;
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    uint32_t best = keys[0];
    int place = lane;
#pragma unroll
    for (int i = 1; i < kEach; ++i) {
      if (keys[i] > best) best = keys[i], place = 32 * i + lane;
    }
    const uint32_t top = __reduce_max_sync(kAllLanes, best);
    const int winner = __reduce_min_sync(kAllLanes, best == top ? place : kMaxExperts);
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = 32 * i + lane == winner ? 0 : keys[i];
    if (lane == round) expert = winner, logit = from_ordered(top);
  }
  if (!with_shares) return {expert, 0};
  const float peak = __shfl_sync(kAllLanes, logit, 0), power = expf(logit - peak);
  float total = p.renormalize ? power : 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (!p.renormalize && 32 * i + lane < p.experts) total += expf(logits[i] - peak);
    total += 0 * logits[i];  // NaN unless the logit is finite
  }
  return {expert, power / warp_total(total) * (p.scales ? p.scales[expert] : 1)};
}

DEVICE Choice choose(const ChoiceParams& p, int row, int rounds, bool with_shares = true) {
  if (p.experts <= 128) return choose_among<4>(p, row, rounds, with_shares);
  return choose_among<kMaxExperts / 32>(p, row, rounds, with_shares);
}

// What a row's result has besides its experts', at `index` of the addends.
DEVICE float addend(const AddendParams& p, const ChoiceParams& choice, int row, int64_t index) {
  float shared = p.shared ? __ldcg(p.shared + index) : 0;
  const float residual = p.residual ? __ldcg(p.residual + index) : 0;
  if (choice.gates_shared) shared /= 1 + expf(-__ldcg(logits_of(choice, row) + choice.experts));
  return shared + residual;
}

}  // namespace warpnet
