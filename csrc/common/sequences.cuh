// Reads SequenceParams on the device.
#pragma once

#include "common/types.cuh"

namespace warpnet {

struct Span {
  int start, length;
};

struct Sequences {
  const SequenceParams& p;

  DEVICE int count() const { return p.table ? p.table[kLiveCount] : p.count; }
  DEVICE int longest() const { return p.table ? p.table[kLongest] : p.length; }
  DEVICE int pool_skip() const { return p.table ? p.table[kPoolSkip] : 0; }

  DEVICE Span operator[](int index) const {
    if (!p.table) return {index * p.length, p.length};
    const int start = p.table[kStarts + index];
    return {start, p.table[kStarts + index + 1] - start};
  }
};

}  // namespace warpnet
