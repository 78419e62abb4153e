// The exponential and the activations, to a few steps of float32. NaNs flow through.
#pragma once

#include "cpu/simd.h"

namespace warpnet::cpu {
namespace {

// The coefficients are given highest power first.
template <class... Lower>
WARPNET_INLINE Floats polynomial(Floats x, float highest, Lower... lower) {
  Floats total = splat(highest);
  ((total = multiply_add(total, x, splat(lower))), ...);
  return total;
}

// 2^n * exp(x - n ln 2). At the two ends of the range, the bits of 2^n are those of 0 and of infinity.
WARPNET_INLINE Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // a sum with this has n + 127 in its low bits
  x = smaller(larger(x, splat(-88.0f)), splat(89.0f));
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  const Floats rest = multiply_add(n, splat(1.90465430e-9f), multiply_add(n, splat(-0.693147182f), x));
  const Floats series = polynomial(rest, 1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1.f, 1.f);
  return series * (Floats)((Words)shifted << 23);
}

WARPNET_INLINE Floats times_sigmoid(Floats x, Floats of) { return x / (1.0f + exponential(-of)); }

// Both GELUs are x * sigmoid(2x * p(x²)), with the polynomials of warpnet/backends/numpy/activations.py.
WARPNET_INLINE Floats gelu_logit(Floats x) {
  return 2.0f * x *
         polynomial(x * x, 1.75617125e-9f, -1.32263357e-7f, 3.96474462e-6f, -5.53061947e-5f, -3.25949734e-5f,
                    0.0363330846f, 0.797884941f);
}

WARPNET_INLINE Floats activate(Floats x, Activation activation) {
  const Floats square = x * x;
  switch (activation) {
    case Activation::kGelu:
      return times_sigmoid(x, gelu_logit(x));
    case Activation::kGeluTanh:
      return times_sigmoid(x, 2.0f * x * polynomial(square, 0.0356774081f, 0.797884561f));
    case Activation::kRelu:
      return larger(x, Floats{});
    case Activation::kSilu:
      return times_sigmoid(x, x);
    case Activation::kTanh:  // near 0 the difference would cancel, so the Taylor series serves there
      return square < 0.0625f ? x * polynomial(square, 62 / 2835.f, -17 / 315.f, 2 / 15.f, -1 / 3.f, 1.f)
                              : 1.0f - 2.0f / (1.0f + exponential(2.0f * x));
    default:
      return x;
  }
}

// In three loops: in one, the processor would wait on a single long chain of dependent instructions.
void gelu_all(float* values, long count) {
  constexpr long kVectors = 48;
  for (Floats steps[kVectors]; count > 0; count -= kVectors * kLanes, values += kVectors * kLanes) {
    const long vectors = least(count / kLanes, kVectors);
    for (long i = 0; i < vectors; ++i) steps[i] = -gelu_logit(read<Floats>(values + i * kLanes));
    for (long i = 0; i < vectors; ++i) steps[i] = exponential(steps[i]);
    for (long i = 0; i < vectors; ++i)
      write(values + i * kLanes, read<Floats>(values + i * kLanes) / (1.0f + steps[i]));
  }
}

// `count` is a multiple of `kLanes`. The commonest activations have loops of their own.
void activate_all(float* values, long count, Activation activation) {
  const auto loop = [&](Activation known) __attribute__((always_inline)) {
    for (long i = 0; i < count; i += kLanes) write(values + i, activate(read<Floats>(values + i), known));
  };
  if (activation == Activation::kGelu) return gelu_all(values, count);
  if (activation == Activation::kSilu) return loop(Activation::kSilu);
  if (activation != Activation::kNone) loop(activation);
}

}  // namespace
}  // namespace warpnet::cpu
