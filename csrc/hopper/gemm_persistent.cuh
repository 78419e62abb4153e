// The GEMM for problems that fill the card: one resident block for each SM, walking tiles until none is left.
//
// One thread feeds a ring of 64-deep slices of x and the weight through the copy engine, running ahead into the next
// tile. Two warpgroups consume it with wgmma, in one of two ways:
//   cooperative: each takes half the rows of one tile. Large tiles move the fewest bytes, but the tensor cores idle
//                during the epilogue.
//   ping-pong:   each takes a tile of its own and they alternate, so one's epilogue runs under the other's products.
// In a cluster of two, the blocks take tiles one above the other; each fetches half the weight slice for both.
// The tensor cores bound it, and at full rate the card's power limit.
#pragma once

#include "hopper/epilogue.cuh"
#include "hopper/output_stage.cuh"
#include "hopper/tensor_map.cuh"
#include "hopper/wgmma.cuh"

namespace warpnet::persistent {

constexpr int kThreads = 384, kDepth = 64, kRowBytes = 2 * kDepth;
constexpr bool kCooperative = false, kPingPong = true;

template <int kM_, int kN_, bool kAlternates_, int kSlots_, bool kGated_ = false>
struct Tile {
  static constexpr int kM = kM_, kN = kN_, kSlots = kSlots_;
  static constexpr bool kAlternates = kAlternates_, kGated = kGated_;
  static constexpr int kSlabs = kM / (kAlternates ? 64 : 128);  // of 64 rows, for each warpgroup
  static constexpr int kOutN = kGated ? kN / 2 : kN, kChunk = kGated ? 32 : chunk_width(kOutN), kChunks = kOutN / kChunk;
  using Output = OutputStage<kChunk, kSlots>;

  static constexpr int kXBytes = kM * kRowBytes, kStageBytes = kXBytes + kN * kRowBytes;
  static constexpr int kOutputBytes = 8 * Output::kBytes, kBarrierBytes = 1024;
  static constexpr int kStages = (kMaxSharedBytes - kOutputBytes - kBarrierBytes) / kStageBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes + kOutputBytes + kBarrierBytes;
  static_assert(kStages >= 3 && kSlots <= kSlabs * kChunks && (kSlots >= 2 || kSlabs * kChunks == 1));
  static_assert((2 * kStages + 8 * kSlots) * Barrier::kBytes <= kBarrierBytes);
};

struct Maps {
  CUtensorMap x, weight;
  OutputMaps output;
};

// The tiles of one block. Clusters walk bands of tile rows, so that those running together share operands in L2.
template <class C>
struct Walk {
  const GemmParams& p;
  int pair, down, across, index;  // `pair` is log2 of the cluster's size

  DEVICE explicit Walk(const GemmParams& p)
      : p(p), pair(p.cluster - 1), down((ceil_div(p.m, C::kM) + pair) >> pair), across(ceil_div(p.n, C::kOutN)), index(blockIdx.x >> pair) {}

  DEVICE bool done() const { return index >= down * across; }
  DEVICE void next() { index += gridDim.x >> pair; }

