// A decoder's projection of 1 to 8 rows that fit whole in shared memory, by a weight of integer codes, with its norm,
// bias, activation, gate and residual.
//
// As in decode/project.cu, blocks share the output's columns, and a block's last warp streams their weights through a
// ring, starting before the previous kernel has ended. A stage is a stretch of one band. Each of eight warps unpacks a
// few neighbouring tiles of it together, as the left operand of mma.sync, which hides their latencies. The
// warps' sums are added in a fixed order. Reading the weight is the bound.
#include "common/activation.cuh"
#include "decode/projection.cuh"
#include "quantized/tiles.cuh"

namespace warpnet {
namespace {

// The bands of a unit, which is 16 columns of out, are a gate's and then the up projection's, or just one.
// Run by one thread if kBulk, and otherwise by a warp.
template <bool kBulk>
DEVICE void feed(const ProjectParams& p, const Share& share, uint32_t ring) {
  const uint64_t policy = l2_policy(p.evict_first);
  const int tiles = p.k / kTileColumns, chunk = p.chunk / kTileColumns;
  Cursor cursor;
#pragma unroll 1
  for (int b = share.begin << p.gated; b < share.end << p.gated; ++b) {
    const int64_t band = (b >> p.gated) + (b & p.gated) * (p.n / kBandRows);
    const char* source = static_cast<const char*>(p.weight) + band * band_bytes(p.format, tiles);
#pragma unroll 1
    for (int tile = 0; tile < tiles; tile += chunk, cursor.advance(p.stages)) {
      const int count = min(chunk, tiles - tile);
      const StageBarrier full = share.full[cursor.stage];
      share.empty[cursor.stage].wait(cursor.parity ^ 1);
      if (kBulk) full.expect(band_bytes(p.format, count));
      copy_tiles(p.format, tile, count, [&](int to, int from, int bytes) {
        copy_to_stage<kBulk>(ring + cursor.stage * p.layout.stage_bytes + to, source + from, bytes, full, policy);
      });
      if (!kBulk) full.arrive_after_copies();
    }
  }
  if (!kBulk) copy_async_commit(), copy_async_wait<0>();  // a thread must outlive its copies
}

// Each of these waits for the previous kernel and puts x in shared memory.
template <class T, int kVectors>
DEVICE void normalise(const ProjectParams& p, char* shared) {
  const PreNorm<T, kVectors> norm(p);
  const int row = norm.row();
  wait_for_previous_kernel();
  norm(static_cast<const float*>(p.x) + row * p.k, reinterpret_cast<T*>(shared + p.layout.x + row * p.layout.x_pitch),
       row < p.m, reinterpret_cast<float2*>(shared + kMomentsOffset));
}

DEVICE void fetch(const ProjectParams& p, uint32_t shared) {
  wait_for_previous_kernel();
#pragma unroll 1
  for (int row = 0; row < p.m; ++row) {
    const char* from = static_cast<const char*>(p.x) + 2 * row * p.k;
#pragma unroll 2
    for (int at = 16 * threadIdx.x; at < 2 * p.k; at += 16 * kNormThreads)
      copy_async(shared + p.layout.x + row * p.layout.x_pitch + at, from + at, true);
  }
  copy_async_commit(), copy_async_wait<0>();
}

// As one predicated instruction, this leaves the compiler free to interleave the unpacking of several tiles.
template <class T>
DEVICE void mma_if(bool wanted, float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define WARPNET_MMA_IF(type)                                                                              \
  asm("{\n.reg .pred p;\nsetp.ne.b32 p, %10, 0;\n@p mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};\n}"                           \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(int(wanted)))
  if constexpr (kIsHalf<T>) {
    WARPNET_MMA_IF("f16");
  } else {
    WARPNET_MMA_IF("bf16");
  }
#undef WARPNET_MMA_IF
}

// The format, with as constants whatever its codec implies. That spares the loop below a fifth of its instructions.
template <class T, int kBits, Factors kFactors>
DEVICE TileFormat known(TileFormat f, Codec<T, kBits, kFactors>) {
  constexpr int kCodeBytes = kBandRows * kTileColumns * kBits / 8;
  if (kFactors == Factors::kAnyZeros || kFactors == Factors::kOffsets) return f;
  f.header_bytes = kHeaderBytes;
  if (kFactors == Factors::kOwn) f.span_shift = kBits == 4 ? 0 : kWholeBandShift;
  if (kFactors == Factors::kScales) f.span_shift = 0;
  if (kFactors == Factors::kSteps) f.span_shift = 2;
  if (kFactors != Factors::kSteps || kBits < 6) f.step_bytes = kFactors == Factors::kSteps ? kHeaderBytes : 0;
  f.tile_bytes = f.step_bytes + kCodeBytes;
  return f;
}

// Takes the next `bands` bands from the ring, and leaves this warp's sums in shared memory, by band, warp and row of x.
template <class T, class Codec>
DEVICE void multiply(const ProjectParams& p, const Share& share, Cursor& cursor, char* shared, int warp, int bands) {
  constexpr int kTiles = Codec::kTogether;
  const int g = lane_index() / 4, t = lane_index() % 4, first = warp * kTiles, tiles = p.k / kTileColumns;
  const char* own_x = shared + p.layout.x + min(g, p.m - 1) * p.layout.x_pitch + 16 * t;
#pragma unroll 1
  for (int band = 0; band < bands; ++band) {
    float sums[kTiles][4] = {};
#pragma unroll 1
    for (int tile = first; tile < tiles + first; tile += kWarps * kTiles, cursor.advance(p.stages)) {
      share.full[cursor.stage].wait(cursor.parity);
      if (tile < tiles) {
        const char* stage = shared + p.layout.ring + cursor.stage * p.layout.stage_bytes;
        Codec::neighbours(known(p.format, Codec{}), stage, first, g, t, [&](int i, int j, const Vector<T>(&runs)[2]) {
          const auto x = Vector<T>::load(reinterpret_cast<const T*>(own_x) + (tile + i) * kTileColumns + 32 * j);
#pragma unroll
          for (int w = 0; w < 4; w += 2) {
            const uint32_t a[] = {runs[0].words[w], runs[1].words[w], runs[0].words[w + 1], runs[1].words[w + 1]};
            mma_if<T>(!i || tile + i < tiles, sums[i], a, x.words[w], x.words[w + 1]);
          }
        });
      }
      share.empty[cursor.stage].arrive();
    }
#pragma unroll
    for (int i = 4; i < 4 * kTiles; ++i) sums[0][i % 4] += sums[i / 4][i % 4];
    float2* to = reinterpret_cast<float2*>(shared + kSumsOffset) + ((band * kWarps + warp) * p.m + 2 * t) * 8 + g;
    if (2 * t < p.m) to[0] = {sums[0][0], sums[0][2]};
    if (2 * t + 1 < p.m) to[8] = {sums[0][1], sums[0][3]};
  }
}

#if __CUDA_ARCH__ >= 900
constexpr int kBlocksPerSm = 2;  // of its own, or one beside the kernel before it
#else
constexpr int kBlocksPerSm = 1;
#endif

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    resident_project(const __grid_constant__ ProjectParams p, const __grid_constant__ Division division) {
  extern __shared__ __align__(128) char shared[];
  begin_overlap(p.overlap);
  const uint32_t base = shared_address(shared);
  const Share share(division, base);
  const int warp = warp_index();
  share.open_ring(p);
  if (warp == kWarps) {
    if (!p.bulk) return feed<false>(p, share, base + p.layout.ring);
    if (is_bulk_lane()) feed<true>(p, share, base + p.layout.ring);
    return;
  }

  // A pass is as many units as leave each thread one result to finish.
  const int pass_units = p.tile_columns / kBandRows;
  const int own_unit = threadIdx.x / kBandRows / p.m, row = threadIdx.x / kBandRows % p.m;
  if (p.norm == NormKind::kNone) {
    fetch(p, base);
  } else if (p.k <= 16 * p.row_threads) {
    normalise<T, 4>(p, shared);
  } else {
    normalise<T, 8>(p, shared);
  }
  Cursor cursor;
#pragma unroll 1
  for (int unit = share.begin; unit < share.end; unit += pass_units) {
    const int units = min(pass_units, share.end - unit),
              column = (unit + own_unit) * kBandRows + threadIdx.x % kBandRows;
    const bool owns = own_unit < units && column < p.n;
    const int64_t index = int64_t(row) * p.n + column;
    const T* bias = static_cast<const T*>(p.bias) + column;
    const float residual = __uint_as_float(load_word_if(p.residual && owns, p.residual + index));
    if (p.bias && owns) prefetch_to_l2(bias), prefetch_to_l2(bias + p.gated * p.n);
    sync_norm_warps();  // x is there, and the sums of the pass before have been read
    with_codec<T>(p.format,
                  [&](auto codec) { multiply<T, decltype(codec)>(p, share, cursor, shared, warp, units << p.gated); });
    sync_norm_warps();
    if (!owns) continue;
    const auto total = [&](int up) {
      const int band = (own_unit << p.gated) + up;
      const float* sums = reinterpret_cast<const float*>(shared + kSumsOffset) + threadIdx.x % kBandRows;
      float sum = p.bias ? float(bias[up * p.n]) : 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += sums[((band * kWarps + w) * p.m + row) * kBandRows];
      return sum;
    };
    float value[] = {total(0)};
    const float up = p.gated ? total(1) : 1;
    activate<T>(p.activation, value);
    if (p.fp32_out) static_cast<float*>(p.out)[index] = value[0] + residual;
    if (!p.fp32_out) static_cast<T*>(p.out)[index] = T(value[0] * up);
  }
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>(
      "project_integers_resident", +[](const ProjectParams& p, Queue& queue) {
        const Division division(ceil_div(p.n, kBandRows), p.blocks);
        queue.launch(resident_project<T>, {p.blocks, kThreads, p.layout.bytes}, p, division);
      });
});

}  // namespace
}  // namespace warpnet
