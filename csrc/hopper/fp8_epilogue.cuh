// What the FP8 GEMM does to a warp's finished sums: the weight's scales, bias, activation, gate and residual.
//
// A pass finishes 16 rows of one slice of the output, so a quad holds all the values that share a scale if the result
// is narrowed to FP8 in its turn. With a buffer, TMA takes the result away while the warp goes on. Float32 results,
// whose pairs fill a quad's 32-byte sector, and those of a few rows go straight from registers to memory.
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

// What the sums of two neighbouring columns are multiplied by, and then shifted by. Both are zero past the last column.
struct alignas(16) ColumnPair {
  float scales[2], biases[2];
};

template <class T, int kParts, Result kResult, bool kBuffered>
class Fp8Epilogue {
  static constexpr bool kGated = kResult == Result::kGated, kFp32 = kResult == Result::kFp32;
  static constexpr int kPasses = kGated ? 1 : kParts, kChunkBytes = 16 * 128;
  using Out = std::conditional_t<kFp32, float, T>;
  using Part = float[kPartSums];
  using Pair = std::conditional_t<kFp32, float2, uint32_t>;

 public:
  // The warp's part of a tile starts at `row` and `column`. `columns` has each pair of the tile's rows of the weight.
  DEVICE Fp8Epilogue(const Fp8GemmParams& p, const CUtensorMap& map, char* buffer, const ColumnPair* columns, int row,
                     int column)
      : p_(p), map_(map), buffer_(buffer), columns_(columns + lane_index() % 4), row_(row), column_(column) {}

  // The loop is not unrolled, which keeps the code short: each pass works on the first part.
  DEVICE void finish(Part (&sums)[kParts]) {
#pragma unroll 1
    for (int pass = 0; pass < kPasses && column_ < p_.n; ++pass, column_ += kFp8PartRows) {
      Part& values = sums[0];
      scale_and_shift(values, pass);
      if constexpr (!kFp32) activate<T>(p_.activation, values);
      if constexpr (kGated) {
        scale_and_shift(sums[1], 1);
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

  DEVICE void scale_and_shift(Part& values, int part) const {
#pragma unroll
    for (int i = 0; i < kPartSums; i += 4) {
      const ColumnPair pair = columns_[(part * kFp8PartRows + column_of(i)) / 2];
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i + j] = values[i + j] * pair.scales[j % 2] + pair.biases[j % 2];
    }
  }

  DEVICE void claim_buffer() const {
    tma_store_wait<0>();  // every lane may ask; only the one that started stores has any
    __syncwarp();
  }

  // With a buffer to rearrange them in, half a warp reads each row in whole lines.
  DEVICE void add_residual(Part& values) const {
    const Out* from = static_cast<const Out*>(p_.residual);
    Pair pairs[kPartSums / 2] = {};
    if constexpr (kBuffered) {
      const int half = lane_index() / 16, within = lane_index() % 16, column = column_ + 8 * within;
      const auto offset = [](int row, int vector) { return row * 256 + (vector ^ row % 8) * 16; };
      uint4 vectors[8] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (const int row = row_ + 2 * i + half; row < p_.m && column < p_.n)
          vectors[i] = __ldcg(reinterpret_cast<const uint4*>(from + int64_t(row) * p_.n + column));
      }
      claim_buffer();
#pragma unroll
      for (int i = 0; i < 8; ++i) *reinterpret_cast<uint4*>(buffer_ + offset(2 * i + half, within)) = vectors[i];
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 8; ++i) load_matrices(&pairs[4 * i], shared_address(buffer_) + offset(within, 2 * i + half));
    } else {
#pragma unroll
      for (int i = 0; i < kPartSums; i += 2) {
        if (is_inside(i)) pairs[i / 2] = __ldcg(reinterpret_cast<const Pair*>(place(from, p_.n, i)));
      }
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
        p_.out_scales[int64_t(column_ / kFp8Slice) * p_.padded_rows + row] =
            (t ? peaks[1] : peaks[0]) * (1 / kLargestFp8);
    }
  }

  // Stores the pair of elements that `pair` gives for each even i. Rows of codes are padded to whole slices.
  template <class Element, class Function>
  DEVICE void write(Function pair) const {
    using Unit = decltype(pair(0));
    constexpr int kSize = sizeof(Element);
    if constexpr (!kBuffered) {
      const int pitch = kSize == 1 ? ceil_div(p_.n, kFp8Slice) * kFp8Slice : p_.n;
#pragma unroll
      for (int i = 0; i < kPartSums; i += 2) {
        if (kSize == 1 ? own_row(i) < p_.m : is_inside(i))
          *reinterpret_cast<Unit*>(place(static_cast<Element*>(p_.out), pitch, i)) = pair(i);
      }
    } else {
      claim_buffer();
      const int g = lane_index() / 4, own = g * 128 + g * 16 + lane_index() % 4 * 2 * kSize;  // swizzled as TMA reads
#pragma unroll
      for (int i = 0; i < kPartSums; i += 2) {
        const int byte = column_of(i) * kSize;
        *reinterpret_cast<Unit*>(buffer_ + byte / 128 * kChunkBytes + half_of(i) * 8 * 128 + (own ^ byte % 128)) =
            pair(i);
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
  const ColumnPair* const columns_;
  const int row_;
  int column_;
};

}  // namespace warpnet
