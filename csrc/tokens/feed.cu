// Feed of warpnet/core/ops/sample.py: a thread for each row of a step. It records the row's token id in the token
// history or, if the id is negative, reads the one that an earlier step sampled.
#include "common/paging.cuh"
#include "decode/overlap.cuh"
#include "interface/tokens.h"

namespace warpnet {
namespace {

constexpr int kThreads = 256;

// Reads every table after the wait, so it may follow the launch that writes them.
__global__ void __launch_bounds__(kThreads) feed(const FeedParams p) {
  wait_for_previous_kernel();
  const int row = blockIdx.x * kThreads + threadIdx.x;
  if (row >= p.rows) return;
  const int given = p.ids ? p.ids[row] : -1;
  const Place place(p.paging, p.sequences, row);
  int id = 0;
  if (place.index >= 0) {
    int* token = p.tokens + history_index(pages_of(p.paging, place.sequence), place.index);
    id = given < 0 ? __ldcg(token) : (*token = given);
  }
  p.out[row] = id;
}

void launch(const FeedParams& p, Queue& queue) {
  queue.launch(feed, {ceil_div(p.rows, kThreads), kThreads, kNominalSharedBytes}, p);
}

const bool registered = (add_launcher("feed", launch), true);

}  // namespace
}  // namespace warpnet
