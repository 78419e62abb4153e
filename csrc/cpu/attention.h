// Attention over a packed batch or a paged cache. Keys are taken a page at a time, under a running softmax.
// A token's *place* is its index among its sequence's keys.
#pragma once

#include "cpu/activation.h"
#include "cpu/float_products.h"
#include "cpu/rows.h"

namespace warpnet::cpu {
namespace {

constexpr long kFewestPanelQueries = 4;
constexpr long kPageFloats = kPageTokens * kMaxHeadSize, kPanelFloats = kMaxHeadSize * kPanelTokens;
constexpr long kAttentionScratch = kPageFloats + 2 * kPanelFloats + kPageTokens * kPanelTokens;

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
  const long page = integer(p.cache.pages, queries.origin + place / kPageTokens);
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
  for (long i = 0; i < count; ++i) copy(from.data, from.first + i * from.stride, floats(scratch), i * size, size);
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
  for (long i = 0; i < size; i += kLanes) write(out + i, load(q.data, first + i, size - i) * p.scale);
}

// The sum of some columns of `values`, with a weight for each row.
WARPNET_INLINE Floats weighted_sum(const Strided& values, const float* weights, long column) {
  constexpr int kChains = 4;  // sums that do not wait for one another
  const auto row = [&](long i) {
    return load(floats(values.values), i * values.row_stride + column, values.depth - column);
  };
  Floats totals[kChains] = {};
  long i = 0;
  for (; i + kChains <= values.rows; i += kChains) {
    WARPNET_UNROLL
    for (int c = 0; c < kChains; ++c) totals[c] = multiply_add(splat(weights[i + c]), row(i + c), totals[c]);
  }
  for (; i < values.rows; ++i) totals[0] = multiply_add(splat(weights[i]), row(i), totals[0]);
  return (totals[0] + totals[1]) + (totals[2] + totals[3]);
}

void attend_one(const AttentionParams& p, const Columns& q, const Queries& query, long head, float* scratch) {
  const long size = p.heads.size, stop = end_of_seen(p, query);
  alignas(64) float scaled[kMaxHeadSize], scores[kPageTokens];
  Floats mixed[kMaxHeadSize / kLanes] = {}, total{};
  float peak = kLowest;
  read_query(p, q, query.row, head, scaled);
  for (long place = first_seen(p, query); place < stop; place = end_of_page(place, stop)) {
    const long count = end_of_page(place, stop) - place;
    const Strided keys = page_rows(p, query, kKeys, head, place, count, scratch);
    plain_sums<Type::kFloat32>((const char*)keys.values, keys.row_stride, count, size, scaled, scores);
    const float old_peak = peak;
    for (long i = 0; i < count; ++i) {
      if (p.bias.bytes) scores[i] += bias_at(p, head, place + i - query.place);
      if (scores[i] > peak) peak = scores[i];
    }
    for (long i = count; i < round_up(count, kLanes); ++i) scores[i] = -kInfinity;
    const Floats shrink = exponential(splat(old_peak - peak));
    total *= shrink;
    for (long i = 0; i < count; i += kLanes) {
      const Floats weights = exponential(read<Floats>(scores + i) - peak);
      write(scores + i, weights);
      total += weights;
    }
    const Strided values = page_rows(p, query, kValues, head, place, count, scratch);
    for (long i = 0; i < size; i += kLanes) {
      mixed[i / kLanes] = multiply_add(mixed[i / kLanes], shrink, weighted_sum(values, scores, i));
    }
  }
  const Floats divisor = larger(splat(sum(total)), splat(1));  // the peak alone adds 1, unless no key was seen
  const long first = (query.row * p.heads.count + head) * size;
  for (long i = 0; i < size; i += kLanes) store(p.out, first + i, size - i, mixed[i / kLanes] / divisor);
}

// Biases and masks the scores of `count` keys with a vector of queries. The first key is `ahead` of the first query.
void bias_and_mask(const AttentionParams& p, long head, long ahead, long count, float* scores, long stride) {
  const int32_t furthest_back = 1 - p.window, furthest_ahead = p.causal ? 0 : p.window - 1;
  if (!p.bias.bytes && ahead - kLanes >= furthest_back && ahead + count - 1 <= furthest_ahead) return;
  for (long key = 0; key < count; ++key, scores += stride) {
    if (p.bias.bytes) {
      for (int lane = 0; lane < kLanes; ++lane) scores[lane] += bias_at(p, head, ahead + key - lane);
    }
    const Ints distance = int32_t(ahead + key) - lane_numbers();
    write(scores, (distance < furthest_back) | (distance > furthest_ahead) ? splat(-kInfinity) : read<Floats>(scores));
  }
}

// Each lane is a query, so the softmax never sums across a vector.
void attend_panel(const AttentionParams& p, const Columns& q, const Queries& queries, long head, float* scratch) {
  const long size = p.heads.size, width = round_up(queries.count, kLanes), stop = end_of_seen(p, queries);
  float *panel = scratch + kPageFloats, *mixed = panel + kPanelFloats, *scores = mixed + kPanelFloats;
  Floats peaks[kPanelVectors], totals[kPanelVectors] = {};
  for (long token = 0; token < width; token += kLanes) {
    peaks[token / kLanes] = splat(kLowest);
    for (long i = 0; i < kLanes; ++i) {
      read_query(p, q, queries.row + least(token + i, queries.count - 1), head, scratch + i * kMaxHeadSize);
    }
    for (long i = 0; i < size; i += kLanes)
      transpose_square(scratch + i, kMaxHeadSize, panel + i * width + token, width);
  }
  std::memset(mixed, 0, round_up(size, kBlock) * width * sizeof(float));

  for (long place = first_seen(p, queries); place < stop; place = end_of_page(place, stop)) {
    const long count = end_of_page(place, stop) - place;
    multiply(page_rows(p, queries, kKeys, head, place, count, scratch), panel, width, scores, false);
    for (long token = 0; token < width; token += kLanes) {
      float* column = scores + token;
      bias_and_mask(p, head, place - queries.place - token, count, column, width);
      Floats peak = peaks[token / kLanes], total{};
      for (long key = 0; key < count; ++key) peak = larger(peak, read<Floats>(column + key * width));
      for (long key = 0; key < count; ++key) {
        const Floats weights = exponential(read<Floats>(column + key * width) - peak);
        write(column + key * width, weights);
        total += weights;
      }
      const Floats shrink = exponential(peaks[token / kLanes] - peak);
      for (long i = token; i < size * width; i += width) write(mixed + i, read<Floats>(mixed + i) * shrink);
      totals[token / kLanes] = multiply_add(totals[token / kLanes], shrink, total);
      peaks[token / kLanes] = peak;
    }
    const Strided values = page_rows(p, queries, kValues, head, place, count, scratch);
    multiply({values.values, size, count, 1, values.row_stride}, scores, width, mixed, true);
  }

  for (long token = 0; token < width; token += kLanes) {
    const Floats divisor = larger(totals[token / kLanes], splat(1));
    for (long i = token; i < size * width; i += width) write(mixed + i, read<Floats>(mixed + i) / divisor);
    for (long i = 0; i < size; i += kLanes)
      transpose_square(mixed + i * width + token, width, scratch + i, kMaxHeadSize);
    for (long i = 0; i < least(kLanes, queries.count - token); ++i) {
      copy(floats(scratch), i * kMaxHeadSize, p.out, ((queries.row + token + i) * p.heads.count + head) * size, size);
    }
  }
}

void check_within(const char* what, long index, long count) {
  if (index < 0 || index >= count) refuse_index(what, index, count);
}

// All the queries of a sequence, of which padding has none. It checks every row and page that they will touch.
Queries sequence_of(const AttentionParams& p, long sequence) {
  const long rows_each = p.rows / p.sequences, keys_each = p.key_rows / p.sequences;
  Queries all{sequence * rows_each, rows_each, 0, keys_each, sequence * keys_each};
  if (p.table.bytes) {
    all.origin = all.row = integer(p.table, kStarts + sequence);
    const long end = integer(p.table, kStarts + sequence + 1);
    check_within("a sequence's end", end, least(p.rows, p.key_rows) + 1);
    check_within("a sequence's start", all.row, end + 1);
    all.keys = all.count = end - all.row;
  }
  if (p.cache.pool.bytes) {
    all.keys = integer(p.cache.lengths, sequence);
    all.origin = integer(p.cache.first_pages, sequence);
    if (all.keys == 0 || all.count == 0) return {all.row, 0, 0, 0, 0};
    check_within("a sequence's new rows", all.count, all.keys + 1);
  }
  all.place = all.keys - all.count;
  if (p.cache.pool.bytes) {
    for (long number = first_seen(p, all) / kPageTokens; number < ceil_div(all.keys, kPageTokens); ++number) {
      check_within("block table entry", all.origin + number, p.cache.listed_pages);
      check_within("page", integer(p.cache.pages, all.origin + number), p.cache.pool_pages);
    }
  }
  return all;
}

// Lists the live queries, at most one entry for each row, and returns how many entries there are.
long list_queries(const AttentionParams& p, Queries* list) {
  const long sequences = p.table.bytes ? integer(p.table, kLiveCount) : p.sequences;
  check_within("the count of sequences", sequences, p.sequences + 1);
  long entries = 0;
  for (long sequence = 0; sequence < sequences; ++sequence) {
    const Queries all = sequence_of(p, sequence);
    for (long done = 0; done < all.count; done += list[entries++].count) {
      const long left = all.count - done, count = left < kFewestPanelQueries ? 1 : least(left, kPanelTokens);
      list[entries] = {all.row + done, count, all.place + done, all.keys, all.origin};
    }
  }
  return entries;
}

// Rotates the rows of `queries`, writes their keys and values to the cache, and their queries to `rotated`.
void fill_cache(const AttentionParams& p, const Queries& queries, float* rotated, float* values) {
  const long width = p.heads.count * p.heads.size, kv_width = p.heads.kv_count * p.heads.size;
  for (long i = 0; i < queries.count; ++i) {
    const long row = queries.row + i;
    copy(p.q.data, row * p.q.stride, floats(values), 0, p.q.stride);
    if (p.rotation.table.bytes) rotate_row(values, row, p.heads, p.rotation);
    round_all(values, width, p.q.data.type);
    std::memcpy(rotated + row * width, values, width * sizeof(float));
    copy(floats(values), width, p.cache.pool, cache_index(p, queries, kKeys, queries.place + i), kv_width);
    copy(floats(values), width + kv_width, p.cache.pool, cache_index(p, queries, kValues, queries.place + i), kv_width);
  }
}

void attention(const AttentionParams& p, Team& team) {
  const bool cached = p.cache.pool.bytes;
  const long width = p.heads.count * p.heads.size, row_bytes = width * bytes_of(p.out.type);
  const long list_floats = round_up(p.rows * sizeof(Queries) / sizeof(float), kLineWords);
  float* shared = team.reserve(list_floats + (cached ? p.rows * width : 0), most(kAttentionScratch, p.q.stride));
  Queries* list = reinterpret_cast<Queries*>(shared);
  const long entries = list_queries(p, list);

  long pairs = 0, written = 0;  // rows in no sequence become zeros
  for (long i = 0; i <= entries; ++i) {
    std::memset(p.out.bytes + written * row_bytes, 0, ((i < entries ? list[i].row : p.rows) - written) * row_bytes);
    if (i == entries) break;
    written = list[i].row + list[i].count;
    pairs += most(list[i].count, kFewestPanelQueries) * least(list[i].keys, 2 * p.window);
  }
  if (entries == 0) return;

  Columns q = p.q;
  if (cached) {  // first, since a chunk may read a page that an earlier chunk of the step writes
    if (p.rotation.table.bytes) check_indices("position", p.rotation.positions, p.rows, p.rotation.table_rows);
    float* rotated = shared + list_floats;
    for_each(team, entries, kRowCost * p.q.stride * p.rows / entries,
             [&](long i, float* scratch) { fill_cache(p, list[i], rotated, scratch); });
    q = {floats(rotated), 0, width};
  }
  for_each(team, p.heads.count * entries, 2 * pairs / entries * p.heads.size, [&](long item, float* scratch) {
    const Queries& queries = list[item % entries];
    (queries.count == 1 ? attend_one : attend_panel)(p, q, queries, item / entries, scratch);
  });
}

}  // namespace
}  // namespace warpnet::cpu
