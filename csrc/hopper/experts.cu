// A grouped GEMM on wgmma, for 16-bit experts.
//
// An expert has few rows, so its weights are the 64-row operand and x the other, whose height suits each tile. A block
// stays on each SM, and walks through pieces of work: a tile of up to 160 places, against 256 rows of its expert's
// weight. Those are two halves of 128, a gate's and its up projection's or two neighbours, and each of the two consumer
// warpgroups takes 64 rows of both. TMA brings the weights. It cannot gather, so three warps copy the rows of x.
//
// Reading the weights bounds it up to about 200 rows for each expert, and the tensor cores beyond.
#include "decode/ring.cuh"
#include "experts/expert.cuh"
#include "hopper/tensor_map.cuh"
#include "hopper/wgmma.cuh"

namespace warpnet {
namespace {

constexpr int kHalfRows = kHopperGroupedWeightRows / 2, kHalfBytes = kHalfRows * kSliceBytes;
constexpr int kConsumerWarps = 8, kThreads = 32 * kConsumerWarps + 128;
constexpr int kCopiers = 96, kRowsAtOnce = kCopiers / 8, kCopies = ceil_div(kHopperGroupedRows, kRowsAtOnce);
constexpr int kRingOffset = 1024;  // after the barriers

struct Ring {
  uint32_t base;
  int stage_bytes;

  DEVICE Barrier full(int stage) const { return Barrier{base}[stage]; }
  DEVICE Barrier empty(int stage) const { return Barrier{base}[kHopperGroupedMaxStages + stage]; }
  DEVICE uint32_t weights(int stage) const { return base + kRingOffset + stage * stage_bytes; }
  DEVICE uint32_t x(int stage) const { return weights(stage) + 2 * kHalfBytes; }
};

// Calls `work` with each of this block's tiles, and the first column of the result. Neighbouring blocks share a tile's
// rows of x, or an expert's weights, through L2.
template <class Work>
DEVICE void walk(const ExpertParams& p, Work work) {
  const int width = kHopperGroupedWeightRows >> p.gated, across = ceil_div(p.n, width);
#pragma unroll 1
  for (int index = blockIdx.x; index < p.tile_count * across; index += gridDim.x) {
    ExpertTile tile = ExpertTile::at(p, index / across);
    tile.count = __shfl_sync(kAllLanes, tile.count, 0);  // so that branches are uniform
    if (!tile.count) return;
    work(tile, index % across * width);
  }
}

DEVICE void tma_load(uint32_t to, const CUtensorMap& map, Barrier full, int column, int row, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
      "l"(&map), "r"(full.address), "r"(column), "r"(row), "l"(policy)
      : "memory");
}

// This thread's arrival, which comes once its copies so far have landed.
DEVICE void arrive_with_copies(Barrier full) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full.address) : "memory");
}

// An 8 x 8 matrix of 16-bit values, of which lane 4g + t holds row g's columns 2t and 2t + 1.
DEVICE uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

DEVICE void fetch_weights(const ExpertParams& p, const CUtensorMap& map, const Ring& ring) {
  const uint64_t policy = l2_policy(p.evict_first);
  Cursor at;
  walk(p, [&](const ExpertTile& tile, int column) {
    const int row = first_row(p, tile.expert) + column, apart = p.gated                    ? p.n
                                                                : column + kHalfRows < p.n ? kHalfRows
                                                                                           : 0;
#pragma unroll 1
    for (int k = 0; k < p.k; k += kSlice, at.advance(p.stages)) {
      ring.empty(at.stage).wait(at.parity ^ 1);
      if (elect_one()) {
        ring.full(at.stage).expect(2 * kHalfBytes);
        tma_load(ring.weights(at.stage), map, ring.full(at.stage), k, row, policy);
        tma_load(ring.weights(at.stage) + kHalfBytes, map, ring.full(at.stage), k, row + apart, policy);
      }
      __syncwarp();
    }
  });
}

// Rows past the tile's last keep whatever they held, which reaches only sums that are not stored.
template <class T>
DEVICE void fetch_x(const ExpertParams& p, const Ring& ring, int thread) {
  const int own_row = thread / 8, piece = thread % 8;
  Cursor at;
  walk(p, [&](const ExpertTile& tile, int) {
    int sources[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      sources[i] = i * kRowsAtOnce + own_row < tile.count ? tile.source(p, i * kRowsAtOnce + own_row) : -1;
#pragma unroll 1
    for (int k = 0; k < p.k; k += kSlice, at.advance(p.stages)) {
      const T* from = static_cast<const T*>(p.x) + k + 8 * piece;
      ring.empty(at.stage).wait(at.parity ^ 1);
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int row = i * kRowsAtOnce + own_row;
        asm volatile("" : "+r"(sources[i]));  // or the compiler would keep an address for each, in twice the registers
        if (sources[i] >= 0)
          copy_async(ring.x(at.stage) + row * kSliceBytes + 16 * (piece ^ row % 8), from + int64_t(sources[i]) * p.k,
                     true);
      }
      arrive_with_copies(ring.full(at.stage));
    }
  });
  copy_async_commit(), copy_async_wait<0>();  // a thread must outlive its copies
}

using Sums = float[2][kHopperGroupedRows / 2];

