// A position in a ring buffer whose stages are each guarded by a `full` and an `empty` mbarrier.
#pragma once

#include "common/types.cuh"

namespace warpnet {

// Consumers wait for `full` at this parity and the producer for `empty` at the other, so the producer does not block on
// its first lap of the ring.
struct Cursor {
  int stage = 0;
  uint32_t parity = 0;

  DEVICE void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }

  DEVICE void skip(int count, int stages) {
    parity ^= (stage + count) / stages % 2;
    stage = (stage + count) % stages;
  }
};

}  // namespace warpnet
