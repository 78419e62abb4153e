// The GEMM for a weight of integer codes, which is read packed, once for every tile of up to 256 rows of x.
//
// Only wgmma's left operand may lie in registers, so that is the weight: a warpgroup unpacks a tile of each of four
// bands, and multiplies them by 64 columns of x. One warp streams the weight through a ring, starting before the
// previous kernel has ended, and another streams x through a second. A block walks from tile to tile of the result; or
// a cluster divides k for one tile, and each of its blocks adds up some of the rows, in a fixed order.
//
// Memory bandwidth and unpacking bound it up to about 64 rows, and the tensor cores from there.
#include "decode/overlap.cuh"
#include "decode/ring.cuh"
#include "hopper/tensor_map.cuh"
#include "hopper/wgmma.cuh"
#include "quantized/ending.cuh"
#include "quantized/tiles.cuh"

namespace warpnet {
namespace {

// d += a b^T, with a in registers. i0 to i5 number the operands that follow the sums.
#define WARPNET_UNPACKED(n, i0, i1, i2, i3, i4, i5)                                                              \
  template <class T>                                                                                             \
  DEVICE void wgmma_unpacked(float (&d)[n / 2], const uint32_t* a, uint64_t b) {                                 \
    WARPNET_TYPED(n, i5, "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", p, 1, 1, 0", "r"(a[0]), "r"(a[1]), \
                  "r"(a[2]), "r"(a[3]), "l"(b), "n"(1));                                                         \
  }
WARPNET_UNPACKED(16, 8, 9, 10, 11, 12, 13)
WARPNET_UNPACKED(32, 16, 17, 18, 19, 20, 21)
WARPNET_UNPACKED(48, 24, 25, 26, 27, 28, 29)
WARPNET_UNPACKED(64, 32, 33, 34, 35, 36, 37)
WARPNET_UNPACKED(80, 40, 41, 42, 43, 44, 45)
WARPNET_UNPACKED(96, 48, 49, 50, 51, 52, 53)
WARPNET_UNPACKED(112, 56, 57, 58, 59, 60, 61)
WARPNET_UNPACKED(128, 64, 65, 66, 67, 68, 69)
WARPNET_UNPACKED(144, 72, 73, 74, 75, 76, 77)
WARPNET_UNPACKED(160, 80, 81, 82, 83, 84, 85)
WARPNET_UNPACKED(176, 88, 89, 90, 91, 92, 93)
WARPNET_UNPACKED(192, 96, 97, 98, 99, 100, 101)
WARPNET_UNPACKED(208, 104, 105, 106, 107, 108, 109)
WARPNET_UNPACKED(224, 112, 113, 114, 115, 116, 117)
WARPNET_UNPACKED(240, 120, 121, 122, 123, 124, 125)
WARPNET_UNPACKED(256, 128, 129, 130, 131, 132, 133)

DEVICE float4 load_from_peer(uint32_t address) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

// The consumers come first in a block. With more than 64 rows they take the registers of a whole warpgroup of
// producers.
template <int kRows_, int kGroups>
struct Shape {
  static constexpr int kRows = kRows_, kProducers = kRows > 64 ? 128 : 64, kThreads = 128 * kGroups + kProducers;
  static constexpr int kRegisters = kRows == 128 ? 112 : kRows == 192 ? 160 : 232, kSpared = kRows == 256 ? 40 : 32;
};

// What the host works out. The grid is (rank in the cluster, worker).
struct Work {
  int down, count;  // tiles of the result: along x, which vary fastest, and in all
  int bands;        // for one row of a gate or of a plain weight
  int box_rows, x_bytes, weight_bytes, weight_ring;
  int headers[8], tiles[8];  // where each tile of a stage lies in its band
  int zero = 0;              // which the compiler cannot know
  int slices[9];             // where each rank's part of k starts, in tiles of the weight

  explicit Work(const TiledGemmParams& p)
      : down(ceil_div(p.m, p.tile_rows)),
        count(down * ceil_div(p.n << p.gated, 64 * p.groups)),
        bands(ceil_div(p.n, kBandRows)),
        box_rows(std::min(p.m, p.tile_rows)),
        x_bytes(p.tile_rows * kSliceBytes),
        weight_bytes(4 * p.groups * p.band_pitch),
        weight_ring(kTiledRingOffset + p.x_stages * x_bytes) {
    const int across = ceil_div(p.k, kTileColumns), chunks = ceil_div(across, p.chunk);
    for (int i = 0; i < p.chunk; ++i) headers[i] = header_at(p.format, i), tiles[i] = tile_at(p.format, i);
    for (int rank = 0; rank <= p.split; ++rank) slices[rank] = std::min(rank * chunks / p.split * p.chunk, across);
  }

  DEVICE int begin() const { return slices[blockIdx.x]; }
  DEVICE int end() const { return slices[blockIdx.x + 1]; }

  // The last tile is shifted back inside x, since TMA is slow outside it.
  DEVICE int row(const TiledGemmParams& p, int tile) const { return min(tile % down * p.tile_rows, p.m - box_rows); }
};

struct Rings {
  Barrier first;

  DEVICE Barrier x_full(int stage) const { return first[stage]; }
  DEVICE Barrier x_empty(int stage) const { return first[kTiledMaxStages + stage]; }
  DEVICE Barrier weight_full(int stage) const { return first[2 * kTiledMaxStages + stage]; }
  DEVICE Barrier weight_empty(int stage) const { return first[3 * kTiledMaxStages + stage]; }
};

DEVICE void feed_x(const TiledGemmParams& p, const Work& work, const CUtensorMap& map, Rings rings) {
  prefetch_map(map);
  wait_for_previous_kernel();
  Cursor at;
#pragma unroll 1
  for (int tile = blockIdx.y; tile < work.count; tile += p.workers) {
    const int row = work.row(p, tile);
#pragma unroll 1
    for (int slice = work.begin(); slice < work.end(); ++slice, at.advance(p.x_stages)) {
      rings.x_empty(at.stage).wait(at.parity ^ 1);
      rings.x_full(at.stage).expect(work.box_rows * kSliceBytes);
      tma_load(rings.first.address + kTiledRingOffset + at.stage * work.x_bytes, map, rings.x_full(at.stage),
               slice * kSlice, row);
    }
  }
}

// A gated warpgroup has two bands of the gate and then two of the up projection. The last band stands in for any
// beyond.
DEVICE void feed_weight(const TiledGemmParams& p, const Work& work, Rings rings) {
  const uint64_t policy = l2_policy(work.down == 1);
  const int64_t pitch = band_bytes(p.format, ceil_div(p.k, kTileColumns));
  Cursor at;
#pragma unroll 1
  for (int tile = blockIdx.y; tile < work.count; tile += p.workers) {
    const int first_band = tile / work.down * (4 * p.groups >> p.gated);
#pragma unroll 1
    for (int slice = work.begin(); slice < work.end(); slice += p.chunk, at.advance(p.weight_stages)) {
      const int count = min(p.chunk, work.end() - slice);
      const StageBarrier full{rings.weight_full(at.stage).address};
      const uint32_t stage = rings.first.address + work.weight_ring + at.stage * work.weight_bytes;
      rings.weight_empty(at.stage).wait(at.parity ^ 1);
      // Where a band has one header, each stage keeps it from the first lap: a copy costs TMA time, however small.
      const bool kept = p.format.span_shift == kWholeBandShift && slice - work.begin() >= p.weight_stages * p.chunk;
      full.expect(4 * p.groups * (band_bytes(p.format, count) - kept * p.format.header_bytes));
      copy_tiles(p.format, slice, count, [&](int to, int from, int bytes) {
        if (kept && !to) return;
#pragma unroll 1
        for (int b = 0; b < 4 * p.groups; b += 4) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const int band = min(first_band + (p.gated ? b / 2 + i % 2 : b + i), work.bands - 1);
            const char* source = static_cast<const char*>(p.weight) + (band + i / 2 * p.gated * work.bands) * pitch;
            copy_bulk(stage + (b + i) * p.band_pitch + to, source + from, bytes, full, policy);
          }
        }
      });
    }
  }
  look_ahead(p.ahead);
}

// Each quad of a warp takes two rows of a band. They are spread over all four bands, whose pitch is 16 bytes more than
// a multiple of 128, so that the quads read different banks.
template <class T, class S>
class Consumer {
 public:
  DEVICE Consumer(const TiledGemmParams& p, const Work& work, uint32_t shared, int warp)
      : p_(p), work_(work), base_(__shfl_sync(kAllLanes, shared, 0)), group_(warp / 4) {}

