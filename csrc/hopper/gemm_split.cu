// The GEMM for problems too small to give every SM a large tile: one tile for each block, or for each cluster of
// blocks that split k between them.
//
// One warp produces, and one to three warpgroups consume 64 rows each. Each consumer warp's 16 rows belong to one block
// of the cluster; the others send it their sums through shared memory, and it adds them in a fixed order.
//
// The smallest products take a few microseconds, most of it latency, so the kernel is built to start early: a block can
// be small enough to sit beside the previous kernel's, and it fetches the weight into the ring, and what does not fit
// into L2, before waiting. With few rows and a large weight, memory bandwidth is the bound; otherwise the rate at which
// one SM can read L2.
#include <algorithm>

#include "hopper/fp32_epilogue.cuh"
#include "hopper/wgmma.cuh"

namespace warpnet {
namespace {

constexpr int kMaxStages = kSplitMaxStages, kMaxWarps = 12, kBarrierBytes = kGemmBarrierBytes;
static_assert(2 * (kMaxStages + kMaxWarps) * Barrier::kBytes <= kBarrierBytes);
constexpr int kPrefetchBytes = 96 * 1024;  // into L2, for each block: about what memory delivers in a kernel's time

template <int kN, int kMaxRows, Result kResult>
struct Tile : OutputShape<kN, kResult, 1,
                          kResult == Result::kGated ? kN / 2
                          : kN % 64                 ? kN
                                                    : 64,
                          true> {
  static constexpr int kMaxGroups = kMaxRows / 64;
  static constexpr int kWarpSumBytes = 16 * kN * 4;
  static_assert(Tile::kWarpOutputBytes <= 16 * Tile::kOutN * 2, "GemmLayout leaves a warp room for its 16 rows");
};

struct Maps {
  // x[1] has a box of just the last tile's rows. That tile cannot be shifted back to overlap its neighbour (see
  // hopper/tensor_map.cuh): the two would add up a shared row in different blocks, and so in different orders.
  CUtensorMap x[2], weight;
  OutputMaps output;
};

// Shared memory holds the barriers, the output slots, the ring and the inboxes for other blocks' sums. A stage has only
// the rows of x that exist; wgmma reads on into what follows, which spoils only rows that are never stored.
struct Layout {
  int x_rows, stage_bytes, ring, inboxes;
  int slices, slices_each, last_rows, last_column;
  int reciprocal;  // of the cluster's size, times 256 and rounded up: exact for dividing a warp's index

  template <class C>
  Layout(const GemmParams& p, C)
      : x_rows(p.layout.x_rows),
        stage_bytes(p.layout.stage_bytes),
        ring(p.layout.ring),
        inboxes(p.layout.results),
        slices(ceil_div(p.k, kSlice)),
        slices_each(ceil_div(slices, p.cluster)),
        last_rows((p.m - 1) % p.tile_rows + 1),
        last_column(last_tile_column(p, C::kOutN)),
        reciprocal(ceil_div(256, p.cluster)) {}
};

// One block's place in the problem and in shared memory. The grid is (rank in the cluster, tile row, tile column).
struct Block {
  const Layout& layout;
  uint32_t base;
  int row, column, first_slice, slices;

  DEVICE Block(const GemmParams& p, const Layout& layout, uint32_t base, int out_n)
      : layout(layout),
        base(base),
        row(blockIdx.y * p.tile_rows),
        column(min(int(blockIdx.z) * out_n, layout.last_column)),
        first_slice(blockIdx.x * layout.slices_each),
        slices(min(layout.slices_each, layout.slices - first_slice)) {}

