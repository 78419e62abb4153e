// Convolution as an implicit GEMM: a row for each place of the window, and a column for each output channel.
//
// Blocks work as in gemm_persistent.cu, but multicast nothing, which was slower here. A slice of k is 64 channels of
// one pixel of the window. TMA's im2col mode gathers it for a whole tile of places, across the ends of lines and images
// and with zeros for the padding, so the matrix of windows exists only in shared memory. Channels past the last are
// zeros too, which cancels the weights that such a slice takes from the window's next pixel. With too few tiles for the
// SMs, a cluster divides the slices of each of the smallest kind of tile. Deep layers are bound by the tensor cores,
// narrow ones by L2, and 1 x 1 layers on large images by memory bandwidth.
#include "common/activation.cuh"
#include "common/fragment.cuh"
#include "hopper/im2col.cuh"
#include "hopper/output_stage.cuh"
#include "hopper/wgmma.cuh"

namespace warpnet {
namespace {

template <int kM_, int kN_, int kGroups_, bool kAlternates_, bool kSplits_>
struct Tile {
  static constexpr int kM = kM_, kN = kN_, kGroups = kGroups_, kWarps = 4 * kGroups;  // kWarps consume
  static constexpr bool kAlternates = kAlternates_, kSplits = kSplits_;
  // A lone warpgroup leaves half of the SM free, for another block or for the next kernel's.
  static constexpr bool kSmall = kGroups == 1;
  static constexpr int kThreads = 32 * kWarps + (kSmall ? 32 : 128), kSlabs = kM / 64 / (kAlternates ? 1 : kGroups);
  static constexpr int kChunk = std::min(kN, 64), kSlabPasses = kN / kChunk, kPasses = kSlabs * kSlabPasses;
  using Output = OutputStage<kChunk, 1, kPasses, kPasses>;
  static constexpr int kXBytes = kM * kSliceBytes, kStageBytes = kXBytes + kN * kSliceBytes;
  static constexpr int kSumBytes = 16 * kN * 4, kInboxBytes = kSplits ? kConvMostSplits * kSumBytes : 0;  // of a warp
  static constexpr int kOtherBytes = kWarps * Output::kBytes + kInboxBytes + kGemmBarrierBytes;
  static constexpr int kStages = ((kSmall ? kHalfSharedBytes : kHopperSharedBytes) - kOtherBytes) / kStageBytes;
  static_assert(kStages >= 3 && 2 * (kStages + kWarps) * Barrier::kBytes <= kGemmBarrierBytes);
  static_assert(!kSplits || kM == 64);
};

struct Maps {
  CUtensorMap x, weight;
  OutputMaps output;
};

// Tiles run across the outputs first, so that those running together share their pixels in L2. The last
// tile either way is shifted back inside the result, and a result smaller than a tile is fetched in shorter boxes.
struct Walk {
  int rows, columns;  // of a tile's boxes
  int last_row, last_column;
  unsigned across, end;
  int slices;
  bool pointwise;  // x is a plain matrix

  Walk(const ConvParams& p, const GemmParams& product, int tile_m, int tile_n)
      : rows(std::min(product.m, tile_m)),
        columns(std::min(product.n, tile_n)),
        last_row(product.m - rows),
        last_column(product.n - columns),
        across(ceil_div(product.n, tile_n)),
        end(ceil_div(product.m, tile_m) * across),
        slices(p.down.window * p.across.window * ceil_div(p.channels, kSlice)),
        pointwise(p.across.pitch == p.channels && visits_each_pixel(p.down) && visits_each_pixel(p.across)) {}

  static bool visits_each_pixel(const AxisParams& axis) {
    return axis.window == 1 && axis.stride == 1 && axis.places == axis.size;
  }

