// Attention over a packed batch or a paged cache. Keys are taken a page at a time, under a running softmax.
#pragma once

#include "cpu/attend_one.h"

namespace warpnet::cpu {
namespace {

constexpr long kFewestPanelQueries = 4, kShortKeys = 256;
constexpr long kStretchesAtOnce = 32;  // of all lone queries together, where there are fewer of those

long head_room(const AttentionParams& p) { return round_up(p.heads.size, kLineWords); }

long panel_floats(const AttentionParams& p) {
  return (kPageTokens + 2 * kPanelTokens) * head_room(p) + kPageTokens * kPanelTokens;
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
  const long room = head_room(p);
  float *panel = scratch + kPageTokens * room, *mixed = panel + kPanelTokens * room;
  float* scores = mixed + kPanelTokens * room;
  Floats peaks[kPanelVectors], totals[kPanelVectors];
  for (long token = 0; token < width; token += kLanes) {
    peaks[token / kLanes] = splat(first_peak(p, head));
    totals[token / kLanes] = splat(first_total(p, head));
    for (long i = 0; i < kLanes; ++i) {
      read_query(p, q, queries.row + least(token + i, queries.count - 1), head, scratch + i * room);
    }
    for (long i = 0; i < size; i += kLanes) transpose_square(scratch + i, room, panel + i * width + token, width);
  }
  std::memset(mixed, 0, room * width * sizeof(float));

  for (long place = first_seen(p, queries); place < stop; place = end_of_page(place, stop)) {
    const long count = end_of_page(place, stop) - place;
    multiply(page_rows(p, queries, kKeys, head, place, count, scratch), panel, width, scores, false);
    for (long i = 0; p.cap && i < count * width; i += kLanes)
      write(scores + i, soft_capped(p, read<Floats>(scores + i)));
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
    for (long i = 0; i < size; i += kLanes) transpose_square(mixed + i * width + token, width, scratch + i, room);
    for (long i = 0; i < least(kLanes, queries.count - token); ++i) {
      copy(floats(scratch), i * room, p.out, ((queries.row + token + i) * p.heads.count + head) * size, size);
    }
  }
}

// A head's part of the queries' rows, in a packed batch. Those lie too far apart for the processor to foresee.
void prefetch_head(const AttentionParams& p, const Queries& queries, long head) {
  const auto prefetch_rows = [&](const Columns& of, long first, long own_head) {
    const long size = bytes_of(of.data.type), bytes = p.heads.size * size, stride = of.stride * size;
    const char* row = of.data.bytes + of.first * size + first * stride + own_head * bytes;
    for (long i = 0; i < queries.count; ++i, row += stride) {
      for (long byte = 0; byte < bytes; byte += 64) prefetch(row + byte);
    }
  };
  const long kv_head = head / (p.heads.count / p.heads.kv_count);
  prefetch_rows(p.q, queries.row, head);
  prefetch_rows(p.k, queries.origin + queries.place, kv_head);
  prefetch_rows(p.v, queries.origin + queries.place, kv_head);
  prefetch_rows({p.out, 0, p.heads.count * p.heads.size}, queries.row, head);
}

// All the queries of a sequence, of which padding has none. It checks every page that they will touch.
Queries sequence_of(const AttentionParams& p, long sequence) {
  const Rows rows = rows_of(p.sequences, sequence, p.rows), keys = rows_of(p.sequences, sequence, p.key_rows);
  if (!p.cache.pool.bytes) return {rows.first, rows.count, keys.count - rows.count, keys.count, keys.first};
  const BlockTable& table = p.cache.table;
  const long length = integer(table.lengths, sequence);
  if (length == 0 || rows.count == 0) return {rows.first, 0, 0, 0, 0};
  check_within("a sequence's new rows", rows.count, length + 1);
  const Queries all{rows.first, rows.count, length - rows.count, length, integer(table.first_pages, sequence)};
  for (long place = first_seen(p, all); place < length; place = end_of_page(place, length)) {
    checked_page(table, sequence, place, p.cache.pool_pages);
  }
  return all;
}

// The live queries, with the panels of them at the start of a list and the lone ones at its end.
struct QueryList {
  Queries *panels, *lone;
  long panel_count, lone_count;
  long panel_keys, lone_keys;  // the most that any of either kind sees
};

// Rows in no sequence become zeros.
QueryList list_queries(const AttentionParams& p, Queries* room) {
  check_sequences(p.sequences, least(p.rows, p.key_rows));
  const long row_bytes = p.heads.count * p.heads.size * bytes_of(p.out.type);
  QueryList list{room, room + p.rows};
  long written = 0;
  for (long sequence = 0; sequence < live_count(p.sequences); ++sequence) {
    const Queries all = sequence_of(p, sequence);
    for (long done = 0, count; done < all.count; done += count) {
      count = all.count - done < kFewestPanelQueries ? 1 : least(all.count - done, kPanelTokens);
      const Queries own{all.row + done, count, all.place + done, all.keys, all.origin};
      long& keys = count == 1 ? list.lone_keys : list.panel_keys;
      keys = most(keys, end_of_seen(p, own) - first_seen(p, own));
      if (count == 1) *--list.lone = own, ++list.lone_count;
      if (count > 1) list.panels[list.panel_count++] = own;
    }
    if (all.count == 0) continue;
    std::memset(p.out.bytes + written * row_bytes, 0, (all.row - written) * row_bytes);
    written = all.row + all.count;
  }
  std::memset(p.out.bytes + written * row_bytes, 0, (p.rows - written) * row_bytes);
  return list;
}

// Rotates the rows of `queries`, writes their keys and values to the cache, and their queries to `rotated`.
void fill_cache(const AttentionParams& p, const Queries& queries, float* rotated, float* values) {
  const long width = p.heads.count * p.heads.size, kv_width = p.heads.kv_count * p.heads.size;
  for (long i = 0; i < queries.count; ++i) {
    const long row = queries.row + i;
    copy(p.q.data, row * p.q.stride, floats(values), 0, p.q.stride);
    if (p.rotation.width) rotate_row(values, row, p.heads, p.rotation);
    round_all(values, p.q.stride, p.q.data.type);
    std::memcpy(rotated + row * width, values, width * sizeof(float));
    for (long half = kKeys; half <= kValues; ++half) {
      const long from = width + half * kv_width, to = cache_index(p, queries, Half(half), queries.place + i);
      p.cache.pool.type == Type::kUint8 ? copy_to_fp8(values + from, p.cache.pool.bytes + to, kv_width)
                                        : copy(floats(values), from, p.cache.pool, to, kv_width);
    }
  }
}

// The number of stretches depends on the queries alone, so the result does not depend on the threads.
void attend_lone(const AttentionParams& p, const Columns& q, const QueryList& list, Team& team) {
  const long stretches = most(least(kStretchesAtOnce / list.lone_count, ceil_div(list.lone_keys, kKeysAtOnce)), 1);
  const long each = p.heads.count * partial_floats(p), cost = 8 * p.heads.count * p.heads.size;
  float* partials = team.reserve(stretches > 1 ? list.lone_count * stretches * each : 0, each + lone_query_floats(p));
  const auto merge = [&](const Queries& query, float* own) {
    for (long head = 0; head < p.heads.count; ++head) merge_stretches(p, query, head, own, stretches);
  };
  for_each(team, list.lone_count * stretches, cost * list.lone_keys / stretches, [&](long item, float* scratch) {
    const Queries& query = list.lone[item / stretches];
    const long first = first_seen(p, query), stop = end_of_seen(p, query);
    const long size = round_up(ceil_div(most(stop - first, 0), stretches), kLanes),
               start = first + item % stretches * size;
    float* own = stretches > 1 ? partials + item * each : scratch;
    attend_stretch(p, q, query, start, least(start + size, stop), own, scratch + each);
    if (stretches == 1) merge(query, own);
  });
  if (stretches == 1) return;
  for_each(team, list.lone_count, cost * stretches,
           [&](long i, float*) { merge(list.lone[i], partials + i * stretches * each); });
}

void attention(const AttentionParams& p, Team& team) {
  const bool cached = p.cache.pool.bytes;
  const long width = p.heads.count * p.heads.size;
  const long list_floats = round_up(p.rows * sizeof(Queries) / sizeof(float), kLineWords);
  float* held = team.hold(list_floats + (cached ? p.rows * width : 0));
  const QueryList list = list_queries(p, reinterpret_cast<Queries*>(held));
  const long entries = list.panel_count + list.lone_count;
  if (entries == 0) return;

  team.reserve(0, most(panel_floats(p), p.q.stride));
  Columns q = p.q;
  if (cached) {  // first, since a chunk may read a page that an earlier chunk of the step writes
    if (p.rotation.width) check_indices("position", p.rotation.positions, p.rows, p.rotation.table_rows);
    float* rotated = held + list_floats;
    for_each(team, entries, kRowCost * p.q.stride * p.rows / entries, [&](long i, float* scratch) {
      fill_cache(p, i < list.panel_count ? list.panels[i] : list.lone[i - list.panel_count], rotated, scratch);
    });
    q = {floats(rotated), 0, width};
  }
  // Neighbouring items share the rows of a short sequence, or else one head's keys.
  const bool by_rows = !cached && list.panel_keys <= kShortKeys;
  const long items = p.heads.count * list.panel_count;
  for_each(team, items, kLanes * list.panel_keys * p.heads.size, [&](long item, float* scratch) {
    if (by_rows && item + 1 < items)
      prefetch_head(p, list.panels[(item + 1) / p.heads.count], (item + 1) % p.heads.count);
    const long panel = by_rows ? item / p.heads.count : item % list.panel_count;
    attend_panel(p, q, list.panels[panel], by_rows ? item % p.heads.count : item / list.panel_count, scratch);
  });
  if (list.lone_count) attend_lone(p, q, list, team);
}

}  // namespace
}  // namespace warpnet::cpu
