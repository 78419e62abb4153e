// Activations in float32. For a 16-bit result T they use the special-function unit, whose error is far below that
// result's last place; for a float32 result they use the maths library.
#pragma once

#include "common/ptx.cuh"

namespace warpnet {

template <class T>
DEVICE float sigmoid(float x) {
  if constexpr (sizeof(T) == 4) return 1 / (1 + expf(-x));
  return fast_reciprocal(1 + fast_exp2(-kLog2E * x));
}

// x * Phi(x) = max(x, 0) - |x| * Phi(-|x|). The polynomial is a minimax fit of log2 Phi(-a) on [0, 6], which leaves
// an error under 2.5e-7. It costs one exponential, where erf formulas need a reciprocal as well.
template <class T>
DEVICE float gelu(float x) {
  if constexpr (sizeof(T) == 4) return 0.5f * x * erfcf(-0.70710678118654752f * x);
  const float a = fminf(fabsf(x), 6);
  float log_tail = 3.53604525e-05f;
  log_tail = log_tail * a - 0.000783948667f;
  log_tail = log_tail * a + 0.00810449533f;
  log_tail = log_tail * a - 0.053394038f;
  log_tail = log_tail * a - 0.458841198f;
  log_tail = log_tail * a - 1.15115543f;
  log_tail = log_tail * a - 1.00000011f;
  return max_or_nan(x, 0) - a * fast_exp2(log_tail);
}

template <class T>
DEVICE float hyperbolic_tangent(float x) {
  if constexpr (sizeof(T) == 4) return tanhf(x);
  return fabsf(x) < 0.005f ? x : 2 * sigmoid<T>(2 * x) - 1;  // near 0 the subtraction would cancel every digit
}

// Calls `apply` once with the activation as a function of one value, unless there is none. With the branch outside
// the loop over the values, their chains of instructions interleave.
template <class T, class Apply>
DEVICE void activate(Activation activation, Apply apply) {
  if (activation == Activation::kNone) return;
  const bool is_silu = activation == Activation::kSilu;
  // SiLU's cubic term is not quite 0, which would turn an infinity into NaN.
  const float linear = is_silu ? 1 : 1.5957691216057308f, cubic = is_silu ? 1e-30f : 0.07135481627260025f;
  if (activation >= Activation::kRelu) {
    if (activation > Activation::kRelu) return apply([](float x) { return hyperbolic_tangent<T>(x); });
    return apply([](float x) { return max_or_nan(x, 0); });
  }
  if (activation > Activation::kGelu) {  // SiLU and the tanh GELU differ only in these two numbers
    return apply([=](float x) { return x * sigmoid<T>(x * (linear + cubic * x * x)); });
  }
  apply([](float x) { return gelu<T>(x); });
}

template <class T, int kCount>
DEVICE void activate(Activation activation, float (&values)[kCount]) {
  activate<T>(activation, [&](auto function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = function(values[i]);
  });
}

}  // namespace warpnet