  DEVICE int2 corner(const ConvParams& p, unsigned index) const {
    if (p.backwards) index = end - 1 - index;
    return make_int2(min(int(index / across) * rows, last_row), min(int(index % across) * columns, last_column));
  }
};

template <class C>
struct Ring {
  uint32_t base;
  DEVICE uint32_t x(int stage) const { return base + stage * C::kStageBytes; }
  DEVICE uint32_t weight(int stage) const { return x(stage) + C::kXBytes; }
  DEVICE uint32_t inbox() const { return x(C::kStages) + C::kWarps * C::Output::kBytes; }
  DEVICE Barrier full(int stage) const { return Barrier{inbox() + C::kInboxBytes}[stage]; }
  DEVICE Barrier empty(int stage) const { return full(C::kStages + stage); }
  DEVICE Barrier residual_landed(int warp) const { return full(2 * C::kStages + warp); }
  DEVICE Barrier sums_landed(int warp) const { return residual_landed(C::kWarps + warp); }
};

// A block's first tile, and its slices of each tile. A cluster that divides the slices has only one tile.
template <class C>
struct Share {
  int splits, rank, first_slice, slices;
  unsigned first_tile;

  DEVICE Share(const ConvParams& p, const Walk& walk) : splits(C::kSplits ? p.splits : 1) {
    const int shift = __ffs(splits) - 1;
    rank = blockIdx.x & splits - 1, first_tile = blockIdx.x >> shift;
    first_slice = rank * walk.slices >> shift, slices = ((rank + 1) * walk.slices >> shift) - first_slice;
  }

  // The rank of the block that finishes this warp's rows.
  DEVICE int owner(int warp) const { return warp & splits - 1; }
};

// Which channels of which pixel of the window a slice holds.
struct Tap {
  int channel, x, y;
  int first_k;  // of this pixel, in a row of the weight

  DEVICE Tap(const ConvParams& p, unsigned slice) {
    const unsigned each = ceil_div(p.channels, kSlice), pixel = slice / each;
    channel = (slice - pixel * each) * kSlice, first_k = pixel * p.channels;
    y = pixel / p.across.window, x = pixel - y * p.across.window;
  }

