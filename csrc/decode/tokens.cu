// The two ends of a decoder's step: Recall and Sample of warpnet/core/ops/sample.py.
//
// sample_scan reads the logits once, on many SMs, and notes the peak of each group of 128. sample_pick then takes a row
// with one block. Greedy decoding needs only the peaks; the other rules use them to skip the groups that cannot
// matter, so nothing is sorted. Counts are integers and sums have a fixed order, so a seed repeats.
#include <cfloat>

#include "common/paging.cuh"
#include "decode/overlap.cuh"
#include "interface/tokens.h"

namespace warpnet {
namespace {

constexpr int kGroup = kSampleGroup;
constexpr int kThreads = 256, kWarpGroups = 4, kBlockLogits = kThreads / 32 * kWarpGroups * kGroup;
constexpr int kPickWarps = 32, kPickThreads = 32 * kPickWarps;

// Reads every table after the wait, so it may follow the launch that writes them.
__global__ void __launch_bounds__(kThreads) recall(const TokenParams p) {
  wait_for_previous_kernel();
  const int row = blockIdx.x * kThreads + threadIdx.x;
  if (row >= p.rows) return;
  int id = p.ids[row];
  const Place place(p.paging, p.sequences, row);
  if (place.page >= 0) {
    if (id < 0) id = p.latest[History(p.paging, place.sequence).slot()];
    p.tokens[int64_t(place.page) * kPageTokens + place.within] = id;
  }
  p.out[row] = place.page >= 0 ? id : 0;
}

// A float's rank: unsigned, and in the same order. No float has the lowest, and a row that is not finite the highest.
constexpr uint32_t kNoRank = 0, kSpoilt = 0xffffffff;

DEVICE uint32_t rank_of(float x) {
  const uint32_t bits = __float_as_uint(x == 0 ? 0 : x);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE float value_of(uint32_t rank) { return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }

// The highest rank so far, and the lowest token that has it.
struct alignas(8) Peak {
  uint32_t rank, token;

  static DEVICE Peak none() { return {kNoRank, 0xffffffff}; }

  DEVICE void add(Peak other) {
    if (other.rank > rank || (other.rank == rank && other.token < token)) *this = other;
  }

  DEVICE Peak of_warp() const {
    const uint32_t highest = __reduce_max_sync(kAllLanes, rank);
    return {highest, __reduce_min_sync(kAllLanes, rank == highest ? token : 0xffffffff)};
  }
};

DEVICE bool is_sampled(const History& history) { return history.length() > 0 && history.slot() >= 0; }

__global__ void __launch_bounds__(kThreads) sample_scan(const TokenParams p) {
  __shared__ uint32_t seen[kBlockLogits / 32];  // a bit for each of the block's tokens
  begin_overlap(p.overlap);
  const int parts = ceil_div(p.vocab, kBlockLogits), row = blockIdx.x / parts,
            start = blockIdx.x % parts * kBlockLogits;
  const int lane = lane_index(), within = warp_index() * kWarpGroups * kGroup, first = start + within + lane;
  const History history(p.paging, row);
  const bool sampled = is_sampled(history), greedy = history.real(History::kTemperature) == 0;
  const float penalty = history.real(History::kPenalty);
  wait_for_previous_kernel();
  if (!sampled) return;

  constexpr int kEach = kWarpGroups * kGroup / 32;
  const int64_t offset = int64_t(row) * p.vocab + first;
  float logits[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) logits[i] = first + 32 * i < p.vocab ? __ldcg(p.logits + offset + 32 * i) : 0;
  uint32_t spoilt = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) spoilt |= isfinite(logits[i]) ? 0 : kSpoilt;
  if (penalty != 1) {
    if (threadIdx.x < kBlockLogits / 32) seen[threadIdx.x] = 0;
    __syncthreads();
    const int* pages = p.paging.pages + history.first_page();
    const unsigned length = history.length();
#pragma unroll 4
    for (unsigned place = threadIdx.x; place < length; place += kThreads) {
      const unsigned token =
          __ldcg(p.tokens + int64_t(pages[place / kPageTokens]) * kPageTokens + place % kPageTokens) - start;
      if (token < kBlockLogits) atomicOr(seen + token / 32, 1u << token % 32);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (!(seen[within / 32 + i] >> lane & 1)) continue;
      logits[i] = logits[i] > 0 ? fminf(logits[i] / penalty, FLT_MAX) : fmaxf(logits[i] * penalty, -FLT_MAX);
    }
  }
  const int groups = ceil_div(p.vocab, kGroup);
#pragma unroll
  for (int g = 0; g < kWarpGroups; ++g) {
    Peak peak = Peak::none();
#pragma unroll
    for (int i = g * kGroup / 32; i < (g + 1) * kGroup / 32; ++i) {
      if (first + 32 * i >= p.vocab) continue;
      peak.add({rank_of(logits[i]) | spoilt, uint32_t(first + 32 * i)});
      if (!greedy) p.penalised[offset + 32 * i] = logits[i];
    }
    peak = peak.of_warp();
    const int group = (start + within) / kGroup + g;
    if (lane == 0 && group < groups) static_cast<Peak*>(p.peaks)[int64_t(row) * groups + group] = peak;
  }
}

// The finaliser of splitmix64.
DEVICE uint64_t mix(uint64_t z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

// One row, for a whole block: every thread calls each method, and gets the same answer.
class Picker {
 public:
  DEVICE Picker(const TokenParams& p, int row)
      : vocab_(p.vocab),
        groups_(ceil_div(p.vocab, kGroup)),
        logits_(p.penalised + int64_t(row) * p.vocab),
        peaks_(static_cast<const uint2*>(p.peaks) + int64_t(row) * groups_) {}

  DEVICE Peak highest() const {
    Peak peak = Peak::none();
    for (int group = threadIdx.x; group < groups_; group += kPickThreads) peak.add(peak_of(group));
    return of_block(peak);
  }

  // The winner of the Gumbel race among the tokens that top-k and min-p keep is also the winner among those that top-p
  // keeps, if it is one of them. If not, neither is any token as low, and the race is run again above it.
  DEVICE int draw(const History& history, Peak top) const {
    const float temperature = history.real(History::kTemperature), top_p = history.real(History::kTopP);
    const float min_p = history.real(History::kMinP), highest = value_of(top.rank);
    const uint64_t seed =
        mix(uint64_t(history.row[History::kSeedHigh]) << 32 | uint32_t(history.row[History::kSeedLow]));
    const uint64_t step = uint64_t(history.length()) << 32;
    const uint32_t kept = top_k_floor(history.row[History::kTopK]);
    // The noise spans less than 20, so no lower token can win; and below -32, a million weigh under float32's last bit.
    uint32_t floor = max(kept, rank_of(highest - 20 * temperature));
    const uint32_t weighty = max(kept, rank_of(highest - 32 * temperature));
    while (true) {
      Peak best = Peak::none();
      each_from(floor, [&](float x, uint32_t token) {
        const float z = (x - highest) / temperature;
        const float u = (float(uint32_t(mix(seed + (step | token) * 0x9e3779b97f4a7c15) >> 41)) + 0.5f) * 0x1p-23f;
        if (expf(z) >= min_p) best.add({rank_of(z - logf(-logf(u))), token});
      });
      best = of_block(best);
      if (best.rank == kNoRank) return top.token;  // only settings that are out of range keep nothing
      const float winner = __ldcg(logits_ + best.token);
      if (top_p >= 1 || winner >= highest) return best.token;
      float2 mass = {};  // of the larger tokens, and of all
      each_from(weighty, [&](float x, uint32_t) {
        const float weight = expf((x - highest) / temperature);
        mass = {mass.x + (x > winner ? weight : 0), mass.y + weight};
      });
      mass = of_block(mass);
      if (mass.x < top_p * mass.y) return best.token;
      floor = rank_of(winner) + 1;
    }
  }

 private:
  DEVICE Peak peak_of(int group) const {
    const uint2 bits = __ldcg(peaks_ + group);
    return {bits.x, bits.y};
  }

  static DEVICE Peak of_block(Peak peak) {
    __shared__ Peak parts[kPickWarps];
    peak = peak.of_warp();
    if (lane_index() == 0) parts[threadIdx.x / 32] = peak;
    __syncthreads();
    peak = parts[lane_index()].of_warp();
    __syncthreads();  // the next call reuses the parts
    return peak;
  }

  static DEVICE float2 of_block(float2 sums) {
    __shared__ float2 parts[kPickWarps];
    const auto of_warp = [](float2 v) {
      for (int d = 16; d; d /= 2)
        v = {v.x + __shfl_xor_sync(kAllLanes, v.x, d), v.y + __shfl_xor_sync(kAllLanes, v.y, d)};
      return v;
    };
    sums = of_warp(sums);
    if (lane_index() == 0) parts[threadIdx.x / 32] = sums;
    __syncthreads();
    sums = of_warp(parts[lane_index()]);
    __syncthreads();
    return sums;
  }

  // Calls `use` in some thread with each logit of at least this rank, and its token.
  template <class Use>
  DEVICE void each_from(uint32_t floor, Use use) const {
    const int lane = lane_index();
    for (int start = threadIdx.x / 32; start < groups_; start += kPickThreads) {
      const int own = start + lane * kPickWarps;
      for (unsigned left = __ballot_sync(kAllLanes, own < groups_ && peak_of(own).rank >= floor); left;
           left &= left - 1) {
        const int first = (start + (__ffs(left) - 1) * kPickWarps) * kGroup + lane;
        float x[kGroup / 32];
#pragma unroll
        for (int i = 0; i < kGroup / 32; ++i) x[i] = first + 32 * i < vocab_ ? __ldcg(logits_ + first + 32 * i) : 0;
#pragma unroll
        for (int i = 0; i < kGroup / 32; ++i) {
          if (first + 32 * i < vocab_ && rank_of(x[i]) >= floor) use(x[i], first + 32 * i);
        }
      }
    }
  }

  // The rank of the k-th largest logit, which is at least that of the k-th largest peak.
  DEVICE uint32_t top_k_floor(int k) const {
    if (k <= 0 || k >= vocab_) return kNoRank;
    uint32_t floor = kNoRank;
    if (k <= groups_) {
      floor = select(k, [&](auto count) {
        for (int group = threadIdx.x; group < groups_; group += kPickThreads) count(peak_of(group).rank);
      });
    }
    return select(k, [&](auto count) { each_from(floor, [&](float x, uint32_t) { count(rank_of(x)); }); });
  }

  // The k-th largest of the ranks that `each` offers, of which there are at least k; found a byte at a time.
  template <class Each>
  static DEVICE uint32_t select(int k, Each each) {
    __shared__ int counts[256];  // of each value of the byte, from the highest down
    const int lane = lane_index();
    uint32_t found = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
      if (threadIdx.x < 256) counts[threadIdx.x] = 0;
      __syncthreads();
      each([&](uint32_t rank) {
        if ((rank ^ found) >> shift < 256) atomicAdd(counts + 255 - (rank >> shift) % 256, 1);
      });
      __syncthreads();
      int own[8], through = 0;  // the counts up to and including each of this lane's eight
#pragma unroll
      for (int i = 0; i < 8; ++i) own[i] = through += counts[8 * lane + i];
      const int total = through;
      for (int d = 1; d < 32; d *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, through, d);
        if (lane >= d) through += earlier;
      }
      int passed = 0, larger = 0;  // the values that lie wholly above the k-th, and the ranks in them
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (const int count = through - total + own[i]; count < k) ++passed, larger = count;
      }
      found |= uint32_t(255 - __reduce_add_sync(kAllLanes, passed)) << shift;
      k -= __reduce_max_sync(kAllLanes, larger);
      __syncthreads();
    }
    return found;
  }

