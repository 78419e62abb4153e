// The projections of experts that each have only a few rows. Reading each chosen expert's weights once bounds it.
//
// A block takes a tile of up to eight places, and a few bands of 16 rows of its expert's weight. `split` warps share
// each band's columns. Every warp streams its own weights and x through a ring of its own in shared memory, so warps
// meet only to add their sums, in a fixed order. Blocks are small and many, and the hardware spreads them over the SMs.
//
// In a pass of one row nothing is sorted: each warp finds its expert from the router's logits. A block of the second
// projection then takes the same band of every chosen expert, and adds their results to the residual stream.
//
// The second projection knows its experts while the first still runs, so it fills its rings before it waits.
#include "experts/choice.cuh"
#include "experts/readers.cuh"

namespace warpnet {
namespace {

// Returns once all but the latest `pending` groups of copies have landed. The instruction takes only a constant.
template <int kMost = kGatheredMaxStages - 2>
DEVICE void wait_for_copies(int pending) {
  if constexpr (kMost > 0) {
    if (pending < kMost) return wait_for_copies<kMost - 1>(pending);
  }
  copy_async_wait<kMost>();
}

// The sums of one band, whose first row is `row`, with `count` rows of x. Lane l copies 16 bytes of each tile of the
// rows `sources`, which are numbers l / 8 and l / 8 + 4.
template <class T, class Reader>
DEVICE void stream_band(const ExpertParams& p, int row, int part, int count, int2 sources, char* ring,
                        float (&sums)[4]) {
  const Reader reader(p, row);
  const uint64_t policy = l2_policy(p.evict_first);
  const int lane = lane_index(), tiles = p.k / kTileColumns, step = p.split * p.chunk;
  const int x_offset = p.chunk * p.weight_bytes, stage_bytes = x_offset + p.chunk * p.x_bytes;
  const uint32_t base = shared_address(ring);
  const auto tiles_from = [&](int first) { return min(p.chunk, tiles - first); };
  const auto copy_weights = [&](int stage, int first) {
    reader.copy(p, base + stage * stage_bytes, first, tiles_from(first), policy);
  };
  const auto copy_x = [&](int stage, int first) {
    uint32_t to = base + stage * stage_bytes + x_offset + swizzled<1>(lane / 8, lane % 8);
    const T* from = static_cast<const T*>(p.x) + int64_t(sources.x) * p.k + first * kTileColumns + lane % 8 * 8;
    if (!p.tiles) {  // one row's tiles lie end to end, so the lanes can take four at once
#pragma unroll 1
      for (int tile = lane / 8; tile < tiles_from(first); tile += 4)
        copy_async(base + stage * stage_bytes + x_offset + tile * kRowBytes + lane % 8 * 16, from + tile * kTileColumns,
                   true);
      return;
    }
    const int64_t apart = int64_t(sources.y - sources.x) * p.k;
#pragma unroll 1
    for (int left = tiles_from(first); left; --left, to += p.x_bytes, from += kTileColumns) {
      if (lane / 8 < count) copy_async(to, from, true);
      if (lane / 8 + 4 < count) copy_async(to + 4 * kRowBytes, from + apart, true);
    }
  };

  int next = part * p.chunk;
#pragma unroll 1
  for (int stage = 0, first = next; stage < p.stages - 1 && first < tiles; ++stage, first += step)
    copy_weights(stage, first);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < p.stages - 1; ++stage, next += step) {
    if (next < tiles) copy_x(stage, next);
    copy_async_commit();
  }

