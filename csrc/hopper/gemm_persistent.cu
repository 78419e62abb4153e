// The GEMM for problems that fill the card: one persistent block for each SM, walking tiles until none is left.
//
// One thread feeds a ring of 64-deep slices of x and the weight through TMA, running ahead into the next
// tile. Two or three warpgroups consume it with wgmma, in one of two ways:
//   cooperative: each takes 64 rows of one tile. Large tiles move the fewest bytes, but the tensor cores idle
//                during the epilogue.
//   ping-pong:   each takes a tile of its own and they alternate, so one's epilogue runs under the other's products.
// In a cluster of two the blocks take neighbouring tiles, and each fetches half of the operand that they share.
// The tensor cores bound it, and at full rate the card's power limit.
#include <algorithm>

#include "hopper/fp32_epilogue.cuh"
#include "hopper/wgmma.cuh"

namespace warpnet {
namespace {

constexpr uint16_t kPair = 0b11;

template <int kM_, int kN, bool kAlternates_, int kPassWidth, bool kBuffered, Result kResult>
struct Tile : OutputShape<kN, kResult, kAlternates_ ? kM_ / 64 : 1, kPassWidth, kBuffered> {
  static constexpr int kM = kM_, kWarps = kAlternates_ ? 8 : kM / 16, kThreads = 32 * kWarps + 128;  // kWarps consume
  static constexpr bool kAlternates = kAlternates_;
  static constexpr int kXBytes = kM * kSliceBytes, kStageBytes = kXBytes + kN * kSliceBytes;
  static constexpr int kOutputBytes = kWarps * Tile::kWarpOutputBytes;
  static constexpr int kStages = (kHopperSharedBytes - kOutputBytes - kGemmBarrierBytes) / kStageBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes + kOutputBytes + kGemmBarrierBytes;
  static constexpr int kProducerRegisters = kWarps > 8 ? 32 : Tile::kSlabs * kN > 256 ? 24 : 40;
  static constexpr int kConsumerRegisters =
      (65536 / kThreads / 8 * 8 * kThreads - 128 * kProducerRegisters) / (32 * kWarps);
  static_assert(kStages >= 3 && (2 * kStages + kWarps) * Barrier::kBytes <= kGemmBarrierBytes);
};

struct Maps {
  CUtensorMap x, weight;
  OutputMaps output;
};

// Division by a number that the host knows, as a multiplication. Exact while dividend times divisor is under 2^40.
struct Divisor {
  uint64_t multiplier;
  int value;

  explicit Divisor(int value) : multiplier((1ull << 40) / value + 1), value(value) {}
  DEVICE int divide(unsigned dividend) const { return dividend * multiplier >> 40; }
};

// The tiles of one block. Clusters walk bands of tile rows, so that those running together share operands in L2.
// Where the count of tiles is odd, the last pair's spare block repeats a tile, or gets one wholly outside.
template <class C>
struct Walk {
  int pair_down, pair_across;  // 1 if a cluster spans two tiles that way
  int down, across;            // in clusters
  int step, end;
  int last_row, last_column;  // where a tile may start
  bool backwards;
  Divisor band, last_band, band_tiles;

  explicit Walk(const GemmParams& p)
      : pair_down(p.cluster / p.cluster_across - 1),
        pair_across(p.cluster_across - 1),
        down(ceil_div(p.m, C::kM << pair_down)),
        across(ceil_div(p.n, C::kOutN << pair_across)),
        step(p.blocks / p.cluster),
        end(down * across),
        last_row(std::max(p.m - C::kM, 0)),
        last_column(last_tile_column(p, C::kOutN)),
        backwards(p.backwards),
        band(std::min(p.band, down)),
        last_band((down - 1) % band.value + 1),
        band_tiles(band.value * across) {
    if (end >> 24 || int64_t(end) * band_tiles.value >> 40) throw std::runtime_error("the product has too many tiles");
  }

  DEVICE int first() const { return blockIdx.x >> (pair_down | pair_across); }

