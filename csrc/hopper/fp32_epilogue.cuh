// Finishes a warp's sums as float32, for a decoder's residual stream and logits. A quad's pairs fill a 32-byte sector,
// so they go straight from registers to memory.
#pragma once

#include "hopper/epilogue.cuh"

namespace warpnet {

template <class T, class S>
class Fp32Epilogue {
  static constexpr int kBatch = S::kChunk / 2;  // values whose loads are in flight together
  static_assert(S::kSlabs == 1);

 public:
  DEVICE Fp32Epilogue(const GemmParams& p, const OutputMaps&, char*, Barrier) : p_(p) {}

  DEVICE void prepare(int row, int column) {
    row_ = row, column_ = column;
    row += lane_index() % 16;
    if (!p_.residual || row >= p_.m) return;
#pragma unroll 1
    for (int c = lane_index() / 16 * 32; c < min(S::kN, p_.n - column); c += 64) {
      prefetch_to_l2(static_cast<const float*>(p_.residual) + int64_t(row) * p_.n + column + c);
    }
  }

  DEVICE void finish(const float (&sums)[1][S::kN / 2]) const {
    if (p_.rows_aligned) return store<float2>(sums[0]);
    store<float>(sums[0]);
  }

  DEVICE void drain() const {}

 private:
  template <class Unit>
  DEVICE void store(const float (&sums)[S::kN / 2]) const {
    constexpr int kStep = sizeof(Unit) / sizeof(float);
    const int row = row_ + lane_index() / 4, column = column_ + lane_index() % 4 * 2;
    const int64_t start[] = {int64_t(row) * p_.n + column, int64_t(row + 8) * p_.n + column};
    const int room[] = {row < p_.m ? p_.n - column : 0, row + 8 < p_.m ? p_.n - column : 0};
    const auto inside = [&](int i) { return column_of(i) < room[half_of(i)]; };
    const auto offset = [&](int i) { return start[half_of(i)] + column_of(i); };
#pragma unroll
    for (int first = 0; first < S::kN / 2; first += kBatch) {
      alignas(Unit) float values[kBatch] = {};
      uint32_t bias[kBatch / 4];
#pragma unroll
      for (int i = 0; i < kBatch; i += kStep) {
        if (i % 4 == 0)
          bias[i / 4] = load_word_if(p_.bias && inside(first + i),
                                     static_cast<const T*>(p_.bias) + column + column_of(first + i));
        if (p_.residual && inside(first + i)) {
          reinterpret_cast<Unit&>(values[i]) =
              reinterpret_cast<const Unit&>(static_cast<const float*>(p_.residual)[offset(first + i)]);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        values[i] += sums[first + i] + (i % 2 ? unpack<T>(bias[i / 4]).y : unpack<T>(bias[i / 4]).x);
#pragma unroll
      for (int i = 0; i < kBatch; i += kStep) {
        if (inside(first + i))
          reinterpret_cast<Unit&>(static_cast<float*>(p_.out)[offset(first + i)]) = reinterpret_cast<Unit&>(values[i]);
      }
    }
  }

  const GemmParams& p_;
  int row_, column_;
};

template <class T, class S>
using EpilogueOf = std::conditional_t<S::kResult == Result::kFp32, Fp32Epilogue<T, S>, Epilogue<T, S>>;

}  // namespace warpnet
