// Feeds a step its tokens, and samples the next ones by the rule of warpnet/backends/numpy/sampling.py.
#pragma once

#include "cpu/activation.h"
#include "cpu/rows.h"

namespace warpnet::cpu {
namespace {

// These are warpnet/core/sampling.py's.
constexpr int32_t kDraw = -1, kSkip = -2;

struct Settings {
  int32_t top_k;
  float temperature, top_p, min_p, penalty, presence_penalty, frequency_penalty;
  int32_t reply_start;
  uint64_t seed;
  int32_t top_logprobs, masked;
};

struct Bias {
  int32_t token;
  float value;
  int32_t until;
};

// Where the history has the token at a place of a sequence.
char* history_at(const History& history, long sequence, long place) {
  const long page = checked_page(history.table, sequence, place, history.pool_pages);
  return history.tokens.bytes + 4 * (page * kPageTokens + place % kPageTokens);
}

// Calls `body(sequence, rows, length)` for each sequence of a step but its padding.
template <class Body>
void for_each_live(const BlockTable& table, long rows, const Body& body) {
  check_sequences(table.sequences, rows);
  for (long sequence = 0; sequence < live_count(table.sequences); ++sequence) {
    const Rows own = rows_of(table.sequences, sequence, rows);
    if (const long length = integer(table.lengths, sequence)) {
      check_within("a sequence's new rows", own.count, length + 1);
      body(sequence, own, length);
    }
  }
}

void feed(const FeedParams& p, Team&) {
  std::memset(p.out.bytes, 0, 4 * p.rows);
  for_each_live(p.history.table, p.rows, [&](long sequence, Rows rows, long length) {
    for (long i = 0; i < rows.count; ++i) {
      char* token = history_at(p.history, sequence, length - rows.count + i);
      const int32_t given = p.ids.bytes ? integer(p.ids, rows.first + i) : -1;
      if (given != -1) write(token, given);
      write(p.out.bytes + 4 * (rows.first + i), read<int32_t>(token));
    }
  });
}

// A row of logits, and the `length` tokens of its sequence up to and including its own.
struct Draw {
  long sequence, length, target;
};

float clipped(float x) { return x < kLowest ? kLowest : x > -kLowest ? -kLowest : x; }

Bias bias_entry(const SampleParams& p, long index) { return read<Bias>(p.biases.bytes + index * sizeof(Bias)); }

Settings settings_of(const SampleParams& p, const Draw& draw) {
  return read<Settings>(p.parameters.bytes + draw.sequence * sizeof(Settings));
}

bool is_penalised(const SampleParams& p, const Settings& settings) { return settings.penalty != 1 || p.biases.bytes; }

void check_draw(const SampleParams& p, const Draw& draw) {
  history_at(p.history, draw.sequence, draw.length);
  for (long place = 0; is_penalised(p, settings_of(p, draw)) && place < draw.length; ++place) {
    check_within("token", read<int32_t>(history_at(p.history, draw.sequence, place)), p.vocab);
  }
  if (!p.biases.bytes) return;
  for (long i = integer(p.bias_starts, draw.sequence); i < integer(p.bias_starts, draw.sequence + 1); ++i) {
    check_within("bias", i, p.bias_capacity);
    check_within("a biased token", bias_entry(p, i).token, p.vocab);
  }
}

// Applies the biases, the penalties and the mask. `marks` has room for a number for each token.
void adjust(const SampleParams& p, const Draw& draw, const Settings& settings, float* logits, float* marks) {
  if (p.biases.bytes) {
    for (long i = integer(p.bias_starts, draw.sequence); i < integer(p.bias_starts, draw.sequence + 1); ++i) {
      const Bias bias = bias_entry(p, i);
      if (draw.length < bias.until) logits[bias.token] = clipped(logits[bias.token] + bias.value);
    }
  }
  if (is_penalised(p, settings)) {
    const auto seen = [&](long place) { return read<int32_t>(history_at(p.history, draw.sequence, place)); };
    for (long place = 0; place < draw.length; ++place) marks[seen(place)] = 0;
    for (long place = most(settings.reply_start, 0); place < draw.length; ++place) ++marks[seen(place)];
    for (long place = 0; place < draw.length; ++place) {
      float &logit = logits[seen(place)], &count = marks[seen(place)];
      if (count < 0) continue;
      logit = clipped(logit > 0 ? logit / settings.penalty : logit * settings.penalty);
      if (p.biases.bytes && count > 0) {
        logit -= settings.presence_penalty + in_register(splat(settings.frequency_penalty * count))[0];
      }
      count = -1;
    }
  }
  for (long first = 0; p.masks.bytes && settings.masked && first < p.vocab; first += kLanes) {
    const Words word = splat_word(p.masks.bytes + 4 * (draw.sequence * ceil_div(p.vocab, 32) + first / 32));
    const Words allowed = word >> (Words)(lane_numbers() + int32_t(first % 32)) & 1;
    write(logits + first, allowed != 0 ? read<Floats>(logits + first) : splat(-kInfinity));
  }
}

long first_largest(const float* values, long room) {
  Floats peaks = splat(-kInfinity);
  Ints firsts{};
  for (long i = 0; i < room; i += kLanes) {
    const Floats x = read<Floats>(values + i);
    firsts = x > peaks ? lane_numbers() + int32_t(i) : firsts;
    peaks = larger(peaks, x);
  }
  long best = firsts[0];
  for (int lane = 1; lane < kLanes; ++lane) {
    if (peaks[lane] > values[best] || (peaks[lane] == values[best] && firsts[lane] < best)) best = firsts[lane];
  }
  return best;
}

// The weight of the scores from `least` up. Without `weights`, their number.
float weight_from(const float* scores, const float* weights, long room, float least) {
  constexpr int kChains = 4;  // sums that do not wait for one another
  Floats totals[kChains] = {};
  for (long i = 0; i < room; i += kChains * kLanes) {
    WARPNET_UNROLL
    for (int c = 0; c < kChains; ++c) {
      const Floats weight = weights ? read<Floats>(weights + i + c * kLanes) : splat(1);
      totals[c] += read<Floats>(scores + i + c * kLanes) >= least ? weight : Floats{};
    }
  }
  return sum((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

// The highest score from which there is the `wanted` weight. Scores are at most 0, so their bits can be bisected.
float threshold(const float* scores, const float* weights, long room, float wanted) {
  uint32_t low = 0x80000000, high = 0xFF800000;
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    weight_from(scores, weights, room, read<float>(&middle)) >= wanted ? high = middle : low = middle + 1;
  }
  return read<float>(&low);
}

// SplitMix64's finaliser.
uint64_t mix_bits(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// The kept token whose score plus Gumbel noise is the largest. `scores` starts as logits.
long choose(const SampleParams& p, const Draw& draw, const Settings& settings, float* scores, float* weights,
            long room) {
  long best = first_largest(scores, room);
  const float peak = scores[best];
  if (settings.temperature == 0 || peak == -kInfinity) return best;
  for (long i = 0; i < room; i += kLanes) write(scores + i, (read<Floats>(scores + i) - peak) / settings.temperature);
  float least = -kInfinity;
  if (0 < settings.top_k && settings.top_k < p.vocab) least = threshold(scores, nullptr, room, settings.top_k);
  if (settings.top_p < 1) {
    for (long i = 0; i < room; i += kLanes) write(weights + i, exponential(read<Floats>(scores + i)));
    least = threshold(scores, weights, room, settings.top_p * weight_from(scores, weights, room, least));
  }
  const uint64_t key = mix_bits(settings.seed);
  float highest = -kInfinity;
  for (long token = 0; token < p.vocab; ++token) {
    if (!(scores[token] >= least)) continue;
    const uint32_t bits = mix_bits(key + (uint64_t(draw.length) << 32 | token) * 0x9E3779B97F4A7C15) >> 41;
    // The noise is under ln 2 for each leading one of its bits, and one more. That rules most tokens out cheaply.
    if (scores[token] + 0.7f * (__builtin_clz(~(bits << 9)) + 1) < highest) continue;
    if (settings.min_p > 0 && __builtin_expf(scores[token]) < settings.min_p) continue;
    const float noisy = scores[token] - __builtin_logf(-__builtin_logf((bits + 0.5f) * 0x1p-23f));
    if (noisy > highest) highest = noisy, best = token;
  }
  return best;
}

long sample_row(const SampleParams& p, const Draw& draw, long index, float* logits, long room) {
  Floats spoilt{};  // stays 0 while the logits are finite
  for (long i = 0; i < p.vocab; i += kLanes) {
    const Floats x = load(p.logits, index * p.vocab + i, p.vocab - i);
    spoilt += x - x;
    write(logits + i, x);
  }
  if (sum(spoilt) != 0) return -1;
  if (draw.target != kDraw) return draw.target;
  for (long i = p.vocab; i < room; ++i) logits[i] = -kInfinity;
  const Settings settings = settings_of(p, draw);
  adjust(p, draw, settings, logits, logits + room);
  return choose(p, draw, settings, logits, logits + room, room);
}

void sample(const SampleParams& p, Team& team) {
  const long room = round_up(p.vocab, 4 * kLanes);
  Draw* draws = (Draw*)team.reserve(p.rows * sizeof(Draw) / sizeof(float), 2 * room);
  for (long index = 0; index < p.rows; ++index) draws[index].target = kSkip;
  // A table of sequences may span more rows than have logits.
  const long step_rows = p.targets.bytes && p.history.table.sequences.table.bytes ? __INT_MAX__ : p.rows;
  for_each_live(p.history.table, step_rows, [&](long sequence, Rows rows, long length) {
    for (long index = 0; index < p.rows; ++index) {
      const long later = rows.first + rows.count - 1 - (p.targets.bytes ? integer(p.output_rows, index) : index);
      if (later < 0 || later >= rows.count) continue;
      draws[index] = {sequence, length - later, p.targets.bytes ? integer(p.targets, index) : kDraw};
      if (draws[index].target == kDraw) check_draw(p, draws[index]);
    }
  });
  for_each(team, p.rows, kRowCost * p.vocab, [&](long index, float* scratch) {
    const Draw& draw = draws[index];
    write(p.out.bytes + 4 * index, int32_t(draw.target == kSkip ? 0 : sample_row(p, draw, index, scratch, room)));
  });
  for (long index = 0; index < p.rows; ++index) {  // only now, since a draft's row must see the drafts before it
    const Draw& draw = draws[index];
    if (draw.target != kDraw) continue;
    write(history_at(p.history, draw.sequence, draw.length), int32_t(most(integer(p.out, index), 0)));
  }
}

}  // namespace
}  // namespace warpnet::cpu
