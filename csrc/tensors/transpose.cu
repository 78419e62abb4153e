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

// What the host works out.
template <class Index>
struct Walk {
  IndexDivisor<Index> down, across;  // in tiles
  View<Index> source, out;           // of the matrices' corners
  Index rows, columns, pitch, out_pitch;
};

template <class T, class Index>
__global__ void __launch_bounds__(kThreads)
    transpose(const __grid_constant__ TransposeParams p, const __grid_constant__ Walk<Index> walk) {
  using C = Tile<T>;
  constexpr int kSize = C::kSize;
  __shared__ __align__(16) T tile[C::row_start(C::kRows + C::kHalo)];
  Index index = blockIdx.x;
  const int halo = p.in_sectors ? 0 : C::kHalo;
  const Index top = walk.down.split(index) * C::kRows - halo, left = walk.across.split(index) * kColumns;
  // The tile's rows that exist are those from `first_row` to `rows`, and the source has `room` columns from `left`.
  const int first_row = max(-top, Index(0)), rows = min(walk.rows - top, Index(C::kRows + halo));
  const int room = min(walk.columns - left, Index(kColumns + kSize)), columns = min(room, kColumns);
  const T* source = static_cast<const T*>(p.source) + (walk.source.offset(index) + top * walk.pitch + left);
  T* out = static_cast<T*>(p.out) + (walk.out.offset(index) + left * walk.out_pitch + top);
  const unsigned corner = reinterpret_cast<uintptr_t>(source) / sizeof(T), pitch = walk.pitch;
  const auto lead = [&](int row) { return int((corner + row * pitch) % kSize); };  // elements before the tile's first

  // Fetches one vector of every `step` rows. A step is a multiple of kSize, so those rows all have one lead.
  const auto fetch = [&](int row, int vector, int step) {
    if (row < first_row) row += step;
    const int first = vector * kSize - lead(row);
    if (first >= columns) return;
    const bool whole = left + first >= 0 && first + kSize <= room;
    const T* from = source + (row * walk.pitch + first);
#pragma unroll 1
    for (T* to = &tile[C::row_start(row) + vector * kSize]; row < rows; row += step) {
      if (whole) {
        copy_async(shared_address(to), from, true);
      } else {
#pragma unroll
        for (int i = 0; i < kSize; ++i) to[i] = unsigned(first + i) < unsigned(columns) ? from[i] : 0;
      }
      from += step * walk.pitch, to += C::row_start(step);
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
  T* to = out + first_column * walk.out_pitch;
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
#pragma unroll 1  // unrolled, it would take the registers of half of an SM's blocks
  for (int column = 0; column < columns - first_column; column += kColumnsAtOnce) {
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < kSize; ++i) words[i * 4 / kSize] |= uint32_t(from[i][column]) << i * sizeof(T) % 4 * 8;
    if (whole) {
      *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (row + i >= first_row && row + i < rows) to[i] = words[i * 4 / kSize] >> i * sizeof(T) % 4 * 8;
      }
    }
    to += kColumnsAtOnce * walk.out_pitch;
  }
}

template <class T>
void launch(const TransposeParams& p, Queue& queue) {
  using C = Tile<T>;
  const int64_t down = ceil_div(p.rows + (p.in_sectors ? 0 : C::kHalo - 1), C::kRows);
  const int64_t across = ceil_div(p.columns, kColumns);
  int64_t blocks = down * across;
  for (int axis = 0; axis < p.rank; ++axis) blocks *= p.shape[axis];
  const int64_t in_source = reach(p.rank, p.shape, p.strides) + (p.rows + kThreads) * std::abs(p.pitch) + p.columns;
  const int64_t in_out = reach(p.rank, p.shape, p.out_strides) + (p.columns + kColumns) * p.out_pitch;
  with_index(std::max(in_source, in_out), [&](auto index) {
    using Index = decltype(index);
    const Walk<Index> walk{IndexDivisor<Index>(down),
                           IndexDivisor<Index>(across),
                           {p.rank, p.shape, p.strides},
                           {p.rank, p.shape, p.out_strides},
                           Index(p.rows),
                           Index(p.columns),
                           Index(p.pitch),
                           Index(p.out_pitch)};
    queue.launch(transpose<T, Index>, {blocks, kThreads}, p, walk);
  });
}

const bool registered = for_each_type<float, half, bfloat16, int>([](auto value) {
  using T = decltype(value);
  add_launcher("transpose." + Elements<T>::name(), launch<std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>);
});

}  // namespace
}  // namespace warpnet