  // With an odd number of tile rows, a pair's second block gets a tile wholly outside, and stores nothing.
  DEVICE int2 row_and_column() const {
    const unsigned top = unsigned(index) / (p.band * across) * p.band, height = min(p.band, down - top), within = index - top * across;
    return make_int2((((top + within % height) << pair) + (blockIdx.x & pair)) * C::kM, within / height * C::kOutN);
  }
};

template <class C>
struct Ring {
  uint32_t base;
  DEVICE uint32_t x(int stage) const { return base + stage * C::kStageBytes; }
  DEVICE uint32_t weight(int stage) const { return x(stage) + C::kXBytes; }
  DEVICE Barrier full(int stage) const { return Barrier{x(C::kStages) + C::kOutputBytes}[stage]; }
  DEVICE Barrier empty(int stage) const { return full(C::kStages + stage); }
  DEVICE Barrier residual_landed(int warp) const { return full(2 * C::kStages + warp * C::kSlots); }
};

template <class C>
DEVICE void produce(const GemmParams& p, const Maps& maps, Ring<C> ring) {
  const int slices = ceil_div(p.k, kDepth), rank = blockIdx.x & (p.cluster - 1);
  const int second_half = C::kGated ? p.n : C::kN / 2;  // rows on from the first
  const auto start_stage = [&](int stage, int slice, int column) {
    constexpr int kHalfBytes = C::kN / 2 * kRowBytes;
    const Barrier full = ring.full(stage);
    full.expect(C::kStageBytes);
    if (p.cluster == 2) {
      tma_load_to_pair(ring.weight(stage) + rank * kHalfBytes, maps.weight, full, slice * kDepth, column + rank * second_half);
    } else {
      tma_load(ring.weight(stage), maps.weight, full, slice * kDepth, column);
      tma_load(ring.weight(stage) + kHalfBytes, maps.weight, full, slice * kDepth, column + second_half);
    }
  };

  Walk<C> walk(p);
  int2 tile = walk.row_and_column();  // the grid has no block without a tile
  int started = p.weight_is_constant ? min(slices, C::kStages) : 0;
  for (int slice = 0; slice < started; ++slice) start_stage(slice, slice, tile.y);
  wait_for_previous_kernel();

  Cursor at;
  for (;; tile = walk.row_and_column(), started = 0) {
    for (int slice = 0; slice < slices; ++slice, at.advance(C::kStages)) {
      if (slice >= started) {
        ring.empty(at.stage).wait(at.parity ^ 1);
        start_stage(at.stage, slice, tile.y);
      }
      tma_load(ring.x(at.stage), maps.x, ring.full(at.stage), slice * kDepth, tile.x);
    }
    if (walk.next(); walk.done()) break;
  }
  if (p.cluster == 1) return;
  // The peer's consumers still arrive on our barriers, so this block must stay until they have.
  for (int stage = 0; stage < C::kStages; ++stage, at.advance(C::kStages)) ring.empty(at.stage).wait(at.parity ^ 1);
}

template <class T, class C>
DEVICE void consume(const GemmParams& p, const Maps& maps, Ring<C> ring, char* shared, int warp) {
  constexpr int kCount = C::kChunk / 2, kPieces = C::kSlabs * C::kChunks;
  const int group = warp / 4, slices = ceil_div(p.k, kDepth), group_row = C::kAlternates ? 0 : group * (C::kM / 2);
  typename C::Output output(p, maps.output, shared + C::kStages * C::kStageBytes + warp * C::Output::kBytes,
                            ring.residual_landed(warp));
  const auto release = [&](int stage) {
    if (lane_index() < p.cluster) ring.empty(stage).arrive_at_peer(lane_index());
  };
  Walk<C> walk(p);
  Cursor at;
  const auto skip_other_tile = [&] { walk.next(), at.skip(slices, C::kStages); };
  if (C::kAlternates && group == 1) {
    skip_other_tile();
    named_barrier_arrive(1, 256);
  }
  wait_for_previous_kernel();

  for (; !walk.done(); walk.next()) {
    const int2 tile = walk.row_and_column();
    const auto row = [&](int piece) { return tile.x + group_row + piece / C::kChunks * 64 + warp % 4 * 16; };
    const auto column = [&](int piece) { return tile.y + piece % C::kChunks * C::kChunk; };
    Columns columns[C::kChunks], up_columns[C::kChunks];
    RowNorm norms[C::kSlabs];
#pragma unroll
    for (int c = 0; c < C::kChunks; ++c) {
      columns[c] = Columns(p, column(c));
      if (C::kGated) up_columns[c] = Columns(p, column(c), p.n);
    }
#pragma unroll
    for (int s = 0; s < C::kSlabs; ++s) norms[s] = RowNorm(p, row(s * C::kChunks));
#pragma unroll
    for (int piece = 0; piece < C::kSlots; ++piece) output.template prefetch<0>(piece, row(piece), column(piece));

    // Taking turns also stops a warpgroup from mistaking a stage of the other's tile, a lap earlier, for its own.
    if (C::kAlternates) named_barrier_wait(1 + group, 256);
    float sums[C::kSlabs][C::kN / 2];
    int previous = 0;
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice, previous = at.stage, at.advance(C::kStages)) {
      const uint64_t a = describe<kRowBytes>(ring.x(at.stage) + group_row * kRowBytes), b = describe<kRowBytes>(ring.weight(at.stage));
      ring.full(at.stage).wait(at.parity);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kDepth; k += 16) {
#pragma unroll
        for (int s = 0; s < C::kSlabs; ++s) {
          wgmma<T>(sums[s], advanced(a, s * 64 * kRowBytes + 2 * k), advanced(b, 2 * k), slice | k);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (slice) release(previous);
    }
    if (C::kAlternates) named_barrier_arrive(2 - group, 256);
    wgmma_wait<0>();
#pragma unroll
    for (auto& slab : sums) pin(slab);
    release(previous);

#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int s = piece / C::kChunks, c = piece % C::kChunks, slot = piece % C::kSlots;
      Chunk<T, C::kChunk> chunk(p, &sums[s][c * kCount], norms[s], columns[c]);
      activate<T>(p.activation, chunk.values);
      if constexpr (C::kGated) chunk.gate({p, &sums[s][(C::kChunks + c) * kCount], norms[s], up_columns[c]});
      uint32_t packed[kCount / 2];
      if (p.residual) {
        output.read_residual(slot, row(piece), column(piece), packed);
        chunk.add_residual(p, packed, norms[s]);
      }
      if (const int ahead = piece - 1 + C::kSlots; piece > 0 && ahead < kPieces) {
        output.template prefetch<0>(ahead % C::kSlots, row(ahead), column(ahead));
      }
      chunk.finish(p, columns[c], row(piece), column(piece), packed);
      // Slots restart with each tile, so the first ones may have been used more recently than a lap ago.
      constexpr int kAcrossTiles = kPieces % C::kSlots ? kPieces % C::kSlots - 1 : C::kSlots - 1;
      if (piece < kPieces % C::kSlots) {
        output.template write<kAcrossTiles>(slot, row(piece), column(piece), packed);
      } else {
        output.template write<C::kSlots - 1>(slot, row(piece), column(piece), packed);
      }
    }
    if (C::kAlternates) skip_other_tile();
  }
  output.drain();
}

