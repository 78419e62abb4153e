// A decoder's projection of 1 to 16 rows, with its norm, bias, activation, gate and residual.
//
// Blocks share the output's columns equally. A block's last warp streams their weights through a ring in shared
// memory, starting before the previous kernel has ended; a small matrix arrives whole in that time. The other eight
// then put x in shared memory, each block normalising it anew, and walk tiles of up to 32 weight rows. A warp takes
// eight of the rows and shares k, in steps of 32, with the other warps that have those rows, and the warps' sums are
// added in a fixed order.
//
// Reading the weight once bounds a large matrix. For a small one the bound is the latency from the previous kernel's
// end to this one's store.
#include "common/activation.cuh"
#include "decode/projection.cuh"

namespace warpnet {
namespace {

constexpr int kStep = kProjectStep;

// The layout of shared memory, and other values that the host works out for the kernel.
struct Layout : ProjectLayout {
  int tile_rows;
  int group_shift;    // 1 << group_shift warps take different rows of a tile
  Division division;  // a unit is one column

  explicit Layout(const ProjectParams& p)
      : ProjectLayout(p.layout),
        tile_rows(p.gated ? 2 * p.tile_columns : p.tile_columns),
        group_shift(tile_rows > 16 ? 2 : tile_rows > 8),
        division(p.n, p.blocks) {}
};

// Run by one thread if kBulk, and otherwise by a warp. A stage has a tile's rows in order, with those of the up
// projection after the gate's.
template <bool kBulk>
DEVICE void feed(const ProjectParams& p, const Layout& layout, const Share& share, uint32_t ring) {
  const uint64_t policy = l2_policy(p.evict_first);
  const int64_t row_bytes = 2ll * p.k;
  Cursor cursor;
  for (int column = share.begin; column < share.end; column += p.tile_columns) {
    const int columns = min(p.tile_columns, share.end - column);
    for (int k = 0; k < p.k; k += p.chunk, cursor.advance(p.stages)) {
      const int bytes = 2 * min(p.chunk, p.k - k);
      const StageBarrier full = share.full[cursor.stage];
      share.empty[cursor.stage].wait(cursor.parity ^ 1);
      if (kBulk) full.expect(bytes * columns << p.gated);
#pragma unroll 1
      for (int up = 0; up <= p.gated; ++up) {
        const char* from = static_cast<const char*>(p.weight) + (column + up * p.n) * row_bytes + 2 * k;
        uint32_t to = ring + cursor.stage * layout.stage_bytes + up * p.tile_columns * layout.weight_pitch;
#pragma unroll 1
        for (int row = 0; row < columns; ++row, from += row_bytes, to += layout.weight_pitch)
          copy_to_stage<kBulk>(to, from, bytes, full, policy);
      }
      if (!kBulk) full.arrive_after_copies();
    }
  }
  if (!kBulk) copy_async_commit(), copy_async_wait<0>();  // a thread must outlive its copies
}

// A warp's sums for eight weight rows and 8 * kHalves rows of x. This and `feed` are all that know the weight's format.
//
// A dot product does not care about the order of k, so a lane uses 16 contiguous bytes of each operand as they come.
// Those of x make a whole left operand, whose upper rows hold words 0 and 2 and whose lower rows words 1 and 3. Each
// half meets the weight's matching words in a product of its own, and the other half of that product is ignored.
template <class T, int kHalves>
struct Sums {
  float even[kHalves][4] = {}, odd[kHalves][4] = {};

  DEVICE void add(uint32_t weights, bool has_weights, uint32_t x, int x_pitch, int x_rows) {
    uint32_t w[4], a[4];
    load_shared_if(has_weights, w, weights);
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
      load_shared_if(8 * h < x_rows, a, x + 8 * h * x_pitch);
      mma<T>(even[h], a, w[0], w[2]);
      mma<T>(odd[h], a, w[1], w[3]);
    }
  }