  static DEVICE bool is_last() { return blockIdx.y + 1 == gridDim.y; }
  DEVICE uint32_t x(int stage) const { return base + layout.ring + stage * layout.stage_bytes; }
  DEVICE uint32_t weight(int stage) const { return x(stage) + layout.x_rows * kSliceBytes; }
  DEVICE Barrier full(int stage) const { return Barrier{base}[stage]; }
  DEVICE Barrier empty(int stage) const { return full(kMaxStages + stage); }
  DEVICE Barrier sums_landed(int warp) const { return full(2 * kMaxStages + warp); }
  DEVICE Barrier residual_landed(int warp) const { return sums_landed(kMaxWarps + warp); }
};

template <class C>
DEVICE void produce(const GemmParams& p, const Maps& maps, const Block& block) {
  const auto depth = [&](int slice) { return (block.first_slice + slice) * kSlice; };
  const int bytes = ((block.is_last() ? block.layout.last_rows : p.tile_rows) + C::kN) * kSliceBytes;
  const auto start_stage = [&](int stage, int slice) {
    block.full(stage).expect(bytes);
    tma_load(block.weight(stage), maps.weight, block.full(stage), depth(slice), block.column);
    if (C::kGated)
      tma_load(block.weight(stage) + C::kOutN * kSliceBytes, maps.weight, block.full(stage), depth(slice),
               p.n + block.column);
  };
  int started = 0;
  if (p.weight_is_constant) {
#pragma unroll 1
    for (; started < min(block.slices, p.stages); ++started) start_stage(started, started);
#pragma unroll 1
    for (int slice = started;
         blockIdx.y == 0 && slice < min(block.slices, started + kPrefetchBytes / (C::kN * kSliceBytes)); ++slice) {
      tma_prefetch_to_l2(maps.weight, depth(slice), block.column);
      if (C::kGated) tma_prefetch_to_l2(maps.weight, depth(slice), p.n + block.column);
    }
  }
  wait_for_previous_kernel();

  Cursor at;
#pragma unroll 1
  for (int slice = 0; slice < block.slices; ++slice, at.advance(p.stages)) {
    if (slice >= p.stages) block.empty(at.stage).wait(at.parity ^ 1);
    if (slice >= started) start_stage(at.stage, slice);
    tma_load(block.x(at.stage), maps.x[block.is_last()], block.full(at.stage), depth(slice), block.row);
  }
}

// Adds this warp's sums over the cluster, leaving the total in the block of rank `owner`. `place` numbers the warps
// that have this owner, and picks their inboxes.
template <class C>
DEVICE void add_across_cluster(const GemmParams& p, const Block& block, char* shared, int warp, int owner, int place,
                               float (&sums)[C::kN / 2]) {
  const int rank = blockIdx.x,
            inbox = block.layout.inboxes + place * (p.cluster - 1) * C::kWarpSumBytes + 16 * lane_index();
  if (rank != owner) {
    const uint32_t to = peer_address(block.base + inbox + (rank - (rank > owner)) * C::kWarpSumBytes, owner);
    const uint32_t landed = peer_address(block.sums_landed(warp).address, owner);
#pragma unroll
    for (int i = 0; i < C::kN / 2; i += 4) send_to_peer(to + 128 * i, &sums[i], landed);
    return;
  }
  if (lane_index() == 0) block.sums_landed(warp).expect((p.cluster - 1) * C::kWarpSumBytes);
  block.sums_landed(warp).wait(0);
#pragma unroll 1
  for (int peer = 0; peer < p.cluster - 1; ++peer) {
#pragma unroll
    for (int i = 0; i < C::kN / 2; i += 4) {
      const auto part =
          Vector<float>::load(reinterpret_cast<const float*>(shared + inbox + peer * C::kWarpSumBytes + 128 * i));
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] += part[j];
    }
  }
}

template <class T, class C>
DEVICE void consume(const GemmParams& p, const Maps& maps, const Block& block, char* shared, int warp) {
  const int row = block.row + 16 * warp, place = warp * block.layout.reciprocal >> 8, owner = warp - place * p.cluster;
  const bool finishes = row < p.m && owner == blockIdx.x;
  EpilogueOf<T, C> epilogue(p, maps.output, shared + kBarrierBytes + place * C::kWarpOutputBytes,
                            block.residual_landed(warp));
  float sums[1][C::kN / 2];
  clear(sums);
  const Slices operands(block.x(0) + warp / 4 * 64 * kSliceBytes, block.weight(0), block.layout.stage_bytes);
  const bool releases = block.slices > p.stages && lane_index() == 0;
  named_barrier_wait(0, blockDim.x);

  wait_for_previous_kernel();
  if (finishes) epilogue.prepare(row, block.column);

  Cursor at;
  int previous = 0, slice = 0;
#pragma unroll 1
  do {
    block.full(at.stage).wait(at.parity);
    operands.multiply<T, C::kN>(sums, at.stage);
    wgmma_wait<1>();
    block.empty(previous).arrive_if(releases && slice);
    previous = at.stage;
    at.advance(p.stages);
  } while (++slice < block.slices);
  wgmma_wait<0>();
  pin(sums[0]);
  if (p.cluster > 1) {
    cluster_wait();  // the other blocks have initialised their barriers
    if (row < p.m) add_across_cluster<C>(p, block, shared, warp, owner, place, sums[0]);
  }
  if (!finishes) return;
  epilogue.finish(sums);
  epilogue.drain();
}

template <class T, class C>
__global__ void __launch_bounds__(128 * C::kMaxGroups + 32, 1)
    gemm_split(const __grid_constant__ GemmParams p, const __grid_constant__ Layout layout,
               const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char shared[];
  const Block block(p, layout, shared_address(shared), C::kOutN);
  const int warp = warp_index(), consumers = p.tile_rows / 16;
  if (warp == consumers) {
    if (elect_one()) {
      prefetch_map(maps.weight);
      prefetch_map(maps.x[block.is_last()]);
#pragma unroll 1
      for (int stage = 0; stage < p.stages; stage += 4) {
        block.full(stage).init_run<4>(1);
        if (block.slices > p.stages) block.empty(stage).init_run<4>(consumers);
      }
      publish_barriers();
    }
    if (p.cluster > 1) cluster_arrive_relaxed();
    named_barrier_arrive(0, blockDim.x);
    __syncwarp();
    if (elect_one()) produce<C>(p, maps, block);
  } else {
    if (p.cluster > 1) {
      if (elect_one()) block.sums_landed(warp).init(1), publish_barriers();
      cluster_arrive_relaxed();
    }
    consume<T, C>(p, maps, block, shared, warp);
  }
}

template <class T, class C>
void launch(const GemmParams& p, Queue& queue) {
  const Layout layout(p, C{});
  if (p.stages < 2 || p.stages > kMaxStages || layout.slices_each * (p.cluster - 1) >= layout.slices) {
    throw std::runtime_error("gemm_split was given an impossible schedule");
  }
  const Maps maps{{matrix_map(p.x, p.m, p.k, p.tile_rows, kSlice), matrix_map(p.x, p.m, p.k, layout.last_rows, kSlice)},
                  matrix_map(p.weight, C::kGated ? 2 * p.n : p.n, p.k, C::kOutN, kSlice),
                  OutputMaps(p, C::kChunk)};
  const Grid grid{p.cluster, 2 * p.tile_rows + 32,       p.layout.bytes,
                  p.cluster, ceil_div(p.m, p.tile_rows), ceil_div(p.n, C::kOutN)};
  queue.launch(gemm_split<T, C>, grid, p, layout, maps);
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<T, Tile<__VA_ARGS__>>);
  WARPNET_SPLIT_GEMMS(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
