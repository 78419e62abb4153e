// Swaps the axis that is contiguous in the source with the one that is in the result. Memory bandwidth bounds it.
//
// A block turns one tile in shared memory, and moves aligned vectors of 16 bytes whatever the shape. It reads each row
// of the source from the vector that holds its first element. Two blocks that shared a 32-byte sector of the result
// would both be slow, so each row of that starts at its own sector, for which a block fetches a few rows of the tile
// above. T stands for any type of its size.
#include "tensors/elements.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 256, kSectorBytes = 32;
constexpr int kColumns = 64;  // of the source, in a tile
constexpr int kLanes = 16;    // threads that write one row of the result's tile

template <class T>
struct Tile {
  static constexpr int kSize = 16 / sizeof(T), kRows = kLanes * kSize, kHalo = kSectorBytes / sizeof(T);
  static constexpr int kVectors = kColumns / kSize;  // and one more, for a row that starts inside a vector

  // Neighbouring lanes read rows that are kSize apart, which a gap of one vector puts in different banks.
  static constexpr __host__ DEVICE int row_start(unsigned row) { return (row * (kVectors + 1) + row / kSize) * kSize; }
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    transpose(const __grid_constant__ TransposeParams p, const __grid_constant__ Axes axes, const LongDivisor down,
              const LongDivisor across) {
  using C = Tile<T>;
  constexpr int kSize = C::kSize;
  __shared__ __align__(16) T tile[C::row_start(C::kRows + C::kHalo)];
  int64_t index = blockIdx.x;
  const int halo = p.in_sectors ? 0 : C::kHalo;
  const int64_t top = down.split(index) * C::kRows - halo, left = across.split(index) * kColumns;
  // The tile's rows that exist are those from `first_row` to `rows`, and the source has `room` columns from `left`.
  const int first_row = max(-top, int64_t(0)), rows = min(p.rows - top, int64_t(C::kRows + halo));
  const int room = min(p.columns - left, int64_t(kColumns + kSize)), columns = min(room, kColumns);
  const T* source = static_cast<const T*>(p.source) + axes.offset(index, p.strides, p.rank) + top * p.pitch + left;
  T* out = static_cast<T*>(p.out) + axes.offset(index, p.out_strides, p.rank) + left * p.out_pitch + top;
  const unsigned corner = reinterpret_cast<uintptr_t>(source) / sizeof(T), pitch = p.pitch;
  const auto lead = [&](int row) { return int((corner + row * pitch) % kSize); };  // elements before the tile's first

  // Fetches one vector of every `step` rows. A step is a multiple of kSize, so those rows all have one lead.
  const auto fetch = [&](int row, int vector, int step) {
    if (row < first_row) row += step;
    const int first = vector * kSize - lead(row);
    if (first >= columns) return;
    const bool whole = left + first >= 0 && first + kSize <= room;
    const T* from = source + row * p.pitch + first;
#pragma unroll 1
    for (T* to = &tile[C::row_start(row) + vector * kSize]; row < rows; row += step) {
      if (whole) {
        copy_async(shared_address(to), from, true);
      } else {
#pragma unroll
        for (int i = 0; i < kSize; ++i) to[i] = unsigned(first + i) < unsigned(columns) ? from[i] : 0;
      }
      from += step * p.pitch, to += C::row_start(step);
    }
  };
  constexpr int kRowsAtOnce = kThreads / C::kVectors, kColumnsAtOnce = kThreads / kLanes;
  static_assert(kRowsAtOnce >= C::kHalo && kColumnsAtOnce % C::kHalo == 0);

  wait_for_previous_kernel();
  fetch(threadIdx.x / C::kVectors, threadIdx.x % C::kVectors, kRowsAtOnce);
  fetch(threadIdx.x, C::kVectors, kThreads);
  copy_async_commit();

  // All of a thread's rows of the result start at the same place in a sector.
  const int first_column = threadIdx.x / kLanes;
  T* to = out + first_column * p.out_pitch;
  const int skew = halo ? reinterpret_cast<uintptr_t>(to) % kSectorBytes / sizeof(T) : 0;
  const int row = halo - skew + threadIdx.x % kLanes * kSize;
  const bool whole = row >= first_row && row + kSize <= rows;
  const T* from[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) from[i] = &tile[C::row_start(row + i) + lead(row + i) + first_column];
  to += row;
  copy_async_wait<0>();
  __syncthreads();

  if (row >= rows) return;
#pragma unroll 4
  for (int column = 0; column < columns - first_column; column += kColumnsAtOnce, to += kColumnsAtOnce * p.out_pitch) {
    if (whole) {
      uint32_t words[4] = {};
#pragma unroll
      for (int i = 0; i < kSize; ++i) words[i * 4 / kSize] |= uint32_t(from[i][column]) << i * sizeof(T) % 4 * 8;
      *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (row + i >= first_row && row + i < rows) to[i] = from[i][column];
      }
    }
  }
}

template <class T>
void launch(const TransposeParams& p, Queue& queue) {
  using C = Tile<T>;
  const int64_t down = ceil_div(p.rows + (p.in_sectors ? 0 : C::kHalo - 1), C::kRows);
  const int64_t across = ceil_div(p.columns, kColumns);
  int64_t blocks = down * across;
  for (int axis = 0; axis < p.rank; ++axis) blocks *= p.shape[axis];
  queue.launch(transpose<T>, {blocks, kThreads}, p, Axes(p.rank, p.shape), LongDivisor(down), LongDivisor(across));
}

const bool registered = for_each_type<float, half, bfloat16, int>([](auto value) {
  using T = decltype(value);
  add_launcher("transpose." + Elements<T>::name(), launch<std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>);
});

}  // namespace
}  // namespace warpnet
