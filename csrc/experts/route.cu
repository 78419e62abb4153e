// The steps around the experts' projections: the router's logits for a few rows, the choice of experts, the sorting of
// slots by expert, and the sum of each row's results. Latency bounds all but the last, which memory bandwidth does.
#include "decode/pre_norm.cuh"
#include "experts/choice.cuh"

namespace warpnet {
namespace {

// A block takes one row and eight logits. Each warp fetches its weights while the previous kernel still runs.
template <class T>
__global__ void __launch_bounds__(kNormThreads) router(const __grid_constant__ RouterParams params) {
  extern __shared__ __align__(128) char shared[];
  __shared__ float2 moments[kNormWarps];
  const ProjectParams& p = params.projection;
  begin_overlap(p.overlap);
  const int row = blockIdx.y, column = blockIdx.x * kNormWarps + warp_index();
  T *const x = reinterpret_cast<T*>(shared), *const weights = x + (1 + warp_index()) * p.k;
  const T* from = static_cast<const T*>(p.weight) + int64_t(min(column, p.n - 1)) * p.k;
  for (int at = 8 * lane_index(); at < p.k; at += 8 * 32) copy_async(shared_address(weights + at), from + at, true);
  copy_async_commit();
  const float bias = p.bias && column < p.n ? float(static_cast<const T*>(p.bias)[column]) : 0;
  const PreNorm<T, kRouterMaxWidth / 4 / kNormThreads> norm(p);
  copy_async_wait<0>();

  after_previous_kernel(p.overlap, [&](bool live) {
    norm(static_cast<const float*>(p.x) + row * p.k, x, live, moments);
    sync_norm_warps();
    float sums[2] = {};
#pragma unroll 4
    for (int at = 8 * lane_index(); at < (live ? p.k : 1); at += 8 * 32) {
      const auto a = Vector<T>::load(x + at), b = Vector<T>::load(weights + at);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i % 2] += a[i] * b[i];
    }
    const float logit = warp_total(sums[0] + sums[1]) + bias;
    if (live && column < p.n && lane_index() == 0) static_cast<float*>(p.out)[row * p.n + column] = logit;
    if (live && blockIdx.x == 0) {
      for (int at = 8 * threadIdx.x; at < p.k; at += 8 * kNormThreads)
        Vector<T>::load(x + at).store(static_cast<T*>(params.normed) + row * p.k + at);
    }
    if (!live) sync_norm_warps();  // the real pass overwrites x
  });
}

DEVICE bool is_live(const RouteParams& p, int row) {
  if (p.table) return row < __ldcg(p.table + kStarts + __ldcg(p.table + kLiveCount));
  return !p.lengths || __ldcg(p.lengths + row / p.rows_each) > 0;
}

// The sum of `own` over this thread and those before it. `totals` is shared memory with a place for each warp.
DEVICE int2 running_sum(int2 own, int2* totals) {
  const auto scan = [](int2& value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int2 before{__shfl_up_sync(kAllLanes, value.x, distance), __shfl_up_sync(kAllLanes, value.y, distance)};
      if (lane_index() >= distance) value.x += before.x, value.y += before.y;
    }
  };
  const int warp = warp_index();
  scan(own);
  if (lane_index() == 31) totals[warp] = own;
  __syncthreads();
  const int2 earlier = lane_index() < warp ? totals[lane_index()] : int2{};
  return {own.x + __reduce_add_sync(kAllLanes, earlier.x), own.y + __reduce_add_sync(kAllLanes, earlier.y)};
}

