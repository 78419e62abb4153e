// TranscriptRules of warpnet/core/ops/speech.py, with a block for each row of the logits.
//
// The reply so far leaves one range of other tokens and one of timestamps. One pass writes the row with all else
// forbidden, and finds the best of each range. If the timestamps together beat the best other token, the others are
// written again. One SM's bandwidth from L2 bounds it.
#include "decode/overlap.cuh"
#include "interface/speech.h"
#include "tokens/logits.cuh"

namespace warpnet {
namespace {

constexpr int kBatch = 10;  // of loads in flight

DEVICE float block_max(float x) { return value_of(Peak{rank_of(x), 0}.of_block().rank); }

// What may follow a row. The other tokens end where the timestamps begin, or one before that, at `no_timestamps`.
struct Allowed {
  int suppressed = 0;  // the bits that count
  bool timed = false;
  int other_start = 0, other_stop, time_start, time_stop;

  // The whole block must call it.
  DEVICE Allowed(const TranscriptParams& p, const LogitRow& row) {
    const int first_time = p.no_timestamps + 1, start = row.parameters(p.source).reply_start;
    const int* pages = pages_of(p.source.paging, row.sequence);
    const auto token = [&](int place) { return __ldcg(p.tokens + history_index(pages, max(place, 0))); };
    other_stop = time_start = first_time, time_stop = p.source.vocab;
    if (row.length < start) return;
    suppressed = row.length == start ? kAlways | kAtStart : kAlways;
    const int last = token(row.length - 1), before = token(max(row.length - 2, start - (row.length == start)));
    uint32_t latest = 0;
    for (int place = start + threadIdx.x; place < row.length; place += kRowThreads) latest = max(latest, token(place));
    timed = token(start - 1) != p.no_timestamps;
    if (!timed) return;
    latest = Peak{latest, 0}.of_block().rank;
    other_stop = p.no_timestamps;
    if (row.length == start) {
      other_stop = 0, time_stop = min(p.latest_start + 1, time_stop);
    } else if (last < first_time) {  // within a segment
      time_start = max(first_time, int(latest) + 1);
    } else if (before >= first_time) {  // one has just been opened
      time_stop = 0;
    } else {  // one has just been closed
      other_start = p.end, time_start = latest;
    }
  }
};

__global__ void __launch_bounds__(kRowThreads, 1) transcript_rules(const __grid_constant__ TranscriptParams p) {
  wait_for_previous_kernel();
  const LogitRow row(p.source, blockIdx.x);
  if (row.target == kSkip) return;
  const Allowed allowed(p, row);
  const int vocab = p.source.vocab, first_time = p.no_timestamps + 1;
  const float* logits = p.source.logits + int64_t(blockIdx.x) * vocab;
  const uint8_t* suppressed = static_cast<const uint8_t*>(p.suppressed);
  float* out = p.out + int64_t(blockIdx.x) * vocab;

  const auto kept = [&](int token, int start, int stop) {
    const float logit = __ldcg(logits + token);
    const bool is_suppressed = __ldg(suppressed + token) & allowed.suppressed;
    return token >= start && token < stop && !is_suppressed ? logit : p.forbidden;
  };
  float best_other = -INFINITY, best_time = p.forbidden, time_sum = 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < first_time; first += kBatch * kRowThreads) {
    float x[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      x[i] = kept(min(first + i * kRowThreads, first_time - 1), allowed.other_start, allowed.other_stop);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kRowThreads < first_time) out[first + i * kRowThreads] = x[i];
      best_other = fmaxf(best_other, x[i]);
    }
  }
#pragma unroll 1
  for (int token = first_time + threadIdx.x; token < vocab; token += kRowThreads) {
    const float logit = out[token] = kept(token, allowed.time_start, allowed.time_stop);
    const float highest = fmaxf(best_time, logit);
    time_sum = time_sum * expf(best_time - highest) + expf(logit - highest), best_time = highest;
  }
  if (!allowed.timed) return;
  const float top = block_max(best_time), total = block_sums({time_sum * expf(best_time - top), 0}).x;
  if (!(top + logf(total) > block_max(best_other))) return;
  for (int token = threadIdx.x; token < first_time; token += kRowThreads) out[token] = p.forbidden;
}

void launch(const TranscriptParams& p, Queue& queue) {
  queue.launch(transcript_rules, {p.source.rows, kRowThreads, kNominalSharedBytes}, p);
}

const bool registered = (add_launcher("transcript_rules", launch), true);

}  // namespace
}  // namespace warpnet
