// Normalises and rotates the queries and keys of a fused QKV projection, and copies its values; into a cache, if given.
// A thread takes the same vector of four heads of one row, which share their angles. Memory bandwidth bounds it.
#include "attention/fp8_cache.cuh"
#include "common/paging.cuh"
#include "common/rotation.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 256, kEach = 4;

// Writes the first `count` elements of a vector to an FP8 cache, or all of them if kAligned.
template <bool kAligned, class T>
DEVICE void store_codes(const Vector<T>& values, uint8_t* to, int count) {
  const uint2 codes = to_codes(values);
  if constexpr (!kAligned) {
#pragma unroll 1
    for (int i = 0; i < min(count, Vector<T>::kSize); ++i) to[i] = __byte_perm(codes.x, codes.y, i);
  } else if constexpr (Vector<T>::kSize == 8) {
    *reinterpret_cast<uint2*>(to) = codes;
  } else {
    *reinterpret_cast<uint32_t*>(to) = codes.x;
  }
}

// `lanes` threads share a head, and `row_threads` a row. kGeneral allows an FP8 cache, a norm of the values, and
// norms of heads that take several warps.
template <class T, bool kAligned, bool kGeneral>
__global__ void __launch_bounds__(kThreads, kAligned ? 3 : 2)
    rotary(const RotaryParams p, const int lanes, const int row_threads) {
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x, row = min(index / row_threads, p.rows - 1l);
  const unsigned thread = index - row * row_threads;  // past the last row, too large for any head
  const int first_head = thread / lanes * kEach, first = thread % lanes * Vector<T>::kSize;
  const int rotated_heads = p.heads + p.kv_heads, all = rotated_heads + p.kv_heads;
  const bool stores = p.cache && first_head + kEach > p.heads && row >= decode_count(p.paging);
  const Place place = stores ? Place(p.paging, p.sequences, row) : Place();
  const int page = place.index < 0 ? -1 : pages_of(p.paging, place.sequence)[place.index / kPageTokens];
  wait_for_previous_kernel();

  Rope<T, kAligned> rope(p, first);
  const T* in = static_cast<const T*>(p.qkv) + row * all * p.head_size;
  typename Rope<T, kAligned>::Pair x[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) x[i] = rope.load(in + (first_head + i) * p.head_size, first_head + i < all, 0);
  rope.load_angles(p, row);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int head = first_head + i;
    const bool is_query = head < p.heads, is_value = head >= rotated_heads;
    const T* gain = static_cast<const T*>(is_query ? p.gains[0] : p.gains[1]);
    float scale = 1;
    if (kGeneral ? has_norms(p) : p.gains[0] || p.gains[1]) {
      const float eps = is_query ? p.eps[0] : kGeneral && is_value ? p.eps[2] : p.eps[1];
      const float others = rope.other_squares(in + head * p.head_size, kGeneral && lanes > 32 && head < all);
      const float inverse = rope.inverse_rms(x[i], lanes, eps, others);
      if (kGeneral && is_value ? p.value_norm : gain != nullptr) scale = inverse;
    }
    const Vector<T> result = is_value ? (kGeneral ? rope.scaled(x[i], scale) : x[i].own)
                                      : rope(x[i], rope.load(gain, gain != nullptr, 1), scale);

    T* to = static_cast<T*>(p.out) + (row * (p.cache ? p.heads : all) + head) * p.head_size;
    if (p.cache && !is_query) {
      if (page < 0 || head >= all || first >= p.head_size) continue;
      const int64_t stored = int64_t(page) * p.paging.page_rows + is_value * kPageTokens + place.index % kPageTokens;
      const int64_t at = (stored * p.kv_heads + head - (is_value ? rotated_heads : p.heads)) * p.head_size;
      if (kGeneral && p.paging.fp8) {
        store_codes<kAligned>(result, static_cast<uint8_t*>(p.cache) + at + first, p.head_size - first);
        continue;
      }
      to = static_cast<T*>(p.cache) + at;
    }
    if (head >= all || first >= p.head_size) continue;
    if constexpr (kAligned) {
      result.store(to + first);
    } else {
      result.store(to, first, p.head_size);
    }
  }
}

template <class T>
void launch(const RotaryParams& p, Queue& queue) {
  constexpr int kSize = Vector<T>::kSize;
  bool aligned = p.head_size % kSize == 0 && p.rotated % (2 * kSize) == 0;
  const void* pointers[] = {p.qkv, p.out, p.cache, p.angles, p.gains[0], p.gains[1]};
  for (const void* pointer : pointers) aligned &= is_aligned(pointer, 16);
  const int lanes = has_norms(p) ? lanes_for_head<T>(p.head_size) : ceil_div(p.head_size, kSize);
  const int row_threads = lanes * ceil_div(p.heads + 2 * p.kv_heads, kEach);
  const Grid grid{ceil_div(int64_t(p.rows) * row_threads, kThreads), kThreads};
  const bool general = p.paging.fp8 || p.value_norm || (has_norms(p) && lanes > 32);
  const auto kernel = !aligned ? rotary<T, false, true> : general ? rotary<T, true, true> : rotary<T, true, false>;
  queue.launch(kernel, grid, p, lanes, row_threads);
}

const bool registered = for_each_type<float, half, bfloat16>(
    [](auto value) { add_launcher<decltype(value)>("rotary", launch<decltype(value)>); });

}  // namespace
}  // namespace warpnet
