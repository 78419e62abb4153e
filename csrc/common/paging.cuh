// Reads PagingParams on the device.
#pragma once

#include "common/sequences.cuh"
#include "interface/attention.h"

namespace warpnet {

// One sequence's row of the histories, which is all zeros past the live count.
struct History {
  // As in warpnet/core/paging.py.
  enum { kLength, kFirstPage, kSlot, kTopK, kTemperature, kTopP, kMinP, kPenalty, kSeedLow, kSeedHigh, kColumns };
  const int* row;

  DEVICE History(const PagingParams& p, int sequence) : row(p.histories + sequence * kColumns) {}

  DEVICE int length() const { return row[kLength]; }
  DEVICE int first_page() const { return row[kFirstPage]; }
  DEVICE int slot() const { return row[kSlot]; }
  DEVICE float real(int column) const { return __int_as_float(row[column]); }
};

// Where the token in one of a step's rows belongs. A padding row has the page -1.
struct Place {
  int sequence = 0, page = -1, within = 0;

  Place() = default;

  DEVICE Place(const PagingParams& p, const SequenceParams& sequences, int row) {
    int from_end = 1;
    if (p.decoding) {
      sequence = row;
    } else {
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
      from_end = starts[past] - row;
    }
    const History history(p, sequence);
    const int place = history.length() - from_end;
    if (place >= 0) page = p.pages[history.first_page() + place / kPageTokens], within = place % kPageTokens;
  }
};

}  // namespace warpnet
