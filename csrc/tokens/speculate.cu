// Rewind, NgramDraft and Accept of warpnet/core/ops/speculate.py. Each does little work for each sequence, so
// the latency of its loads bounds it.
#include <algorithm>

#include "decode/overlap.cuh"
#include "tokens/logits.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) rewind_step(const RewindParams p) {
  wait_for_previous_kernel();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  int change = 0;
  if (index < p.count) {
    const int length = p.lengths[index], previous = p.previous[index];
    if (length > 0) change = p.drafts - (previous >= 0 ? __ldcg(p.rejected + previous) : 0);
    p.new_lengths[index] = length + change;
  }
  if (index >= p.rows) return;
  const int first = p.positions[index] + change - (p.queries - 1);
  for (int i = 0; i < p.queries; ++i) p.new_positions[index * p.queries + i] = min(max(first + i, 0), p.last_position);
}

// A block for each sequence. Its threads try every position at which a match could end.
__global__ void __launch_bounds__(kRowThreads, 1) ngram_draft(const FeedParams p) {
  wait_for_previous_kernel();
  const int length = p.paging.lengths[blockIdx.x];
  const int* pages = pages_of(p.paging, blockIdx.x);
  const auto token_at = [&](int place) { return __ldcg(p.tokens + history_index(pages, place)); };
  int last[kLongestNgram];
#pragma unroll
  for (int i = 0; i < kLongestNgram; ++i) last[i] = i < length ? token_at(length - 1 - i) : -1;
  Peak best = Peak::none();  // a match's length, and how far back it ends
  for (int end = threadIdx.x + 1; end < length; end += kRowThreads) {
    if (token_at(end - 1) != last[0]) continue;
    uint32_t matched = 1;
#pragma unroll
    for (int i = 1; i < kLongestNgram; ++i) {
      const int earlier = i < end ? token_at(end - 1 - i) : -2;
      matched += matched == i && earlier == last[i];
    }
    best.add({matched, uint32_t(length - end)});
  }
  best = best.of_block();
  const bool found = best.rank >= kShortestNgram;
  if (threadIdx.x < p.rows && length > 0) {
    const int guess = found ? token_at(length - best.token + threadIdx.x % best.token) : 0;
    p.tokens[history_index(pages, length + threadIdx.x)] = guess;
  }
}

__global__ void __launch_bounds__(kThreads) accept_drafts(const AcceptParams p) {
  wait_for_previous_kernel();
  const int sequence = blockIdx.x * kThreads + threadIdx.x, first = sequence * p.queries, drafts = p.queries - 1;
  if (sequence >= p.count) return;
  int accepted = drafts;
#pragma unroll 7
  for (int i = 0; i < drafts; ++i) {
    if (__ldcg(p.ids + first + i + 1) != __ldcg(p.sampled + first + i)) accepted = min(accepted, i);
  }
  p.out[sequence] = accepted;
  p.rejected[sequence] = drafts - accepted;
}

void launch_rewind(const RewindParams& p, Queue& queue) {
  queue.launch(rewind_step, {ceil_div(std::max(p.count, p.rows), kThreads), kThreads, kNominalSharedBytes}, p);
}

void launch_ngram_draft(const FeedParams& p, Queue& queue) {
  queue.launch(ngram_draft, {p.sequences.count, kRowThreads, kNominalSharedBytes}, p);
}

void launch_accept(const AcceptParams& p, Queue& queue) {
  queue.launch(accept_drafts, {ceil_div(p.count, kThreads), kThreads, kNominalSharedBytes}, p);
}

const bool registered = [] {
  add_launcher("rewind", launch_rewind);
  add_launcher("ngram_draft", launch_ngram_draft);
  add_launcher("accept", launch_accept);
  return true;
}();

}  // namespace
}  // namespace warpnet
