// A mixture of experts. A *pair* is a token with one of the experts that it chose. Pairs are sorted by expert, so that
// each expert's weights are read once, and a token's results are then added in the order of its choices.
#pragma once

#include "cpu/linear.h"

namespace warpnet::cpu {
namespace {

constexpr long kMostPairFloats = 1 << 23;  // of hidden layers and results, which bounds the tokens taken at a time
constexpr long kEnoughRows = 64;           // for each expert, beyond which more tokens at a time only cost memory

// Chooses a token's experts from its logits, which it overwrites.
void route(const ExpertsParams& p, float* logits, int32_t* chosen, float* shares) {
  const long count = p.experts;
  bool finite = true;
  float peak = kLowest, total = 0;
  for (long expert = 0; expert < count; ++expert) {
    finite &= __builtin_isfinite(logits[expert]);
    if (logits[expert] > peak) peak = logits[expert];
  }
  for (long i = 0; !p.renormalize && i < count; i += kLanes) {
    const Floats powers = exponential(load(floats(logits), i, count - i) - peak);
    total += sum(lane_numbers() < int32_t(count - i) ? powers : Floats{});
  }
  for (long choice = 0; choice < p.active; ++choice) {
    long best = finite ? 0 : choice;
    for (long expert = 1; finite && expert < count; ++expert) {
      if (logits[expert] > logits[best]) best = expert;
    }
    chosen[choice] = best;
    shares[choice] = finite ? exponential(splat(logits[best] - peak))[0] : __builtin_nanf("");
    if (p.renormalize) total += shares[choice];
    logits[best] = -kInfinity;
  }
  for (long choice = 0; choice < p.active; ++choice) {
    shares[choice] /= total;
    if (p.scales.bytes) shares[choice] *= read<float>(p.scales.bytes + 4 * chosen[choice]);
  }
}

// The experts' work on some of the tokens.
class Mixture {
 public:
  Mixture(const ExpertsParams& p, long first, long tokens, Team& team)
      : p_(p), first_(first), tokens_(tokens), pairs_(tokens * p.active), width_(p.up.columns), team_(team) {
    const long span_floats = round_up(p.experts * sizeof(Span) / sizeof(float), kLineWords);
    spans_ = (Span*)team.hold(span_floats + pairs_ * (width_ + p.down.columns + 4) + tokens * (width_ + p.router.rows));
    results_ = (float*)spans_ + span_floats;
    hidden_ = results_ + pairs_ * width_;
    inputs_ = hidden_ + pairs_ * p.down.columns;
    logits_ = inputs_ + tokens * width_;
    shares_ = logits_ + tokens * p.router.rows;
    chosen_ = (int32_t*)(shares_ + pairs_);
    places_ = chosen_ + pairs_;
    sorted_tokens_ = places_ + pairs_;
  }

  void run() {
    choose();
    sort_pairs();
    project();
    for_each(team_, tokens_, kRowCost * p_.active * width_, [&](long token, float*) { combine(token); });
  }

 private:
  void choose() {
    const Data x{p_.x.bytes + 4 * first_ * width_, Type::kFloat32};
    linear({x, p_.router_bias, {}, floats(logits_), p_.router, p_.router_norm, Activation::kNone, tokens_}, team_);
    for_each(team_, tokens_, kRowCost * (width_ + p_.active * p_.experts), [&](long token, float*) {
      read_normalized(x, token, p_.pre_norm, p_.up, inputs_ + token * width_);
      route(p_, logits_ + token * p_.router.rows, chosen_ + token * p_.active, shares_ + token * p_.active);
    });
  }

  void sort_pairs() {
    for (long expert = 0; expert < p_.experts; ++expert) spans_[expert] = {};
    for (long pair = 0; pair < pairs_; ++pair) places_[pair] = spans_[chosen_[pair]].rows++;
    for (long expert = 1; expert < p_.experts; ++expert) {
      spans_[expert].row = spans_[expert - 1].row + spans_[expert - 1].rows;
    }
    for (long pair = 0; pair < pairs_; ++pair) {
      places_[pair] += spans_[chosen_[pair]].row;
      sorted_tokens_[places_[pair]] = pair / p_.active;
    }
  }

  void project() {
    const long inner = p_.down.columns;
    const Data hidden{(char*)hidden_, p_.up.type};
    Product up{p_.up, inner, inner, true, false, p_.activation, p_.up_bias, {}, hidden, p_.clamp};
    multiply_experts(up, [&](const Span&, long place, float* values) {
      std::memcpy(values, inputs_ + sorted_tokens_[place] * width_, width_ * sizeof(float));
    });
    Product down{p_.down, width_, width_, false, false, Activation::kNone, p_.down_bias, {}, floats(results_)};
    multiply_experts(
        down, [&](const Span&, long place, float* values) { copy(hidden, place * inner, floats(values), 0, inner); });
  }

  template <class Read>
  void multiply_experts(const Product& product, const Read& read_input) {
    const long rows_each = product.weight.rows / p_.experts;
    for (long expert = 0; expert < p_.experts; ++expert) spans_[expert].weight_row = expert * rows_each;
    multiply_spans(product, spans_, p_.experts, team_, read_input);
  }

  void combine(long token) const {
    const long start = (first_ + token) * width_;
    Floats divisor = splat(1);
    if (p_.router.rows > p_.experts) divisor += exponential(splat(-logits_[(token + 1) * p_.router.rows - 1]));
    for (long i = 0; i < width_; i += kLanes) {
      const long left = width_ - i;
      Floats total{};
      for (long pair = token * p_.active; pair < (token + 1) * p_.active; ++pair) {
        total = multiply_add(load(floats(results_), places_[pair] * width_ + i, left), splat(shares_[pair]), total);
      }
      if (p_.shared.bytes) total += load(p_.shared, start + i, left) / divisor;
      if (p_.residual.bytes) total += load(p_.residual, start + i, left);
      store(p_.out, start + i, left, total);
    }
  }

  const ExpertsParams& p_;
  const long first_, tokens_, pairs_, width_;
  Team& team_;
  Span* spans_;                // of each expert's sorted pairs
  float *inputs_, *logits_;    // of each token
  float *hidden_, *results_;   // of each sorted pair
  int32_t* sorted_tokens_;     // likewise
  int32_t *chosen_, *places_;  // of each pair: its expert, and where it is once sorted
  float* shares_;              // likewise
};

void experts(const ExpertsParams& p, Team& team) {
  const long most_pairs = least(kMostPairFloats / (p.up.columns + p.down.columns), kEnoughRows * p.experts);
  const long most_tokens = most(most_pairs / p.active, 1);
  const long step = ceil_div(p.rows, ceil_div(p.rows, most_tokens));
  for (long first = 0; first < p.rows; first += step) Mixture(p, first, least(step, p.rows - first), team).run();
}

}  // namespace
}  // namespace warpnet::cpu
