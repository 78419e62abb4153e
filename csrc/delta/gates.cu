// Attention's output gate: takes the gates out of a projection, or applies them. A thread moves one vector.
#include "common/activation.cuh"
#include "decode/overlap.cuh"
#include "interface/delta.h"

namespace warpnet {
namespace {

constexpr int kThreads = 256;

template <class T>
__host__ DEVICE int vectors_in_row(const GateParams& p) {
  return (p.mixed ? p.count : p.count + 2 * p.kv_count) * ceil_div(p.size, Vector<T>::kSize);
}

template <class T>
__global__ void __launch_bounds__(kThreads) gates(const GateParams p) {
  using V = Vector<T>;
  begin_overlap(p.overlap);
  const int vectors = ceil_div(p.size, V::kSize), heads = vectors_in_row<T>(p) / vectors;
  const int index = blockIdx.y * kThreads + threadIdx.x, head = index / vectors, first = index % vectors * V::kSize;
  const int source = p.mixed ? 2 * head + 1 : head + min(head, p.count);
  const int64_t row = blockIdx.x, from = (row * 2 * (p.count + p.kv_count) + source) * p.size;
  const int64_t to = (row * heads + head) * p.size;
  wait_for_previous_kernel();
  if (head >= heads) return;
  V vector = V::load(static_cast<const T*>(p.projected) + from, first, p.size);
  if (p.mixed) {
    const V mixed = V::load(static_cast<const T*>(p.mixed) + to, first, p.size);
    typename V::Floats values;
#pragma unroll
    for (int i = 0; i < V::kSize; ++i) values[i] = mixed[i] * sigmoid<T>(vector[i]);
    vector = V::from(values);
  }
  vector.store(static_cast<T*>(p.out) + to, first, p.size);
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>(
      "gates", +[](const GateParams& p, Queue& queue) {
        queue.launch(gates<T>, {p.rows, kThreads, kNominalSharedBytes, 1, ceil_div(vectors_in_row<T>(p), kThreads)}, p);
      });
});

}  // namespace
}  // namespace warpnet
