// The GEMM for problems of up to three waves of blocks, where tiles of 64 rows would leave the last wave part empty.
//
// The weight is wgmma's 64-row operand and x the other, whose height may be any multiple of 8. So x can be cut into
// just as many tiles as there are SMs for them. Each block takes one tile, and each of its one to three consumer
// warpgroups takes one or two slabs of the weight.
//
// Small tiles would be bound by L2, so a cluster is a rectangle of up to eight. The blocks that need the same operand
// form a team, and take turns over the ring's stages to multicast it to the whole team.
// The tensor cores bound large tiles and shared memory small ones; with few rows it is memory bandwidth.
#include <algorithm>

#include "hopper/swapped_epilogue.cuh"
#include "hopper/wgmma.cuh"

namespace warpnet {
namespace {

constexpr int kMaxStages = kSwappedMaxStages, kMaxCluster = kSwappedMaxClusterSize, kMaxClusters = kSwappedMaxClusters,
              kBarrierBytes = kGemmBarrierBytes;

// The roles of the first four warps, which are producers; the rest are consumers. Each role has kMaxStages barriers: a
// fetcher's say that a stage is empty, and kArm's that it is full.
enum Role { kFetchX, kFetchWeight, kArm, kFetchResidual, kProducers };

// A tile has at most kMaxWidth rows of the weight. Registers limit the rows of x. With two slabs, the consumers also
// take the producers' registers.
template <int kMaxWidth_, int kMaxRows, Result kResult>
struct Tile : SwappedShape<kMaxWidth_ == 256 ? 2 : 1, kMaxRows, kResult> {
  static constexpr int kMaxWidth = kMaxWidth_, kMaxThreads = 32 * kProducers + 2 * kMaxWidth / Tile::kSlabs;
};

template <class C>
struct Maps {
  CUtensorMap operands[2];
  typename Panels<C>::Maps output;
};

// x or the weight, as the blocks of a cluster share it. The host works all this out, since a lone thread takes a dozen
// clocks an instruction, and everything waits for its first load.
struct alignas(64) Operand {
  struct Member {
    uint16_t row;   // of its tile, from the cluster's first
    uint8_t ranks;  // a bit for each block of its team
    uint8_t place;  // in the team
  } members[kMaxCluster];
  int step;                     // rows, from one cluster to the next
  int last;                     // a tile that would start past this row starts here; see hopper/tensor_map.cuh
  int offset;                   // in a stage
  int team, spacing;            // the size of a team, and the distance between its ranks
  uint64_t fetchers = 0;        // four bits for each stage: the rank in charge of it, less the team's first
  uint8_t steps[kMaxClusters];  // to each cluster's first tile

  Operand(int cluster, int team, int spacing, int tile, int rows, int offset)
      : step(cluster / team * tile), last(std::max(rows - tile, 0)), offset(offset), team(team), spacing(spacing) {
    int first_team = 0;
    for (int place = 0; place < team; ++place) first_team |= 1 << place * spacing;
    for (int rank = 0; rank < cluster; ++rank) {
      const int place = rank / spacing % team, index = rank / (spacing * team) * spacing + rank % spacing;
      members[rank] = {uint16_t(index * tile), uint8_t(first_team << (rank - place * spacing)), uint8_t(place)};
    }
    for (int stage = 0; stage < kMaxStages; ++stage) fetchers |= uint64_t(stage % team * spacing) << 4 * stage;
  }

  DEVICE int row() const { return min(steps[blockIdx.y] * step + members[blockIdx.x].row, last); }
};

// Shared memory holds the barriers, the ring and the output's panels. Those reuse the ring, unless they take a
// residual. A stage has the weight, then x. The grid is (rank in the cluster, cluster).
struct Layout {
  Operand operands[2];  // by the role that fetches them
  int consumers, arrivals[2], slices, stages, stage_bytes, panels, panel_bytes;

