// A decoder's projection of 1 to 8 rows by an FP8 weight, with its norm, bias, activation, gate and residual.
//
// The ring is that of decode/project.cu. The codes are widened in registers as the left operand of each product, and x
// keeps its 16 bits. A pass takes one or two bands through all of k. Each of eight warps takes every eighth tile and
// scales that tile's sums, and the warps' totals are added in a fixed order. Reading the weight once is the bound.
#include "common/activation.cuh"
#include "decode/projection.cuh"
#include "quantized/fp8.cuh"

namespace warpnet {
namespace {

constexpr int kMaxBands = 2;

// Widened codes of bfloat16 are so small that their products would underflow, so x takes a part of their factor.
template <class T>
constexpr float kXFactor = kIsHalf<T> ? 1 : 0x1p60f;

// The layout of shared memory, and other values that the host works out for the kernel. A stage has a piece of each
// band: some tiles, and then their scales.
struct Layout : ProjectLayout {
  int tiles, chunk_tiles;  // across the weight, and across a stage
  int scale_step;          // the bytes from one tile's scales to the next's
  int band_bytes;
  int pass_units;  // a unit is 16 columns of out: one band, or a gate's and then the up projection's
  Division division;

  Layout(const ProjectParams& p, bool block_scaled)
      : ProjectLayout(p.layout),
        tiles(ceil_div(p.k, kFp8Slice)),
        chunk_tiles(p.chunk / kFp8Slice),
        scale_step(block_scaled ? kFp8HeaderBytes : 0),
        band_bytes(fp8_band_bytes(tiles, block_scaled ? tiles : 1)),
        pass_units(p.tile_columns / kFp8BandRows),
        division(ceil_div(p.n, kFp8BandRows), p.blocks) {}
};

// Run by one thread if kBulk, and otherwise by a warp.
template <bool kBulk>
DEVICE void feed(const ProjectParams& p, const Layout& layout, const Share& share, uint32_t ring) {
  const uint64_t policy = l2_policy(p.evict_first);
  Cursor cursor;
  for (int unit = share.begin; unit < share.end; unit += layout.pass_units) {
    const int bands = min(layout.pass_units, share.end - unit) << p.gated;
    for (int tile = 0; tile < layout.tiles; tile += layout.chunk_tiles, cursor.advance(p.stages)) {
      const int count = min(layout.chunk_tiles, layout.tiles - tile);
      const int code_bytes = count * kFp8TileBytes, scale_bytes = kFp8HeaderBytes + (count - 1) * layout.scale_step;
      const StageBarrier full = share.full[cursor.stage];
      share.empty[cursor.stage].wait(cursor.parity ^ 1);
      if (kBulk) full.expect((code_bytes + scale_bytes) * bands);
#pragma unroll 1
      for (int b = 0; b < bands; ++b) {
        const int band = unit + b * (p.gated ? p.n / kFp8BandRows : 1);
        const char* from = static_cast<const char*>(p.weight) + int64_t(band) * layout.band_bytes;
        const uint32_t to = ring + cursor.stage * layout.stage_bytes + b * layout.weight_pitch;
        copy_to_stage<kBulk>(to, from + tile * kFp8TileBytes, code_bytes, full, policy);
        copy_to_stage<kBulk>(to + layout.chunk_tiles * kFp8TileBytes,
                             from + layout.tiles * kFp8TileBytes + tile * layout.scale_step, scale_bytes, full,
                             l2_policy(false));
      }
      if (!kBulk) full.arrive_after_copies();
    }
  }
  if (!kBulk) copy_async_commit(), copy_async_wait<0>();  // a thread must outlive its copies
}

// Lane 4g + t's part of one tile of x: for row g, the 16 columns from 16t and the 16 from 64 + 16t, in four vectors.
using Operand = uint32_t[4][4];

DEVICE int column_of_vector(int tile, int v) {
  return tile * kFp8Slice + v / 2 * 64 + lane_index() % 4 * 16 + v % 2 * 8;
}

// A 16-bit x, which may be far too large for shared memory. Each warp fetches its own tiles of it, a few ahead.
class FetchedX {
 public:
  DEVICE FetchedX(const ProjectParams& p, const Layout& layout, uint32_t shared, int warp)
      : p_(p),
        tiles_(layout.tiles),
        slots_(4 * p.m <= kFp8XSlotRows ? 4 : 2),
        own_(shared + layout.x + warp * slots_ * p.m * kFp8XSlotPitch),
        next_(warp) {
    if (warp >= tiles_) return;
#pragma unroll 1
    for (int slot = 0; slot < slots_; ++slot) refill();
  }