  // For row 8 * h + lane / 4 of x, and the weight rows 2 * (lane % 4) and the next.
  DEVICE float2 operator[](int h) const { return {even[h][0] + odd[h][2], even[h][1] + odd[h][3]}; }
};

// Finishes a tile: warp w takes rows w and w + 8 of x, and lane r the tile's weight row r.
template <class T, int kHalves>
class Finisher {
 public:
  DEVICE Finisher(const ProjectParams& p, const Layout& layout, int warp)
      : p_(p),
        layout_(layout),
        warp_(warp),
        up_(p.gated && lane_index() >= p.tile_columns),
        within_(lane_index() - (up_ ? p.tile_columns : 0)) {}

  // Starts reading the bias and residual of the tile at `column`, as far as it lies before `end`.
  DEVICE void prepare(int column, int end, bool live) {
    column_ = column + within_;
    const bool inside = within_ < p_.tile_columns && column_ < end;
    stores_ = inside && live && !up_;
    bias_ = T(0.f);
    if (p_.bias && inside) bias_ = static_cast<const T*>(p_.bias)[column_ + (up_ ? p_.n : 0)];
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
      residual_[h] = 0;
      if (p_.residual && stores_ && warp_ + 8 * h < p_.m) residual_[h] = __ldcg(p_.residual + index(h));
    }
  }

  DEVICE void finish(const float* sums) const {
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
      if (warp_ + 8 * h >= p_.m) return;
      const int stride = 8 << layout_.group_shift;
      const float* own = sums + (warp_ + 8 * h) * kSumPitch + (lane_index() & (stride - 1));
      float value[] = {float(bias_)};
#pragma unroll
      for (int part = 0; part < kWarps; ++part) value[0] += part * stride < 8 * kWarps ? own[part * stride] : 0;
      const float up = __shfl_down_sync(kAllLanes, value[0], p_.tile_columns);
      activate<T>(p_.activation, value);
      if (p_.gated) value[0] *= up;
      if (stores_ && p_.fp32_out) static_cast<float*>(p_.out)[index(h)] = value[0] + residual_[h];
      if (stores_ && !p_.fp32_out) static_cast<T*>(p_.out)[index(h)] = T(value[0]);
    }
  }

 private:
  DEVICE int64_t index(int h) const { return int64_t(warp_ + 8 * h) * p_.n + column_; }

  const ProjectParams& p_;
  const Layout& layout_;
  const int warp_;
  const bool up_;
  const int within_;
  int column_;
  bool stores_;
  T bias_;
  float residual_[kHalves];
};

// Copies a 16-bit x to shared memory.
DEVICE void copy_rows(const ProjectParams& p, uint32_t to, int pitch, bool live) {
  const char* from = static_cast<const char*>(p.x);
#pragma unroll 1
  for (int row = 0; row < p.m; ++row, from += 2 * p.k, to += pitch) {
#pragma unroll 1
    for (int at = 16 * threadIdx.x; at < 2 * p.k; at += 16 * kNormThreads) copy_async(to + at, from + at, live);
  }
  copy_async_commit();
  copy_async_wait<0>();
}

// The blocks whose registers must fit an SM together. Without dependent launch, one has it to itself.
constexpr int resident_blocks([[maybe_unused]] int vectors, [[maybe_unused]] int halves) {
#if __CUDA_ARCH__ >= 900
  return vectors == 8 ? 2 : vectors > 1 || halves > 1 ? 3 : 4;
#else
  return 1;
#endif
}