  template <class C>
  Layout(const GemmParams& p, C)
      : operands{{p.cluster, p.cluster_across, 1, p.tile_rows, p.m, p.tile_columns * kSliceBytes},
                 {p.cluster, p.cluster / p.cluster_across, p.cluster_across, p.tile_columns >> C::kGated, p.n, 0}},
        consumers(p.tile_columns / (16 * C::kSlabs)),
        arrivals{consumers * operands[0].team, consumers * operands[1].team},
        slices(ceil_div(p.k, kSlice)),
        stages(p.stages),
        stage_bytes(p.layout.stage_bytes),
        panels(p.layout.results),
        panel_bytes(p.layout.panel_bytes) {
    // Neighbouring blocks run in one group of SMs, whose requests for the same line the hardware merges. Snaking
    // through narrow bands of columns gives each group a squarish patch.
    const int across = ceil_div(p.n, operands[kFetchWeight].step), down = p.blocks / p.cluster / across;
    if (across > kSwappedMaxSteps || down > kSwappedMaxSteps || across * down > kMaxClusters)
      throw std::runtime_error("the product has too many tiles");
    const int bands = ceil_div(across, p.band);
    for (int band = 0, cluster = 0; band < bands; ++band) {
      for (int row = 0; row < down; ++row) {
        for (int column = band * across / bands; column < (band + 1) * across / bands; ++column, ++cluster) {
          operands[kFetchX].steps[cluster] = band % 2 ? down - 1 - row : row;
          operands[kFetchWeight].steps[cluster] = column;
        }
      }
    }
  }
};

struct Ring {
  uint32_t base;
  int stage_bytes;

  DEVICE uint32_t stage(int index) const { return base + kBarrierBytes + index * stage_bytes; }
  DEVICE Barrier empty(int role, int stage) const { return Barrier{base}[role * kMaxStages + stage]; }
  DEVICE Barrier full(int stage) const { return empty(kArm, stage); }
  DEVICE Barrier residual_landed() const { return empty(kFetchResidual, 0); }
};

// Calls `function` with `index`, which lies in [kFirst, kEnd), as a constant.
template <int kFirst, int kEnd, class Function>
DEVICE void with_constant(int index, Function function) {
  if constexpr (kEnd - kFirst == 1) {
    function(std::integral_constant<int, kFirst>{});
  } else if (constexpr int kMiddle = (kFirst + kEnd) / 2; index < kMiddle) {
    with_constant<kFirst, kMiddle>(index, function);
  } else {
    with_constant<kMiddle, kEnd>(index, function);
  }
}

// Fetches an operand into the stages that this block is in charge of.
template <class C>
DEVICE void fetch(const GemmParams& p, const Layout& layout, const CUtensorMap& map, Ring ring, int role) {
  if (elect_one()) prefetch_map(map);
  cluster_arrive_relaxed();
  const Operand& operand = layout.operands[role];
  const Operand::Member member = operand.members[blockIdx.x];
  const int row = operand.row(), slabs = C::kGated && role == kFetchWeight ? p.tile_columns / 64 : 1;
  const bool waits = role == kFetchX || !p.weight_is_constant;
  cluster_wait();
  if (waits) wait_for_previous_kernel();
  if (!elect_one() || member.place >= layout.stages) return;

  uint32_t parity = 1;
  int lap = 0, stage = member.place;
#pragma unroll 1
  while (lap + stage < layout.slices) {
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab) {  // gate and up alternate
      const uint32_t to = ring.stage(stage) + operand.offset + slab * 64 * kSliceBytes;
      const int depth = (lap + stage) * kSlice, from = row + slab / 2 * 64 + slab % 2 * p.n;
      if (operand.team > 1) {
        tma_load_to_many(to, map, ring.full(stage), depth, from, member.ranks);
      } else {
        tma_load(to, map, ring.full(stage), depth, from);
      }
    }
    if ((stage += operand.team) >= layout.stages) stage = member.place, lap += layout.stages, parity ^= 1;
    if (lap && lap + stage < layout.slices) ring.empty(role, stage).wait(parity);
  }
}

// Tells each stage's `full` barrier how many bytes to expect, as soon as its previous slice has landed. Another block's
// multicast may deliver some of them before that.
DEVICE void arm(const GemmParams& p, const Layout& layout, Ring ring) {
  if (lane_index() < layout.stages) ring.full(lane_index()).expect(layout.stage_bytes);
  __syncwarp();
  if (!elect_one()) return;
  Cursor at;
#pragma unroll 1
  for (int slice = layout.stages; slice < layout.slices; ++slice, at.advance(layout.stages)) {
    ring.full(at.stage).wait(at.parity);
    ring.full(at.stage).expect(layout.stage_bytes);
  }
}

template <class T, class C>
DEVICE void consume(const GemmParams& p, const Layout& layout, const Panels<C>& panels, Ring ring, int warp) {
  float sums[C::kSlabs][C::kMaxRows / 2];
  clear(sums);
  // Lanes 0 and 1 tell a stage's two fetchers that it is free. They do so only if it will be filled again, so every
  // arrival is awaited, and none can find its block gone.
  const int role = lane_index() % 2;
  const Operand& told = layout.operands[role];
  const uint64_t fetchers = told.fetchers;
  const int first = blockIdx.x - told.members[blockIdx.x].place * told.spacing;
  const unsigned refilled = lane_index() < 2 ? max(layout.slices - layout.stages, 0) : 0;
  const Barrier empties = ring.empty(role, 0);
  const Slices operands(ring.stage(0) + warp / 4 * C::kSlabs * 64 * kSliceBytes,
                        ring.stage(0) + layout.operands[kFetchX].offset, layout.stage_bytes);
  wait_for_previous_kernel();
  SwappedEpilogue<T, C> epilogue(p, panels, warp);

  with_constant<1, C::kMaxRows / 8 + 1>(p.tile_rows / 8, [&](auto eighths) {
    Cursor at;
    Barrier previous{};
    int slice = 0;
#pragma unroll 1
    do {
      ring.full(at.stage).wait(at.parity);
      operands.multiply<T, 8 * eighths>(sums, at.stage);
      const Barrier empty = empties[at.stage].at_peer(first + (fetchers >> 4 * at.stage & 15));
      wgmma_wait<1>();
      previous.arrive_if(unsigned(slice - 1) < refilled);
      previous = empty;
      at.advance(layout.stages);
    } while (++slice < layout.slices);
    wgmma_wait<0>();
#pragma unroll
    for (int s = 0; s < C::kSlabs; ++s) pin(sums[s]);
  });
  named_barrier_wait(1, 32 * layout.consumers);  // no warp still reads the ring, which the panels may overwrite
  epilogue.finish(sums);
}

template <class T, class C>
__global__ void __launch_bounds__(C::kMaxThreads, 1)
    gemm_swapped(const __grid_constant__ GemmParams p, const __grid_constant__ Layout layout,
                 const __grid_constant__ Maps<C> maps) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring{shared_address(shared), layout.stage_bytes};
  const int warp = warp_index();
  const auto meet = [&] {  // returns when the whole cluster's barriers are initialised
    __syncwarp();
    cluster_arrive_relaxed();
    const int row = layout.operands[kFetchX].row(), column = layout.operands[kFetchWeight].row();
    cluster_wait();
    return Panels<C>{maps.output, ring.base + layout.panels, layout.panel_bytes, row, column, ring.residual_landed()};
  };
  // The first loads wait for the barriers, so six warps share their initialisation: two for each fetcher's `empty`
  // barriers, and two for the `full` barriers and the residual's.
  constexpr int kHalf = kMaxStages / 2;
  if (warp < kProducers) {
    if constexpr (C::kSlabs > 1) give_up_registers<24>();
    if (warp < kArm) return fetch<C>(p, layout, maps.operands[warp], ring, warp);
    if (elect_one()) ring.full(warp % 2 * (kHalf + 1)).init_run<kHalf + 1>(1), publish_barriers();
    const Panels<C> panels = meet();
    if (warp == kArm) return arm(p, layout, ring);
    if (!elect_one()) return;
    prefetch_map(maps.output.out);
    if (p.residual) wait_for_previous_kernel(), panels.fetch_residual(p);
  } else {
    if (warp < kProducers + 4 && elect_one()) {
      ring.empty(0, warp % 4 * kHalf).init_run<kHalf>(layout.arrivals[warp % 4 / 2]);
      publish_barriers();
    }
    const Panels<C> panels = meet();
    if constexpr (C::kSlabs > 1) claim_registers<240>();
    consume<T, C>(p, layout, panels, ring, warp - kProducers);
  }
}