  DEVICE void run() {
    wait_for_previous_kernel();
#pragma unroll 1
    for (int tile = blockIdx.y; tile < work_.count; tile += p_.workers) {
      prefetch_residual(tile);
      float sums[1][S::kRows / 2];
      clear(sums);
      multiply(sums[0]);
      if (p_.workers == work_.count) named_barrier_wait(1, 128 * p_.groups);  // no warp still reads the rings
      if (p_.split > 1) return finish_in_cluster(sums[0], tile);
      finish_alone(sums[0], tile);
    }
  }

 private:
  using Sums = float[S::kRows / 2];

  static DEVICE char* at_shared(uint32_t address) { return static_cast<char*>(__cvta_shared_to_generic(address)); }
  static DEVICE int row_pair() { return threadIdx.x / 32 % 4 * 2 + threadIdx.x / 4 % 2; }
  DEVICE Rings rings() const { return {{base_}}; }

  DEVICE void multiply(Sums& sums) {
    // With up to three warpgroups, each unpacks while its last products run. Four keep the tensor cores busy by taking
    // turns.
    constexpr bool kAhead = S::kRows >= 192;
    // Adding `zero` keeps these in registers. They would be worked out anew for every slice.
    const int lane = lane_index() + work_.zero, pair = row_pair() + work_.zero, t = lane % 4;
    const uint32_t own = base_ + work_.weight_ring + (4 * group_ + lane / 8) * p_.band_pitch;
    const uint64_t x = describe<kSliceBytes>(base_ + kTiledRingOffset);
    uint32_t a[4][4] = {};
    Barrier reading{};  // the stage of x whose products are under way
    const auto await_products = [&] {
      wgmma_wait<0>();
      pin(sums);
      if (reading.address && elect_one()) reading.arrive();
    };
#pragma unroll 1
    for (int left = work_.end() - work_.begin(); left > 0; left -= p_.chunk, weight_at_.advance(p_.weight_stages)) {
      const char* band = at_shared(own + weight_at_.stage * work_.weight_bytes);
      rings().weight_full(weight_at_.stage).wait(weight_at_.parity);
#pragma unroll 1
      for (int i = 0; i < min(left, p_.chunk); ++i, x_at_.advance(p_.x_stages)) {
        if (!kAhead) await_products();
        uint32_t next[4][4];
        const auto unpack = [&](auto codec) {
          codec.fragments(p_.format, band + work_.headers[i], band + work_.tiles[i], pair, t, next);
        };
        if (p_.format.codec == 0) {  // ahead of the slower jump to any other
          unpack(Codec<T, 4, Factors::kOwn>{});
        } else if (p_.format.codec == 1) {
          unpack(Codec<T, 8, Factors::kOwn>{});
        } else {
          with_codec<T, false>(p_.format, unpack);
        }
        rings().x_full(x_at_.stage).wait(x_at_.parity);
        if (kAhead) await_products();
        // Unless `a` is read here, ptxas unpacks straight into its registers, which the last products may still need.
#pragma unroll
        for (int k = 0; k < 16; ++k) {
          uint32_t& word = a[k / 4][k % 4];
          if (kAhead)
            asm volatile("mad.lo.u32 %0, %0, %1, %2;"
                         : "+r"(word)
                         : "r"(work_.zero), "r"(next[k / 4][k % 4])
                         : "memory");
          if (!kAhead) word = next[k / 4][k % 4];
        }
        pin(reinterpret_cast<uint32_t (&)[16]>(a));
        const uint64_t b = advanced(x, x_at_.stage * work_.x_bytes);
        if (p_.tile_rows > S::kRows - 32) {
          p_.tile_rows == S::kRows ? start<S::kRows>(sums, a, b) : start<S::kRows - 16>(sums, a, b);
        } else {
          p_.tile_rows == S::kRows - 32 ? start<S::kRows - 32>(sums, a, b) : start<S::kRows - 48>(sums, a, b);
        }
        reading = rings().x_empty(x_at_.stage);
      }
      rings().weight_empty(weight_at_.stage).arrive();
    }
    await_products();
  }

