// Flash attention on wgmma, with the softmax overlapped.
//
// Blocks are persistent and walk tiles of queries. One thread finds each tile, posts its description in shared memory
// and feeds rings of K and V through TMA. Each consumer warpgroup owns 64 queries and repeats one step: start Q K^T for
// the next block of keys and P V for the last, then take the softmax of the first while the second runs. The next block
// may belong to the next tile, so the pipeline never drains, even when every sequence is a single block. Warpgroups
// take turns to start their products, which puts one's softmax under the others' wgmma.
//
// From head size 128 the tensor cores bound it; at 64 they and the exponentials equally; at 32 the exponentials; and
// for short sequences, memory bandwidth. The one-warpgroup tiles are for those, and several blocks share an SM.
#pragma once

#include "attention/softmax.cuh"
#include "hopper/attention_feed.cuh"
#include "hopper/wgmma.cuh"

namespace warpnet {
namespace {

template <class T, class C>
class Consumer {
 public:
  // The arrays stay the caller's: as members they would make one object too large for the compiler to keep in
  // registers.
  DEVICE Consumer(const AttentionParams& p, const Shared<C>& shared, int warp, float (&scores)[C::kKeys / 2],
                  uint32_t (&weights)[C::kKeys / 4], float (&out)[C::kValues / 2])
      : p_(p), shared_(shared), warp_(warp), scores_(scores), weights_(weights), out_(out) {}

  DEVICE void run() {
    if (group() == C::kGroups - 1) pass_turn();
    wait_for_previous_kernel();
    if constexpr (C::kWide) {
      run_tile_by_tile();
    } else {
      run_without_draining();
    }
  }

 private:
  // The next tile's queries can only arrive during this one's last product and store, so the pipeline drains.
  DEVICE void run_tile_by_tile() {
    for (int blocks; (blocks = receive()); queries_.advance(1)) {
      softmax_ = {};
      await_turn();
      start_scores();
      pass_turn();
      weigh<0>(0, softmax_);
      pack_all<T>(weights_, scores_);
      for (int block = 1; block < blocks; ++block) {
        step(block, softmax_, block > 1);
        softmax_.correct(out_);
      }
      start_output(blocks > 1);
      finish_output();
      store(shared_.work(queries_).tile);
    }
  }

  DEVICE void run_without_draining() {
    int blocks = receive();
    if (!blocks) return;
    start_scores();
    weigh<0>(0, softmax_);
    pack_all<T>(weights_, scores_);

    while (true) {
      for (int block = 1; block < blocks; ++block) {
        step(block, softmax_, block > 1);
        softmax_.correct(out_);
      }
      const QueryTile& finished = shared_.work(queries_).tile;
      const bool accumulate = blocks > 1;
      shared_.q.empty[queries_.stage].arrive();  // by every lane, since each has read the previous Work
      queries_.advance(2);
      blocks = receive();
      if (!blocks) {
        start_output(accumulate);
        finish_output();
        return store(finished);
      }
      OnlineSoftmax fresh;
      step(0, fresh, accumulate);
      store(finished);
      softmax_ = fresh;
    }
  }

  DEVICE int group() const { return warp_ / 4; }
  DEVICE int first_row() const { return 16 * (C::kParts > 1 ? warp_ % 4 : warp_); }
  DEVICE int first_value() const { return C::kParts > 1 ? group() * C::kValues : 0; }

  DEVICE void store(const QueryTile& tile) const {
    softmax_.template store<T, true, C::kGeneral>(out_, p_, tile, first_row(), first_value());
  }

  DEVICE void await_turn() const {
    if (C::kGroups > 1) named_barrier_wait(1 + group(), 256);
  }

  DEVICE void pass_turn() const {
    if (C::kGroups > 1) named_barrier_arrive(group() + 1 == C::kGroups ? 1 : 2 + group(), 256);
  }

  // Waits for the next tile and returns its count of blocks; the shuffle tells the compiler that all lanes agree.
  DEVICE int receive() const {
    shared_.q.full[queries_.stage].wait(queries_.parity);
    return __shfl_sync(kAllLanes, shared_.work(queries_).blocks, 0);
  }

  // Scores a block of the current tile's keys, and adds the last block's values to the output.
  DEVICE void step(int block, OnlineSoftmax& softmax, bool accumulate) {
    await_turn();
    start_scores();
    start_output(accumulate);
    pass_turn();
    weigh<1>(block, softmax);
    // A false dependency. This barrier has already completed and a sum is never negative, so the wait returns at once.
    // But its polling loop needs the softmax's sums, which stops ptxas from moving the wait for P V above the softmax
    // and undoing the overlap.
    shared_.v.full[values_.stage].wait(values_.parity ^ __any_sync(kAllLanes, softmax.sum[0] + softmax.sum[1] < 0));
    finish_output();
    pack_all<T>(weights_, scores_);
  }

  // With one stage the compiler would compute all its descriptors ahead of the loop, and run out of registers.
  template <int kStages, int kBytes>
  static DEVICE uint32_t address(const Ring<kBytes>& ring, Cursor at) {
    return kStages > 1 ? ring[at.stage] : __shfl_sync(kAllLanes, ring.base, at.parity);
  }

