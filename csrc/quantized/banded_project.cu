// A decoder's projection of up to 16 rows by a weight of integer codes, with its bias, activation, gate and residual.
// It takes the rows that are too many or too wide for resident_project.cu.
//
// As in decode/project.cu, blocks share the output's columns, and a block's last warp streams their weights through a
// ring, starting before the previous kernel has ended. Here the weights are the left operand of each product,
// dequantised in registers, and the rows of x are its eight columns. A pass takes up to four bands through all of k.
// Each of eight warps takes every eighth tile of them all, so it reads its part of x once, and the sums are added in a
// fixed order.
//
// Each lane fetches the pieces of x that it alone will use, a few tiles ahead. With a few rows of x the bound is
// reading the weight; with sixteen, reading x from L2.
#include "common/activation.cuh"
#include "decode/projection.cuh"
#include "quantized/tiles.cuh"

namespace warpnet {
namespace {

// The layout of shared memory, and other values that the host works out for the kernel. A stage has
// a piece of each band, which is laid out as a narrower band would be.
struct Layout {
  int x, ring;
  int tiles, chunk_tiles;  // across the weight, and across a stage
  int weight_pitch, stage_bytes;
  int pass_units;  // a unit is 16 columns of out: one band, or a gate's and then the up projection's
  Division division;

  explicit Layout(const ProjectParams& p) : division(ceil_div(p.n, kBandRows), p.blocks) {
    x = p.layout.x, ring = p.layout.ring;
    weight_pitch = p.layout.weight_pitch, stage_bytes = p.layout.stage_bytes;
    tiles = p.k / kTileColumns, chunk_tiles = p.chunk / kTileColumns, pass_units = p.tile_columns / kBandRows;
  }
};

// Run by one thread if kBulk, and otherwise by a warp.
template <bool kBulk>
DEVICE void feed(const ProjectParams& p, const Layout& layout, const Share& share, uint32_t ring) {
  const uint64_t policy = l2_policy(p.evict_first);
  const int64_t pitch = band_bytes(p.format, layout.tiles);
  Cursor cursor;
  for (int unit = share.begin; unit < share.end; unit += layout.pass_units) {
    const int bands = min(layout.pass_units, share.end - unit) << p.gated;
    for (int tile = 0; tile < layout.tiles; tile += layout.chunk_tiles, cursor.advance(p.stages)) {
      const int count = min(layout.chunk_tiles, layout.tiles - tile);
      const StageBarrier full = share.full[cursor.stage];
      share.empty[cursor.stage].wait(cursor.parity ^ 1);
      if (kBulk) full.expect(band_bytes(p.format, count) * bands);
      copy_tiles(p.format, tile, count, [&](int to, int from, int bytes) {
#pragma unroll 1
        for (int b = 0; b < bands; ++b) {
          const int band = unit + (b >> p.gated) + (b & p.gated) * (p.n / kBandRows);
          copy_to_stage<kBulk>(ring + cursor.stage * layout.stage_bytes + b * layout.weight_pitch + to,
                               static_cast<const char*>(p.weight) + band * pitch + from, bytes, full, policy);
        }
      });
      if (!kBulk) full.arrive_after_copies();
    }
  }
  if (kBulk) look_ahead(p.ahead);
  if (!kBulk) copy_async_commit(), copy_async_wait<0>();  // a thread must outlive its copies
}

// Lane 4g + t's part of one tile of x: for rows 8h + g, the columns from 32j + 8t.
template <int kHalves>
using Operand = uint32_t[kHalves][2][4];

// A 16-bit x, which a warp walks once for every pass. No lane reads what another has fetched.
template <int kHalves>
class FetchedX {
 public:
  static constexpr int kSlots = kHalves == 1 ? kXSlotsFewRows : kXSlotsManyRows;

  DEVICE FetchedX(const ProjectParams& p, const Layout& layout, uint32_t shared, int warp)
      : p_(p),
        tiles_(layout.tiles),
        from_(static_cast<const char*>(p.x) + int64_t(lane_index() / 4) * 2 * p.k + lane_index() % 4 * 16),
        own_(shared + layout.x + warp * kSlots * 128 * p.m + 16 * lane_index()),
        next_(warp) {
    if (warp >= tiles_) return;
#pragma unroll 1
    for (int slot = 0; slot < kSlots; ++slot) refill();
  }