  const int x_row = min(lane / 4, count - 1), own_x = swizzled<1>(x_row, lane % 4);
  const int other_half = swizzled<1>(x_row, 4 + lane % 4) - own_x;
#pragma unroll 1
  for (int first = part * p.chunk, stage = 0, spare = p.stages - 1; first < tiles; first += step, next += step) {
    wait_for_copies(p.stages - 2);
    __syncwarp();  // every lane's copies have landed, and none still reads the spare stage
    if (next < tiles) copy_weights(spare, next), copy_x(spare, next);
    copy_async_commit();
    const char* from = ring + stage * stage_bytes;
    Reader::unpacking(p, [&](auto unpack) {
      const char* x = from + x_offset + own_x;
#pragma unroll 1
      for (int tile = 0; tile < tiles_from(first); ++tile, x += p.x_bytes) {
        const Vector<T> halves[] = {Vector<T>::load(reinterpret_cast<const T*>(x)),
                                    Vector<T>::load(reinterpret_cast<const T*>(x + other_half))};
        Runs<T> runs;
        unpack(from, tile, runs);
        multiply<Reader>(sums, runs, halves);
      }
    });
    spare = stage, stage = stage + 1 == p.stages ? 0 : stage + 1;
  }
  __syncwarp();
}

// Brings this block's share of the start of an expert's second projection into L2, which keeps memory busy from the
// first kernel to the second.
DEVICE void prefetch_ahead(const Lookahead& ahead, int expert) {
  const int lines = ceil_div(ahead.bytes, 128);
  const char* first = static_cast<const char*>(ahead.first) + int64_t(expert) * ahead.pieces * ahead.pitch;
#pragma unroll 1
  for (int line = blockIdx.x * blockDim.x + threadIdx.x; line < ahead.pieces * lines; line += gridDim.x * blockDim.x)
    prefetch_to_l2(first + int64_t(line / lines) * ahead.pitch + line % lines * 128);
}

template <class T, class Reader>
__global__ void __launch_bounds__(32 * kGatheredMaxWarps, 2) experts_gathered(const __grid_constant__ ExpertParams p) {
  extern __shared__ __align__(128) char shared[];
  begin_overlap(p.overlap);
  const int warp = warp_index(), lane = lane_index(), band = warp / p.split, part = warp - band * p.split;
  const int ring_bytes = p.stages * p.chunk * (p.weight_bytes + p.x_bytes);
  const bool lone = !p.tiles, mixes = lone && !p.gated;
  const int outputs = mixes ? 1 : p.bands >> p.gated;  // the block's bands of the result
  const int column = kBandRows * (blockIdx.x * outputs + (mixes ? 0 : band >> p.gated));
  if (p.gated) wait_for_previous_kernel();

  ExpertTile tile;
  int2 sources{};
  float share = 1;
  if (lone) {
    const int slot = mixes ? band : blockIdx.y;
    const Choice choice = choose(p.choice, 0, mixes ? p.choice.active : slot + 1, mixes);
    tile = {__shfl_sync(kAllLanes, choice.expert, slot), slot, 1};
    if (mixes) share = __shfl_sync(kAllLanes, choice.share, slot), sources.x = slot;
  } else {
    tile = ExpertTile::at(p, blockIdx.y);
    if (!tile.count) return wait_for_previous_kernel();
    sources = {tile.source(p, min(lane / 8, tile.count - 1)), tile.source(p, min(lane / 8 + 4, tile.count - 1))};
  }

  const bool adds = mixes && threadIdx.x < kBandRows;
  const float rest = adds ? addend(p.addends, p.choice, 0, column + threadIdx.x) : 0;
  float sums[4] = {};
  char* ring = shared + warp * ring_bytes;
  if (column < p.n) {
    const int row = first_row(p, tile.expert, band & p.gated) + column;
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = part ? 0 : bias_at<T>(p, row + lane / 4 * 2 + i / 2);
    stream_band<T, Reader>(p, row, part, tile.count, sources, ring, sums);
  }
  if (p.ahead.pieces) prefetch_ahead(p.ahead, tile.expert);
  wait_for_previous_kernel();
  // The ring now holds the warp's sums, as [place][row of the band].
#pragma unroll
  for (int i = 0; i < 2; ++i)
    reinterpret_cast<float2*>(ring)[(lane % 4 * 2 + i) * 8 + lane / 4] = {share * sums[i], share * sums[2 + i]};
  __syncthreads();

  const auto total = [&](int first_band, int bands, int at) {
    float sum = 0;
#pragma unroll 4
    for (int w = first_band * p.split; w < (first_band + bands) * p.split; ++w)
      sum += reinterpret_cast<const float*>(shared + w * ring_bytes)[at];
    return sum;
  };
  if (mixes) {
    if (adds) static_cast<float*>(p.out)[column + threadIdx.x] = total(0, p.bands, threadIdx.x) + rest;
    return;
  }
#pragma unroll 1
  for (int index = threadIdx.x / kBandRows; index < tile.count * outputs; index += blockDim.x / kBandRows) {
    const int place = index / outputs, output = index - place * outputs, within = threadIdx.x % kBandRows;
    const int own = kBandRows * (blockIdx.x * outputs + output) + within, at = place * kBandRows + within;
    const int64_t to = int64_t(tile.first + place) * p.n + own;
    if (own >= p.n) continue;
    float value[] = {total(output << p.gated, 1, at)};
    if (p.gated) {
      apply_gate<T>(p, value, {total(2 * output + 1, 1, at)});
      static_cast<T*>(p.out)[to] = T(value[0]);
    } else {
      static_cast<float*>(p.out)[to] = value[0];
    }
  }
}

template <class T, class Reader>
void launch(const ExpertParams& p, Queue& queue) {
  const bool mixes = !p.tiles && !p.gated;
  const int across = ceil_div(p.n / kBandRows, mixes ? 1 : p.bands >> p.gated), warps = p.bands * p.split;
  const int down = p.tiles ? p.tile_count : mixes ? 1 : p.choice.active;
  queue.launch(experts_gathered<T, Reader>,
               {across, 32 * warps, warps * p.stages * p.chunk * (p.weight_bytes + p.x_bytes), 1, down}, p);
}

const bool registered = for_each_reader([](std::string format, auto* reader, auto value) {
  using T = decltype(value);
  add_launcher<T>("experts_gathered_" + format, launch<T, std::remove_pointer_t<decltype(reader)>>);
});

}  // namespace
}  // namespace warpnet
