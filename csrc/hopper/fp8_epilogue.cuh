// What the FP8 GEMM does to a warp's finished sums: the weight's scales, bias, activation, gate and residual.
//
// A pass finishes 16 rows of one slice of the output, so a quad holds all the values that share a scale if the result is
// narrowed to FP8 in its turn. With a buffer, TMA takes the result away while the warp goes on. Float32 results, whose
// pairs fill a quad's 32-byte sector, and those of a few rows go straight from registers to memory.
#pragma once

#include "common/activation.cuh"
#include "common/fragment.cuh"
#include "hopper/tensor_map.cuh"
#include "quantized/fp8.cuh"

namespace warpnet {

constexpr int kPartSums = kFp8PartRows / 2;  // in each thread

// The first scale of the band that holds this row of the weight.
DEVICE const float* band_scales(const Fp8GemmParams& p, unsigned row) {
  const char* band = static_cast<const char*>(p.weight) + int64_t(row / kFp8BandRows) * p.band_bytes;
  return reinterpret_cast<const float*>(band + ceil_div(unsigned(p.k), kFp8Slice) * kFp8TileBytes);
}

template <class T, int kParts, Result kResult, bool kBuffered>
class Fp8Epilogue {
  static constexpr bool kGated = kResult == Result::kGated, kFp32 = kResult == Result::kFp32;
  static constexpr int kPasses = kGated ? 1 : kParts, kChunkBytes = 16 * 128;
  using Out = std::conditional_t<kFp32, float, T>;
  using Part = float[kPartSums];

 public:
  // The warp's part of a tile starts at `row` and `column`.
  DEVICE Fp8Epilogue(const Fp8GemmParams& p, const CUtensorMap& map, char* buffer, int row, int column)
      : p_(p), map_(map), buffer_(buffer), row_(row), column_(column) {}

