// LogProbs of warpnet/core/ops/sample.py, with a block for each row.
//
// One pass gives each thread the maximum (peak) of its share of the row, and the sum of its exponentials. The most
// likely tokens are then taken one at a time: the best of the threads' peaks is the next, and the block searches that
// thread's share again for its new peak. One SM's bandwidth from L2 bounds the pass.
#include <cfloat>

#include "decode/overlap.cuh"
#include "tokens/logits.cuh"

namespace warpnet {
namespace {

constexpr int kBatch = 16;  // of loads in flight

__global__ void __launch_bounds__(kRowThreads, 1) log_probs(const LogProbParams p) {
  wait_for_previous_kernel();
  const LogitRow row(p.source, blockIdx.x);
  const int vocab = p.source.vocab, token = __ldcg(p.tokens + blockIdx.x);
  const int wanted = row.target == kSkip || token < 0 ? -1 : min(row.parameters(p.source).top_logprobs, vocab);
  const float* logits = p.source.logits + int64_t(blockIdx.x) * vocab;
  float chosen = 0, top_value = 0;  // thread i ends with the i-th alternative
  int top_id = 0;
  if (wanted >= 0) {
    Peak own = Peak::none();
    float highest = -FLT_MAX, sum = 0;
    for (int first = threadIdx.x; first < vocab; first += kBatch * kRowThreads) {
      float x[kBatch];
      const float before = highest;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        x[i] = first + i * kRowThreads < vocab ? __ldcg(logits + first + i * kRowThreads) : -INFINITY;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (x[i] > highest || own.rank == kNoRank) highest = x[i], own = {1, uint32_t(first + i * kRowThreads)};
      }
      sum *= __expf(before - highest);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) sum += __expf(x[i] - highest);
    }
    if (own.rank != kNoRank) own.rank = rank_of(highest);
    Peak best = own.of_block();
    const float top = value_of(best.rank), log_total = logf(block_sums({sum * expf(highest - top), 0}).x);
    chosen = __ldcg(logits + token) - top - log_total;
    for (int place = 0; place < wanted; ++place) {
      if (place) {
        const int owner = best.token % kRowThreads;
        Peak next = Peak::none();
        for (int64_t at = owner + threadIdx.x * kRowThreads; at < vocab; at += kRowThreads * kRowThreads) {
          if (const Peak rival{rank_of(__ldcg(logits + at)), uint32_t(at)}; best.beats(rival)) next.add(rival);
        }
        next = next.of_block();
        if (threadIdx.x == owner) own = next;
        best = own.of_block();
      }
      if (threadIdx.x == place) top_id = best.token, top_value = value_of(best.rank) - top - log_total;
    }
  }
  if (threadIdx.x == 0) p.chosen[blockIdx.x] = chosen;
  if (threadIdx.x >= kMostTopLogprobs) return;
  p.top_ids[blockIdx.x * kMostTopLogprobs + threadIdx.x] = top_id;
  p.top_values[blockIdx.x * kMostTopLogprobs + threadIdx.x] = top_value;
}

void launch(const LogProbParams& p, Queue& queue) {
  queue.launch(log_probs, {p.source.rows, kRowThreads, kNominalSharedBytes}, p);
}

const bool registered = (add_launcher("log_probs", launch), true);

}  // namespace
}  // namespace warpnet
