// How attention divides into tiles of queries, and which keys each tile sees.
//
// Lengths are read from device memory, so one launch serves any packed batch. Every sequence is given as many tiles as
// the longest needs, and those past its end are skipped.
#pragma once

#include "common/sequences.cuh"

namespace warpnet {

// Positions count keys from the start of the sequence. The last query has the last key's position.
struct QueryTile {
  Span queries, keys;  // rows of the whole sequence
  int head;
  int first;  // the tile's first query, within the sequence

  DEVICE bool exists() const { return first < queries.length; }
  DEVICE int position(int row) const { return first + row + keys.length - queries.length; }

  // The keys [begin, end) that the query in this row of the tile sees.
  DEVICE int begin(const AttentionParams& p, int row) const { return p.window ? max(position(row) - p.window + 1, 0) : 0; }
  DEVICE int end(const AttentionParams& p, int row) const {
    const int reach = p.causal ? 1 : p.window;
    return reach ? min(position(row) + reach, keys.length) : keys.length;
  }
};

template <int kQueries>
struct QueryTiles {
  const AttentionParams& p;
  int per_head, head_count;  // the second counts the heads of all sequences

  DEVICE explicit QueryTiles(const AttentionParams& p)
      : p(p), per_head(ceil_div(Sequences{p.sequences}.longest(), kQueries)), head_count(Sequences{p.sequences}.count() * p.heads) {}

  DEVICE QueryTile operator()(int head_index, int tile) const {
    const int sequence = head_index / p.heads;
    const Span queries = Sequences{p.sequences}[sequence];
    const Span keys = p.sequences.table ? queries : Span{sequence * p.key_length, p.key_length};
    return {queries, keys, head_index % p.heads, tile * kQueries};
  }
};

}  // namespace warpnet
