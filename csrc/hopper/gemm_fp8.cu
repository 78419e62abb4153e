// The GEMM of FP8 activations by an FP8 weight.
//
// The tensor cores add FP8 products with fewer bits than float32 has. So each wgmma chain covers only one slice of 128
// columns, and its result, times that slice's scales, is added to float32 sums on the CUDA cores. While one warpgroup
// does that, the other's products run.
//
// One thread feeds a ring through TMA, starting on the weight before the previous kernel has ended, and one warp
// fetches what the epilogue will need. A block has two consumer warpgroups and walks tiles until none is left, or it
// has one, and shares an SM with a neighbouring kernel. In a cluster, a pair of blocks may share the fetching of the
// weight, and several blocks may divide k. The tensor cores bound many rows, and at full rate the card's power limit;
// memory bandwidth bounds a few.
#include "decode/overlap.cuh"
#include "decode/ring.cuh"
#include "hopper/fp8_epilogue.cuh"
#include "hopper/wgmma.cuh"

namespace warpnet {
namespace {

constexpr int kPartBytes = kFp8PartRows * kFp8Slice;
static_assert((2 * kFp8MaxStages + 11) * Barrier::kBytes <= kFp8BarrierBytes);

template <int kGroups, int kParts_, Result kResult_>
struct Tile {
  static constexpr Result kResult = kResult_;
  static constexpr bool kGated = kResult == Result::kGated, kBuffered = kGroups > 1 && kResult != Result::kFp32;
  static constexpr int kParts = kParts_, kM = 64 * kGroups, kOutN = kFp8PartRows * (kGated ? 1 : kParts);
  static constexpr int kWarps = 4 * kGroups, kThreads = 32 * kWarps + 128, kResident = 3 - kGroups;    // kWarps consume
  static constexpr int kHalfBytes = kParts * kPartBytes / 2, kHalfBands = kHalfBytes / kFp8TileBytes;  // of the weight
  static constexpr int kWarpSumBytes = 32 * 4 * kParts * kPartSums;
  static constexpr int kProducerRegisters = kGroups > 1 || kParts == 1 ? 40 : 32;
  static constexpr int kConsumerRegisters = kGroups > 1 ? 232 : 256 - kProducerRegisters;
};

struct Maps {
  CUtensorMap x, weight, out;
};

// Starts d = a b^T over one slice. `never` is false, but the compiler must not know: told that the old values of d are
// dead, it would start these products in other registers before the last have been added, and spill the sums.
DEVICE void multiply_slice(float (&d)[kPartSums], uint64_t a, uint64_t b, bool never) {
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < kFp8Slice; k += 32) {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %66, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" WARPNET_NAMES_128 "}, %64, %65, p, 1, 1;\n}"
        : WARPNET_SUMS_128
        : "l"(advanced(a, k)), "l"(advanced(b, k)), "r"(int(k || never)));
  }
  wgmma_commit();
}

// One slice of some bands of the weight, for this block alone or for each whose rank's bit is set in `ranks`.
DEVICE void load_bands(uint32_t to, const CUtensorMap& map, Barrier full, int slice, int band, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {0, %3, %4}], [%2], %5;" ::"r"(to),
      "l"(&map), "r"(full.address), "r"(slice * kFp8BandRows), "r"(band), "l"(policy)
      : "memory");
}

DEVICE void load_bands(uint32_t to, const CUtensorMap& map, Barrier full, int slice, int band, uint64_t policy,
                       uint16_t ranks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint "
      "[%0], [%1, {0, %3, %4}], [%2], %5, %6;" ::"r"(to),
      "l"(&map), "r"(full.address), "r"(slice * kFp8BandRows), "r"(band), "h"(ranks), "l"(policy)
      : "memory");
}

// The tiles and slices of one block. Clusters walk bands of tile rows, so that those running together share operands
// in L2. Where the count of tile rows is odd, the last pair's spare block repeats its neighbour's tile.
template <class C>
struct Walk {
  int cluster, down, across, step, end;  // the last four count clusters
  int last_row, slices, slices_each;

  explicit Walk(const Fp8GemmParams& p)
      : cluster(p.pair * p.split),
        down(ceil_div(p.m, C::kM * p.pair)),
        across(ceil_div(p.n, C::kOutN)),
        step(p.blocks / cluster),
        end(down * across),
        last_row((p.m - 1) / C::kM * C::kM),
        slices(ceil_div(p.k, kFp8Slice)),
        slices_each(ceil_div(slices, p.split)) {}

