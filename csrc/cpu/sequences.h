// How the rows of a batch divide into sequences, and the check of every index before any work is shared out.
#pragma once

#include "cpu/simd.h"

namespace warpnet::cpu {
namespace {

void check_within(const char* what, long index, long count) {
  if (index < 0 || index >= count) refuse_index(what, index, count);
}

// As in NumPy, a negative index counts from the end.
void check_indices(const char* what, Data indices, long count, long size) {
  for (long i = 0; i < count; ++i) {
    if (const long index = integer(indices, i); index < -size || index >= size) refuse_index(what, index, size);
  }
}

long index_at(Data indices, long i, long size) {
  const long index = integer(indices, i);
  return index < 0 ? index + size : index;
}

struct Rows {
  long first, count;
};

long live_count(const Sequences& sequences) {
  return sequences.table.bytes ? integer(sequences.table, kLiveCount) : sequences.count;
}

// Those of one sequence, among `rows` in all.
Rows rows_of(const Sequences& sequences, long sequence, long rows) {
  if (!sequences.table.bytes) return {sequence * (rows / sequences.count), rows / sequences.count};
  const long first = integer(sequences.table, kStarts + sequence);
  return {first, integer(sequences.table, kStarts + sequence + 1) - first};
}

void check_sequences(const Sequences& sequences, long rows) {
  check_within("the count of sequences", live_count(sequences), sequences.count + 1);
  for (long sequence = 0; sequence < live_count(sequences); ++sequence) {
    const Rows own = rows_of(sequences, sequence, rows);
    check_within("a sequence's end", own.first + own.count, rows + 1);
    check_within("a sequence's start", own.first, own.first + own.count + 1);
  }
}

// The page that holds a place of a sequence, which must be one of `pool_pages`.
long checked_page(const BlockTable& table, long sequence, long place, long pool_pages) {
  const long entry = integer(table.first_pages, sequence) + place / kPageTokens;
  check_within("block table entry", entry, table.listed_pages);
  check_within("page", integer(table.pages, entry), pool_pages);
  return integer(table.pages, entry);
}

}  // namespace
}  // namespace warpnet::cpu
