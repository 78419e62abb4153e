// How the kernels of gated DeltaNet find a head's inputs and a sequence's state; see warpnet/core/recurrence.py.
#pragma once

#include "common/activation.cuh"
#include "common/sequences.cuh"
#include "interface/delta.h"

namespace warpnet {

// A head's channels come in these parts. The gates are b and a.
enum Part { kQueries, kKeys, kValues, kGates };

// The rows that a sequence brings are its places from `start` to `length`.
struct DeltaSequence {
  int first_row, start, length;
  const int* slots;

  DEVICE DeltaSequence(const DeltaParams& p, int index) : slots(p.slots + index * kSlotColumns) {
    const Span span = Sequences{p.sequences}[index];
    first_row = span.start;
    length = p.records ? p.lengths[index] : span.length;
    start = length ? length - span.length : 0;  // padding has a length of 0, and so no rows
  }

  DEVICE int rows() const { return length - start; }
  DEVICE int64_t row_of(int place) const { return first_row + place - start; }

  // The places at which its state is kept are numbered: its snapshots, and last the end of its sure tokens.
  DEVICE int kept_place(const DeltaParams& p, int number) const {
    return number < kSnapshots ? slots[kFirstSnapshot + 2 * number] : length - p.drafts;
  }
  DEVICE int kept_slot(int number) const {
    return slots[number < kSnapshots ? kFirstSnapshot + 2 * number + 1 : kOwnSlot];
  }
};

struct Decay {
  float rate, bias;

  DEVICE float log(float a) const { return -rate * (fmaxf(a + bias, 0) + log1pf(expf(-fabsf(a + bias)))); }
};

struct DeltaHead {
  const DeltaParams& p;
  int index;

  DEVICE int key_head() const { return p.tiled ? index % p.key_heads : index / (p.heads / p.key_heads); }
  DEVICE int channels() const { return 2 * p.key_size + p.size + 2; }
  DEVICE int width(int part) const { return part == kGates ? 2 : part == kValues ? p.size : p.key_size; }
  DEVICE int first_channel(int part) const { return min(part, 2) * p.key_size + (part == kGates ? p.size : 0); }
  DEVICE int convolved() const { return 2 * p.key_heads * p.key_size + p.heads * p.size; }

  // Of a part that is convolved, in x and in the filters.
  DEVICE int first_column(int part) const {
    return part * p.key_heads * p.key_size + (part == kValues ? index * p.size : key_head() * p.key_size);
  }

  template <class T>
  DEVICE const T* input(int64_t row, int part, int element) const {
    if (part == kGates) return static_cast<const T*>(p.gates) + row * p.gate_pitch + element * p.heads + index;
    return static_cast<const T*>(p.x) + row * p.x_pitch + first_column(part) + element;
  }

  template <class T>
  DEVICE const T* z(int64_t row) const {
    return static_cast<const T*>(p.x) + row * p.x_pitch + convolved() + index * p.size;
  }

  template <class T>
  DEVICE T* out(int64_t row) const {
    return static_cast<T*>(p.out) + (row * p.heads + index) * p.size;
  }

  DEVICE float* matrix(int slot) const { return p.records + slot * p.slot_floats + int64_t(index) * p.record_floats; }

  // The noted inputs at the settled place. Those of the places before it lie at negative rows.
  DEVICE float* noted(int slot) const { return matrix(slot) + p.size * p.key_size + (p.taps - 1) * channels(); }
  DEVICE float& settled(int slot) const { return noted(slot)[p.most_drafts * channels()]; }

  DEVICE Decay decay() const { return {expf(p.log_rates[index]), p.step_bias[index]}; }
};

// The sum over each aligned group of kLanes lanes.
template <int kLanes>
DEVICE float lanes_sum(float x) {
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

}  // namespace warpnet
