// The GEMM for problems too small to fill the card with large tiles: one 64-row tile for each block, or for each
// cluster of blocks that split k between them.
//
// Such a product takes a few microseconds, most of it latency, so the kernel is built to start early: its blocks are
// small enough to sit beside the previous kernel's, and they fetch the weight into the ring, and what does not fit into
// L2, before waiting for it. One warp produces and one warpgroup consumes. Each consumer warp's 16 rows belong to one
// block of the cluster; the others send it their sums through shared memory, and it adds them in a fixed order.
// With few rows and a large weight, memory bandwidth is the bound; otherwise the rate at which one SM can read L2.
#include <algorithm>

#include "hopper/epilogue.cuh"
#include "hopper/tensor_map.cuh"
#include "hopper/wgmma.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 160, kM = 64, kDepth = 64, kRowBytes = 2 * kDepth;
constexpr int kMaxStages = 32, kBarrierBytes = 1024;
constexpr int kPrefetchBytes = 96 * 1024;  // into L2, for each block: about what memory delivers in a kernel's time

struct Maps {
  CUtensorMap x, weight;
};

// Shared memory holds the barriers, the ring and the inboxes for other blocks' sums. A stage has only the rows of x
// that exist; wgmma reads on into what follows, which spoils only rows that are never stored.
template <int kN>
struct Layout {
  static constexpr int kWarpSumBytes = 16 * kN * 4;
  int x_rows, stage_bytes, inboxes;

  __host__ DEVICE explicit Layout(const GemmParams& p)
      : x_rows(std::min(ceil_div(p.m, 8) * 8, +kM)), stage_bytes((x_rows + kN) * kRowBytes), inboxes(kBarrierBytes + p.stages * stage_bytes) {}

  int bytes(const GemmParams& p) const {
    const int inbox_bytes = ceil_div(ceil_div(x_rows, 16), p.cluster) * (p.cluster - 1) * kWarpSumBytes;
    return inboxes + std::max(inbox_bytes, kM * kRowBytes - stage_bytes);
  }
};

// One block's place in the problem and in shared memory.
template <int kN, bool kGated>
struct Block : Layout<kN> {
  static constexpr int kOutN = kGated ? kN / 2 : kN;
  uint32_t base;
  int rank, row, column, first_slice, slices;

  DEVICE Block(const GemmParams& p, uint32_t base) : Layout<kN>(p), base(base), rank(blockIdx.x % p.cluster) {
    const unsigned tile = blockIdx.x / p.cluster, down = ceil_div(p.m, kM), all = ceil_div(p.k, kDepth);
    row = tile % down * kM;
    column = tile / down * kOutN;
    first_slice = all * rank / p.cluster;
    slices = all * (rank + 1) / p.cluster - first_slice;
  }

  DEVICE uint32_t x(int stage) const { return base + kBarrierBytes + stage * this->stage_bytes; }
  DEVICE uint32_t weight(int stage) const { return x(stage) + this->x_rows * kRowBytes; }
  DEVICE Barrier full(int stage) const { return Barrier{base}[stage]; }
  DEVICE Barrier empty(int stage) const { return full(kMaxStages + stage); }
  DEVICE Barrier sums_landed(int warp) const { return full(2 * kMaxStages + warp); }
};

template <int kN, bool kGated>
DEVICE void produce(const GemmParams& p, const Maps& maps, const Block<kN, kGated>& block) {
  const auto depth = [&](int slice) { return (block.first_slice + slice) * kDepth; };
  const auto start_stage = [&](int stage, int slice) {
    block.full(stage).expect(block.stage_bytes);
    tma_load(block.weight(stage), maps.weight, block.full(stage), depth(slice), block.column);
    if (kGated) tma_load(block.weight(stage) + kN / 2 * kRowBytes, maps.weight, block.full(stage), depth(slice), p.n + block.column);
  };
  const int started = p.weight_is_constant ? min(block.slices, p.stages) : 0;
  for (int slice = 0; slice < started; ++slice) start_stage(slice, slice);
  if (started && block.row == 0) {
    for (int slice = started; slice < min(block.slices, started + kPrefetchBytes / (kN * kRowBytes)); ++slice) {
      tma_prefetch_to_l2(maps.weight, depth(slice), block.column);
      if (kGated) tma_prefetch_to_l2(maps.weight, depth(slice), p.n + block.column);
    }
  }
  wait_for_previous_kernel();

  Cursor at;
  for (int slice = 0; slice < block.slices; ++slice, at.advance(p.stages)) {
    if (slice >= p.stages) block.empty(at.stage).wait(at.parity ^ 1);
    if (slice >= started) start_stage(at.stage, slice);
    tma_load(block.x(at.stage), maps.x, block.full(at.stage), depth(slice), block.row);
  }
}

// Leaves the cluster's total in the warp that owns these rows; the others send theirs.
template <int kN, bool kGated>
DEVICE void add_across_cluster(const GemmParams& p, const Block<kN, kGated>& block, char* shared, int warp, float (&sums)[kN / 2]) {
  constexpr int kBytes = Layout<kN>::kWarpSumBytes;
  const int owner = warp % p.cluster, inbox = block.inboxes + warp / p.cluster * (p.cluster - 1) * kBytes + 16 * lane_index();
  if (block.rank != owner) {
    const uint32_t to = peer_address(block.base + inbox + (block.rank - (block.rank > owner)) * kBytes, owner);
    const uint32_t landed = peer_address(block.sums_landed(warp).address, owner);
#pragma unroll
    for (int i = 0; i < kN / 2; i += 4) send_to_peer(to + 128 * i, &sums[i], landed);
    return;
  }
  if (lane_index() == 0) block.sums_landed(warp).expect((p.cluster - 1) * kBytes);
  block.sums_landed(warp).wait(0);
#pragma unroll 1
  for (int peer = 0; peer < p.cluster - 1; ++peer) {
#pragma unroll
    for (int i = 0; i < kN / 2; i += 4) {
      const auto part = Vector<float>::load(reinterpret_cast<const float*>(shared + inbox + peer * kBytes + 128 * i));
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] += part[j];
    }
  }
}

