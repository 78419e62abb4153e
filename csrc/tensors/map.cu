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
template <class T, class Index>
DEVICE Vector<T> gather(const T* data, const View<Index>& view, Index first, int count) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  constexpr int kSize = Vector<T>::kSize;
  const Index width = view.sizes[0].value, step = view.strides[0];
  Index row = first, column = view.sizes[0].split(row), at = view.offset(row, 1) + column * step;
  const Bits* from = reinterpret_cast<const Bits*>(data);
  uint32_t found[kSize] = {};
  if (column + kSize <= width) {
    if (step == 0) return Vector<T>::filled(data[at]);
    if (step == 1 && is_aligned(data + at, 16)) return Vector<T>::load(data + at);
#pragma unroll
    for (int i = 0; i < kSize; ++i) found[i] = from[at + i * step];
  } else {
#pragma unroll 1
    for (int done = 0;; done += width - column, column = 0, at = view.offset(++row, 1)) {  // a row at a time
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (i >= done && i < count && i - done < width - column) found[i] = from[at + (i - done) * step];
      }
      if (width - column >= count - done) break;
    }
  }
  Vector<T> vector{};
#pragma unroll
  for (int i = 0; i < kSize; ++i) vector.words[i * 4 / kSize] |= found[i] << i * sizeof(T) % 4 * 8;
  return vector;
}

template <class T, class Index>
DEVICE Vector<T> operand(const void* data, bool flat, const View<Index>& view, Index first, int count) {
  if (!data) return {};
  const T* typed = static_cast<const T*>(data);
  return flat ? Vector<T>::load(typed + first, 0, count) : gather(typed, view, first, count);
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

template <class T, class Index>
__global__ void __launch_bounds__(kThreads)
    map(const __grid_constant__ MapParams p, const __grid_constant__ View<Index> a_view,
        const __grid_constant__ View<Index> b_view) {
  using E = Elements<T>;
  using Number = typename E::Number;
  wait_for_previous_kernel();
  const Index first = thread_index() * E::kSize;
  const int count = max(min(Index(p.count) - first, Index(E::kSize)), Index(0));
  if (!count) return;
  const auto a = operand<typename E::Stored>(p.a, p.a_flat, a_view, first, count);
  const auto b = operand<typename E::Stored>(p.b, p.b_flat, b_view, first, count);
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
__global__ void __launch_bounds__(kThreads) place(const PlaceParams p, const IndexDivisor<int64_t> width) {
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
  const int64_t most = std::max({p.count, reach(p.rank, p.shape, p.a_strides), reach(p.rank, p.shape, p.b_strides)});
  with_index(most, [&](auto index) {
    using Index = decltype(index);
    queue.launch(map<T, Index>, {ceil_div(p.count, kThreads * Elements<T>::kSize), kThreads}, p,
                 View<Index>(p.rank, p.shape, p.a_strides), View<Index>(p.rank, p.shape, p.b_strides));
  });
}

template <class T>
void launch_place(const PlaceParams& p, Queue& queue) {
  queue.launch(place<T>, {ceil_div(p.count, int(kThreads * 16 / sizeof(T))), kThreads}, p,
               IndexDivisor<int64_t>(p.width));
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
