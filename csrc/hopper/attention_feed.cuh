// The shared memory of the wgmma attention kernel, and the producer that fills it.
#pragma once

#include "attention/fp8_cache.cuh"
#include "attention/tiles.cuh"
#include "hopper/tensor_map.cuh"

namespace warpnet {
namespace {

template <int kSize_, int kQueries_, int kKeys_, int kBlocksPerSm_, bool kPaged_, int kStages_, bool kGeneral_,
          bool kFp8_>
struct Tile {
  static constexpr int kSize = kSize_, kQueries = kQueries_, kKeys = kKeys_, kStages = kStages_,
                       kBlocksPerSm = kBlocksPerSm_;
  // Wide heads leave room for only one tile of queries. Two warpgroups share the widest: both score all the keys, and
  // each sums half of the values.
  static constexpr bool kWide = kSize > 128;
  static constexpr int kQueryStages = kWide ? 1 : 2, kValues = kSize < kMostValues ? kSize : kMostValues;
  static constexpr int kParts = kSize / kValues, kGroups = kQueries / 64 * kParts;
  static constexpr int kThreads = kGroups == 1 ? 160 : 128 * (kGroups + 1);
  // A tile in shared memory is slabs of kSlab columns, each as wide as its swizzle.
  static constexpr int kSlab = kSize % 64 ? 32 : 64, kRowBytes = 2 * kSlab;
  static constexpr int kQueryBytes = kQueries * kSize * 2, kKeyBytes = kKeys * kSize * 2;
  // An FP8 cache's codes wait in one more stage, which holds a block's keys and its values. The widest heads leave room
  // for only one of the two at a time.
  static constexpr bool kFp8 = kFp8_, kGeneral = kGeneral_;
  static constexpr int kCodeStages = kParts > 1 ? 1 : 2;
  static constexpr int kCodesAt = kQueryStages * kQueryBytes + 2 * kStages * kKeyBytes;
  static constexpr int kTileBytes = kCodesAt + kFp8 * kCodeStages * kKeyBytes / 2, kSharedBytes = kTileBytes + 1024;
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
  static constexpr int kAllStages = C::kQueryStages + 2 * C::kStages;
  Ring<C::kQueryBytes> q;
  Ring<C::kKeyBytes> k, v;
  char* memory;

  DEVICE explicit Shared(char* memory) : memory(memory) {
    const uint32_t base = shared_address(memory);
    const Barrier full{base + C::kTileBytes}, empty = full[kAllStages];
    q = {base, full, empty};
    k = {q[C::kQueryStages], full[C::kQueryStages], empty[C::kQueryStages]};
    v = {k[C::kStages], k.full[C::kStages], k.empty[C::kStages]};
  }

  // A tile's output is stored after its stage of q has been released, so a tile's Work must outlive that stage: there
  // are two for each stage.
  DEVICE Work& work(Cursor queries) const {
    return reinterpret_cast<Work*>(memory + C::kTileBytes + 512)[2 * queries.parity + queries.stage];
  }
};

// One thread; or for an FP8 cache a warpgroup, which widens the codes, and whose first thread does the rest.
template <class T, class C>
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
    if (!leads()) return;
    post({});
    shared_.q.full[queries_.stage].arrive();
  }

