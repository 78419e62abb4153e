// Swaps the axis that is contiguous in the source with the one that is in the result. Memory bandwidth bounds it.
//
// A block turns one tile in shared memory, and moves aligned vectors of 16 bytes whatever the shape. It reads each row
// of the source from the vector that holds its first element. Two blocks that shared a 32-byte sector of the result
// would both be slow, so each row of that starts at its own sector, for which a block fetches a few rows of the tile
// above. T stands for any type of its size.
#include "tensors/elements.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 256;

template <class T, int kColumns, int kLanes>
struct Tile {
  static constexpr int kSize = 16 / sizeof(T), kRows = kLanes * kSize;
  static constexpr int kVectors = kColumns / kSize + 1;

  // Neighbouring lanes read rows that are kSize apart, which a gap of one vector puts in different banks.
  static constexpr __host__ DEVICE int row_start(unsigned row) { return (row * kVectors + row / kSize) * kSize; }
};

template <class T, int kColumns, int kLanes>
__global__ void __launch_bounds__(kThreads) transpose(const __grid_constant__ TransposeParams p,
                                                      const __grid_constant__ Axes axes, const LongDivisor down,
                                                      const LongDivisor across) {
  using C = Tile<T, kColumns, kLanes>;
  constexpr int kSize = C::kSize;
  extern __shared__ __align__(16) char shared[];
  T* tile = reinterpret_cast<T*>(shared);
  int64_t index = blockIdx.x;
  const int halo = p.halo;
  const int64_t top = down.split(index) * C::kRows - halo, left = across.split(index) * kColumns;
  // The tile's rows that exist are those from `first_row` to `rows`, and the source has `room` columns from `left`.
  const int first_row = max(-top, int64_t(0)), rows = min(p.rows - top, int64_t(C::kRows + halo));
  const int room = min(p.columns - left, int64_t(kColumns + kSize)), columns = min(room, kColumns);
  const T* source = static_cast<const T*>(p.source) + axes.offset(index, p.strides, p.rank) + top * p.pitch + left;
  T* out = static_cast<T*>(p.out) + axes.offset(index, p.out_strides, p.rank) + left * p.out_pitch + top;
  const unsigned corner = reinterpret_cast<uintptr_t>(source) / sizeof(T), pitch = p.pitch;
  const auto lead = [&](int row) { return int((corner + row * pitch) % kSize); };  // elements before the tile's first

  wait_for_previous_kernel();
  for (unsigned vector = threadIdx.x + first_row * C::kVectors; vector < rows * C::kVectors; vector += kThreads) {
    const int row = vector / C::kVectors, place = vector % C::kVectors * kSize, first = place - lead(row);
    if (first >= columns) continue;
    const T* from = source + row * p.pitch + first;
    T* to = &tile[C::row_start(row) + place];
    if (left + first >= 0 && first + kSize <= room) {
      copy_async(shared_address(to), from, true);
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) to[i] = unsigned(first + i) < unsigned(columns) ? from[i] : 0;
    }
  }
  copy_async_commit();
  copy_async_wait<0>();
  __syncthreads();

  for (int column = threadIdx.x / kLanes; column < columns; column += kThreads / kLanes) {
    T* to = out + column * p.out_pitch;
    const int skew = halo ? reinterpret_cast<uintptr_t>(to) / sizeof(T) & halo - 1 : 0;
    const int row = halo - skew + threadIdx.x % kLanes * kSize;
    if (row >= rows) continue;
    uint32_t values[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = tile[C::row_start(row + i) + lead(row + i) + column];
    if (row >= first_row && row + kSize <= rows) {
      const auto word = [&](int i) { return kSize == 4 ? values[i] : values[2 * i % kSize] | values[(2 * i + 1) % kSize] << 16; };
      *reinterpret_cast<uint4*>(to + row) = {word(0), word(1), word(2), word(3)};
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (row + i >= first_row && row + i < rows) to[row + i] = values[i];
      }
    }
  }
}

template <class T, int kColumns, int kLanes>
void launch_tile(const TransposeParams& p, Queue& queue) {
  using C = Tile<T, kColumns, kLanes>;
  const int64_t down = ceil_div(p.rows + (p.halo ? p.halo - 1 : 0), C::kRows);
  const int64_t across = ceil_div(p.columns, kColumns);
  int64_t blocks = down * across;
  for (int axis = 0; axis < p.rank; ++axis) blocks *= p.shape[axis];
  queue.launch(transpose<T, kColumns, kLanes>, {blocks, kThreads, int(C::row_start(C::kRows + p.halo) * sizeof(T))}, p, Axes(p.rank, p.shape), LongDivisor(down), LongDivisor(across));
}

template <class T>
void launch(const TransposeParams& p, Queue& queue) {
  if (p.side == 0) launch_tile<T, 64, 16>(p, queue);
  if (p.side == 1) launch_tile<T, 128, 16>(p, queue);
  if (p.side == 2) launch_tile<T, 64, 32>(p, queue);
  if (p.side == 3) launch_tile<T, 32, 32>(p, queue);
}

const bool registered = for_each_type<float, half, bfloat16, int>([](auto value) {
  using T = decltype(value);
  add_launcher("transpose." + Elements<T>::name(), launch<std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>);
});

}  // namespace
}  // namespace warpnet
