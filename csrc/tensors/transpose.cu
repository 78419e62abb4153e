// Swaps the axis that is contiguous in the source with the one that is in the result. Memory bandwidth bounds it.
//
// A block turns one square tile in shared memory, so that it reads and writes whole cache lines. A thread moves kCount
// elements at a time: 16 bytes, or one element where rows are not aligned. T stands for any type of its size.
#include "tensors/elements.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 256;

template <class T, int kCount, int kSide>
__global__ void __launch_bounds__(kThreads) transpose(const __grid_constant__ TransposeParams p,
                                                      const __grid_constant__ Axes axes, const LongDivisor down,
                                                      const LongDivisor across, const LongDivisor band) {
  constexpr int kLanes = kSide / kCount, kRowsAtOnce = kThreads / kLanes, kTurns = kSide / kRowsAtOnce;
  constexpr int kPerWord = 4 / sizeof(T);
  __shared__ __align__(4) T tile[kSide][kSide + kPerWord];  // an odd number of words, against bank conflicts
  int64_t index = blockIdx.x;
  const int64_t within = band.split(index), top = down.split(index) * kSide;
  const int64_t left = (across.split(index) * band.value + within) * kSide;
  const int rows = min(p.rows - top, int64_t(kSide)), columns = min(p.columns - left, int64_t(kSide));
  const int line = threadIdx.x / kLanes, first = threadIdx.x % kLanes * kCount;
  const T* from = static_cast<const T*>(p.source) + axes.offset(index, p.strides, p.rank) + (top + line) * p.pitch;
  T* to = static_cast<T*>(p.out) + axes.offset(index, p.out_strides, p.rank) + (left + line) * p.out_pitch;
  from += left + first, to += top + first;

  wait_for_previous_kernel();
  using Run = std::conditional_t<kCount == 1, T, uint4>;
  Run held[kTurns] = {};
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn, from += kRowsAtOnce * p.pitch) {
    if (line + turn * kRowsAtOnce < rows && first < columns) held[turn] = *reinterpret_cast<const Run*>(from);
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    T* at = &tile[line + turn * kRowsAtOnce][first];
    if constexpr (kCount == 1) {
      *at = held[turn];
    } else {
      uint32_t* words = reinterpret_cast<uint32_t*>(at);
      words[0] = held[turn].x, words[1] = held[turn].y, words[2] = held[turn].z, words[3] = held[turn].w;
    }
  }
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn, to += kRowsAtOnce * p.out_pitch) {
    const int column = line + turn * kRowsAtOnce;
    if (column >= columns || first >= rows) break;
    if constexpr (kCount == 1) {
      *to = tile[first][column];
    } else {
      uint32_t words[4] = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i) words[i / kPerWord] |= uint32_t(tile[first + i][column]) << i % kPerWord * 16;
      *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
    }
  }
}

template <class T>
void launch(const TransposeParams& p, Queue& queue) {
  const int64_t down = ceil_div(p.rows, p.side), all = ceil_div(p.columns, p.side);
  const int64_t across = ceil_div(all, p.band), band = ceil_div(all, across);
  int64_t blocks = down * across * band;
  for (int axis = 0; axis < p.rank; ++axis) blocks *= p.shape[axis];
  auto kernel = p.in_vectors ? transpose<T, 16 / sizeof(T), 64> : transpose<T, 1, 64>;
  if constexpr (sizeof(T) == 2) kernel = p.side == 128 ? transpose<T, 8, 128> : kernel;
  queue.launch(kernel, {blocks, kThreads}, p, Axes(p.rank, p.shape), LongDivisor(down), LongDivisor(across), LongDivisor(band));
}

const bool registered = for_each_type<float, half, bfloat16, int>([](auto value) {
  using T = decltype(value);
  add_launcher("transpose." + Elements<T>::name(), launch<std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>);
});

}  // namespace
}  // namespace warpnet
