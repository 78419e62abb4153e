// Reductions and running sums along the middle axis of [outer, length, inner], bound by memory bandwidth.
//
// A block takes one part of that axis. In a reduction a thread reads 16 bytes at a time: neighbouring columns or, where
// `inner` is 1, neighbouring steps of a row, between its first and last 16-byte boundaries. The threads of a
// column then merge in a fixed order. A long axis takes a second launch, over the results of its parts.
#include <climits>

#include "tensors/elements.cuh"

namespace warpnet {
namespace {

// A thread's place. A thread with nothing to do has no steps, but still meets the block's barriers.
struct Share {
  int64_t outer, column, first;  // `first` is the part's first step
  int lane, part, steps;

  // `width` is the number of columns that a thread takes.
  static int64_t blocks(const AlongParams& p, int width) {
    return ceil_div(p.outer, kReduceThreads / (p.across * p.along)) * p.parts * ceil_div(p.inner, p.across * width);
  }

  DEVICE Share(const AlongParams& p, int width) {
    const unsigned bands = (p.inner - 1 >> __ffs(p.across * width) - 1) + 1, rest = blockIdx.x / bands;
    const int across_bits = __ffs(p.across) - 1, row_bits = across_bits + __ffs(p.along) - 1;
    part = rest % p.parts, lane = threadIdx.x >> across_bits & p.along - 1;
    outer = int64_t(rest / p.parts) * (kReduceThreads >> row_bits) + (threadIdx.x >> row_bits);
    column = (int64_t(blockIdx.x - rest * bands) * p.across + (threadIdx.x & p.across - 1)) * width;
    first = int64_t(part) * p.span;
    steps = outer < p.outer && column < p.inner ? min(p.length - first, int64_t(p.span)) : 0;
  }

  DEVICE int64_t offset(const AlongParams& p) const { return (outer * p.length + first) * p.inner + column; }
  DEVICE int64_t result(const AlongParams& p) const { return (outer * p.parts + part) * p.inner + column; }
};

// A NaN beats every number, and of equal maxima the first wins, as in NumPy.
template <class Number, Reduction kKind>
struct Running {
  Number value;
  int place;

  static DEVICE Running empty() {
    if constexpr (kKind == Reduction::kSum)
      return {0, 0};
    else if constexpr (std::is_same_v<Number, int>)
      return {INT_MIN, INT_MAX};
    else
      return {-INFINITY, INT_MAX};
  }

  static DEVICE bool beats(Number a, Number b) { return !(a <= b) && b == b; }

  // Takes in an element that lies after all those so far.
  DEVICE void add(Number other, int other_place) {
    if constexpr (kKind == Reduction::kSum)
      value = plus(value, other);
    else if constexpr (kKind == Reduction::kArgmax)
      *this = beats(other, value) ? Running{other, other_place} : *this;
    else if constexpr (std::is_same_v<Number, int>)
      value = max(value, other);
    else
      value = max_or_nan(value, other);
  }

  DEVICE void merge(Running other) {
    if (kKind == Reduction::kArgmax && !beats(value, other.value)) place = min(place, other.place);
    add(other.value, other.place);
  }
};

// Leaves the result of the threads `along` the axis in the first of them.
template <class State, int kCount>
DEVICE void merge_lanes(const AlongParams& p, int lane, State (&states)[kCount], State (*shared)[kReduceThreads]) {
  for (int half = p.along / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (lane >= half && lane < 2 * half) shared[i][threadIdx.x] = states[i];  // each thread writes at most once
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (lane < half) states[i].merge(shared[i][threadIdx.x + half * p.across]);
    }
  }
}

template <Reduction kKind, class Number, int kCount>
DEVICE void finish(const AlongParams& p, const Share& share, Running<Number, kKind> (&states)[kCount]) {
  __shared__ Running<Number, kKind> shared[kCount][kReduceThreads];
  merge_lanes(p, share.lane, states, shared);
  if (share.lane || !share.steps) return;
  const int count = min(p.inner - share.column, int64_t(kCount));
  Number values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = states[i].value;
    if constexpr (kKind == Reduction::kSum && std::is_same_v<Number, float>) values[i] /= p.divisor;
    if (kKind == Reduction::kArgmax && i < count) {
      const int step = values[i] == states[i].empty().value ? 0 : states[i].place;  // all had the lowest value
      p.places[share.result(p) + i] =
          p.earlier_places ? p.earlier_places[share.offset(p) + step * p.inner + i] : share.first + step;
    }
  }
  if (p.out) store_numbers(p.out, p.out_dtype, share.result(p), values, count);
}

// The first `count` elements at any address, without a branch, so that the loads of several vectors overlap.
template <class T>
DEVICE Vector<T> load_each(const T* from, int count) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  Vector<T> vector{};
#pragma unroll
  for (int i = 0; i < Vector<T>::kSize; ++i) {
    const uint32_t bits = i < count ? reinterpret_cast<const Bits*>(from)[i] : 0;
    vector.words[i * sizeof(T) / 4] |= bits << i * sizeof(T) % 4 * 8;
  }
  return vector;
}