  // Starts bringing the weight's scales and the bias closer.
  DEVICE void prefetch_constants() const {
    const int band = lane_index() % 8, part = lane_index() / 8 % kParts;
    const int column = column_ + band * kFp8BandRows + (kGated ? 0 : part * kFp8PartRows);
    if (column >= p_.n) return;
    const int weight_row = column + (kGated ? part * p_.n : 0);
    asm volatile("prefetch.global.L1 [%0];" ::"l"(band_scales(p_, weight_row)));
    if (p_.bias) asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const T*>(p_.bias) + weight_row));
  }

  DEVICE void prefetch_residual() const {
    const int row = row_ + lane_index() % 16;
    if (!p_.residual || row >= p_.m) return;
    constexpr int kLine = 128 / sizeof(Out);
#pragma unroll 1
    for (int c = lane_index() / 16 * kLine; c < min(kPasses * kFp8PartRows, p_.n - column_); c += 2 * kLine)
      prefetch_to_l2(static_cast<const Out*>(p_.residual) + int64_t(row) * p_.n + column_ + c);
  }

  // The loop is not unrolled, which keeps the code short: each pass works on the first part.
  DEVICE void finish(Part (&sums)[kParts]) {
#pragma unroll 1
    for (int pass = 0; pass < kPasses && column_ < p_.n; ++pass, column_ += kFp8PartRows) {
      Part& values = sums[0];
      scale_and_shift(values, column_);
      if constexpr (!kFp32) activate<T>(p_.activation, values);
      if constexpr (kGated) {
        scale_and_shift(sums[1], p_.n + column_);
#pragma unroll
        for (int i = 0; i < kPartSums; ++i) values[i] *= sums[1][i];
      }
      if (p_.residual) add_residual(values);
      store(values);
      if constexpr (kPasses > 1) {
#pragma unroll
        for (int i = 0; i < kPartSums; ++i) values[i] = moved(sums[1][i]);
      }
    }
  }

 private:
  DEVICE int own_row(int i) const { return row_ + lane_index() / 4 + 8 * half_of(i); }
  DEVICE bool has_column(int i) const { return column_of(i) < p_.n - column_; }
  DEVICE bool is_inside(int i) const { return own_row(i) < p_.m && has_column(i); }

  // Where the thread's value i lies in a matrix with rows of `pitch` elements.
  template <class Element>
  DEVICE Element* place(Element* matrix, int pitch, int i) const {
    return matrix + (int64_t(own_row(i)) * pitch + column_ + lane_index() % 4 * 2) + column_of(i);
  }

  // Columns past the last become zero.
  DEVICE void scale_and_shift(Part& values, int weight_row) const {
    const float* first = band_scales(p_, weight_row) + lane_index() % 4 * 2;
    const T* biases = static_cast<const T*>(p_.bias) + weight_row + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kPartSums; i += 4) {
      const int column = column_of(i);
      float2 scale = has_column(i) ? float2{1, 1} : float2{};
      if (has_column(i) && !p_.block_scaled)
        scale = *reinterpret_cast<const float2*>(first + column / 16 * (p_.band_bytes / 4) + column % 16);
      uint32_t word = 0;
      if (has_column(i) && p_.bias) word = *reinterpret_cast<const uint32_t*>(biases + column);
      const float2 bias = unpack<T>(word);
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i + j] = j % 2 ? values[i + j] * scale.y + bias.y : values[i + j] * scale.x + bias.x;
    }
  }

  DEVICE void add_residual(Part& values) const {
    using Pair = std::conditional_t<kFp32, float2, uint32_t>;
    Pair pairs[kPartSums / 2];
#pragma unroll
    for (int i = 0; i < kPartSums; i += 2) {
      const auto* from = reinterpret_cast<const Pair*>(place(static_cast<const Out*>(p_.residual), p_.n, i));
      pairs[i / 2] = {};
      if (is_inside(i)) pairs[i / 2] = kFp32 ? __ldcg(from) : *from;
    }
#pragma unroll
    for (int i = 0; i < kPartSums; i += 2) {
      float2 pair;
      if constexpr (kFp32) pair = pairs[i / 2];
      if constexpr (!kFp32) pair = unpack<T>(pairs[i / 2]);
      values[i] += pair.x, values[i + 1] += pair.y;
    }
  }

  DEVICE void store(const Part& values) const {
    if constexpr (kFp32) {
      write<float>([&](int i) { return float2{values[i], values[i + 1]}; });
    } else if (!p_.out_scales) {
      write<T>([&](int i) { return pack<T>(values[i], values[i + 1]); });
    } else {
      float peaks[] = {kLeastPeak, kLeastPeak}, factors[2];
#pragma unroll
      for (int i = 0; i < kPartSums; ++i) peaks[half_of(i)] = max_or_nan(peaks[half_of(i)], fabsf(values[i]));
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        peaks[h] = max_or_nan(peaks[h], __shfl_xor_sync(kAllLanes, peaks[h], 1));
        peaks[h] = max_or_nan(peaks[h], __shfl_xor_sync(kAllLanes, peaks[h], 2));
        factors[h] = kLargestFp8 * fast_reciprocal(peaks[h]);
      }
      write<uint8_t>([&](int i) {
        return uint16_t(narrow_pair(values[i] * factors[half_of(i)], values[i + 1] * factors[half_of(i)]));
      });
      const int t = lane_index() % 4, row = own_row(2 * (t % 2));
      if (t < 2 && row < p_.m)
        p_.out_scales[int64_t(column_ / kFp8Slice) * p_.padded_rows + row] = (t ? peaks[1] : peaks[0]) * (1 / kLargestFp8);
    }
  }

  // Stores the pair of elements that `pair` gives for each even i. Rows of codes are padded to whole slices.
  template <class Element, class Function>
  DEVICE void write(Function pair) const {
    using Pair = decltype(pair(0));
    constexpr int kSize = sizeof(Element);
    if constexpr (!kBuffered) {
      const int pitch = kSize == 1 ? ceil_div(p_.n, kFp8Slice) * kFp8Slice : p_.n;
#pragma unroll
      for (int i = 0; i < kPartSums; i += 2) {
        if (kSize == 1 ? own_row(i) < p_.m : is_inside(i))
          *reinterpret_cast<Pair*>(place(static_cast<Element*>(p_.out), pitch, i)) = pair(i);
      }
    } else {
      tma_store_wait<0>();  // every lane may ask; only the one that started stores has any
      __syncwarp();
      const int g = lane_index() / 4, own = g * 128 + g * 16 + lane_index() % 4 * 2 * kSize;  // swizzled as TMA reads
#pragma unroll
      for (int i = 0; i < kPartSums; i += 2) {
        const int byte = column_of(i) * kSize;
        *reinterpret_cast<Pair*>(buffer_ + byte / 128 * kChunkBytes + half_of(i) * 8 * 128 + (own ^ byte % 128)) = pair(i);
      }
      fence_for_tma();
      __syncwarp();
      if (!elect_one()) return;
#pragma unroll
      for (int chunk = 0; chunk < kSize; ++chunk)
        tma_store(map_, shared_address(buffer_) + chunk * kChunkBytes, column_ * kSize / 2 + 64 * chunk, row_);
      tma_store_commit();
    }
  }

  const Fp8GemmParams& p_;
  const CUtensorMap& map_;
  char* const buffer_;
  const int row_;
  int column_;
};

}  // namespace warpnet
