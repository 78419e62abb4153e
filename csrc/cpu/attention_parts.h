// What attention's two methods share: where keys lie, and how products become scores.
// A token's *place* is its index among its sequence's keys.
#pragma once

#include "cpu/activation.h"
#include "cpu/panel.h"
#include "cpu/rows.h"

namespace warpnet::cpu {
namespace {

// Neighbouring queries of one sequence: a single one, or a panel of them.
struct Queries {
  long row, count, place;  // `row` and `place` are the first one's
  long keys;               // that the sequence has
  long origin;             // the row of its first key or, with a cache, where its pages are listed
};

enum Half { kKeys, kValues };

long first_seen(const AttentionParams& p, const Queries& queries) { return most(queries.place + 1 - p.window, 0); }

long end_of_seen(const AttentionParams& p, const Queries& queries) {
  return least(queries.place + queries.count + (p.causal ? 0 : p.window - 1), queries.keys);
}

long end_of_page(long place, long stop) { return least(place - place % kPageTokens + kPageTokens, stop); }

// Where the keys or values of a place start in the cache's pool.
long cache_index(const AttentionParams& p, const Queries& queries, Half part, long place) {
  const long page = integer(p.cache.table.pages, queries.origin + place / kPageTokens);
  const long row = ((page * p.cache.layers + p.cache.layer) * 2 + part) * kPageTokens + place % kPageTokens;
  return row * p.heads.kv_count * p.heads.size;
}

// A head's keys or values at `count` places of one page, as float32 rows.
Strided page_rows(const AttentionParams& p, const Queries& queries, Half part, long head, long place, long count,
                  float* scratch) {
  const long size = p.heads.size;
  Columns from = part == kKeys ? p.k : p.v;
  if (p.cache.pool.bytes) {
    from = {p.cache.pool, cache_index(p, queries, part, place), p.heads.kv_count * size};
  } else {
    from.first += (queries.origin + place) * from.stride;
  }
  from.first += head / (p.heads.count / p.heads.kv_count) * size;
  if (from.data.type == Type::kFloat32)
    return {(const float*)from.data.bytes + from.first, count, size, from.stride, 1};
  for (long i = 0, index = from.first; i < count; ++i, index += from.stride) {
    from.data.type == Type::kUint8 ? copy_from_fp8(from.data.bytes + index, scratch + i * size, size)
                                   : copy(from.data, index, floats(scratch), i * size, size);
  }
  return {scratch, count, size, size, 1};
}

// The bias of a key that is `ahead` places after its query.
float bias_at(const AttentionParams& p, long head, long ahead) {
  const long reach = p.bias_reach;
  return read<float>(p.bias.bytes + 4 * (head * (2 * reach + 1) + reach + most(-reach, least(ahead, reach))));
}

// A query's head times the scale, with zeros up to a whole vector.
void read_query(const AttentionParams& p, const Columns& q, long row, long head, float* out) {
  const long size = p.heads.size, first = q.first + row * q.stride + head * size;
  const Data data = q.data;
  const float scale = p.scale;
  for (long i = 0; i < size; i += kLanes) write(out + i, load(data, first + i, size - i) * scale);
}

WARPNET_INLINE Floats soft_capped(const AttentionParams& p, Floats products) {
  return activate(products / p.cap, Activation::kTanh) * p.cap;
}

// A running softmax starts from its head's sink, whose weight is then 1, or else from no weight at all.
float first_peak(const AttentionParams& p, long head) {
  return p.sinks.bytes ? larger(splat(element(p.sinks, head)), splat(kLowest))[0] : kLowest;
}

float first_total(const AttentionParams& p, long head) { return first_peak(p, head) != kLowest; }

}  // namespace
}  // namespace warpnet::cpu