  // The grid is (rank in the cluster, cluster), and the blocks of a pair have neighbouring ranks.
  static DEVICE int place_in_pair(const Fp8GemmParams& p) { return blockIdx.x & p.pair - 1; }
  static DEVICE int place_in_split(const Fp8GemmParams& p) { return blockIdx.x >> p.pair - 1; }
  DEVICE int first_slice(const Fp8GemmParams& p) const { return place_in_split(p) * slices_each; }
  DEVICE int end_slice(const Fp8GemmParams& p) const { return min(first_slice(p) + slices_each, slices); }

  DEVICE int2 row_and_column(const Fp8GemmParams& p, unsigned index) const {
    if (p.backwards) index = end - 1 - index;
    const unsigned top = index / (p.band * across) * p.band, within = index - top * across;
    const unsigned height = min(p.band, down - top), column = within / height, row = top + within - column * height;
    return make_int2(min(int(row * p.pair + place_in_pair(p)) * C::kM, last_row), column * C::kOutN);
  }
};

template <class C>
struct Ring {
  const Fp8GemmLayout& layout;
  uint32_t base;

  DEVICE uint32_t x(int stage) const { return base + stage * layout.stage_bytes; }
  DEVICE uint32_t weight(int stage) const { return x(stage) + layout.x_rows * kFp8Slice; }
  DEVICE Barrier full(int stage) const { return Barrier{base + layout.barriers}[stage]; }
  DEVICE Barrier empty(int stage) const { return full(kFp8MaxStages + stage); }
  DEVICE Barrier rings_free() const { return full(2 * kFp8MaxStages); }  // of all the blocks that divide k
  DEVICE Barrier briefing_ready() const { return rings_free()[1]; }
  DEVICE Barrier briefing_read() const { return rings_free()[2]; }
  DEVICE Barrier sums_landed(int warp) const { return rings_free()[3 + warp]; }
};

template <class C>
DEVICE void produce(const Fp8GemmParams& p, const Maps& maps, const Walk<C>& walk, Ring<C> ring) {
  const int first = walk.first_slice(p), end = walk.end_slice(p), rank = walk.place_in_pair(p);
  int2 tile = walk.row_and_column(p, blockIdx.y);  // the grid has no block without a tile
  const auto band = [&](int half) {
    return tile.y / kFp8BandRows + half * (C::kGated ? p.n / kFp8BandRows : C::kHalfBands);
  };
  const auto start_stage = [&](int stage, int slice) {
    const Barrier full = ring.full(stage);
    const uint64_t policy = l2_policy(p.evict_first);
    full.expect(p.layout.stage_bytes);
    if (p.pair > 1) {
      load_bands(ring.weight(stage) + rank * C::kHalfBytes, maps.weight, full, slice, band(rank), policy,
                 0b11 << blockIdx.x - rank);
    } else {
      load_bands(ring.weight(stage), maps.weight, full, slice, band(0), policy);
      load_bands(ring.weight(stage) + C::kHalfBytes, maps.weight, full, slice, band(1), policy);
    }
  };

  int started = min(end, first + p.stages);
#pragma unroll 1
  for (int slice = first; slice < started; ++slice) start_stage(slice - first, slice);
  wait_for_previous_kernel();

  Cursor at;
  for (int index = blockIdx.y;; tile = walk.row_and_column(p, index), started = 0) {
#pragma unroll 1
    for (int slice = first; slice < end; ++slice, at.advance(p.stages)) {
      if (slice >= started) {
        ring.empty(at.stage).wait(at.parity ^ 1);
        start_stage(at.stage, slice);
      }
      tma_load(ring.x(at.stage), maps.x, ring.full(at.stage), slice * kFp8Slice / 2, tile.x);
    }
    if ((index += walk.step) >= walk.end) break;
  }
  if (p.pair == 1) return;
  // The peer's consumers still arrive on our barriers, so this block must stay until they have.
#pragma unroll 1
  for (int stage = 0; stage < p.stages; ++stage, at.advance(p.stages)) ring.empty(at.stage).wait(at.parity ^ 1);
}

