// Sample of warpnet/core/ops/sample.py.
//
// sample_scan reads and adjusts the logits once, on many SMs, and notes the maximum (peak) of each group of 128.
// sample_pick then takes a row with one block. Greedy decoding needs only the peaks; the other rules use them to skip
// the groups that cannot matter, so nothing is sorted. Counts are integers and sums have a fixed order, so a seed
// repeats.
#include <cfloat>

#include "decode/overlap.cuh"
#include "tokens/logits.cuh"

namespace warpnet {
namespace {

constexpr int kGroup = kSampleGroup;
constexpr int kThreads = 256, kWarpGroups = 4, kBlockLogits = kThreads / 32 * kWarpGroups * kGroup;
constexpr int kEach = kBlockLogits / kThreads;  // a thread's logits, which lie 32 apart

// BIAS of warpnet/core/sampling.py.
struct Bias {
  int token;
  float value;
  int until;
};
static_assert(sizeof(Bias) == 4 * kBiasColumns);

// One block's share of a row: the tokens from `start`, of which this thread has those from `start + own`.
// `words` is shared memory with a word for each of them, which only a launch with biases has.
struct Adjuster {
  const SampleParams& p;
  const LogitRow& row;
  const unsigned start, own;
  int* const words;

  DEVICE void add_biases(float (&logits)[kEach]) const {
    const int first = p.bias_starts[row.sequence], stop = p.bias_starts[row.sequence + 1];
    if (first == stop) return;
    clear(words, kBlockLogits);
    for (int index = first + threadIdx.x; index < stop; index += kThreads) {
      const Bias bias = static_cast<const Bias*>(p.biases)[index];
      if (bias.token - start < kBlockLogits && row.length < bias.until) {
        words[bias.token - start] = __float_as_int(bias.value);
      }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      logits[i] = fminf(fmaxf(logits[i] + __int_as_float(words[own + 32 * i]), -FLT_MAX), FLT_MAX);
    }
  }

  DEVICE void penalise_repeats(float (&logits)[kEach], float penalty) const {
    __shared__ int seen[kBlockLogits / 32];  // a bit for each token
    clear(seen, kBlockLogits / 32);
    each_token_from(0, [&](unsigned token) { atomicOr(seen + token / 32, 1u << token % 32); });
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (!(seen[own / 32 + i] >> own % 32 & 1)) continue;
      logits[i] = logits[i] > 0 ? fminf(logits[i] / penalty, FLT_MAX) : fmaxf(logits[i] * penalty, -FLT_MAX);
    }
  }

  DEVICE void penalise_counts(float (&logits)[kEach], const Parameters& settings) const {
    clear(words, kBlockLogits);
    each_token_from(settings.reply_start, [&](unsigned token) { atomicAdd(words + token, 1); });
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int count = words[own + 32 * i];
      if (count) logits[i] -= settings.presence_penalty + __fmul_rn(settings.frequency_penalty, count);
    }
  }

  // Each warp fetches all its words of the mask with one load.
  DEVICE void apply_mask(float (&logits)[kEach]) const {
    const int row_words = ceil_div(p.source.vocab, 32), word = (start + own) / 32 + lane_index();
    const int* mask = p.masks + int64_t(row.sequence) * row_words;
    const int bits = lane_index() < kEach && word < row_words ? __ldcg(mask + word) : 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (!(__shfl_sync(kAllLanes, bits, i) >> lane_index() & 1)) logits[i] = -INFINITY;
    }
  }

  static DEVICE void clear(int* shared, int count) {
    __syncthreads();  // every thread has read what was there
    for (int index = threadIdx.x; index < count; index += kThreads) shared[index] = 0;
    __syncthreads();
  }

  // Calls `use` with each token of the history that is in the block's share, counted from `start`.
  template <class Use>
  DEVICE void each_token_from(unsigned first_place, Use use) const {
    const int* pages = pages_of(p.source.paging, row.sequence);
#pragma unroll 4
    for (unsigned place = first_place + threadIdx.x; place < row.length; place += kThreads) {
      const unsigned token = __ldcg(p.tokens + history_index(pages, place)) - start;
      if (token < kBlockLogits) use(token);
    }
    __syncthreads();
  }
};

__global__ void __launch_bounds__(kThreads, 4) sample_scan(const __grid_constant__ SampleParams p) {
  extern __shared__ int words[];
  begin_overlap(p.overlap);
  const int vocab = p.source.vocab, parts = ceil_div(vocab, kBlockLogits), index = blockIdx.x / parts;
  const int start = blockIdx.x % parts * kBlockLogits, within = warp_index() * kWarpGroups * kGroup;
  const int lane = lane_index(), first = start + within + lane;
  const LogitRow row(p.source, index);
  const Parameters settings = row.parameters(p.source);
  wait_for_previous_kernel();
  if (row.target == kSkip) return;

  const int64_t offset = int64_t(index) * vocab + first;
  float logits[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) logits[i] = first + 32 * i < vocab ? __ldcg(p.source.logits + offset + 32 * i) : 0;
  uint32_t not_finite = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) not_finite |= isfinite(logits[i]) ? 0 : kNotFinite;
  const bool draws = row.target == kDraw;
  if (draws) {
    const Adjuster adjuster{p, row, unsigned(start), unsigned(within + lane), words};
    if (p.biases) adjuster.add_biases(logits);
    if (settings.penalty != 1) adjuster.penalise_repeats(logits, settings.penalty);
    if (p.biases && (settings.presence_penalty || settings.frequency_penalty))
      adjuster.penalise_counts(logits, settings);
    if (p.masks && settings.masked) adjuster.apply_mask(logits);
  }
  const int groups = ceil_div(vocab, kGroup);