  DEVICE void read(Operand<kHalves>& x) const {
    copy_async_wait<kSlots - 1>();
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) load_shared_if(wanted(i / 2), x[i / 2][i % 2], place(i / 2, i % 2));
  }

  // Reuses the slot just read. After a pass's last tile comes the first again.
  DEVICE void refill() {
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      const char* from = from_ + (i / 2 * 16 * p_.k + 128 * next_ + i % 2 * 64);
      if (wanted(i / 2)) copy_async(place(i / 2, i % 2), from, true);
    }
    copy_async_commit();
    next_ = next_ + kWarps < tiles_ ? next_ + kWarps : next_ % kWarps;
    slot_ = slot_ + 1 < kSlots ? slot_ + 1 : 0;
  }

 private:
  DEVICE bool wanted(int h) const { return 8 * h + lane_index() / 4 < p_.m; }
  DEVICE uint32_t place(int h, int j) const { return own_ + (2 * slot_ + j) * 64 * p_.m + 512 * h; }

  const ProjectParams& p_;
  const int tiles_;
  const char* const from_;
  const uint32_t own_;
  int next_, slot_ = 0;
};

template <class T, class Codec, int kHalves>
DEVICE void multiply(const TileFormat& format, const char* header, const char* tile, const Operand<kHalves>& x,
                     float (&sums)[kHalves][4]) {
  Vector<T> runs[2][2];
  Codec::runs(format, header, tile, lane_index() / 4, lane_index() % 4, runs);
#pragma unroll
  for (int i = 0; i < 2 * kHalves; ++i)
    multiply_runs<T>(sums[i % kHalves], runs[i / kHalves], x[i % kHalves][i / kHalves]);
}

// Ends a pass, band by band. Thread 16i + r finishes row i of x and the band's row r.
template <class T, int kMaxBands, int kHalves>
class Finisher {
 public:
  // Starts reading the residual, and prefetches the bias into L2.
  DEVICE Finisher(const ProjectParams& p, int unit, int bands) : p_(p), unit_(unit), bands_(bands) {
#pragma unroll
    for (int b = 0; b < kMaxBands; ++b) {
      residual_[b] = 0;
      if (p.bias && owns(b)) prefetch_to_l2(bias(b));
      if (p.residual && owns(b)) residual_[b] = __ldcg(p.residual + index(b));
    }
  }

  DEVICE void finish(const float (&sums)[kMaxBands][kHalves][4], float* shared, int warp) const {
    const int part = p_.m * kBandRows;
    T biases[kMaxBands];
#pragma unroll
    for (int b = 0; b < kMaxBands; ++b) biases[b] = p_.bias && owns(b) ? *bias(b) : T(0.f);
    float totals[kMaxBands];
#pragma unroll
    for (int b = 0; b < kMaxBands; ++b) {
      totals[b] = 0;
      if (b >= bands_) continue;
      sync_norm_warps();  // the band before has been read
#pragma unroll
      for (int i = 0; i < 2 * kHalves; ++i) {
        const int row = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
        float2* to = reinterpret_cast<float2*>(shared + warp * part + row * kBandRows) + lane_index() / 4;
        if (row < p_.m) *to = {sums[b][i / 2][i % 2], sums[b][i / 2][i % 2 + 2]};
      }
      sync_norm_warps();
#pragma unroll
      for (int w = 0; w < kWarps; ++w) totals[b] += int(threadIdx.x) < part ? shared[w * part + threadIdx.x] : 0;
    }
#pragma unroll
    for (int b = 0; b < kMaxBands; ++b) totals[b] += float(biases[b]);
    const float ups[] = {totals[1], totals[kMaxBands - 1]};
    activate<T>(p_.activation, totals);
#pragma unroll
    for (int b = 0; b < kMaxBands; b += 2) totals[b] *= p_.gated ? ups[b / 2] : 1;
#pragma unroll
    for (int b = 0; b < kMaxBands; ++b) {
      if (!owns(b) || (b & p_.gated)) continue;
      if (p_.fp32_out) static_cast<float*>(p_.out)[index(b)] = totals[b] + residual_[b];
      if (!p_.fp32_out) static_cast<T*>(p_.out)[index(b)] = T(totals[b]);
    }
  }

