// Reads PagingParams on the device; see BlockTable in warpnet/core/paging.py.
#pragma once

#include "common/sequences.cuh"
#include "interface/attention.h"

namespace warpnet {

// In a step that mixes decodes with prompt chunks, the number of decodes. They come first and have one row each.
DEVICE int decode_count(const PagingParams& p) { return p.decodes ? *p.decodes : 0; }

DEVICE const int* pages_of(const PagingParams& p, int sequence) { return p.pages + p.first_pages[sequence]; }

// The token history holds each sequence's token ids, paged like the KV cache. This is the index in it of the token at
// position `place` of the sequence with these pages.
DEVICE int64_t history_index(const int* pages, unsigned place) {
  return int64_t(pages[place / kPageTokens]) * kPageTokens + place % kPageTokens;
}

// The sequence that one of a step's rows belongs to, and the row's position in it, which is negative for padding.
struct Place {
  int sequence = 0, index = -1;

  Place() = default;

  DEVICE Place(const PagingParams& p, const SequenceParams& sequences, int row) {
    int end;  // of the sequence's rows
    if (sequences.table) {
      const int* starts = sequences.table + kStarts;
      int past = Sequences{sequences}.count();
      if (row >= starts[past]) return;
      while (past - sequence > 1) {
        const int middle = (sequence + past) / 2;
        if (starts[middle] <= row) {
          sequence = middle;
        } else {
          past = middle;
        }
      }
      end = starts[past];
    } else {
      sequence = row / sequences.length, end = (sequence + 1) * sequences.length;
    }
    index = p.lengths[sequence] - (end - row);
  }
};

}  // namespace warpnet