  const int vocab_, groups_;
  const float* const logits_;
  const uint2* const peaks_;
};

__global__ void __launch_bounds__(kPickThreads, 1) sample_pick(const TokenParams p) {
  begin_overlap(p.overlap);
  const History history(p.paging, blockIdx.x);
  const bool sampled = is_sampled(history), greedy = history.real(History::kTemperature) == 0;
  const int slot = history.slot();
  wait_for_previous_kernel();
  int token = 0;
  if (sampled) {
    const Picker picker(p, blockIdx.x);
    const Peak top = picker.highest();
    token = top.rank == kSpoilt ? -1 : greedy ? int(top.token) : picker.draw(history, top);
  }
  if (threadIdx.x != 0) return;
  p.out[blockIdx.x] = token;
  if (sampled) p.latest[slot] = max(token, 0);
}

const bool registered = [] {
  add_launcher(
      "recall", +[](const TokenParams& p, Queue& queue) {
        queue.launch(recall, {ceil_div(p.rows, kThreads), kThreads, kNominalSharedBytes}, p);
      });
  add_launcher(
      "sample_scan", +[](const TokenParams& p, Queue& queue) {
        queue.launch(sample_scan, {int64_t(p.rows) * ceil_div(p.vocab, kBlockLogits), kThreads, kNominalSharedBytes},
                     p);
      });
  add_launcher(
      "sample_pick", +[](const TokenParams& p, Queue& queue) {
        queue.launch(sample_pick, {p.rows, kPickThreads, kNominalSharedBytes}, p);
      });
  return true;
}();

}  // namespace
}  // namespace warpnet