template <class T, class C>
void launch(const GemmParams& p, Queue& queue) {
  const bool tile_fits = p.tile_rows % 8 == 0 && p.tile_rows <= C::kMaxRows && p.tile_columns % (64 * C::kSlabs) == 0 &&
                         p.tile_columns <= C::kMaxWidth;
  const bool grid_fits =
      p.band > 0 && p.cluster_across > 0 && p.cluster % p.cluster_across == 0 && p.cluster <= kMaxCluster;
  if (!tile_fits || !grid_fits || p.stages < 2 || p.stages > kMaxStages || !p.rows_aligned || p.stats_in ||
      p.stats_out) {
    throw std::runtime_error("gemm_swapped was given an impossible schedule");
  }
  const Layout layout(p, C{});
  const Maps<C> maps{{matrix_map(p.x, p.m, p.k, p.tile_rows, kSlice),
                      matrix_map(p.weight, p.n << C::kGated, p.k, C::kGated ? 64 : p.tile_columns, kSlice)},
                     typename Panels<C>::Maps(p)};
  const Grid grid{p.cluster, 32 * (kProducers + layout.consumers), p.layout.bytes, p.cluster, p.blocks / p.cluster};
  queue.launch(gemm_swapped<T, C>, grid, p, layout, maps);
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<T, Tile<__VA_ARGS__>>);
  WARPNET_SWAPPED_GEMMS(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