// The main loop for a tile of up to kN places.
template <class T, int kN>
DEVICE void multiply(const ExpertParams& p, const Ring& ring, int group, Cursor& at, Sums& sums) {
  const uint64_t left = describe<kSliceBytes>(ring.weights(0) + group * 64 * kSliceBytes);
  const uint64_t right = describe<kSliceBytes>(ring.x(0));
  const auto release = [&](int stage, bool wanted) { ring.empty(stage).at_peer(0).arrive_if(wanted && !lane_index()); };
  int previous = 0, k = 0;
#pragma unroll 1
  do {
    const uint32_t steps = at.stage * (ring.stage_bytes >> 4);
    ring.full(at.stage).wait(at.parity);
    fence_for_tma();  // wgmma reads as TMA does, and x came by ordinary copies
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSliceBytes; step += 32) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        wgmma<T>(reinterpret_cast<float (&)[kN / 2]>(sums[half]),
                 advanced(stepped(left, steps), half * kHalfBytes + step), advanced(stepped(right, steps), step), true);
      }
    }
    wgmma_commit();
    wgmma_wait<1>();
    release(previous, k);
    previous = at.stage;
    at.advance(p.stages);
  } while ((k += kSlice) < p.k);
  wgmma_wait<0>();
  pin(sums[0]), pin(sums[1]);
  release(previous, true);
}

// Lane 4g + t holds the warp's columns g and g + 8 of the result, for places 2t and 2t + 1 of every eight.
template <class T>
DEVICE void store(const ExpertParams& p, const ExpertTile& tile, int column, const Sums& sums) {
  const int g = lane_index() / 4, t = lane_index() % 4, apart = p.gated ? p.n : kHalfRows;
  const bool has_second = p.gated || column + kHalfRows < p.n;
  const int row = first_row(p, tile.expert) + column + g;
  const float bias[2][2] = {{bias_at<T>(p, row), bias_at<T>(p, row + 8)},
                            {bias_at<T>(p, row + has_second * apart), bias_at<T>(p, row + has_second * apart + 8)}};
  const int64_t first = int64_t(tile.first) * p.n + column;
  if (p.gated) {
    T* to = static_cast<T*>(p.out) + first + g * p.n + 2 * t;
#pragma unroll
    for (int start = 0; start < kHopperGroupedRows; start += 16) {
      if (start >= tile.count) break;
      float gates[8], ups[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        gates[i] = sums[0][start / 2 + i] + bias[0][i / 2 % 2];
        ups[i] = sums[1][start / 2 + i] + bias[1][i / 2 % 2];
      }
      apply_gate<T>(p, gates, ups);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t pair = transposed(pack<T>(gates[2 * i], gates[2 * i + 1]));
        const int place = start + i / 2 * 8;
        if (place + g < tile.count) *reinterpret_cast<uint32_t*>(to + place * p.n + i % 2 * 8) = pair;
      }
    }
    return;
  }
  float* to = static_cast<float*>(p.out) + first + 2 * t * p.n + g;
#pragma unroll
  for (int i = 0; i < kHopperGroupedRows / 2; ++i) {
    const int place = i / 4 * 8 + i % 2, h = i / 2 % 2;
    if (i % 8 == 0 && place >= tile.count) break;
    if (place + 2 * t < tile.count) {
      to[place * p.n + 8 * h] = sums[0][i] + bias[0][h];
      if (has_second) to[place * p.n + 8 * h + kHalfRows] = sums[1][i] + bias[1][h];
    }
  }
}

template <class T>
DEVICE void consume(const ExpertParams& p, const Ring& ring, int warp) {
  Cursor at;
  walk(p, [&](const ExpertTile& tile, int column) {
    Sums sums;
    clear(sums);
    if (tile.count <= 32) {
      multiply<T, 32>(p, ring, warp / 4, at, sums);
    } else if (tile.count <= 64) {
      multiply<T, 64>(p, ring, warp / 4, at, sums);
    } else if (tile.count <= 96) {
      multiply<T, 96>(p, ring, warp / 4, at, sums);
    } else if (tile.count <= 128) {
      multiply<T, 128>(p, ring, warp / 4, at, sums);
    } else {
      multiply<T, kHopperGroupedRows>(p, ring, warp / 4, at, sums);
    }
    if (column + 16 * warp < p.n) store<T>(p, tile, column + 16 * warp, sums);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    experts_wgmma(const __grid_constant__ ExpertParams p, const __grid_constant__ CUtensorMap map) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring{shared_address(shared), 2 * kHalfBytes + p.x_bytes};
  const int warp = warp_index();
  begin_overlap(p.overlap);
  if (warp == kConsumerWarps && elect_one()) {
    prefetch_map(map);
    ring.full(0).init_run<kHopperGroupedMaxStages>(1 + kCopiers);
    ring.empty(0).init_run<kHopperGroupedMaxStages>(kConsumerWarps);
    publish_barriers();
  }
  __syncthreads();
  // The second projection knows its tiles while the first still runs, so its weights need not wait.
  if (p.gated || warp != kConsumerWarps) wait_for_previous_kernel();
  if (warp >= kConsumerWarps) {
    give_up_registers<56>();
    if (warp == kConsumerWarps) {
      fetch_weights(p, map, ring);
    } else {
      fetch_x<T>(p, ring, threadIdx.x - 32 * (kConsumerWarps + 1));
    }
  } else {
    claim_registers<224>();
    consume<T>(p, ring, warp);
  }
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>(
      "experts_wgmma", +[](const ExpertParams& p, Queue& queue) {
        const CUtensorMap map = matrix_map(p.weight, p.choice.experts * p.n << p.gated, p.k, kHalfRows, kSlice);
        queue.launch(experts_wgmma<T>, {p.blocks, kThreads, kRingOffset + p.stages * (2 * kHalfBytes + p.x_bytes)}, p,
                     map);
      });
});

}  // namespace
}  // namespace warpnet
