// Element-by-element arithmetic, bound by memory bandwidth. A thread takes 16 bytes of neighbouring elements.
//
// map covers broadcasts, strided views and conversions; it is named after the dtype that it reads.
// place copies a tensor into its part of a concatenation, and rope rotates pairs of elements.
#include "tensors/elements.cuh"

#include "common/activation.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 256;

DEVICE int64_t thread_index() { return int64_t(blockIdx.x) * kThreads + threadIdx.x; }

// The `count` elements of a view from the one with row-major index `first`.
template <class T>
DEVICE Vector<T> gather(const T* data, const Axes& axes, const int64_t* strides, int64_t first, int count) {
  constexpr int kSize = Vector<T>::kSize;
  const int last = axes.rank - 1;
  const int64_t width = axes.sizes[last].value, step = strides[last];
  int64_t row = first, column = axes.sizes[last].split(row);
  const T* at = data + axes.offset(row, strides, last) + column * step;
  if (column + kSize <= width) {
    if (step == 0) return Vector<T>::filled(*at);
    if (step == 1 && is_aligned(at, 16)) return Vector<T>::load(at);
  }
  T found[kSize];
  int room = min(width - column, int64_t(kSize));
#pragma unroll
  for (int i = 0; i < kSize; ++i, --room, at += step) {
    if (room == 0) at = data + axes.offset(++row, strides, last), room = min(width, int64_t(kSize));
    found[i] = i < count ? *at : T(0.0f);
  }
  float values[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) values[i] = found[i];
  return Vector<T>::from(values);
}

template <class T>
DEVICE Vector<T> operand(const void* data, bool flat, const Axes& axes, const int64_t* strides, int64_t first,
                         int count) {
  if (!data) return {};
  const T* typed = static_cast<const T*>(data);
  return flat ? Vector<T>::load(typed + first, 0, count) : gather(typed, axes, strides, first, count);
}

// For a 16-bit result, through the special-function unit.
DEVICE float fast_power(float base, float exponent) {
  const float size = exponent == 0 || fabsf(base) == 1 ? 1 : exp2f(exponent * __log2f(fabsf(base)));
  if (!signbit(base)) return size;
  if (exponent != rintf(exponent)) return base == 0 || base == -INFINITY ? size : NAN;
  return exponent / 2 != rintf(exponent / 2) ? -size : size;
}