  DEVICE int2 row_and_column(int index) const {
    if (backwards) index = end - 1 - index;
    const int top = band_tiles.divide(index) * band.value, within = index - top * across;
    const bool last = top + band.value > down;
    const int column = last ? last_band.divide(within) : band.divide(within);
    const int row = top + within - column * (last ? last_band.value : band.value);
    return make_int2(min(int((row << pair_down) + (blockIdx.x & pair_down)) * C::kM, last_row),
                     min(int((column << pair_across) + (blockIdx.x & pair_across)) * C::kOutN, last_column));
  }
};

template <class C>
struct Ring {
  uint32_t base;
  DEVICE uint32_t x(int stage) const { return base + stage * C::kStageBytes; }
  DEVICE uint32_t weight(int stage) const { return x(stage) + C::kXBytes; }
  DEVICE Barrier full(int stage) const { return Barrier{x(C::kStages) + C::kOutputBytes}[stage]; }
  DEVICE Barrier empty(int stage) const { return full(C::kStages + stage); }
  DEVICE Barrier residual_landed(int warp) const { return full(2 * C::kStages + warp); }
};

template <class C>
DEVICE void produce(const GemmParams& p, const Maps& maps, const Walk<C>& walk, Ring<C> ring) {
  int2 tile = walk.row_and_column(walk.first());  // the grid has no block without a tile
  const int slices = ceil_div(p.k, kSlice), rank = blockIdx.x % 2;
  const auto start_stage = [&](int stage, int slice) {
    constexpr int kHalfBytes = C::kN / 2 * kSliceBytes;
    const int second_half = C::kGated ? p.n : C::kN / 2;  // rows on from the first
    const Barrier full = ring.full(stage);
    full.expect(C::kStageBytes);
    if (walk.pair_down) {
      tma_load_to_many(ring.weight(stage) + rank * kHalfBytes, maps.weight, full, slice * kSlice,
                       tile.y + rank * second_half, kPair);
    } else {
      tma_load(ring.weight(stage), maps.weight, full, slice * kSlice, tile.y);
      if (C::kGated) tma_load(ring.weight(stage) + kHalfBytes, maps.weight, full, slice * kSlice, tile.y + second_half);
    }
  };

  int started = p.weight_is_constant ? min(slices, C::kStages) : 0;
#pragma unroll 1
  for (int slice = 0; slice < started; ++slice) start_stage(slice, slice);
  wait_for_previous_kernel();

  Cursor at;
  for (int index = walk.first();; tile = walk.row_and_column(index), started = 0) {
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice, at.advance(C::kStages)) {
      if (slice >= started) {
        ring.empty(at.stage).wait(at.parity ^ 1);
        start_stage(at.stage, slice);
      }
      if (walk.pair_across) {
        tma_load_to_many(ring.x(at.stage) + rank * (C::kXBytes / 2), maps.x, ring.full(at.stage), slice * kSlice,
                         tile.x + rank * (C::kM / 2), kPair);
      } else {
        tma_load(ring.x(at.stage), maps.x, ring.full(at.stage), slice * kSlice, tile.x);
      }
    }
    if ((index += walk.step) >= walk.end) break;
  }
  if (p.cluster == 1) return;
  // The peer's consumers still arrive on our barriers, so this block must stay until they have.
#pragma unroll 1
  for (int stage = 0; stage < C::kStages; ++stage, at.advance(C::kStages)) ring.empty(at.stage).wait(at.parity ^ 1);
}

template <class T, class C>
DEVICE void consume(const GemmParams& p, const Maps& maps, const Walk<C>& walk, Ring<C> ring, char* shared, int warp) {
  const int group = warp / 4, slices = ceil_div(p.k, kSlice), group_row = C::kAlternates ? 0 : 64 * group;
  EpilogueOf<T, C> epilogue(p, maps.output, shared + C::kStages * C::kStageBytes + warp * C::kWarpOutputBytes,
                            ring.residual_landed(warp));
  const Slices operands(ring.x(0) + group_row * kSliceBytes, ring.weight(0), C::kStageBytes);
  const auto release = [&](int stage, bool wanted) {
    ring.empty(stage).at_peer(lane_index() & p.cluster - 1).arrive_if(wanted && lane_index() < p.cluster);
  };
  int index = walk.first();
  Cursor at;
  if (C::kAlternates && group == 1) {
    index += walk.step;
    at.skip(slices, C::kStages);
    named_barrier_arrive(1, 256);
  }

  wait_for_previous_kernel();

#pragma unroll 1
  for (; index < walk.end; index += (C::kAlternates ? 2 : 1) * walk.step) {
    const int2 tile = walk.row_and_column(index);
    epilogue.prepare(tile.x + group_row + warp % 4 * 16, tile.y);
    // Zeroing costs less than having the first product overwrite: the compiler would keep the last tile's sums alive.
    float sums[C::kSlabs][C::kN / 2];
    clear(sums);
    // Taking turns also stops a warpgroup from mistaking a stage of the other's tile, a lap earlier, for its own.
    if (C::kAlternates) named_barrier_wait(1 + group, 256);
    int previous = 0, slice = 0;
#pragma unroll 1
    do {
      ring.full(at.stage).wait(at.parity);
      operands.multiply<T, C::kN>(sums, at.stage);
      wgmma_wait<1>();
      release(previous, slice);
      previous = at.stage;
      at.advance(C::kStages);
    } while (++slice < slices);
    if (C::kAlternates) named_barrier_arrive(2 - group, 256);
    wgmma_wait<0>();
#pragma unroll
    for (int s = 0; s < C::kSlabs; ++s) pin(sums[s]);
    release(previous, true);
    if (C::kAlternates) at.skip(slices, C::kStages);
    epilogue.finish(sums);
  }
  epilogue.drain();
}

template <class T, class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    gemm_persistent(const __grid_constant__ GemmParams p, const __grid_constant__ Walk<C> walk,
                    const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char shared[];
  const Ring<C> ring{shared_address(shared)};
  const int warp = warp_index();
  if (warp == C::kWarps && elect_one()) {
    prefetch_map(maps.weight);
    prefetch_map(maps.x);
  } else if (warp == C::kWarps + 1 && elect_one()) {
    ring.full(0).template init_run<C::kStages>(1);
    ring.empty(0).template init_run<C::kStages>((C::kAlternates ? 4 : C::kWarps) * p.cluster);
    publish_barriers();
  }
  if (p.cluster > 1) cluster_arrive_relaxed(), cluster_wait();
  __syncthreads();

  if (warp >= C::kWarps) {
    give_up_registers<C::kProducerRegisters>();
    if (warp == C::kWarps && elect_one()) produce<C>(p, maps, walk, ring);
  } else {
    claim_registers<C::kConsumerRegisters>();
    consume<T, C>(p, maps, walk, ring, shared, warp);
  }
}

template <class T, class C>
void launch(const GemmParams& p, Queue& queue) {
  const Walk<C> walk(p);
  const Maps maps{matrix_map(p.x, p.m, p.k, C::kM >> walk.pair_across, kSlice),
                  matrix_map(p.weight, C::kGated ? 2 * p.n : p.n, p.k, C::kN >> (C::kGated | walk.pair_down), kSlice),
                  OutputMaps(p, C::kChunk)};
  queue.launch(gemm_persistent<T, C>, {p.blocks, C::kThreads, C::kSharedBytes, p.cluster}, p, walk, maps);
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<T, Tile<__VA_ARGS__>>);
  WARPNET_PERSISTENT_GEMMS(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