  DEVICE void read(int, Operand& x) const {
    slots_ == 4 ? copy_async_wait<3>() : copy_async_wait<1>();
    __syncwarp();
#pragma unroll
    for (int v = 0; v < 4; ++v)
      load_shared_if(lane_index() / 4 < p_.m, x[v], place(lane_index() / 4, column_of_vector(0, v)));
  }

  // Reuses the slot just read. After a pass's last tile comes the first again.
  DEVICE void refill() {
    const int within = lane_index() % 16 * 8, column = next_ * kFp8Slice + within;
    const uint16_t* from = static_cast<const uint16_t*>(p_.x) + (column < p_.k ? column : 0);
    __syncwarp();
#pragma unroll 1
    for (int row = lane_index() / 16; row < p_.m; row += 2)
      copy_async(place(row, within), from + row * p_.k, column < p_.k);
    copy_async_commit();
    next_ = next_ + kWarps < tiles_ ? next_ + kWarps : next_ % kWarps;
    slot_ = slot_ + 1 & slots_ - 1;
  }

 private:
  DEVICE uint32_t place(int row, int column) const { return own_ + (slot_ * p_.m + row) * kFp8XSlotPitch + 2 * column; }

  const ProjectParams& p_;
  const int tiles_, slots_;
  const uint32_t own_;
  int next_, slot_ = 0;
};

// An x that the norm has left in shared memory.
struct NormalisedX {
  uint32_t row;
  int width;  // 0 if this lane has no row

  DEVICE void read(int tile, Operand& x) const {
#pragma unroll
    for (int v = 0; v < 4; ++v)
      load_shared_if(column_of_vector(tile, v) < width, x[v], row + 2 * column_of_vector(tile, v));
  }