// With each branch outside its loop over the values, their chains of instructions interleave.
template <class T, class Number, int kCount>
DEVICE void compute(const MapParams& p, Number (&a)[kCount], const Number (&b)[kCount]) {
  using Operand = std::conditional_t<Elements<T>::kWhole, unsigned, float>;  // so that overflow wraps
  const auto each = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) a[i] = function(Operand(a[i]), Operand(b[i]));
  };
  if (p.combine == Operator::kAdd) each([](auto x, auto y) { return x + y; });
  if (p.combine == Operator::kMultiply) each([](auto x, auto y) { return x * y; });
  if (p.combine == Operator::kSubtract) each([](auto x, auto y) { return x - y; });
  if constexpr (!Elements<T>::kWhole) {
    constexpr bool kExact = sizeof(T) == 4;
    if (p.combine == Operator::kDivide) each([](float x, float y) { return x / y; });
    if (p.combine == Operator::kPower) each([](float x, float y) { return kExact ? powf(x, y) : fast_power(x, y); });
    activate<T>(p.activation, a);
    if (p.function == Function::kNone) return;
    if (p.function == Function::kSigmoid) each([](float x, float) { return sigmoid<T>(x); });
    if (p.function == Function::kExp) each([](float x, float) { return expf(x); });
    if (p.function == Function::kLog) each([](float x, float) { return kExact ? logf(x) : __logf(x); });
    if (p.function == Function::kSqrt) each([](float x, float) { return sqrtf(x); });
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    map(const __grid_constant__ MapParams p, const __grid_constant__ Axes axes) {
  using E = Elements<T>;
  using Number = typename E::Number;
  wait_for_previous_kernel();
  const int64_t first = thread_index() * E::kSize;
  if (first >= p.count) return;
  const int count = min(p.count - first, int64_t(E::kSize));
  const auto a = operand<typename E::Stored>(p.a, p.a_flat, axes, p.a_strides, first, count);
  const auto b = operand<typename E::Stored>(p.b, p.b_flat, axes, p.b_strides, first, count);
  const Number scalar = p.scalar;
  Number values[E::kSize], others[E::kSize];
#pragma unroll
  for (int i = 0; i < E::kSize; ++i)
    values[i] = p.a ? E::number(a[i]) : scalar, others[i] = p.b ? E::number(b[i]) : scalar;
  compute<T>(p, values, others);
  store_numbers(p.out, p.out_dtype, first, values, count);
}

// T stands for any type of its size.
template <class T>
__global__ void __launch_bounds__(kThreads) place(const PlaceParams p, const LongDivisor width) {
  constexpr int kSize = 16 / sizeof(T);
  wait_for_previous_kernel();
  int64_t first = thread_index() * kSize, row = first, column = width.split(row);
  if (first >= p.count) return;
  const T* from = static_cast<const T*>(p.source) + first;
  T* to = static_cast<T*>(p.out) + row * p.pitch + column;
  if (column + kSize <= p.width && is_aligned(from, 16) && is_aligned(to, 16)) {
    *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
    return;
  }
  T found[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) found[i] = first + i < p.count ? from[i] : 0;
#pragma unroll
  for (int i = 0; i < kSize; ++i, ++to) {
    if (first + i < p.count) *to = found[i];
    if (++column == p.width) column = 0, to += p.pitch - p.width;
  }
}

// A thread takes one pair of one token, in every head.
template <class T>
__global__ void __launch_bounds__(kThreads) rope(const RopeParams p) {
  const int64_t token = thread_index() / p.pairs;
  const int pair = thread_index() - token * p.pairs;
  wait_for_previous_kernel();
  if (token >= p.tokens) return;
  // The angle is a float32 product, as in training. Whole turns are taken off it in float64, which keeps its digits.
  const double turns = __fmul_rn(float(p.positions[token]), p.frequencies[pair]) * 0.15915494309189535;
  float sine, cosine;
  sincospif(2 * (turns - rint(turns)), &sine, &cosine);
  const int64_t first = token * p.heads * 2 * p.pairs + pair;
  const T* __restrict__ x = static_cast<const T*>(p.x) + first;
  T* __restrict__ out = static_cast<T*>(p.out) + first;
#pragma unroll 4
  for (int head = 0; head < p.heads; ++head, x += 2 * p.pairs, out += 2 * p.pairs) {
    const float low = x[0], high = x[p.pairs];
    out[0] = T(low * cosine - high * sine), out[p.pairs] = T(high * cosine + low * sine);
  }
}

template <class T>
void launch_map(const MapParams& p, Queue& queue) {
  queue.launch(map<T>, {ceil_div(p.count, kThreads * Elements<T>::kSize), kThreads}, p, Axes(p.rank, p.shape));
}

template <class T>
void launch_place(const PlaceParams& p, Queue& queue) {
  queue.launch(place<T>, {ceil_div(p.count, int(kThreads * 16 / sizeof(T))), kThreads}, p, LongDivisor(p.width));
}

template <class T>
void launch_rope(const RopeParams& p, Queue& queue) {
  queue.launch(rope<T>, {ceil_div(p.tokens * p.pairs, kThreads), kThreads}, p);
}

const bool registered = for_each_type<float, half, bfloat16, int>([](auto value) {
  using T = decltype(value);
  add_launcher("map." + Elements<T>::name(), launch_map<T>);
  add_launcher("place." + Elements<T>::name(), launch_place<std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>);
  if constexpr (!Elements<T>::kWhole) add_launcher<T>("rope", launch_rope<T>);
});

}  // namespace
}  // namespace warpnet