// Adds a warp's sums over the blocks that divide k, in a fixed order, and returns whether this block has the total.
// The inboxes reuse the ring.
template <class C>
DEVICE bool add_across_cluster(const Fp8GemmParams& p, Ring<C> ring, char* shared, int warp, bool has_rows,
                               float (&sums)[C::kParts][kPartSums]) {
  const int own = Walk<C>::place_in_split(p), owner = warp % p.split;
  const int inbox = warp / p.split * (p.split - 1) * C::kWarpSumBytes + 16 * lane_index();
  const int told = min(lane_index(), p.split - 1) * p.pair + Walk<C>::place_in_pair(p);
  ring.rings_free().at_peer(told).arrive_if(lane_index() < p.split);
  ring.rings_free().wait(0);
  if (!has_rows) return false;
  if (own != owner) {
    const int rank = owner * p.pair + Walk<C>::place_in_pair(p);
    const uint32_t to = peer_address(ring.base + inbox + (own - (own > owner)) * C::kWarpSumBytes, rank);
    const uint32_t landed = peer_address(ring.sums_landed(warp).address, rank);
#pragma unroll
    for (int i = 0; i < C::kParts * kPartSums; i += 4)
      send_to_peer(to + 128 * i, &sums[i / kPartSums][i % kPartSums], landed);
    return false;
  }
  if (lane_index() == 0) ring.sums_landed(warp).expect((p.split - 1) * C::kWarpSumBytes);
  ring.sums_landed(warp).wait(0);
#pragma unroll 1
  for (int peer = 0; peer < p.split - 1; ++peer) {
#pragma unroll
    for (int i = 0; i < C::kParts * kPartSums; i += 4) {
      const auto part =
          Vector<float>::load(reinterpret_cast<float*>(shared + inbox + peer * C::kWarpSumBytes + 128 * i));
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i / kPartSums][i % kPartSums + j] += part[j];
    }
  }
  return true;
}

// What multiplies the products of a warp's 16 rows in each slice. Lane 4g + t reads the scales of rows g and g + 8 for
// slice t of every four, a whole four ahead of their use.
template <class C>
class Factors {
 public:
  DEVICE explicit Factors(const Fp8GemmParams& p) : p_(p) {
#pragma unroll
    for (int part = 0; part < C::kParts; ++part) weight_[part] = 1;
  }

  // Starts reading a tile's first four, of the slices from `first` to `end`.
  DEVICE void start(int row, int column, int first, int end) {
    const int slice = first + lane_index() % 4;
    left_ = end - slice;
    x_from_ = p_.x_scales + int64_t(slice) * p_.padded_rows + min(row, p_.padded_rows - 16) + lane_index() / 4;
#pragma unroll
    for (int part = 0; part < C::kParts; ++part) {
      const int weight_row = C::kGated ? column + part * p_.n : min(column + part * kFp8PartRows, p_.n - 1);
      weight_from_[part] = band_scales(p_, weight_row) + slice * kFp8BandRows;
    }
    fetch();
  }

  // Moves on to the four that were being read, and starts on the next.
  DEVICE void advance() {
#pragma unroll
    for (int i = 0; i < 2 * C::kParts; ++i) own_[i / 2][i % 2] = weight_[i / 2] * x_[i % 2];
#pragma unroll
    for (int part = 0; part < C::kParts; ++part) pin(own_[part]), weight_from_[part] += 4 * kFp8BandRows;
    x_from_ += 4 * p_.padded_rows, left_ -= 4;
    fetch();
  }

  DEVICE float of(int part, int h, int index) const { return __shfl_sync(kAllLanes, own_[part][h], index, 4); }

 private:
  // Given a plain load, the compiler would read into another register and wait at once in order to copy it.
  static DEVICE void replace_if(bool wanted, float& value, const float* from) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p ld.global.cg.f32 %0, [%2];\n}"
                 : "+f"(value)
                 : "r"(int(wanted)), "l"(from)
                 : "memory");
  }

  DEVICE void fetch() {
#pragma unroll
    for (int h = 0; h < 2; ++h) replace_if(left_ > 0, x_[h], x_from_ + 8 * h);
#pragma unroll
    for (int part = 0; part < C::kParts; ++part)
      replace_if(left_ > 0 && p_.block_scaled, weight_[part], weight_from_[part]);
  }

  const Fp8GemmParams& p_;
  const float *x_from_, *weight_from_[C::kParts];
  int left_;
  float x_[2] = {1, 1}, weight_[C::kParts], own_[C::kParts][2];
};