  DEVICE void refill() const {}
};

// Adds one tile. Lane 4g + t has the codes of rows g and g + 8 that meet its part of x. Odd rows load their two halves
// in the other order, which avoids bank conflicts, and the selector puts them back.
template <class T>
DEVICE void multiply(const char* tile, const float* scales, const Operand& x, float (&sums)[4]) {
  const int g = lane_index() / 4, at = g * kFp8Slice + g % 2 * 64 + lane_index() % 4 * 16;
  Vector<T> codes[2][2];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    codes[i / 2][i % 2] = Vector<T>::load(reinterpret_cast<const T*>(tile + i / 2 * 8 * kFp8Slice + (at ^ i % 2 * 64)));
  float halves[2][4] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int half = i % 2, word = i / 2;
    uint32_t a[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const uint32_t selector = (r / 2 ? kHighCodes : kLowCodes) ^ g % 2 * kOtherWord;
      a[r] = widen_pair<T>(codes[r % 2][half].words[word], codes[r % 2][1 - half].words[word], selector);
    }
    const uint32_t* b = &x[2 * half + word / 2][word % 2 * 2];
    mma<T>(halves[half], a, b[0], b[1]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    sums[i] += (halves[0][i] + halves[1][i]) * (kWideningFactor<T> / kXFactor<T>)*scales[g + i / 2 * 8];
}

// A pass ends with warp i finishing row i of x, and lane 16b + r row r of band b.
template <class T, class X>
DEVICE void run_passes(const ProjectParams& p, const Layout& layout, const Share& share, char* shared, int warp, X x) {
  const int lane = lane_index();
  float* const parts = reinterpret_cast<float*>(shared + kSumsOffset);
  Cursor cursor;
#pragma unroll 1
  for (int unit = share.begin; unit < share.end; unit += layout.pass_units) {
    const int bands = min(layout.pass_units, share.end - unit) << p.gated;
    const int column = unit * kFp8BandRows + (p.gated ? lane % kFp8BandRows : lane);
    const bool inside = warp < p.m && lane < bands * kFp8BandRows && column < p.n, up = p.gated && lane >= kFp8BandRows;
    const int64_t index = int64_t(warp) * p.n + column;
    const T bias = p.bias && inside ? static_cast<const T*>(p.bias)[column + up * p.n] : T(0.f);
    const float residual = p.residual && inside ? __ldcg(p.residual + index) : 0;

    float sums[kMaxBands][4] = {};
#pragma unroll 1
    for (int first = 0; first < layout.tiles; first += layout.chunk_tiles, cursor.advance(p.stages)) {
      const char* stage = shared + layout.ring + cursor.stage * layout.stage_bytes;
      const int count = min(layout.chunk_tiles, layout.tiles - first);
      share.full[cursor.stage].wait(cursor.parity);
#pragma unroll 1
      for (int tile = warp; tile < count; tile += kWarps) {
        Operand operand;
        x.read(first + tile, operand);
        if constexpr (!kIsHalf<T>) {
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            auto& pair = reinterpret_cast<__nv_bfloat162&>(operand[i / 4][i % 4]);
            pair = __hmul2(pair, __float2bfloat162_rn(kXFactor<T>));
          }
        }
#pragma unroll
        for (int b = 0; b < kMaxBands; ++b) {
          if (b && b >= bands) break;
          const char* piece = stage + b * layout.weight_pitch;
          const char* scales = piece + layout.chunk_tiles * kFp8TileBytes + tile * layout.scale_step;
          multiply<T>(piece + tile * kFp8TileBytes, reinterpret_cast<const float*>(scales), operand, sums[b]);
        }
        x.refill();
      }
      share.empty[cursor.stage].arrive();
    }

    if (unit > share.begin) sync_norm_warps();  // the last pass's parts have been read
#pragma unroll
    for (int i = 0; i < 4 * kMaxBands; ++i) {
      const int row = lane % 4 * 2 + i % 2;
      if (row < p.m) parts[(warp * p.m + row) * 32 + i / 2 * 8 + lane / 4] = sums[i / 4][i % 4];
    }
    sync_norm_warps();
    if (warp >= p.m) continue;
    float value[] = {float(bias)};
#pragma unroll
    for (int w = 0; w < kWarps; ++w) value[0] += parts[(w * p.m + warp) * 32 + lane];
    const float factor = __shfl_down_sync(kAllLanes, value[0], kFp8BandRows);
    activate<T>(p.activation, value);
    if (p.gated) value[0] *= factor;
    if (inside && !up && p.fp32_out) static_cast<float*>(p.out)[index] = value[0] + residual;
    if (inside && !up && !p.fp32_out) static_cast<T*>(p.out)[index] = T(value[0]);
  }
}

// If kVectors > 0, x is the float32 residual stream, of which each thread holds that many vectors.
template <class T, int kVectors>
__global__ void __launch_bounds__(kThreads, 2)
    fp8_project(const __grid_constant__ ProjectParams p, const __grid_constant__ Layout layout) {
  extern __shared__ __align__(128) char shared[];
  begin_overlap(p.overlap);
  const uint32_t base = shared_address(shared);
  const Share share(layout.division, base);
  const int warp = warp_index(), row = lane_index() / 4;
  share.open_ring(p);
  if (warp == kWarps) {
    if (!p.bulk) return feed<false>(p, layout, share, base + layout.ring);
    if (is_bulk_lane()) feed<true>(p, layout, share, base + layout.ring);
    return;
  }

  if constexpr (kVectors > 0) {
    const PreNorm<T, kVectors> norm(p);
    const int own = norm.row();
    wait_for_previous_kernel();
    norm(static_cast<const float*>(p.x) + own * p.k, reinterpret_cast<T*>(shared + layout.x + own * layout.x_pitch),
         own < p.m, reinterpret_cast<float2*>(shared + kMomentsOffset));
    sync_norm_warps();
    run_passes<T>(p, layout, share, shared, warp,
                  NormalisedX{base + layout.x + row * layout.x_pitch, row < p.m ? p.k : 0});
  } else {
    wait_for_previous_kernel();
    run_passes<T>(p, layout, share, shared, warp, FetchedX(p, layout, base, warp));
    copy_async_wait<0>();  // a thread must outlive its copies
  }
}

template <class T, int kVectors, bool kBlockScaled>
void launch(const ProjectParams& p, Queue& queue) {
  queue.launch(fp8_project<T, kVectors>, {p.blocks, kThreads, p.layout.bytes}, p, Layout(p, kBlockScaled));
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) \
  add_launcher<T>(name, launch<T, __VA_ARGS__, false>), add_launcher<T>(name "_block", launch<T, __VA_ARGS__, true>);
  WARPNET_FP8_PROJECTIONS(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