// A counting sort. The order of an expert's slots may vary, but no sum depends on a slot's place.
DEVICE void sort(const RouteParams& p) {
  static_assert(kMaxExperts <= 32 * kRouteWarps, "a thread takes each expert");
  __shared__ int counts[kMaxExperts], live_tiles;
  __shared__ int2 totals[kRouteWarps];
  const int slots = p.rows * p.choice.active, expert = threadIdx.x;
  if (expert < kMaxExperts) counts[expert] = 0;
  __syncthreads();
#pragma unroll 4
  for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
    if (const int id = __ldcg(p.ids + slot); id >= 0) atomicAdd(counts + id, 1);
  }
  __syncthreads();
  const int count = expert < kMaxExperts ? counts[expert] : 0, tiles = ceil_div(count, p.tile_rows);
  const int2 ends = running_sum({count, tiles}, totals);
  int4* table = reinterpret_cast<int4*>(p.tiles);
  if (tiles) {  // of about equal heights, in the steps in which the kernels take them
    const int step = min(p.tile_rows, 32), steps = ceil_div(count, step), each = steps / tiles, taller = steps % tiles;
    for (int tile = 0, first = ends.x - count; tile < tiles; ++tile) {
      const int height = min((each + (tile < taller)) * step, ends.x - first);
      table[ends.y - tiles + tile] = {expert, first, height, 0};
      first += height;
    }
  }
  if (expert < kMaxExperts) counts[expert] = ends.x - count;
  if (expert == kMaxExperts - 1) live_tiles = ends.y;
  __syncthreads();
  for (int tile = live_tiles + threadIdx.x; tile < p.tile_count; tile += blockDim.x) table[tile] = {};
#pragma unroll 4
  for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
    const int id = __ldcg(p.ids + slot), place = id < 0 ? -1 : atomicAdd(counts + id, 1);
    p.places[slot] = place;
    if (id >= 0) p.sources[place] = slot / p.choice.active;
  }
}

// A warp chooses for one row at a time.
__global__ void __launch_bounds__(32 * kRouteWarps) route(const __grid_constant__ RouteParams p) {
  wait_for_previous_kernel();
  const int active = p.choice.active;
#pragma unroll 1
  for (int row = blockIdx.x * kRouteWarps + warp_index(); p.chooses && row < p.rows; row += gridDim.x * kRouteWarps) {
    const bool live = is_live(p, row);
    const Choice choice = choose(p.choice, row, active);
    if (lane_index() < active) {
      p.ids[row * active + lane_index()] = live ? choice.expert : -1;
      p.shares[row * active + lane_index()] = choice.share;
    }
  }
  if (p.sorts) sort(p);
}

constexpr int kMixThreads = 128;

// A thread takes four columns of a row.
__global__ void __launch_bounds__(kMixThreads) mix(const __grid_constant__ MixParams p) {
  begin_overlap(p.overlap);
  const int row = blockIdx.x, first = 4 * (blockIdx.y * kMixThreads + threadIdx.x), active = p.choice.active;
  const int own = row * active + min(lane_index(), active - 1), own_place = __ldcg(p.places + own);
  const float own_share = __ldcg(p.shares + own);
  wait_for_previous_kernel();
  float sums[4] = {}, addends[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (first + i < p.width) addends[i] = addend(p.addends, p.choice, row, int64_t(row) * p.width + first + i);
  }
#pragma unroll 1
  for (int start = 0; start < active; start += 8) {
    Vector<float> parts[8] = {};
#pragma unroll
    for (int s = 0; s < 8; ++s) {
      const int place = __shfl_sync(kAllLanes, own_place, start + s);
      if (start + s < active && place >= 0)
        parts[s] = Vector<float>::load(p.results + int64_t(place) * p.width, first, p.width);
    }
#pragma unroll
    for (int s = 0; s < 8; ++s) {
      const float share = __shfl_sync(kAllLanes, own_share, start + s);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += share * parts[s][i];
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += addends[i];
  Vector<float>::from(sums).store(p.out + int64_t(row) * p.width, first, p.width);
}

const bool registered = [] {
  add_launcher(
      "experts_route", +[](const RouteParams& p, Queue& queue) {
        queue.launch(route, {p.sorts ? 1 : ceil_div(p.rows, kRouteWarps), 32 * kRouteWarps, kNominalSharedBytes}, p);
      });
  add_launcher(
      "experts_mix", +[](const MixParams& p, Queue& queue) {
        queue.launch(mix, {p.rows, kMixThreads, kNominalSharedBytes, 1, ceil_div(p.width, 4 * kMixThreads)}, p);
      });
  return for_each_type<half, bfloat16>([](auto value) {
    using T = decltype(value);
    add_launcher<T>(
        "experts_router", +[](const RouterParams& params, Queue& queue) {
          const ProjectParams& p = params.projection;
          queue.launch(router<T>, {ceil_div(p.n, kNormWarps), kNormThreads, (1 + kNormWarps) * 2 * p.k, 1, p.m},
                       params);
        });
  });
}();

}  // namespace
}  // namespace warpnet