  template <int kN>
  static DEVICE void start(Sums& sums, const uint32_t (&a)[4][4], uint64_t b) {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) wgmma_unpacked<T>(reinterpret_cast<float (&)[kN / 2]>(sums), a[k], advanced(b, 32 * k));
    wgmma_commit();
  }

  DEVICE int first_column(int tile) const { return (tile / work_.down * p_.groups + group_) * (64 >> p_.gated); }

  DEVICE void prefetch_residual(int tile) const {
    const int column = first_column(tile) + threadIdx.x % 2 * 32;
    if (!p_.residual || column >= p_.n || blockIdx.x) return;
#pragma unroll 1
    for (int row = threadIdx.x % 128 / 2; row < work_.box_rows; row += 64)
      prefetch_to_l2(p_.residual + int64_t(work_.row(p_, tile) + row) * p_.n + column);
  }

  // Transposes the sums of the rows from `top` to `end` into shared memory. Of every eight, the even ones come first.
  DEVICE void stage(const Sums& sums, char* staged, int top, int end) const {
    const int lane = lane_index() + top * work_.zero;
    char* own =
        staged + (lane % 4 - top) * kStagedPitch + lane / 8 * 64 + 8 * (threadIdx.x / 32 % 4 * 2 + lane / 4 % 2);
#pragma unroll
    for (int first = 0; first < S::kRows; first += kStagedRows) {
      if (first < top || first >= end) continue;
#pragma unroll
      for (int row = first; row < first + kStagedRows; row += 4) {
        const int i = row / 8 * 4 + row / 4 % 2;
        *reinterpret_cast<float2*>(own + row * kStagedPitch) = {sums[i], sums[i + 2]};
      }
    }
  }