  DEVICE void advance(const ConvParams& p) {
    if ((channel += kSlice) < p.channels) return;
    channel = 0, first_k += p.channels;
    if (++x == p.across.window) x = 0, ++y;
  }
};

template <class C>
DEVICE void produce(const ConvParams& p, const Maps& maps, const Walk& walk, Ring<C> ring) {
  const Share<C> share(p, walk);
  const Tap first(p, share.first_slice);
  unsigned index = share.first_tile;
  int2 tile = walk.corner(p, index);  // the grid has no block without a tile
  const auto start_stage = [&](int stage, const Tap& tap) {
    ring.full(stage).expect((walk.rows + walk.columns) * kSliceBytes);
    tma_load(ring.weight(stage), maps.weight, ring.full(stage), tap.first_k + tap.channel, tile.y);
  };

  int started = 0;
  if (p.weight_is_constant) {
    Tap tap = first;
#pragma unroll 1
    for (; started < min(share.slices, C::kStages); ++started, tap.advance(p)) start_stage(started, tap);
#pragma unroll 1
    for (int slice = started; C::kSmall && tile.x == 0 && slice < share.slices; ++slice, tap.advance(p))
      tma_prefetch_to_l2(maps.weight, tap.first_k + tap.channel, tile.y);
  }
  wait_for_previous_kernel();

  Cursor at;
  for (;; tile = walk.corner(p, index), started = 0) {
    const unsigned line = unsigned(tile.x) / p.across.places, image = line / p.down.places;
    const int left = (tile.x - line * p.across.places) * p.across.stride - p.across.before;
    const int top = (line - image * p.down.places) * p.down.stride - p.down.before;
    Tap tap = first;
#pragma unroll 1
    for (int slice = 0; slice < share.slices; ++slice, tap.advance(p), at.advance(C::kStages)) {
      if (slice >= started) {
        ring.empty(at.stage).wait(at.parity ^ 1);
        start_stage(at.stage, tap);
      }
      if (walk.pointwise) {
        tma_load(ring.x(at.stage), maps.x, ring.full(at.stage), tap.channel, tile.x);
      } else {
        tma_load_windows(ring.x(at.stage), maps.x, ring.full(at.stage), tap.channel, left, top, image,
                         tap.x * p.across.dilation, tap.y * p.down.dilation);
      }
    }
    if ((index += gridDim.x) >= walk.end) break;
  }
}

template <class T, class C>
DEVICE void start_from_bias(float (&sums)[C::kSlabs][C::kN / 2], const ConvParams& p, int column, bool wanted) {
  const int first = column + lane_index() % 4 * 2, room = p.bias && wanted ? p.outputs - first : 0;
  uint32_t pairs[C::kN / 8];
#pragma unroll
  for (int i = 0; i < C::kN / 8; ++i)
    pairs[i] = load_word_if(8 * i < room, static_cast<const T*>(p.bias) + first + 8 * i);
#pragma unroll
  for (int s = 0; s < C::kSlabs; ++s) {
#pragma unroll
    for (int i = 0; i < C::kN / 2; ++i) sums[s][i] = i % 2 ? unpack<T>(pairs[i / 4]).y : unpack<T>(pairs[i / 4]).x;
    pin(sums[s]);
  }
}

template <class C>
DEVICE Pass pass_of(unsigned index, int2 corner) {
  return {int(index), corner.x + int(index / C::kSlabPasses) * 64, corner.y + int(index % C::kSlabPasses) * C::kChunk};
}

// The loop is not unrolled, which keeps the activations' code short; each pass first picks out its sums.
template <class T, class C>
DEVICE void finish(float (&sums)[C::kSlabs][C::kN / 2], const ConvParams& p, typename C::Output& output, int2 corner) {
  constexpr int kValues = C::kChunk / 2;
#pragma unroll 1
  for (int index = 0; index < C::kPasses; ++index) {
    float values[kValues];
#pragma unroll
    for (int k = 0; k < C::kPasses; ++k) {
      if (k > 0 && k != index) continue;
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] = moved(sums[k / C::kSlabPasses][k % C::kSlabPasses * kValues + i]);
    }
    const Pass pass = pass_of<C>(index, corner);
    if (p.residual) {
      output.read_residual(pass, [&](int, const auto& packed) {
#pragma unroll
        for (int i = 0; i < kValues; ++i) values[i] += i % 2 ? unpack<T>(packed[i / 2]).y : unpack<T>(packed[i / 2]).x;
      });
    }
    activate<T>(p.activation, values);
    output.write(pass, [&](int, auto& packed) { pack_all<T>(packed, values); });
  }
}

// Each warp sends its sums to the block that owns its rows, which adds them in the order of the ranks.
template <class C>
DEVICE void gather(float (&sums)[C::kN / 2], const Share<C>& share, Ring<C> ring, const char* shared, int warp) {
  const int owner = share.owner(warp);
  const uint32_t slots = ring.inbox() + (warp - owner) * C::kSumBytes + 16 * lane_index();  // one for each rank
  if (owner != share.rank) {
    const uint32_t to = peer_address(slots + share.rank * C::kSumBytes, owner);
    const uint32_t landed = ring.sums_landed(warp).at_peer(owner).address;
#pragma unroll
    for (int i = 0; i < C::kN / 2; i += 4) send_to_peer(to + 128 * i, &sums[i], landed);
    return;
  }
  ring.sums_landed(warp).wait(0);
#pragma unroll 1
  for (int rank = 0; rank < share.splits; ++rank) {
    if (rank == owner) continue;
    const char* slot = shared + (slots - ring.base) + rank * C::kSumBytes;
#pragma unroll
    for (int i = 0; i < C::kN / 2; ++i)
      sums[i] += Vector<float>::load(reinterpret_cast<const float*>(slot + i / 4 * 512))[i % 4];
  }
}

template <class T, class C>
DEVICE void consume(const ConvParams& p, const Walk& walk, Ring<C> ring, typename C::Output output, const char* shared,
                    int warp) {
  const int group = warp / 4, group_row = C::kAlternates ? 0 : 64 * C::kSlabs * group;
  const Slices operands(ring.x(0) + group_row * kSliceBytes, ring.weight(0), C::kStageBytes);
  const Share<C> share(p, walk);
  const bool owns = share.owner(warp) == share.rank;
  const auto release = [&](int stage, bool wanted) {
    ring.empty(stage).at_peer(share.rank).arrive_if(wanted && lane_index() == 0);
  };
  unsigned index = share.first_tile;
  Cursor at;
  if (C::kAlternates && group == 1) {
    index += gridDim.x;
    at.skip(walk.slices, C::kStages);
    named_barrier_arrive(1, 256);
  }

  wait_for_previous_kernel();

#pragma unroll 1
  for (; index < walk.end; index += (C::kAlternates ? 2 : 1) * gridDim.x) {
    int2 corner = walk.corner(p, index);
    corner.x += group_row + warp % 4 * 16;
    if (p.residual && owns) output.fetch_residual([&](int pass) { return pass_of<C>(pass, corner); });
    float sums[C::kSlabs][C::kN / 2];
    start_from_bias<T, C>(sums, p, corner.y, owns);
    // Taking turns also stops a warpgroup from mistaking a stage of the other's tile, a lap earlier, for its own.
    if (C::kAlternates) named_barrier_wait(1 + group, 256);
    int previous = 0, slice = 0;
#pragma unroll 1
    do {
      ring.full(at.stage).wait(at.parity);
      operands.multiply<T, C::kN>(sums, at.stage);
      wgmma_wait<1>();
      release(previous, slice);
      previous = at.stage;
      at.advance(C::kStages);
    } while (++slice < share.slices);
    if (C::kAlternates) named_barrier_arrive(2 - group, 256);
    wgmma_wait<0>();
#pragma unroll
    for (int s = 0; s < C::kSlabs; ++s) pin(sums[s]);
    release(previous, true);
    if (C::kAlternates) at.skip(walk.slices, C::kStages);
    if (share.splits > 1) gather<C>(sums[0], share, ring, shared, warp);
    if (owns) finish<T, C>(sums, p, output, corner);
  }
  tma_store_wait<0>();  // shared memory must outlive the stores that read it
}

template <class T, class C>
__global__ void __launch_bounds__(C::kThreads, C::kSmall ? 2 : 1)
    convolve(const __grid_constant__ ConvParams p, const __grid_constant__ GemmParams product,
             const __grid_constant__ Walk walk, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char shared[];
  const Ring<C> ring{shared_address(shared)};
  const int warp = warp_index();
  if (warp == C::kWarps && elect_one()) {
    prefetch_map(maps.weight);
    prefetch_map(maps.x);
    ring.full(0).template init_run<C::kStages>(1);
    ring.empty(0).template init_run<C::kStages>(C::kAlternates ? 4 : C::kWarps);
    if (C::kSplits && p.splits > 1) {
      ring.sums_landed(0).template init_run<C::kWarps>(1);
#pragma unroll
      for (int w = 0; w < C::kWarps; ++w) ring.sums_landed(w).expect((p.splits - 1) * C::kSumBytes);
    }
    publish_barriers();
  }
  if (C::kSplits && p.splits > 1) __syncwarp(), cluster_arrive_relaxed(), cluster_wait();
  __syncthreads();

  if (warp >= C::kWarps) {
    if constexpr (!C::kSmall) give_up_registers<40>();
    if (warp == C::kWarps && elect_one()) produce<C>(p, maps, walk, ring);
  } else {
    if constexpr (!C::kSmall) claim_registers<C::kGroups == 2 ? 232 : 152>();
    __builtin_assume(product.rows_aligned);
    char* buffers = shared + C::kStages * C::kStageBytes + warp * C::Output::kBytes;
    consume<T, C>(p, walk, ring, {product, maps.output, buffers, ring.residual_landed(warp)}, shared, warp);
  }
}

template <class T, class C>
void launch(const ConvParams& p, Queue& queue) {
  GemmParams product{};  // what the output stage reads
  product.out = p.out, product.residual = p.residual, product.rows_aligned = true;
  product.m = p.images * p.down.places * p.across.places, product.n = p.outputs;
  const Walk walk(p, product, C::kM, C::kN);
  const int k = p.down.window * p.across.window * p.channels;
  const Maps maps{walk.pointwise ? matrix_map(p.x, product.m, k, walk.rows, kSlice) : windows_map(p, walk.rows, kSlice),
                  matrix_map(p.weight, p.outputs, k, walk.columns, kSlice), OutputMaps(product, C::kChunk)};
  const Grid grid{p.blocks, C::kThreads, C::kStages * C::kStageBytes + C::kOtherBytes, p.splits};
  queue.launch(convolve<T, C>, grid, p, product, walk, maps);
}

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<T, Tile<__VA_ARGS__>>);
  WARPNET_CONV_TILES(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
