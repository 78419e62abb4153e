// Finishes a warpgroup's sums where they lie transposed: a fragment's rows are columns of the output.
//
// The result is transposed on its way into shared memory. There it replaces the residual in panels whose rows are
// 128 bytes of a row of the output, and TMA takes it away. A slab goes in one pass, since the fence before
// a store costs more than staging 64 rows.
#pragma once

#include "hopper/epilogue.cuh"

namespace warpnet {

// A warpgroup has kSlabs slabs of 64 rows of the weight. If gated, they are the gate and the up projection.
template <int kSlabs_, int kMaxRows_, Result kResult_>
struct SwappedShape {
  static constexpr Result kResult = kResult_;
  static constexpr bool kGated = kResult == Result::kGated, kFp32 = kResult == Result::kFp32;
  static constexpr int kSlabs = kSlabs_, kOutSlabs = kGated ? 1 : kSlabs, kSlabPanels = kFp32 ? 2 : 1;
  static constexpr int kMaxRows = kMaxRows_, kChunkRows = kSwappedChunkRows, kRowBytes = 128;
  static_assert(!kGated || kSlabs == 2);
};

// A block's panels, side by side along its columns.
template <class S>
struct Panels {
  struct Maps {  // the maps are of 16-bit elements, so a float32 counts as two columns
    CUtensorMap out, residual{};

    explicit Maps(const GemmParams& p) : out(matrix_map(p.out, p.m, uint64_t(p.n) << S::kFp32, p.tile_rows, 64)) {
      if (p.residual) residual = matrix_map(p.residual, p.m, uint64_t(p.n) << S::kFp32, p.tile_rows, 64);
    }
  };

  static __host__ __device__ int count(const GemmParams& p) {
    return (p.tile_columns >> S::kGated) / 64 * S::kSlabPanels;
  }

  const Maps& maps;
  uint32_t base;
  int pitch, row, column;
  Barrier residual_landed;

  DEVICE uint32_t operator[](int panel) const { return base + panel * pitch; }
  DEVICE int map_column(int panel) const { return (column << S::kFp32) + 64 * panel; }

  // For one thread to call.
  DEVICE void fetch_residual(const GemmParams& p) const {
    residual_landed.expect(count(p) * p.tile_rows * S::kRowBytes);
#pragma unroll 1
    for (int panel = 0; panel < count(p); ++panel)
      tma_load((*this)[panel], maps.residual, residual_landed, map_column(panel), row);
  }
};

template <class T, class S>
class SwappedEpilogue {
  static constexpr int kValues = S::kChunkRows / 2;
  using Slab = float[S::kMaxRows / 2];

 public:
  // Starts fetching the bias, which arrives during the main loop. `warp` counts the block's consumers.
  DEVICE SwappedEpilogue(const GemmParams& p, const Panels<S>& panels, int warp)
      : p_(p), panels_(panels), group_(warp / 4), warp_(warp % 4) {
    const int first = panels.column + group_ * S::kOutSlabs * 64 + 16 * warp_ + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 2 * S::kSlabs; ++i) {
      const int s = i / 2, column = first + (S::kGated ? 0 : 64 * s) + 8 * (i % 2);
      const T* bias = static_cast<const T*>(p.bias) + (S::kGated ? s * p.vector_pitch : 0);
      bias_[s][i % 2] = p.bias && column < p.n ? bias[column] : T(0.f);
    }
  }

  // Takes named barrier 2 + the warpgroup's index.
  DEVICE void finish(Slab (&sums)[S::kSlabs]) {
    if (p_.residual) panels_.residual_landed.wait(0);
#pragma unroll 1
    for (int slab = 0;;) {
      const int panel = (group_ * S::kOutSlabs + slab) * S::kSlabPanels;
      if (p_.bias) each_value([&](int i) { sums[0][i] += float(bias_[0][half_of(i)]); });
      if constexpr (!S::kFp32)
        activate<T>(p_.activation,
                    [&](auto function) { each_value([&](int i) { sums[0][i] = function(sums[0][i]); }); });
      if constexpr (S::kGated) each_value([&](int i) { sums[0][i] *= sums[1][i] + float(bias_[1][half_of(i)]); });
      S::kFp32 ? stage_fp32(sums[0], panel) : stage(sums[0], panel);
      fence_for_tma();
      named_barrier_wait(2 + group_, 128);
      if (warp_ < S::kSlabPanels && elect_one()) {
        tma_store(panels_.maps.out, panels_[panel + warp_], panels_.map_column(panel + warp_), panels_.row);
        tma_store_commit();
      }
      if (++slab == S::kOutSlabs) break;
      each_value([&](int i) { sums[0][i] = moved(sums[S::kSlabs - 1][i]); });
      bias_[0][0] = bias_[S::kSlabs - 1][0], bias_[0][1] = bias_[S::kSlabs - 1][1];
    }
    tma_store_wait<0>();  // shared memory must outlive the stores that read it
  }

 private:
  // Calls `function` with the first row of each chunk that holds rows of the tile.
  template <class Function>
  DEVICE void each_chunk(Function function) const {
#pragma unroll
    for (int top = 0; top < S::kMaxRows; top += S::kChunkRows) {
      if (top && top >= p_.tile_rows) break;
      function(top);
    }
  }

  template <class Function>
  DEVICE void each_value(Function function) const {
    each_chunk([&](int top) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) function(top / 2 + i);
    });
  }

  // Where a 16-byte piece of a row lies in a panel.
  static DEVICE int swizzled(int row, int piece) { return row * S::kRowBytes + 16 * (piece ^ row % 8); }

  DEVICE void stage(Slab& values, int panel) const {
    const int lane = lane_index();
    const uint32_t corner = panels_[panel] + swizzled(lane / 16 * 8 + lane % 8, 2 * warp_ + lane / 8 % 2);
    const auto each_sixteen = [&](auto function) {
      each_chunk([&](int top) {
#pragma unroll
        for (int row = top; row < top + S::kChunkRows; row += 16)
          function(&values[row / 2], corner + row * S::kRowBytes);
      });
    };
    if (p_.residual) {
      each_sixteen([](float* eight, uint32_t at) {
        uint32_t packed[4];
        load_matrices_transposed(packed, at);
#pragma unroll
        for (int i = 0; i < 8; ++i) eight[i] += i % 2 ? unpack<T>(packed[i / 2]).y : unpack<T>(packed[i / 2]).x;
      });
    }
    each_sixteen([](float* eight, uint32_t at) {
      uint32_t packed[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) packed[i] = pack<T>(eight[2 * i], eight[2 * i + 1]);
      store_matrices_transposed(at, packed);
    });
  }

  DEVICE void stage_fp32(Slab& values, int panel) const {
    const int lane = lane_index();
    char* corner =
        static_cast<char*>(__cvta_shared_to_generic(panels_[panel + warp_ / 2] + lane / 4 % 4 * sizeof(float)));
    const auto staged = [&](int i) -> float& {
      const int piece = warp_ % 2 * 4 + 2 * half_of(i) + lane / 16;
      return *reinterpret_cast<float*>(corner + i / 4 * 8 * S::kRowBytes + swizzled(lane % 4 * 2 + i % 2, piece));
    };
    if (p_.residual) each_value([&](int i) { values[i] += staged(i); });
    each_value([&](int i) { staged(i) = values[i]; });
  }

  const GemmParams& p_;
  const Panels<S>& panels_;
  int group_, warp_;
  T bias_[S::kSlabs][2];
};

}  // namespace warpnet