  DEVICE void start_scores() {
    const uint32_t queries = address<C::kQueryStages>(shared_.q, queries_) + group() / C::kParts * 64 * C::kRowBytes;
    const uint64_t a = describe<C::kRowBytes>(queries);
    const uint64_t b = describe<C::kRowBytes>(address<C::kStages>(shared_.k, keys_));
    shared_.k.full[keys_.stage].wait(keys_.parity);
    wgmma_fence();
#pragma unroll
    for (int d = 0; d < C::kSize; d += 16) {
      const int slab = d / C::kSlab * C::kRowBytes, within = 2 * (d % C::kSlab);
      wgmma<T>(scores_, advanced(a, slab * C::kQueries + within), advanced(b, slab * C::kKeys + within), d);
    }
    wgmma_commit();
  }

  // Waits until only kPending products still run, then turns the scores of the tile's `block` into weights.
  template <int kPending>
  DEVICE void weigh(int block, OnlineSoftmax& softmax) {
    const Work& work = shared_.work(queries_);
    const int key = work.last_key - block * C::kKeys;
    const bool masked = key < work.open_begin || key + C::kKeys > work.open_end;
    wgmma_wait<kPending>();
    pin(scores_);
    shared_.k.release(keys_.stage);
    keys_.advance(C::kStages);
    if (C::kWide && block + 1 == work.blocks) shared_.q.empty.arrive();
    if (C::kGeneral && p_.scores.cap) soft_cap(scores_, p_.scores.cap);
    if (masked) mask_scores(scores_, p_, work.tile, first_row(), key);
    softmax.weigh(scores_, p_.scores.scale * kLog2E);
    pin(scores_);
  }

  DEVICE void start_output(bool accumulate) {
    const uint32_t values = address<C::kStages>(shared_.v, values_) + 2 * first_value() * C::kKeys;
    const uint64_t b = describe<C::kRowBytes>(values, C::kKeys * C::kRowBytes);
    shared_.v.full[values_.stage].wait(values_.parity);
    pin(weights_);
    pin(out_);
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < C::kKeys; key += 16) {
      wgmma_from_registers<T>(out_, &weights_[key / 4], advanced(b, key * C::kRowBytes), accumulate || key);
    }
    wgmma_commit();
  }

  DEVICE void finish_output() {
    wgmma_wait<0>();
    pin(out_);
    shared_.v.release(values_.stage);
    values_.advance(C::kStages);
  }

  const AttentionParams& p_;
  const Shared<C>& shared_;
  const int warp_;
  float (&scores_)[C::kKeys / 2];
  uint32_t (&weights_)[C::kKeys / 4];
  float (&out_)[C::kValues / 2];
  Cursor queries_, keys_, values_;
  OnlineSoftmax softmax_;
};

template <class T, class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocksPerSm)
    attention_wgmma(const __grid_constant__ AttentionParams p, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char memory[];
  const Shared<C> shared(memory);
  const int warp = warp_index();
  if (warp == 0 && elect_one()) {
    shared.q.full.template init_run<C::kQueryStages>(1);
    shared.k.full.template init_run<2 * C::kStages>(C::kFp8 ? 128 : 1);
    shared.q.empty.template init_run<C::kQueryStages>(128 * C::kGroups);
    shared.k.empty.template init_run<2 * C::kStages>(4 * C::kGroups);
    publish_barriers();
  } else if (warp == 4 * C::kGroups && elect_one()) {
    prefetch_map(maps.q.map);
    prefetch_map(maps.k.map);
    prefetch_map(maps.v.map);
  }
  __syncthreads();
  if (warp >= 4 * C::kGroups) {
    if constexpr (C::kGroups > 1) give_up_registers<C::kFp8 ? 56 : C::kGroups == 2 ? 40 : 32>();
    if (C::kFp8 || (warp == 4 * C::kGroups && elect_one())) Producer<T, C>(p, maps, shared).run();
  } else {
    if constexpr (C::kGroups > 1) claim_registers<C::kFp8 ? 224 : C::kGroups == 2 ? 232 : 160>();
    float scores[C::kKeys / 2], out[C::kValues / 2];
    uint32_t weights[C::kKeys / 4];
    Consumer<T, C>(p, shared, warp, scores, weights, out).run();
  }
}

template <class T, class C>
void launch(const AttentionParams& p, Queue& queue) {
  constexpr int kKeyRows = C::kPaged ? kPageTokens : C::kKeys;
  const Maps maps{SequenceMap(p.q, p.q_pitch, p.heads, p.head_size, C::kQueries, C::kSlab),
                  SequenceMap(p.k, p.kv_pitch, p.kv_heads, p.head_size, kKeyRows, C::kSlab),
                  SequenceMap(p.v, p.kv_pitch, p.kv_heads, p.head_size, kKeyRows, C::kSlab)};
  queue.launch(attention_wgmma<T, C>, {p.blocks, C::kThreads, C::kSharedBytes}, p, maps);
}

}  // namespace
}  // namespace warpnet
