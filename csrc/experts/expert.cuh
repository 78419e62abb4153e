// What the projections of experts share: their tiles, and the gate.
#pragma once

#include "common/activation.cuh"
#include "decode/overlap.cuh"
#include "interface/experts.h"

namespace warpnet {

// `count` places from `first`, which all belong to one expert.
struct ExpertTile {
  int expert, first, count;

  static DEVICE ExpertTile at(const ExpertParams& p, int index) {
    const int4 entry = __ldcg(reinterpret_cast<const int4*>(p.tiles) + index);
    return {entry.x, entry.y, entry.z};
  }

  // The row of x for one of the tile's places.
  DEVICE int source(const ExpertParams& p, int within) const {
    return p.sources ? __ldcg(p.sources + first + within) : first + within;
  }
};

// The first row of an expert's gate or only projection, or of its up projection, in the stack.
DEVICE int first_row(const ExpertParams& p, int expert, int up = 0) { return ((expert << p.gated) + up) * p.n; }

template <class T>
DEVICE float bias_at(const ExpertParams& p, int row) {
  return p.bias ? float(static_cast<const T*>(p.bias)[row]) : 0;
}

// Replaces each of `gates` with the hidden unit that it makes with the same one of `ups`.
template <class T, int kCount>
DEVICE void apply_gate(const ExpertParams& p, float (&gates)[kCount], const float (&ups)[kCount]) {
  activate<T>(p.activation, gates);
  const auto capped = [&](float x) { return -max_or_nan(-x, -p.limit); };
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (p.limit) {
      const float gate = capped(gates[i]);
      gates[i] = gate * sigmoid<T>(p.alpha * gate) * (capped(max_or_nan(ups[i], -p.limit)) + 1);
    } else {
      gates[i] *= ups[i];
    }
  }
}

}  // namespace warpnet