 private:
  DEVICE bool leads() const { return !C::kFp8 || threadIdx.x % 128 == 0; }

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
    const auto feed_queries = [&] {
      post({tile, last_key, blocks, tile.begin(p_, last_row), tile.end(p_, 0)});
      load(shared_.q, queries_.stage, maps_.q, tile.queries, tile.first, tile.head);
      queries_.advance(C::kQueryStages);
    };
    if constexpr (C::kFp8) {
      constexpr bool kBoth = C::kCodeStages == 2;
      const uint32_t keys = shared_address(shared_.memory) + C::kCodesAt, values = keys + kBoth * C::kKeyBytes / 2;
      fetch_codes(keys, p_.k, tile.keys, last_key, kv_head, true);
      if (kBoth) fetch_codes(values, p_.v, tile.keys, last_key, kv_head, true);
      if (leads()) feed_queries();
      __syncwarp();
#pragma unroll 1
      for (int key = last_key; key >= begin; key -= C::kKeys, keys_.advance(C::kStages)) {
        widen(shared_.k, keys);
        fetch_codes(keys, kBoth ? p_.k : p_.v, tile.keys, key - kBoth * C::kKeys, kv_head, !kBoth || key > begin);
        widen(shared_.v, values);
        fetch_codes(values, kBoth ? p_.v : p_.k, tile.keys, key - C::kKeys, kv_head, key > begin);
      }
    } else if constexpr (C::kWide) {  // in the order in which the stages become free
      Block block = locate(tile.keys, last_key);
      fill(shared_.k, maps_.k, block, kv_head, keys_);
      feed_queries();
#pragma unroll 1
      for (int key = last_key; key >= begin; key -= C::kKeys) {
        const Block last = block;
        const Cursor values = keys_;
        keys_.advance(C::kStages);
        if (key > begin) fill(shared_.k, maps_.k, block = locate(tile.keys, key - C::kKeys), kv_head, keys_);
        fill(shared_.v, maps_.v, last, kv_head, values);
      }
    } else {
      feed_queries();
#pragma unroll 1
      for (int key = last_key; key >= begin; key -= C::kKeys, keys_.advance(C::kStages)) {
        const Block block = locate(tile.keys, key);
        fill(shared_.k, maps_.k, block, kv_head, keys_);
        fill(shared_.v, maps_.v, block, kv_head, keys_);
      }
    }
  }

  // A block of keys: each of its pages, or else a sequence from `row` on.
  static constexpr int kSpans = C::kPaged ? C::kKeys / kPageTokens : 1;
  struct Block {
    Span spans[kSpans];
    int row;
  };

  // A page past the sequence's end has no rows, and loads as zeros.
  DEVICE Block locate(Span keys, int key) const {
    if (!C::kPaged) return {{keys}, key};
    Block block{};
#pragma unroll
    for (int i = 0; i < kSpans; ++i) {
      const int rows = min(max(keys.length - key - i * kPageTokens, 0), kPageTokens);
      block.spans[i] = {rows ? p_.paging.pages[keys.start + key / kPageTokens + i] * p_.paging.page_rows : 0, rows};
    }
    return block;
  }

  DEVICE void fill(const Ring<C::kKeyBytes>& ring, const SequenceMap& map, const Block& block, int head,
                   Cursor at) const {
    ring.empty[at.stage].wait(at.parity ^ 1);
    ring.full[at.stage].expect(C::kKeyBytes);
#pragma unroll
    for (int i = 0; i < kSpans; ++i) {
#pragma unroll
      for (int c = 0; c < C::kSize; c += C::kSlab) {
        const uint32_t to = ring[at.stage] + 2 * c * C::kKeys + i * kPageTokens * C::kRowBytes;
        map.load(to, ring.full[at.stage], block.spans[i].start, block.spans[i].length, block.row, head, c);
      }
    }
  }

  // Four threads share the 64 codes that a row has in a slab, so the warpgroup takes 32 rows at a time. A thread widens
  // the codes that it fetched itself, so it waits for no other.
  static DEVICE int own_row() { return threadIdx.x % 128 / 4; }
  static DEVICE int own_column() { return threadIdx.x % 4 * 16; }
  static DEVICE int own_codes(int row, int column) { return row * C::kSize + column * 32 + threadIdx.x % 128 * 16; }

  DEVICE void fetch_codes(uint32_t to, const void* cache, Span keys, int key, int head, bool wanted) const {
    if (wanted) {
      const Block block = locate(keys, key);
#pragma unroll
      for (int r = 0; r < C::kKeys; r += 32) {
        const Span page = block.spans[r / kPageTokens];
        const int row = r % kPageTokens + own_row();
        const char* from =
            static_cast<const char*>(cache) + (page.start + row) * p_.kv_pitch + head * p_.head_size + own_column();
#pragma unroll
        for (int c = 0; c < C::kSize; c += 64) {
          copy_async(to + own_codes(r, c), from + c, row < page.length && c + own_column() < p_.head_size);
        }
      }
    }
    copy_async_commit();
  }

  // Fills a stage as TMA would: a row's vectors of 16 bytes are swizzled by the row's number.
  DEVICE void widen(const Ring<C::kKeyBytes>& ring, uint32_t codes) const {
    const uint32_t base = shared_address(shared_.memory);
    const int corner = ring[keys_.stage] - base + own_row() * 128 + (own_column() / 8 ^ own_row() % 8) * 16;
    copy_async_wait<C::kCodeStages - 1>();
    ring.empty[keys_.stage].wait(keys_.parity ^ 1);
    constexpr int kVectors = C::kKeys / 32 * C::kSize / 64, kAtOnce = 4;
    const auto row_of = [](int i) { return i / (C::kSize / 64) * 32; };
    const auto column_of = [](int i) { return i % (C::kSize / 64) * 64; };
#pragma unroll
    for (int first = 0; first < kVectors; first += kAtOnce) {
      uint4 words[kAtOnce];
#pragma unroll
      for (int i = first; i < first + kAtOnce; ++i) {
        const char* from = shared_.memory + (codes - base) + own_codes(row_of(i), column_of(i));
        words[i - first] = *reinterpret_cast<const uint4*>(from);
      }
#pragma unroll
      for (int i = first; i < first + kAtOnce; ++i) {
        const uint4 four = words[i - first];
        char* slab = shared_.memory + 2 * column_of(i) * C::kKeys + row_of(i) * 128;
        from_codes<T>({four.x, four.y}).store(reinterpret_cast<T*>(slab + corner));
        from_codes<T>({four.z, four.w}).store(reinterpret_cast<T*>(slab + (corner ^ 16)));
      }
    }
    fence_for_tma();
    ring.full[keys_.stage].arrive();
  }

  const AttentionParams& p_;
  const Maps& maps_;
  const Shared<C>& shared_;
  Cursor queries_, keys_;
};

}  // namespace
}  // namespace warpnet