template <class T, int kN, bool kGated>
DEVICE void consume(const GemmParams& p, const Block<kN, kGated>& block, char* shared, int warp) {
  constexpr int kOutN = Block<kN, kGated>::kOutN, kChunk = chunk_width(kOutN), kChunks = kOutN / kChunk, kCount = kChunk / 2;
  const int row = block.row + 16 * warp;
  const bool finishes = row < p.m && warp % p.cluster == block.rank;
  const bool aligned = p.n % 4 == 0 && is_aligned(p.out, 8) && is_aligned(p.residual, 4);
  wait_for_previous_kernel();

  // Everything that the epilogue reads is fetched while the first slices of x are on their way.
  Columns columns[kChunks], up_columns[kChunks];
  uint32_t packed[kOutN / 4] = {};
  RowNorm norm;
  if (finishes) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      columns[c] = Columns(p, block.column + c * kChunk);
      if (kGated) up_columns[c] = Columns(p, block.column + c * kChunk, p.n);
    }
    if (p.residual) {
      const T* corner = static_cast<const T*>(p.residual) + int64_t(row) * p.n + block.column;
      if (aligned) {
        load_fragment<kOutN, true>(packed, corner, p.n, p.m - row, p.n - block.column);
      } else {
        load_fragment<kOutN, false>(packed, corner, p.n, p.m - row, p.n - block.column);
      }
    }
    norm = RowNorm(p, row);
  }

  float sums[kN / 2];
  Cursor at;
#pragma unroll 1
  for (int slice = 0, previous = 0; slice < block.slices; ++slice, previous = at.stage, at.advance(p.stages)) {
    const uint64_t a = describe<kRowBytes>(block.x(at.stage)), b = describe<kRowBytes>(block.weight(at.stage));
    block.full(at.stage).wait(at.parity);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) wgmma<T>(sums, advanced(a, 2 * k), advanced(b, 2 * k), slice | k);
    wgmma_commit();
    wgmma_wait<1>();
    if (slice && lane_index() == 0) block.empty(previous).arrive();
  }
  wgmma_wait<0>();
  pin(sums);
  if (p.cluster > 1) {
    cluster_wait();  // the other blocks have initialised their barriers
    if (row < p.m) add_across_cluster(p, block, shared, warp, sums);
  }
  if (!finishes) return;

#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    Chunk<T, kChunk> chunk(p, &sums[c * kCount], norm, columns[c]);
    activate<T>(p.activation, chunk.values);
    if constexpr (kGated) chunk.gate({p, &sums[(kChunks + c) * kCount], norm, up_columns[c]});
    if (p.residual) chunk.add_residual(p, &packed[c * kCount / 2], norm);
    chunk.finish(p, columns[c], row, block.column + c * kChunk, &packed[c * kCount / 2]);
  }
  T* corner = static_cast<T*>(p.out) + int64_t(row) * p.n + block.column;
  if (aligned) {
    store_fragment<kOutN, true>(packed, corner, p.n, p.m - row, p.n - block.column);
  } else {
    store_fragment<kOutN, false>(packed, corner, p.n, p.m - row, p.n - block.column);
  }
}

template <class T, int kN, bool kGated>
__global__ void __launch_bounds__(kThreads, 2) gemm_split(const __grid_constant__ GemmParams p, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char shared[];
  const Block<kN, kGated> block(p, shared_address(shared));
  const int warp = warp_index();
  if (warp == 0) {
    block.full(lane_index()).init(1);
    block.empty(lane_index()).init(4);
    if (lane_index() < 4) block.sums_landed(lane_index()).init(1);
    publish_barriers();
  } else if (warp == 4 && elect_one()) {
    prefetch_map(maps.weight);
    prefetch_map(maps.x);
  }
  __syncthreads();
  if (p.cluster > 1) cluster_arrive_relaxed();
  if (warp < 4) {
    consume<T>(p, block, shared, warp);
  } else if (elect_one()) {
    produce(p, maps, block);
  }
}

template <class T, int kN, bool kGated>
void launch(const GemmParams& p, Queue& queue) {
  constexpr int kOutN = Block<kN, kGated>::kOutN;
  const Layout<kN> layout(p);
  if (p.stages < 2 || p.stages > kMaxStages || p.cluster > ceil_div(p.k, kDepth)) throw std::invalid_argument("gemm_split: bad schedule");
  const Maps maps{matrix_map(p.x, p.m, p.k, layout.x_rows, kDepth), matrix_map(p.weight, kGated ? 2 * p.n : p.n, p.k, kOutN, kDepth)};
  const int64_t tiles = int64_t(ceil_div(p.m, kM)) * ceil_div(p.n, kOutN);
  queue.launch(gemm_split<T, kN, kGated>, {tiles * p.cluster, kThreads, layout.bytes(p), p.cluster}, p, maps);
}

template <class T, bool kGated, int... kN>
void add() {
  (add_launcher<T>(tile_name(kGated ? "gemm_split_gated" : "gemm_split", kM, kN), launch<T, kN, kGated>), ...);
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  add<decltype(value), false, 16, 32, 48, 64, 96, 128>();
  add<decltype(value), true, 32, 64, 128>();
});

}  // namespace
}  // namespace warpnet
