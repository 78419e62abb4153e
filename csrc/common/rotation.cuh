// The norm and rotary position embedding (RoPE) of one vector of a head, as Rotation in warpnet/core/operands.py
// defines them.
//
// Each element is `own * cosine + partner * sine`, with the sine's sign folded in. A thread reads its partners itself,
// so any rotated width works without an exchange; an element that passes through is its own partner, at angle 0.
#pragma once

#include "common/ptx.cuh"
#include "interface/attention.h"

namespace warpnet {

// The lanes that share a head's norm.
template <class T>
__host__ DEVICE int lanes_for_head(int head_size) {
  int lanes = 1;
  while (lanes * Vector<T>::kSize < head_size) lanes *= 2;
  return lanes;
}

__host__ DEVICE bool has_norms(const RotaryParams& p) { return p.gains[0] || p.gains[1] || p.value_norm; }

// kAligned promises that a head, and each half of its rotated part, is whole and aligned vectors.
template <class T, bool kAligned>
class Rope {
  static constexpr int kSize = Vector<T>::kSize;

 public:
  struct Pair {
    Vector<T> own, partner;
  };

  // For a head's elements from `first`. Past its end they are zeros.
  DEVICE Rope(const RotaryParams& p, int first) : first_(first), half_(p.rotated / 2), size_(p.head_size) {}

  DEVICE void load_angles(const RotaryParams& p, int64_t row) {
    const float* angles = p.angles + (half_ ? int64_t(p.positions[row]) * p.rotated : 0);
    constexpr int kStep = kAligned ? 4 : 1;
#pragma unroll
    for (int i = 0; i < kSize; i += kStep) {
      const int at = first_ + i, pair = at < half_ ? at : at - half_;
      auto cosine = Vector<float>::filled(1), sine = Vector<float>::filled(0);
      if (pair < half_ && kAligned) {
        cosine = Vector<float>::load(angles + pair), sine = Vector<float>::load(angles + half_ + pair);
      } else if (pair < half_) {
        cosine = Vector<float>::filled(angles[pair]), sine = Vector<float>::filled(angles[half_ + pair]);
      }
#pragma unroll
      for (int j = 0; j < kStep; ++j) cosine_[i + j] = cosine[j], sine_[i + j] = at < half_ ? -sine[j] : sine[j];
    }
  }

  // Reads this thread's part of a head, or of a norm's weight, if `wanted`. `read` loads an aligned vector.
  template <class Read>
  DEVICE Pair load(const T* head, bool wanted, float otherwise, Read read) const {
    Pair pair{Vector<T>::filled(otherwise), Vector<T>::filled(otherwise)};
    if (!wanted || first_ >= size_) return pair;
    if constexpr (kAligned) {
      return {read(head + first_), read(head + partner(first_))};
    } else {
      float own[kSize], partners[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        own[i] = first_ + i < size_ ? float(head[first_ + i]) : 0;
        partners[i] = first_ + i < size_ ? float(head[partner(first_ + i)]) : 0;
      }
      return {Vector<T>::from(own), Vector<T>::from(partners)};
    }
  }

  DEVICE Pair load(const T* head, bool wanted, float otherwise) const {
    return load(head, wanted, otherwise, [](const T* from) { return Vector<T>::load(from); });
  }

  // A warp holds only part of a wide head. These are the squares at this lane's place in the other parts.
  DEVICE float other_squares(const T* head, bool wanted) const {
    float squares = 0;
#pragma unroll 1
    for (int at = first_ % (32 * kSize); wanted && at < size_; at += 32 * kSize) {
#pragma unroll(kAligned ? kSize : 1)
      for (int i = 0; i < kSize; ++i) {
        const float x = at != first_ && (kAligned || at + i < size_) ? float(__ldcg(head + at + i)) : 0;
        squares += x * x;
      }
    }
    return squares;
  }

  // What the RMS norm multiplies a head by, given any `other_squares`. The whole warp must call it.
  DEVICE float inverse_rms(const Pair& x, int lanes, float eps, float squares) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) squares += x.own[i] * x.own[i];
    for (int distance = 1; distance < min(lanes, 32); distance *= 2)
      squares += __shfl_xor_sync(kAllLanes, squares, distance);
    return rsqrtf(squares * fast_reciprocal(size_) + eps);
  }

  DEVICE Vector<T> operator()(const Pair& x, const Pair& gain, float scale) const {
    float values[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      values[i] = (x.own[i] * (gain.own[i] * cosine_[i]) + x.partner[i] * (gain.partner[i] * sine_[i])) * scale;
    }
    return Vector<T>::from(values);
  }

  // For values, which do not turn.
  DEVICE Vector<T> scaled(const Pair& x, float scale) const {
    float values[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = x.own[i] * scale;
    return Vector<T>::from(values);
  }

 private:
  DEVICE int partner(int at) const { return at < half_ ? at + half_ : at < 2 * half_ ? at - half_ : at; }

  const int first_, half_, size_;
  float cosine_[kSize], sine_[kSize];
};

}  // namespace warpnet
