// Rotates the queries and keys of a joined projection by position, and copies its values.
// A thread takes one vector from the low half of a head and its partner from the high half.
#include "common/ptx.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) rotary(const RotaryParams p) {
  constexpr int kSize = Vector<T>::kSize;
  const int half_size = p.head_size / 2, per_head = ceil_div(half_size, kSize);
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x, head = index / per_head, row = head / p.heads;
  const int first = index % per_head * kSize;
  wait_for_previous_kernel();
  if (row >= p.rows) return;
  const T* in = static_cast<const T*>(p.qkv) + head * p.head_size;
  auto low = Vector<T>::load(in, first, half_size), high = Vector<T>::load(in + half_size, first, half_size);
  if (head % p.heads < p.rotated_heads) {
    const float* angles = p.table + int64_t(p.positions[row]) * p.head_size;
    float new_low[kSize], new_high[kSize];
#pragma unroll
    for (int part = 0; part < kSize; part += 4) {
      const auto cos = Vector<float>::load(angles, first + part, half_size);
      const auto sin = Vector<float>::load(angles + half_size, first + part, half_size);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        new_low[part + i] = low[part + i] * cos[i] - high[part + i] * sin[i];
        new_high[part + i] = high[part + i] * cos[i] + low[part + i] * sin[i];
      }
    }
    low = Vector<T>::from(new_low);
    high = Vector<T>::from(new_high);
  }
  T* out = static_cast<T*>(p.out) + head * p.head_size;
  low.store(out, first, half_size);
  high.store(out + half_size, first, half_size);
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>("rotary", +[](const RotaryParams& p, Queue& queue) {
    const int64_t threads = int64_t(p.rows) * p.heads * ceil_div(p.head_size / 2, Vector<T>::kSize);
    queue.launch(rotary<T>, {ceil_div(threads, kThreads), kThreads}, p);
  });
});

}  // namespace
}  // namespace warpnet