  // A thread finishes four columns of every `step`th row.
  struct Part {
    int row, step, column;

    DEVICE Part(bool gated, int zero) {
      const unsigned thread = threadIdx.x % 128 + zero;
      row = thread >> (4 - gated), step = 8 << gated, column = (thread & 15 >> gated) * 4;
    }

    DEVICE int staged(int at, bool up) const {
      return ((at & ~7) + at % 2 * 4 + at % 8 / 2) * kStagedPitch + 4 * column + 128 * up;
    }
  };

  DEVICE void finish_alone(const Sums& sums, int tile) const {
    char* staged = at_shared(base_) + p_.staging + group_ * kStagedRows * kStagedPitch;
    const int row = work_.row(p_, tile), first = first_column(tile);
#pragma unroll 1
    for (int top = 0; top < work_.box_rows; top += kStagedRows) {
      named_barrier_wait(2 + group_, 128);  // the rows before have been read
      stage(sums, staged, top, top + kStagedRows);
      named_barrier_wait(2 + group_, 128);
      constexpr int kCount = S::kRows == 256 ? 4 : 2;
#pragma unroll 1
      for (int at = 0; at < kStagedRows; at += kCount * 8 << p_.gated) {
        const Part part(p_.gated, at * work_.zero);
        const int end = row + min(top + kStagedRows, work_.box_rows);
        finish<T, kCount>(
            p_, row + top + at + part.row, part.step, end, first + part.column, [&](auto& values, bool up) {
#pragma unroll
              for (int i = 0; i < kCount; ++i) {
                const char* from =
                    staged + part.staged(part.row, up) + (at + i * part.step) % kStagedRows * kStagedPitch;
                const float4 four = *reinterpret_cast<const float4*>(from);
                values[4 * i] = four.x, values[4 * i + 1] = four.y, values[4 * i + 2] = four.z,
                           values[4 * i + 3] = four.w;
              }
            });
      }
    }
  }

