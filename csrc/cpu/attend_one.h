// Attention for a lone query, as in a decoder's step: the time goes to reading the cache.
//
// Its keys are cut into *stretches*. One thread takes a stretch for every head, so that it reads neighbouring memory,
// and the stretches' results are then merged in order.
#pragma once

#include "cpu/attention_parts.h"

namespace warpnet::cpu {
namespace {

constexpr long kKeysAtOnce = 32;

// What a stretch gives for one head: these two, and then the weighted sum of its values.
struct Softmax {
  float peak, total;
};

long partial_floats(const AttentionParams& p) { return kLineWords + round_up(p.heads.size, kLineWords); }

long lone_query_floats(const AttentionParams& p) {
  return (2 * kKeysAtOnce + p.heads.count) * round_up(p.heads.size, kLineWords);
}

// The products of a query with `kLanes` keys from `first` on, of which the last is repeated if there are too few.
WARPNET_INLINE Floats key_products(const Strided& keys, long first, const float* query) {
  Floats totals[kLanes] = {};
  const long last = keys.rows - 1, whole = keys.depth / kLanes * kLanes;
  for (long k = 0; k < whole; k += kLanes) {
    const Floats elements = read<Floats>(query + k);
    WARPNET_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const Floats key = read<Floats>(keys.values + least(first + i, last) * keys.row_stride + k);
      totals[i] = multiply_add(key, elements, totals[i]);
    }
  }
  const Floats products = sum_each(totals);
  if (whole == keys.depth) return products;
  Floats rests[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    const long start = least(first + i, last) * keys.row_stride + whole;
    rests[i] = load(floats(keys.values), start, keys.depth - whole) * read<Floats>(query + whole);
  }
  return products + sum_each(rests);
}

// Shrinks `mixed`, and adds each row of `values` times its weight.
void add_values(const Strided& values, const float* weights, Floats shrink, float* mixed) {
  constexpr int kVectors = 4;
  long column = 0;
  for (; column + kVectors * kLanes <= values.depth; column += kVectors * kLanes) {
    Floats totals[kVectors] = {};
    for (long i = 0; i < values.rows; ++i) {
      const float* row = values.values + i * values.row_stride + column;
      WARPNET_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        totals[v] = multiply_add(splat(weights[i]), read<Floats>(row + v * kLanes), totals[v]);
      }
    }
    WARPNET_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* to = mixed + column + v * kLanes;
      write(to, multiply_add(read<Floats>(to), shrink, totals[v]));
    }
  }
  for (; column < values.depth; column += kLanes) {
    Floats total{};
    for (long i = 0; i < values.rows; ++i) {
      const Floats row = load(floats(values.values), i * values.row_stride + column, values.depth - column);
      total = multiply_add(splat(weights[i]), row, total);
    }
    write(mixed + column, multiply_add(read<Floats>(mixed + column), shrink, total));
  }
}

// Takes some keys, the first of which is `ahead` of the query, into a head's partial result.
void attend_keys(const AttentionParams& p, const Strided& keys, const Strided& values, const float* query, long head,
                 long ahead, float* partial) {
  alignas(64) float scores[kKeysAtOnce];
  const Softmax before = read<Softmax>(partial);
  Floats peaks = splat(before.peak), totals{};
  for (long i = 0; i < keys.rows; i += kLanes) {
    Floats own = key_products(keys, i, query);
    if (p.cap) own = soft_capped(p, own);
    for (int lane = 0; p.bias.bytes && lane < kLanes; ++lane) own[lane] += bias_at(p, head, ahead + i + lane);
    own = lane_numbers() < int32_t(keys.rows - i) ? own : splat(-kInfinity);
    peaks = larger(peaks, own);
    write(scores + i, own);
  }
  peaks = across_lanes(peaks, larger);
  for (long i = 0; i < keys.rows; i += kLanes) {
    const Floats weights = exponential(read<Floats>(scores + i) - peaks);
    write(scores + i, weights);
    totals += weights;
  }
  const Floats shrink = exponential(before.peak - peaks);
  write(partial, Softmax{peaks[0], before.total * shrink[0] + sum(totals)});
  add_values(values, scores, shrink, partial + kLineWords);
}

// Prefetches one of `shares` parts of the cached keys and values at `count` places of a page.
void prefetch_cache(const AttentionParams& p, const Queries& query, long place, long count, long share, long shares) {
  if (!p.cache.pool.bytes || count == 0) return;
  const long size = bytes_of(p.cache.pool.type),
             each = ceil_div(count * p.heads.kv_count * p.heads.size * size, shares);
  const char* keys = p.cache.pool.bytes + cache_index(p, query, kKeys, place) * size + share * each;
  const char* values = p.cache.pool.bytes + cache_index(p, query, kValues, place) * size + share * each;
  for (long byte = 0; byte < each; byte += 64) prefetch(keys + byte), prefetch(values + byte);
}

// Writes every head's partial result for the keys from `place` to `stop`.
void attend_stretch(const AttentionParams& p, const Columns& q, const Queries& query, long place, long stop,
                    float* partials, float* scratch) {
  const long room = round_up(p.heads.size, kLineWords), heads = p.heads.count, sharing = heads / p.heads.kv_count;
  const auto end_from = [&](long first) { return least(first - first % kKeysAtOnce + kKeysAtOnce, stop); };
  float* queries = scratch + 2 * kKeysAtOnce * room;
  if (place < stop) prefetch_cache(p, query, place, end_from(place) - place, 0, 1);
  std::memset(partials, 0, heads * partial_floats(p) * sizeof(float));
  for (long head = 0; head < heads; ++head) {
    read_query(p, q, query.row, head, queries + head * room);
    partials[head * partial_floats(p)] = kLowest;
  }
  for (long end; place < stop; place = end) {
    end = end_from(place);
    for (long first = 0; first < heads; first += sharing) {
      const Strided keys = page_rows(p, query, kKeys, first, place, end - place, scratch);
      const Strided values = page_rows(p, query, kValues, first, place, end - place, scratch + kKeysAtOnce * room);
      for (long head = first; head < first + sharing; ++head) {
        prefetch_cache(p, query, end, end_from(end) - end, head, heads);
        attend_keys(p, keys, values, queries + head * room, head, place - query.place,
                    partials + head * partial_floats(p));
      }
    }
  }
}

void merge_stretches(const AttentionParams& p, const Queries& query, long head, float* partials, long stretches) {
  const long size = p.heads.size, stride = p.heads.count * partial_floats(p);
  partials += head * partial_floats(p);
  Floats peak = splat(first_peak(p, head));
  for (long i = 0; i < stretches; ++i) peak = larger(peak, splat(partials[i * stride]));
  Floats total = first_total(p, head) * exponential(first_peak(p, head) - peak);
  for (long i = 0; i < stretches; ++i) {
    const Softmax own = read<Softmax>(partials + i * stride);
    partials[i * stride] = exponential(own.peak - peak)[0];
    total += own.total * partials[i * stride];
  }
  const Floats divisor = larger(total, splat(1));  // the peak alone adds 1, unless no key was seen
  for (long column = 0; column < size; column += kLanes) {
    Floats mixed{};
    for (const float* own = partials; own < partials + stretches * stride; own += stride) {
      mixed = multiply_add(splat(*own), read<Floats>(own + kLineWords + column), mixed);
    }
    store(p.out, (query.row * p.heads.count + head) * size + column, size - column, mixed / divisor);
  }
}

}  // namespace
}  // namespace warpnet::cpu