template <class T, Reduction kKind, bool kRows>
__global__ void __launch_bounds__(kReduceThreads, kRows ? 4 : 3) reduce(const __grid_constant__ AlongParams p) {
  using E = Elements<T>;
  using State = Running<typename E::Number, kKind>;
  constexpr int kSize = E::kSize, kCount = kRows ? 1 : kSize, kInFlight = 4;
  const Share share(p, kCount);
  const auto* x = static_cast<const typename E::Stored*>(p.x) + share.offset(p);
  const int width = min(p.inner - share.column, int64_t(kSize)), stride = kRows ? p.along * kSize : p.along;
  const int head = kRows ? min(int(-reinterpret_cast<uintptr_t>(x) % 16 / sizeof(T)), share.steps) : 0;
  const int end = kRows ? head + (share.steps - head) / kSize * kSize : share.steps;
  const bool aligned = kRows || (p.inner % kSize == 0 && is_aligned(x, 16));
  const auto nothing = E::Vec::filled(E::stored(State::empty().value));
  State states[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) states[i] = State::empty();

  wait_for_previous_kernel();
  // A row's elements outside its whole vectors are few, and a thread's first is on its way during the loop.
  const int loose = kRows ? head + share.steps - end : 0;
  const auto loose_step = [&](int index) { return index < head ? index : end + index - head; };
  const auto first_loose = share.lane < loose ? x[loose_step(share.lane)] : typename E::Stored{};
#pragma unroll 1
  for (int step = head + share.lane * (kRows ? kSize : 1); step < end;) {
    typename E::Vec vectors[kInFlight];
    const auto load_all = [&](auto load) {
#pragma unroll
      for (int v = 0, at = step; v < kInFlight; ++v, at += stride) {
        vectors[v] = nothing;
        if (at < end) vectors[v] = load(x + (kRows ? at : at * p.inner));
      }
    };
    if (aligned) {
      load_all([](const auto* from) { return E::Vec::load(from); });
    } else if (step + (kInFlight - 1) * stride < end) {
#pragma unroll
      for (int v = 0; v < kInFlight; ++v) vectors[v] = load_each(x + (step + v * stride) * p.inner, width);
    } else {
      load_all([&](const auto* from) { return load_each(from, width); });
    }
#pragma unroll
    for (int v = 0; v < kInFlight; ++v, step += stride) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) states[i].add(E::number(vectors[v][i]), kRows ? step + i : step);
    }
  }
#pragma unroll 1
  for (int index = share.lane; index < loose; index += p.along)
    states[0].merge({E::number(index == share.lane ? first_loose : x[loose_step(index)]), loose_step(index)});
  if constexpr (kRows) {
    State total[] = {states[0]};
#pragma unroll
    for (int i = 1; i < kSize; ++i) total[0].merge(states[i]);
    finish(p, share, total);
  } else {
    finish(p, share, states);
  }
}

// A thread sums kScanSteps neighbouring steps of one column, then adds the sums of the threads before it.
template <class T>
__global__ void __launch_bounds__(kReduceThreads) scan(const __grid_constant__ AlongParams p) {
  using E = Elements<T>;
  using Number = typename E::Number;
  __shared__ Number totals[kReduceThreads];
  const Share share(p, 1);
  const T* x = static_cast<const T*>(p.x) + share.offset(p);
  T* out = static_cast<T*>(p.out) + share.offset(p);
  wait_for_previous_kernel();
  Number carried = share.part && share.steps ? static_cast<const Number*>(p.totals)[share.result(p) - p.inner] : 0;
  for (int start = 0; start < p.span; start += p.along * kScanSteps) {
    const int first = start + share.lane * kScanSteps;
    Number sums[kScanSteps];
    if (p.inner == 1) {
#pragma unroll
      for (int v = 0; v < kScanSteps; v += E::kSize) {
        const auto vector = E::Vec::load(reinterpret_cast<const typename E::Stored*>(x), first + v, share.steps);
#pragma unroll
        for (int i = 0; i < E::kSize; ++i) sums[v + i] = E::number(vector[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kScanSteps; ++i) sums[i] = first + i < share.steps ? Number(x[(first + i) * p.inner]) : 0;
    }
#pragma unroll
    for (int i = 1; i < kScanSteps; ++i) sums[i] = plus(sums[i - 1], sums[i]);
    Number total = totals[threadIdx.x] = sums[kScanSteps - 1];
    __syncthreads();
    for (int distance = 1; distance < p.along; distance *= 2) {
      if (share.lane >= distance) total = plus(totals[threadIdx.x - distance * p.across], total);
      __syncthreads();
      totals[threadIdx.x] = total;
      __syncthreads();
    }
    const Number before = share.lane ? plus(carried, totals[threadIdx.x - p.across]) : carried;
    carried = plus(carried, totals[threadIdx.x + (p.along - 1 - share.lane) * p.across]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kScanSteps; ++i) sums[i] = plus(before, sums[i]);
    if (p.inner == 1) {
      store_numbers(out, p.out_dtype, first, sums, min(share.steps - first, kScanSteps));
      continue;
    }
#pragma unroll
    for (int i = 0; i < kScanSteps; ++i) {
      if (first + i < share.steps) out[(first + i) * p.inner] = T(sums[i]);
    }
  }
}

template <class T, Reduction kKind>
void launch_reduce(const AlongParams& p, Queue& queue) {
  if (p.inner == 1) return queue.launch(reduce<T, kKind, true>, {Share::blocks(p, 1), kReduceThreads}, p);
  queue.launch(reduce<T, kKind, false>, {Share::blocks(p, Elements<T>::kSize), kReduceThreads}, p);
}

template <class T>
void launch_scan(const AlongParams& p, Queue& queue) {
  queue.launch(scan<T>, {Share::blocks(p, 1), kReduceThreads}, p);
}

const bool registered = for_each_type<float, half, bfloat16, int>([](auto value) {
  using T = decltype(value);
  add_launcher("reduce_sum." + Elements<T>::name(), launch_reduce<T, Reduction::kSum>);
  add_launcher("reduce_max." + Elements<T>::name(), launch_reduce<T, Reduction::kMax>);
  add_launcher("reduce_argmax." + Elements<T>::name(), launch_reduce<T, Reduction::kArgmax>);
  add_launcher("scan." + Elements<T>::name(), launch_scan<T>);
});

}  // namespace
}  // namespace warpnet
