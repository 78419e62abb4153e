// How attention divides into tiles of queries, and which keys each tile sees.
//
// Lengths are read from device memory, so one launch serves any batch of variable-length sequences. Every sequence is
// given as many tiles as the longest needs, and those past its end are skipped.
#pragma once

#include "attention/scores.cuh"
#include "common/paging.cuh"

namespace warpnet {

// Positions count keys from the start of the sequence. The last query has the last key's position.
struct QueryTile {
  Span queries, keys;  // rows of the whole sequence; paged keys start at an index into the block table
  int head;
  int first;  // the tile's first query, within the sequence

  DEVICE bool exists() const { return first < queries.length; }
  DEVICE int position(int row) const { return first + row + keys.length - queries.length; }

  // The keys [begin, end) that the query in this row of the tile sees.
  DEVICE int begin(const AttentionParams& p, int row) const { return first_visible_key(p.scores, position(row)); }
  DEVICE int end(const AttentionParams& p, int row) const {
    return end_of_visible_keys(p.scores, position(row), keys.length);
  }

  // Where the tile's walk over the keys starts, so that no block of them straddles two pages.
  template <bool kPaged>
  DEVICE int first_key(const AttentionParams& p) const {
    return kPaged ? begin(p, 0) & -kPageTokens : begin(p, 0);
  }

  // The row of k and v that holds a key.
  template <bool kPaged>
  DEVICE int64_t key_row(const AttentionParams& p, int key) const {
    if (!kPaged) return keys.start + key;
    return int64_t(p.paging.pages[keys.start + key / kPageTokens]) * p.paging.page_rows + key % kPageTokens;
  }
};

template <int kQueries, bool kPaged>
struct QueryTiles {
  const AttentionParams& p;
  int first_sequence;        // those before it are the decode kernel's
  int per_head, head_count;  // tiles of one head; heads of all the sequences from first_sequence on

  DEVICE explicit QueryTiles(const AttentionParams& p)
      : p(p),
        first_sequence(kPaged ? decode_count(p.paging) : 0),
        per_head(ceil_div(Sequences{p.sequences}.longest(), kQueries)),
        head_count((Sequences{p.sequences}.count() - first_sequence) * p.heads) {}

  DEVICE QueryTile operator()(int head_index, int tile) const {
    const int sequence = first_sequence + head_index / p.heads;
    const Span queries = Sequences{p.sequences}[sequence];
    Span keys = p.sequences.table ? queries : Span{sequence * p.key_length, p.key_length};
    if (kPaged) keys = {p.paging.first_pages[sequence], p.paging.lengths[sequence]};
    return {queries, keys, head_index % p.heads, tile * kQueries};
  }
};

}  // namespace warpnet
