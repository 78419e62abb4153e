// Flash attention on wgmma, with the softmax overlapped.
//
// Blocks are persistent and walk tiles of queries. One thread finds each tile, posts its description in shared memory
// and feeds rings of K and V through TMA. Each consumer warpgroup owns 64 queries and repeats one step: start Q K^T for
// the next block of keys and P V for the last, then take the softmax of the first while the second runs. The next block
// may belong to the next tile, so the pipeline never drains, even when every sequence is a single block. Warpgroups
// take turns to start their products, which puts one's softmax under the others' wgmma.
//
// At head size 128 the tensor cores bound it; at 64 they and the exponentials equally; at 32 the exponentials; and
// for short sequences, memory bandwidth. The one-warpgroup tiles are for those, and several blocks share an SM.
#include "attention/softmax.cuh"
#include "hopper/tensor_map.cuh"
#include "hopper/wgmma.cuh"

namespace warpnet {
namespace {

template <int kSize_, int kQueries_, int kKeys_, int kBlocksPerSm_, bool kPaged_, int kStages_>
struct Tile {
  static constexpr int kSize = kSize_, kQueries = kQueries_, kKeys = kKeys_, kStages = kStages_,
                       kBlocksPerSm = kBlocksPerSm_;
  static constexpr int kGroups = kQueries / 64, kThreads = kGroups == 1 ? 160 : 128 * (kGroups + 1);
  // A tile in shared memory is slabs of kSlab columns, each as wide as its swizzle.
  static constexpr int kSlab = kSize % 64 ? 32 : 64, kRowBytes = 2 * kSlab;
  static constexpr int kQueryBytes = kQueries * kSize * 2, kKeyBytes = kKeys * kSize * 2;
  static constexpr int kTileBytes = 2 * kQueryBytes + 2 * kStages * kKeyBytes, kSharedBytes = kTileBytes + 1024;
  // Over a decoder's cache, each page of a block of keys is loaded as a short sequence of its own.
  static constexpr bool kPaged = kPaged_;
  static_assert(!kPaged || kKeys % kPageTokens == 0);
  static_assert(kBlocksPerSm * (kSharedBytes + 1024) <= kHopperSharedBytes + 1024);
};

struct Maps {
  SequenceMap q, k, v;
};

// A tile and its keys: `blocks` blocks, walked backwards from the one that starts at `last_key`. A Work with no blocks
// tells the consumers to stop.
struct Work {
  QueryTile tile;
  int last_key, blocks;
  int open_begin, open_end;  // the keys that every query of the tile sees
};

template <int kBytes>
struct Ring {
  uint32_t base;
  Barrier full, empty;
  DEVICE uint32_t operator[](int stage) const { return base + stage * kBytes; }
  DEVICE void release(int stage) const {
    if (lane_index() == 0) empty[stage].arrive();
  }
};

template <class C>
struct Shared {
  static constexpr int kAllStages = 2 + 2 * C::kStages;
  Ring<C::kQueryBytes> q;
  Ring<C::kKeyBytes> k, v;
  Work* posts;

  DEVICE explicit Shared(char* memory) : posts(reinterpret_cast<Work*>(memory + C::kTileBytes + 512)) {
    const uint32_t base = shared_address(memory);
    const Barrier full{base + C::kTileBytes}, empty = full[kAllStages];
    q = {base, full, empty};
    k = {q[2], full[2], empty[2]};
    v = {k[C::kStages], full[2 + C::kStages], empty[2 + C::kStages]};
  }

  // A tile's output is stored after its stage of q has been released, so a tile's Work must outlive that stage: there
  // are four for the two stages.
  DEVICE Work& work(Cursor queries) const { return posts[2 * queries.parity + queries.stage]; }
};

template <class C>
class Producer {
 public:
  DEVICE Producer(const AttentionParams& p, const Maps& maps, const Shared<C>& shared)
      : p_(p), maps_(maps), shared_(shared) {}

  // Under a causal mask a block takes a head's i-th tile from the end and then its i-th, so that all get equal work
  // while those running together still share a few heads' keys in L2.
  DEVICE void run() {
    const QueryTiles<C::kQueries, C::kPaged> tiles(p_);
    const bool paired = p_.scores.causal && tiles.head_count * tiles.per_head > gridDim.x;
    const unsigned per_head = paired ? ceil_div(tiles.per_head, 2) : tiles.per_head;
    bool waited = false;
#pragma unroll 1
    for (unsigned index = blockIdx.x; index < tiles.head_count * per_head; index += gridDim.x) {
      const int early = index % per_head, late = tiles.per_head - 1 - early;
#pragma unroll 1
      for (int turn = 0; turn < (paired && early != late ? 2 : 1); ++turn) {
        const QueryTile tile =
            tiles(p_.backwards ? tiles.head_count - 1 - index / per_head : index / per_head, turn ? early : late);
        if (!tile.exists()) continue;
        if (!waited) wait_for_previous_kernel(), waited = true;
        feed(tile);
      }
    }
    if (!waited) wait_for_previous_kernel();
    post({});
    shared_.q.full[queries_.stage].arrive();
  }

 private:
  DEVICE void post(const Work& work) {
    shared_.q.empty[queries_.stage].wait(queries_.parity ^ 1);
    shared_.work(queries_) = work;
  }

  template <int kBytes>
  DEVICE void load(const Ring<kBytes>& ring, int stage, const SequenceMap& map, Span span, int row, int head) const {
    ring.full[stage].expect(kBytes);
#pragma unroll
    for (int c = 0; c < C::kSize; c += C::kSlab) {
      map.load(ring[stage] + c * (kBytes / C::kSize), ring.full[stage], span.start, span.length, row, head, c);
    }
  }