  DEVICE void finish_in_cluster(const Sums& sums, int tile) const {
    char* staged =
        at_shared(base_) + p_.staging + group_ * ceil_div(p_.tile_rows, kStagedRows) * kStagedRows * kStagedPitch;
    stage(sums, staged, 0, p_.tile_rows);
    cluster_arrive();
    const Part part(p_.gated, tile * work_.zero);
    const int row = work_.row(p_, tile), column = first_column(tile) + part.column;
    const int share = ceil_div(work_.box_rows, p_.split), end = min(int(blockIdx.x + 1) * share, work_.box_rows);
    cluster_wait();
#pragma unroll 1
    for (int at = blockIdx.x * share + part.row; at < end; at += 2 * part.step) {
      finish<T, 2>(p_, row + at, part.step, row + end, column, [&](float (&values)[8], bool up) {
        const uint32_t from = shared_address(staged) + part.staged(at, up);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = 0;
#pragma unroll 1
        for (int first = 0; first < p_.split; first += 4) {
          float4 parts[8] = {};
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            if (first + i / 2 < p_.split && at + i % 2 * part.step < end)
              parts[i] = load_from_peer(peer_address(from + i % 2 * part.step * kStagedPitch, first + i / 2));
          }
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            float* to = values + i % 2 * 4;
            to[0] += parts[i].x, to[1] += parts[i].y, to[2] += parts[i].z, to[3] += parts[i].w;
          }
        }
      });
    }
    cluster_arrive_relaxed();  // a block's shared memory must outlive the others' reads
    cluster_wait();
  }

  const TiledGemmParams& p_;
  const Work& work_;
  const uint32_t base_;
  const int group_;
  Cursor x_at_, weight_at_;
};

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads, 1)
    gemm_tiled(const __grid_constant__ TiledGemmParams p, const __grid_constant__ Work work,
               const __grid_constant__ CUtensorMap x) {
  extern __shared__ __align__(1024) char shared[];
  begin_overlap(p.overlap);
  const Rings rings{{shared_address(shared)}};
  const int warp = warp_index(), consumers = 4 * p.groups;
  if (warp < 4 && elect_one()) {
    rings.first[warp * kTiledMaxStages].init_run<kTiledMaxStages>(warp == 1   ? consumers
                                                                  : warp == 3 ? 32 * consumers
                                                                              : 1);
    publish_barriers();
  }
  __syncthreads();
  if (warp >= consumers) {
    if constexpr (S::kRows > 64) give_up_registers<S::kSpared>();
    if (warp == consumers && elect_one()) feed_weight(p, work, rings);
    if (warp == consumers + 1 && elect_one()) feed_x(p, work, x, rings);
  } else {
    if constexpr (S::kRows > 64) claim_registers<S::kRegisters>();
    Consumer<T, S>(p, work, rings.first.address, warp).run();
  }
}

template <class T, class S>
void launch(const TiledGemmParams& p, Queue& queue) {
  const int threads = 128 * p.groups + S::kProducers;
  if (p.tile_rows % 16 || p.tile_rows > S::kRows || p.tile_rows <= S::kRows - 64 || threads > S::kThreads ||
      p.split > 8 || std::max(p.x_stages, p.weight_stages) > kTiledMaxStages) {
    throw std::runtime_error("gemm_tiled was given an impossible schedule");
  }
  const Work work(p);
  queue.launch(gemm_tiled<T, S>, {p.split, threads, p.shared_bytes, p.split, p.workers}, p, work,
               matrix_map(p.x, p.m, p.k, work.box_rows, kSlice));
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<T, Shape<__VA_ARGS__>>);
  WARPNET_TILED_GEMMS(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