#pragma unroll
  for (int g = 0; g < kWarpGroups; ++g) {
    Peak peak = Peak::none();
#pragma unroll
    for (int i = g * kGroup / 32; i < (g + 1) * kGroup / 32; ++i) {
      if (first + 32 * i >= vocab) continue;
      peak.add({rank_of(logits[i]) | not_finite, uint32_t(first + 32 * i)});
      if (draws && settings.temperature != 0) p.adjusted[offset + 32 * i] = logits[i];
    }
    peak = peak.of_warp();
    const int group = (start + within) / kGroup + g;
    if (lane == 0 && group < groups) static_cast<Peak*>(p.peaks)[int64_t(index) * groups + group] = peak;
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
  DEVICE Picker(const SampleParams& p, int row)
      : vocab_(p.source.vocab),
        groups_(ceil_div(vocab_, kGroup)),
        logits_(p.adjusted + int64_t(row) * vocab_),
        peaks_(static_cast<const uint2*>(p.peaks) + int64_t(row) * groups_) {}

  DEVICE Peak highest() const {
    Peak peak = Peak::none();
    for (int group = threadIdx.x; group < groups_; group += kRowThreads) peak.add(peak_of(group));
    return peak.of_block();
  }

  // Gumbel-max sampling among the tokens that top-k and min-p keep. If top-p keeps the winner too, it is the answer. If
  // not, top-p keeps no token with a logit as low, so the draw is repeated, with the same noise, among the higher ones.
  DEVICE int draw(const Parameters& settings, int length, Peak top) const {
    const float temperature = settings.temperature, top_p = settings.top_p, min_p = settings.min_p;
    const float highest = value_of(top.rank);
    const uint64_t seed = mix(settings.seed), step = uint64_t(length) << 32;
    const uint32_t kept = top_k_floor(settings.top_k);
    // The Gumbel noise spans less than 20, so a token further below the highest cannot win. Tokens more than 32 below
    // are left out of top-p's sums: a million of them add up to less than float32's last bit.
    uint32_t floor = max(kept, rank_of(highest - 20 * temperature));
    const uint32_t weighty = max(kept, rank_of(highest - 32 * temperature));
    while (true) {
      Peak best = Peak::none();
      each_from(floor, [&](float x, uint32_t token) {
        const float z = (x - highest) / temperature;
        const float u = (float(uint32_t(mix(seed + (step | token) * 0x9e3779b97f4a7c15) >> 41)) + 0.5f) * 0x1p-23f;
        if (expf(z) >= min_p) best.add({rank_of(z - logf(-logf(u))), token});
      });
      best = best.of_block();
      if (best.rank == kNoRank) return top.token;  // only settings that are out of range keep nothing
      const float winner = __ldcg(logits_ + best.token);
      if (top_p >= 1 || winner >= highest) return best.token;
      float2 mass = {};  // of the larger tokens, and of all
      each_from(weighty, [&](float x, uint32_t) {
        const float weight = expf((x - highest) / temperature);
        mass = {mass.x + (x > winner ? weight : 0), mass.y + weight};
      });
      mass = block_sums(mass);
      if (mass.x < top_p * mass.y) return best.token;
      floor = rank_of(winner) + 1;
    }
  }

 private:
  DEVICE Peak peak_of(int group) const {
    const uint2 bits = __ldcg(peaks_ + group);
    return {bits.x, bits.y};
  }

  // Calls `use` in some thread with each logit of at least this rank, and its token.
  template <class Use>
  DEVICE void each_from(uint32_t floor, Use use) const {
    const int lane = lane_index();
    for (int start = threadIdx.x / 32; start < groups_; start += kRowThreads) {
      const int own = start + lane * kRowWarps;
      for (unsigned left = __ballot_sync(kAllLanes, own < groups_ && peak_of(own).rank >= floor); left;
           left &= left - 1) {
        const int first = (start + (__ffs(left) - 1) * kRowWarps) * kGroup + lane;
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
        for (int group = threadIdx.x; group < groups_; group += kRowThreads) count(peak_of(group).rank);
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

__global__ void __launch_bounds__(kRowThreads, 1) sample_pick(const __grid_constant__ SampleParams p) {
  begin_overlap(p.overlap);
  const LogitRow row(p.source, blockIdx.x);
  const Parameters& settings = row.parameters(p.source);
  const bool draws = row.target == kDraw, greedy = settings.temperature == 0;
  const int64_t next_place = draws ? history_index(pages_of(p.source.paging, row.sequence), row.length) : 0;
  wait_for_previous_kernel();
  int token = 0;
  if (row.target != kSkip) {
    const Picker picker(p, blockIdx.x);
    const Peak top = picker.highest();
    token = top.rank == kNotFinite ? -1
            : !draws               ? row.target
            : greedy               ? int(top.token)
                                   : picker.draw(settings, row.length, top);
  }
  if (threadIdx.x != 0) return;
  p.out[blockIdx.x] = token;
  if (draws) p.tokens[next_place] = max(token, 0);
}

void launch_scan(const SampleParams& p, Queue& queue) {
  const int64_t blocks = int64_t(p.source.rows) * ceil_div(p.source.vocab, kBlockLogits);
  queue.launch(sample_scan, {blocks, kThreads, p.biases ? 4 * kBlockLogits : kNominalSharedBytes}, p);
}

void launch_pick(const SampleParams& p, Queue& queue) {
  queue.launch(sample_pick, {p.source.rows, kRowThreads, kNominalSharedBytes}, p);
}

const bool registered = [] {
  add_launcher("sample_scan", launch_scan);
  add_launcher("sample_pick", launch_pick);
  return true;
}();

}  // namespace
}  // namespace warpnet