// What a warp prepares for each tile while the consumers multiply.
template <class C>
struct Briefing {
  ColumnPair columns[C::kParts * kFp8PartRows / 2];
  int2 next_tile;
};

template <class T, class C>
DEVICE void brief(const Fp8GemmParams& p, const Walk<C>& walk, Ring<C> ring, Briefing<C>& briefing) {
  uint32_t parity = 1;
#pragma unroll 1
  for (int index = blockIdx.y; index < walk.end; index += walk.step, parity ^= 1) {
    const int2 tile = walk.row_and_column(p, index);
    __syncwarp();
    ring.briefing_read().wait(parity);
#pragma unroll 2
    for (int own = 2 * lane_index(); own < C::kParts * kFp8PartRows; own += 64) {
      const int column = tile.y + own % C::kOutN, weight_row = column + own / C::kOutN * p.n;
      float2 scales = column < p.n ? float2{1, 1} : float2{};
      if (column < p.n && !p.block_scaled)
        scales = *reinterpret_cast<const float2*>(band_scales(p, weight_row) + weight_row % kFp8BandRows);
      const float2 biases = unpack<T>(load_word_if(column < p.n && p.bias, static_cast<const T*>(p.bias) + weight_row));
      briefing.columns[own / 2] = {scales.x, scales.y, biases.x, biases.y};
    }
    if (lane_index() == 0) briefing.next_tile = walk.row_and_column(p, min(index + walk.step, walk.end - 1));
    ring.briefing_ready().arrive();
    if (!p.residual || walk.place_in_split(p) || !elect_one()) continue;
    constexpr int kSize = C::kResult == Result::kFp32 ? 4 : 2;
#pragma unroll 1
    for (int row = tile.x; row < min(tile.x + C::kM, p.m); ++row) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<const char*>(p.residual) +
                                                                      (int64_t(row) * p.n + tile.y) * kSize),
                   "r"(min(C::kOutN, p.n - tile.y) * kSize));
    }
  }
}

template <class T, class C>
DEVICE void consume(const Fp8GemmParams& p, const Maps& maps, const Walk<C>& walk, Ring<C> ring, char* shared,
                    int warp) {
  const uint64_t x = describe<kFp8Slice>(ring.x(0) + warp / 4 * 64 * kFp8Slice);
  const uint64_t weight = describe<kFp8Slice>(ring.weight(0));
  const Barrier empties = ring.empty(0).at_peer(blockIdx.x ^ lane_index() & p.pair - 1);
  const auto& briefing = *reinterpret_cast<const Briefing<C>*>(shared + p.layout.briefing);
  const int first = walk.first_slice(p), end = walk.end_slice(p);
  int2 tile = walk.row_and_column(p, blockIdx.y);
  Factors<C> factors(p);
  Cursor at;
  uint32_t parity = 0;
  wait_for_previous_kernel();
  factors.start(tile.x + 16 * warp, tile.y, first, end);
#pragma unroll 1
  for (int index = blockIdx.y; index < walk.end; parity ^= 1) {
    const int row = tile.x + 16 * warp;
    Fp8Epilogue<T, C::kParts, C::kResult, C::kBuffered> epilogue(
        p, maps.out, shared + p.layout.outputs + warp * kFp8WarpOutputBytes, briefing.columns, row, tile.y);
    float sums[C::kParts][kPartSums] = {}, products[kPartSums] = {};
    factors.advance();
#pragma unroll 1
    for (int slice = 0; slice < end - first; ++slice, at.advance(p.stages)) {
      const uint32_t steps = at.stage * (p.layout.stage_bytes >> 4);
      float own[C::kParts][2];
#pragma unroll
      for (int i = 0; i < 2 * C::kParts; ++i) own[i / 2][i % 2] = factors.of(i / 2, i % 2, slice);
      ring.full(at.stage).wait(at.parity);
#pragma unroll
      for (int part = 0; part < C::kParts; ++part) {
        multiply_slice(products, stepped(x, steps), stepped(weight, steps + (part * kPartBytes >> 4)), !p.m);
        if (part == 0 && slice % 4 == 3) factors.advance();
        wgmma_wait<0>();
        pin(products);
        if (part == C::kParts - 1) empties[at.stage].arrive_if(lane_index() < p.pair);
#pragma unroll
        for (int i = 0; i < kPartSums; ++i) sums[part][i] += products[i] * own[part][half_of(i)];
        pin(sums[part]);
      }
    }
    ring.briefing_ready().wait(parity);
    if ((index += walk.step) < walk.end) {
      tile = briefing.next_tile;
      factors.start(tile.x + 16 * warp, tile.y, first, end);
    }
    if (p.split > 1 ? add_across_cluster<C>(p, ring, shared, warp, row < p.m, sums) : row < p.m) epilogue.finish(sums);
    ring.briefing_read().arrive();
  }
  if (C::kBuffered) tma_store_wait<0>();  // shared memory must outlive the stores that read it
}