  DEVICE void feed(const QueryTile& tile) {
    const int last_row = min(tile.queries.length - tile.first, C::kQueries) - 1;
    const int begin = tile.first_key<C::kPaged>(p_), end = tile.end(p_, last_row);
    const int blocks = max(ceil_div(end - begin, C::kKeys), 1);  // a tile that sees no key still writes its zeros
    const int kv_head = tile.head / (p_.heads / p_.kv_heads), last_key = begin + (blocks - 1) * C::kKeys;
    post({tile, last_key, blocks, tile.begin(p_, last_row), tile.end(p_, 0)});
    load(shared_.q, queries_.stage, maps_.q, tile.queries, tile.first, tile.head);
    queries_.advance(2);
#pragma unroll 1
    for (int key = last_key; key >= begin; key -= C::kKeys, keys_.advance(C::kStages)) {
      if constexpr (C::kPaged) {
        feed_pages(tile.keys, key, kv_head);
      } else {
        shared_.k.empty[keys_.stage].wait(keys_.parity ^ 1);
        load(shared_.k, keys_.stage, maps_.k, tile.keys, key, kv_head);
        shared_.v.empty[keys_.stage].wait(keys_.parity ^ 1);
        load(shared_.v, keys_.stage, maps_.v, tile.keys, key, kv_head);
      }
    }
  }

  // A page past the sequence's end has no rows, and loads as zeros.
  DEVICE void feed_pages(Span keys, int key, int head) const {
    constexpr int kPages = C::kKeys / kPageTokens;
    Span pages[kPages];
#pragma unroll
    for (int i = 0; i < kPages; ++i) {
      const int rows = min(max(keys.length - key - i * kPageTokens, 0), kPageTokens);
      pages[i] = {rows ? p_.paging.pages[keys.start + key / kPageTokens + i] * p_.paging.page_rows : 0, rows};
    }
    const auto fill = [&](const Ring<C::kKeyBytes>& ring, const SequenceMap& map) {
      ring.empty[keys_.stage].wait(keys_.parity ^ 1);
      ring.full[keys_.stage].expect(C::kKeyBytes);
#pragma unroll
      for (int i = 0; i < kPages; ++i) {
#pragma unroll
        for (int c = 0; c < C::kSize; c += C::kSlab) {
          const uint32_t to = ring[keys_.stage] + 2 * c * C::kKeys + i * kPageTokens * C::kRowBytes;
          map.load(to, ring.full[keys_.stage], pages[i].start, pages[i].length, 0, head, c);
        }
      }
    };
    fill(shared_.k, maps_.k);
    fill(shared_.v, maps_.v);
  }

  const AttentionParams& p_;
  const Maps& maps_;
  const Shared<C>& shared_;
  Cursor queries_, keys_;
};

template <class T, class C>
class Consumer {
 public:
  // The arrays stay the caller's: as members they would make one object too large for the compiler to keep in
  // registers.
  DEVICE Consumer(const AttentionParams& p, const Shared<C>& shared, int warp, float (&scores)[C::kKeys / 2],
                  uint32_t (&weights)[C::kKeys / 4], float (&out)[C::kSize / 2])
      : p_(p), shared_(shared), warp_(warp), scores_(scores), weights_(weights), out_(out) {}

  DEVICE void run() {
    if (group() == C::kGroups - 1) pass_turn();
    wait_for_previous_kernel();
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
        return softmax_.template store<T, true>(out_, p_, finished, 16 * warp_);
      }
      OnlineSoftmax fresh;
      step(0, fresh, accumulate);
      softmax_.template store<T, true>(out_, p_, finished, 16 * warp_);
      softmax_ = fresh;
    }
  }

 private:
  DEVICE int group() const { return warp_ / 4; }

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

  DEVICE void start_scores() {
    const uint64_t a = describe<C::kRowBytes>(shared_.q[queries_.stage] + group() * 64 * C::kRowBytes);
    const uint64_t b = describe<C::kRowBytes>(shared_.k[keys_.stage]);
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
    if (masked) mask_scores(scores_, p_, work.tile, 16 * warp_, key);
    softmax.weigh(scores_, p_.scores.scale * kLog2E);
    pin(scores_);
  }

  DEVICE void start_output(bool accumulate) {
    const uint64_t b = describe<C::kRowBytes>(shared_.v[values_.stage], C::kKeys * C::kRowBytes);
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
  float (&out_)[C::kSize / 2];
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
    shared.q.full.template init_run<Shared<C>::kAllStages>(1);
    shared.q.empty.template init_run<2>(128 * C::kGroups);
    shared.k.empty.template init_run<2 * C::kStages>(4 * C::kGroups);
    publish_barriers();
  } else if (warp == 4 * C::kGroups && elect_one()) {
    prefetch_map(maps.q.map);
    prefetch_map(maps.k.map);
    prefetch_map(maps.v.map);
  }
  __syncthreads();
  if (warp >= 4 * C::kGroups) {
    if constexpr (C::kGroups > 1) give_up_registers<C::kGroups == 2 ? 40 : 32>();
    if (warp == 4 * C::kGroups && elect_one()) Producer<C>(p, maps, shared).run();
  } else {
    if constexpr (C::kGroups > 1) claim_registers<C::kGroups == 2 ? 232 : 160>();
    float scores[C::kKeys / 2], out[C::kSize / 2];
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

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<T, Tile<__VA_ARGS__>>);
  WARPNET_WGMMA_TILES(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