// If kVectors > 0, x is the float32 residual stream, of which each thread holds that many vectors.
template <class T, int kVectors, int kHalves>
__global__ void __launch_bounds__(kThreads, resident_blocks(kVectors, kHalves))
    project(const __grid_constant__ ProjectParams p, const __grid_constant__ Layout layout) {
  extern __shared__ __align__(128) char shared[];
  begin_overlap(p.overlap);
  const uint32_t base = shared_address(shared), ring = base + layout.ring;
  const Share share(layout.division, base);
  const int warp = warp_index(), lane = lane_index();
  share.open_ring(p);
  if (warp == kWarps) {
    if (!p.bulk) return feed<false>(p, layout, share, ring);
    if (is_bulk_lane()) feed<true>(p, layout, share, ring);
    return;
  }

  const auto norm = [&] {
    if constexpr (kVectors > 0)
      return PreNorm<T, kVectors>(p);
    else
      return 0;
  }();
  Finisher<T, kHalves> finisher(p, layout, warp);
  if (p.bias && threadIdx.x <= p.gated) prefetch_to_l2(static_cast<const T*>(p.bias) + share.begin + threadIdx.x * p.n);
  const int part = warp >> layout.group_shift, part_shift = 3 - layout.group_shift;
  const int first_row = 8 * (warp - (part << layout.group_shift)), within = 2 * kStep * part + lane % 4 * 16;
  const uint32_t x = base + layout.x, x_lane = x + lane / 4 * layout.x_pitch + within;
  const uint32_t weight_lane = ring + (first_row + lane / 4) * layout.weight_pitch + within;

  after_previous_kernel(p.overlap, [&](bool live) {
    // A dry run takes one chunk of one tile, without waiting for it, reading it or releasing it.
    const int end = live ? share.end : share.begin + 1, depth = live ? p.k : 1;
    const bool has_weights = live && first_row + lane / 4 < layout.tile_rows;
    finisher.prepare(share.begin, share.end, live);
    if constexpr (kVectors > 0) {
      const int row = norm.row();
      norm(static_cast<const float*>(p.x) + row * p.k, reinterpret_cast<T*>(shared + layout.x + row * layout.x_pitch),
           live && row < p.m, reinterpret_cast<float2*>(shared + kMomentsOffset));
    } else {
      copy_rows(p, x, layout.x_pitch, live);
    }
    sync_norm_warps();

    Cursor cursor;
#pragma unroll 1
    for (int column = share.begin, turn = 0; column < end; turn ^= 1) {
      Sums<T, kHalves> sums;
#pragma unroll 1
      for (int k = 0; k < depth; k += p.chunk, cursor.advance(p.stages)) {
        const int all_steps = first_row < layout.tile_rows ? min(p.chunk, p.k - k) / kStep : 0;
        const int steps = (all_steps - part + (1 << part_shift) - 1) >> part_shift;
        const uint32_t weights = weight_lane + cursor.stage * layout.stage_bytes;
        if (live) share.full[cursor.stage].wait(cursor.parity);
#pragma unroll 4
        for (int step = 0; step < steps; ++step) {
          const int offset = 2 * kStep * step << part_shift;
          sums.add(weights + offset, has_weights, x_lane + 2 * k + offset, layout.x_pitch, p.m - lane / 4);
        }
        if (live) share.empty[cursor.stage].arrive();
      }
      // Tiles alternate between two buffers of sums, so one barrier for each tile is enough.
      float* set = reinterpret_cast<float*>(shared + kSumsOffset) + turn * p.m * kSumPitch;
#pragma unroll
      for (int h = 0; h < kHalves; ++h) {
        const int row = 8 * h + lane / 4;
        if (row < p.m) *reinterpret_cast<float2*>(set + row * kSumPitch + 8 * warp + lane % 4 * 2) = sums[h];
      }
      sync_norm_warps();
      finisher.finish(set);
      column += p.tile_columns;
      if (column < end) finisher.prepare(column, end, live);
    }
  });
}

template <class T, int kVectors, int kHalves>
void launch(const ProjectParams& p, Queue& queue) {
  queue.launch(project<T, kVectors, kHalves>, {p.blocks, kThreads, p.layout.bytes}, p, Layout(p));
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<T, __VA_ARGS__>);
  WARPNET_PROJECTIONS(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
