// Element-by-element arithmetic, bound by memory bandwidth.
//
// map moves 16 bytes a thread between contiguous tensors of one float dtype. map_strided takes one element a thread and
// covers the rest: broadcasts, views, conversions and integers. copy moves aligned bytes, to or from pinned host
// memory.
#include "common/activation.cuh"
#include "interface/elementwise.h"

namespace warpnet {
namespace {

constexpr int kThreads = 256;

DEVICE int64_t thread_index() { return int64_t(blockIdx.x) * kThreads + threadIdx.x; }

template <class Number>
DEVICE Number combine(Combine how, Number a, Number b) {
  return how == Combine::kAdd ? a + b : how == Combine::kMultiply ? a * b : a;
}

template <class T>
__global__ void __launch_bounds__(kThreads) map(const MapParams p) {
  constexpr int kSize = Vector<T>::kSize;
  wait_for_previous_kernel();
  const int64_t first = thread_index() * kSize;
  if (first >= p.count) return;
  const int count = min(p.count - first, int64_t(kSize));
  const auto a = Vector<T>::load(static_cast<const T*>(p.a) + first, 0, count);
  const auto b = p.b ? Vector<T>::load(static_cast<const T*>(p.b) + first, 0, count) : Vector<T>{};
  float values[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) values[i] = combine(p.combine, a[i], p.b ? b[i] : float(p.scalar));
  activate<T>(p.activation, values);
  Vector<T>::from(values).store(static_cast<T*>(p.out) + first, 0, count);
}

DEVICE float load_float(const void* data, int64_t index, Dtype dtype) {
  if (dtype == Dtype::kFloat16) return static_cast<const half*>(data)[index];
  if (dtype == Dtype::kBfloat16) return static_cast<const bfloat16*>(data)[index];
  return static_cast<const float*>(data)[index];
}

template <class Number>
DEVICE void store(void* data, int64_t index, Dtype dtype, Number value) {
  if (dtype == Dtype::kFloat32) static_cast<float*>(data)[index] = value;
  if (dtype == Dtype::kFloat16) static_cast<half*>(data)[index] = float(value);
  if (dtype == Dtype::kBfloat16) static_cast<bfloat16*>(data)[index] = float(value);
  if (dtype == Dtype::kInt32) static_cast<int*>(data)[index] = value;
}

__global__ void __launch_bounds__(kThreads) map_strided(const __grid_constant__ MapParams p) {
  wait_for_previous_kernel();
  const int64_t index = thread_index();
  if (index >= p.count) return;
  int64_t a = 0, b = 0, rest = index;
  for (int axis = p.rank - 1; axis >= 0; --axis) {
    const int64_t outer = axis ? rest / p.shape[axis] : 0, coordinate = rest - outer * p.shape[axis];
    a += coordinate * p.a_strides[axis];
    b += coordinate * p.b_strides[axis];
    rest = outer;
  }
  if (p.in_dtype == Dtype::kInt32) {  // unsigned, so that overflow wraps as it does in NumPy
    const unsigned other = p.b ? static_cast<const unsigned*>(p.b)[b] : int(p.scalar);
    store(p.out, index, p.out_dtype, int(combine(p.combine, static_cast<const unsigned*>(p.a)[a], other)));
  } else {
    const float other = p.b ? load_float(p.b, b, p.in_dtype) : float(p.scalar);
    float value[] = {combine(p.combine, load_float(p.a, a, p.in_dtype), other)};
    activate<float>(p.activation, value);
    store(p.out, index, p.out_dtype, value[0]);
  }
}

// `count` is in units of 16 bytes.
__global__ void __launch_bounds__(kThreads) copy(const CopyParams p) {
  wait_for_previous_kernel();
  if (thread_index() < p.count)
    static_cast<uint4*>(p.out)[thread_index()] = static_cast<const uint4*>(p.source)[thread_index()];
}

// `count` is in units of 4 bytes.
__global__ void __launch_bounds__(kThreads) clear(const CopyParams p) {
  wait_for_previous_kernel();
  if (thread_index() < p.count) static_cast<uint32_t*>(p.out)[thread_index()] = 0;
}

template <class Params, void (*kKernel)(Params), int kEach = 1>
void launch(const Params& p, Queue& queue) {
  queue.launch(kKernel, {ceil_div(p.count, kThreads * kEach), kThreads}, p);
}

const bool registered = [] {
  add_launcher("map_strided", launch<MapParams, map_strided>);
  add_launcher("copy", launch<CopyParams, copy>);
  add_launcher("clear", launch<CopyParams, clear>);
  return for_each_type<float, half, bfloat16>([](auto value) {
    using T = decltype(value);
    add_launcher<T>("map", launch<MapParams, map<T>, Vector<T>::kSize>);
  });
}();

}  // namespace
}  // namespace warpnet