 private:
  DEVICE int column(int b) const { return (unit_ + (b >> p_.gated)) * kBandRows + threadIdx.x % kBandRows; }
  DEVICE bool owns(int b) const { return b < bands_ && int(threadIdx.x) < p_.m * kBandRows && column(b) < p_.n; }
  DEVICE const T* bias(int b) const { return static_cast<const T*>(p_.bias) + column(b) + (b & p_.gated) * p_.n; }
  DEVICE int64_t index(int b) const { return int64_t(threadIdx.x / kBandRows) * p_.n + column(b); }

  const ProjectParams& p_;
  const int unit_, bands_;
  float residual_[kMaxBands];
};

template <class T, int kBits, int kHalves>
DEVICE void run_passes(const ProjectParams& p, const Layout& layout, const Share& share, char* shared, int warp) {
  FetchedX<kHalves> x(p, layout, shared_address(shared), warp);
  constexpr int kMaxBands = kBits ? 4 : 2;  // the other formats are many, so each has less code
  Cursor cursor;
#pragma unroll 1
  for (int unit = share.begin; unit < share.end; unit += layout.pass_units) {
    const int bands = min(layout.pass_units, share.end - unit) << p.gated;
    const Finisher<T, kMaxBands, kHalves> finisher(p, unit, bands);
    float sums[kMaxBands][kHalves][4] = {};
#pragma unroll 1
    for (int first = 0; first < layout.tiles; first += layout.chunk_tiles, cursor.advance(p.stages)) {
      const char* stage = shared + layout.ring + cursor.stage * layout.stage_bytes;
      const int count = min(layout.chunk_tiles, layout.tiles - first);
      share.full[cursor.stage].wait(cursor.parity);
      const auto multiply_stage = [&](auto codec) {
#pragma unroll 1
        for (int index = warp; index < count; index += kWarps) {
          const char *header = stage + header_at(p.format, index), *tile = stage + tile_at(p.format, index);
          Operand<kHalves> operand;
          x.read(operand);
          const auto band = [&](int b) {
            const int offset = b * layout.weight_pitch;
            multiply<T, decltype(codec)>(p.format, header + offset, tile + offset, operand, sums[b]);
          };
#pragma unroll
          for (int b = 0; b < kMaxBands; b += 2) {
            if (b >= bands) break;
            if (kBits && b + 1 < bands) {  // two bands between branches give the scheduler more to interleave
              band(b), band(b + 1);
            } else {
              band(b);
              if (!kBits && bands > 1) band(1);
            }
          }
          x.refill();
        }
      };
      if constexpr (kBits) {
        multiply_stage(Codec<T, kBits, Factors::kOwn>{});
      } else {
        with_codec<T, false>(p.format, multiply_stage);
      }
      share.empty[cursor.stage].arrive();
    }
    finisher.finish(sums, reinterpret_cast<float*>(shared + kSumsOffset), warp);
  }
}

// kBits is that of int4 or int8, or 0 for every other format.
template <class T, int kBits, int kHalves>
__global__ void __launch_bounds__(kThreads, 2)
    banded_project(const __grid_constant__ ProjectParams p, const __grid_constant__ Layout layout) {
  extern __shared__ __align__(128) char shared[];
  begin_overlap(p.overlap);
  const uint32_t base = shared_address(shared);
  const Share share(layout.division, base);
  const int warp = warp_index();
  share.open_ring(p);
  if (warp == kWarps) {
    if (!p.bulk) return feed<false>(p, layout, share, base + layout.ring);
    if (is_bulk_lane()) feed<true>(p, layout, share, base + layout.ring);
    return;
  }

  wait_for_previous_kernel();
  run_passes<T, kBits, kHalves>(p, layout, share, shared, warp);
  copy_async_wait<0>();  // a thread must outlive its copies
}

template <class T, int kBits, int kHalves>
void launch(const ProjectParams& p, Queue& queue) {
  queue.launch(banded_project<T, kBits, kHalves>, {p.blocks, kThreads, p.layout.bytes}, p, Layout(p));
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<T, __VA_ARGS__>);
  WARPNET_BANDED_PROJECTIONS(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