template <class T, class C>
__global__ void __launch_bounds__(kThreads, 1) gemm_persistent(const __grid_constant__ GemmParams p, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char shared[];
  const Ring<C> ring{shared_address(shared)};
  const int warp = warp_index();
  if (warp == 0) {
    if (lane_index() < C::kStages) {
      ring.full(lane_index()).init(1);
      ring.empty(lane_index()).init((C::kAlternates ? 4 : 8) * p.cluster);
    }
    for (int i = lane_index(); i < 8 * C::kSlots; i += 32) ring.residual_landed(0)[i].init(1);
    publish_barriers();
  } else if (warp == 8 && elect_one()) {
    prefetch_map(maps.weight);
    prefetch_map(maps.x);
    if (maps.output.aligned) prefetch_map(maps.output.out);
  }
  __syncthreads();
  if (p.cluster > 1) cluster_arrive_relaxed(), cluster_wait();

  if (warp >= 8) {
    give_up_registers<40>();
    if (warp == 8 && elect_one()) produce<C>(p, maps, ring);
  } else {
    claim_registers<232>();
    consume<T, C>(p, maps, ring, shared, warp);
  }
}

template <class T, class C>
void launch(const GemmParams& p, Queue& queue) {
  Maps maps{matrix_map(p.x, p.m, p.k, C::kM, kDepth), matrix_map(p.weight, C::kGated ? 2 * p.n : p.n, p.k, C::kN / 2, kDepth)};
  maps.output.aligned = p.n % 8 == 0 && is_aligned(p.out, 16) && is_aligned(p.residual, 16);
  if (maps.output.aligned) {
    maps.output.out = matrix_map(p.out, p.m, p.n, 16, C::kChunk);
    if (p.residual) maps.output.residual = matrix_map(p.residual, p.m, p.n, 16, C::kChunk);
  }
  queue.launch(gemm_persistent<T, C>, {p.blocks, kThreads, C::kSharedBytes, p.cluster}, p, maps);
}

template <class T, class... Tiles>
void add() {
  const auto name = [](bool alternates, bool gated) {
    return std::string(alternates ? "gemm_pingpong" : "gemm_cooperative") + (gated ? "_gated" : "");
  };
  (add_launcher<T>(tile_name(name(Tiles::kAlternates, Tiles::kGated), Tiles::kM, Tiles::kN), launch<T, Tiles>), ...);
}

template <class T>
bool add_all() {
  add<T, Tile<128, 256, kCooperative, 2>, Tile<128, 224, kCooperative, 4>, Tile<128, 192, kCooperative, 3>,
      Tile<128, 160, kCooperative, 5>, Tile<128, 128, kCooperative, 2>, Tile<128, 96, kCooperative, 3>,
      Tile<128, 64, kCooperative, 1>, Tile<128, 128, kPingPong, 3>, Tile<64, 256, kPingPong, 3>,
      Tile<64, 192, kPingPong, 3>, Tile<64, 128, kPingPong, 2>, Tile<128, 256, kCooperative, 4, true>,
      Tile<128, 128, kPingPong, 4, true>>();
  return true;
}

}  // namespace warpnet::persistent