template <class T, class C>
__global__ void __launch_bounds__(C::kThreads, C::kResident)
    gemm_fp8(const __grid_constant__ Fp8GemmParams p, const __grid_constant__ Walk<C> walk,
             const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char shared[];
  begin_overlap(p.overlap);
  const Ring<C> ring{p.layout, shared_address(shared)};
  const int warp = warp_index();
  if (warp == C::kWarps && elect_one()) {
    prefetch_map(maps.weight), prefetch_map(maps.x);
    if (C::kBuffered) prefetch_map(maps.out);
  } else if (warp == C::kWarps + 1 && elect_one()) {
    ring.full(0).template init_run<kFp8MaxStages>(1);
    publish_barriers();
  } else if (warp == C::kWarps + 2 && elect_one()) {
    ring.empty(0).template init_run<kFp8MaxStages>(C::kWarps * p.pair);
    publish_barriers();
  } else if (warp == C::kWarps + 3 && elect_one()) {
    ring.rings_free().init(C::kWarps * p.split);
    ring.briefing_ready().init(32), ring.briefing_read().init(32 * C::kWarps);
    ring.sums_landed(0).template init_run<C::kWarps>(1);
    publish_barriers();
  }
  if (walk.cluster > 1) cluster_arrive_relaxed(), cluster_wait();
  __syncthreads();

  if (warp >= C::kWarps) {
    give_up_registers<C::kProducerRegisters>();
    if (warp == C::kWarps && elect_one()) produce<C>(p, maps, walk, ring);
    if (warp == C::kWarps + 1) brief<T>(p, walk, ring, *reinterpret_cast<Briefing<C>*>(shared + p.layout.briefing));
  } else {
    claim_registers<C::kConsumerRegisters>();
    consume<T, C>(p, maps, walk, ring, shared, warp);
  }
}

// TMA sees each pair of codes as one 16-bit element.
template <class T, class C>
void launch(const Fp8GemmParams& p, Queue& queue) {
  static_assert(sizeof(Briefing<C>) <= kFp8BriefingBytes);
  const Walk<C> walk(p);
  const bool splits = p.split == 1 || (walk.step == walk.end && walk.slices_each * (p.split - 1) < walk.slices);
  if (p.stages < 1 || p.stages > kFp8MaxStages || walk.step > walk.end || !splits)
    throw std::runtime_error("gemm_fp8 was given an impossible schedule");
  constexpr int kPairs = kFp8Slice / 2;
  const uint64_t bands = ceil_div(p.n << C::kGated, kFp8BandRows), slices = walk.slices;
  Maps maps{matrix_map(p.x, p.padded_rows, slices * kPairs, p.layout.x_rows, kPairs),
            tensor_map<3>(p.weight, {kPairs, slices * kFp8BandRows, bands}, {kFp8Slice, uint64_t(p.band_bytes)},
                          {kPairs, kFp8BandRows, C::kHalfBands})};
  if (C::kBuffered)
    maps.out = matrix_map(p.out, p.m, p.out_scales ? ceil_div(p.n, kFp8Slice) * kPairs : p.n, 16, kPairs);
  queue.launch(gemm_fp8<T, C>, {walk.cluster, C::kThreads, p.layout.bytes, walk.cluster, walk.step}, p, walk, maps);
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<T, Tile<__VA_ARGS__>>);
  WARPNET_FP8_GEMMS(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
