// Masks and online softmax over a warp's 16 rows of scores, in the layout of common/fragment.cuh.
#pragma once

#include "attention/tiles.cuh"
#include "common/fragment.cuh"
#include "common/ptx.cuh"

namespace warpnet {

// Hides the keys that the queries must not see. `row` is the warp's first in the tile, `key` the block's first.
template <int kCount>
DEVICE void mask_scores(float (&scores)[kCount], const AttentionParams& p, const QueryTile& tile, int row, int key) {
  const int own_row = row + lane_index() / 4, own_key = key + lane_index() % 4 * 2;
  if (key + 2 * kCount > tile.end(p, row)) {
    const int end[] = {tile.end(p, own_row) - own_key, tile.end(p, own_row + 8) - own_key};
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = column_of(i) < end[half_of(i)] ? scores[i] : -INFINITY;
  }
  if (key < tile.begin(p, row + 15)) {
    const int begin[] = {tile.begin(p, own_row) - own_key, tile.begin(p, own_row + 8) - own_key};
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = column_of(i) >= begin[half_of(i)] ? scores[i] : -INFINITY;
  }
}

struct OnlineSoftmax {
  // The offset that is subtracted from scores moves up to the row's maximum only when that exceeds it by this many
  // powers of two. Weights stay far below float16's limit, and after the first block the output seldom needs rescaling.
  static constexpr float kSlack = 6;

  float offset[2] = {-INFINITY, -INFINITY};
  float sum[2] = {};  // this lane's share
  float correction[2];

  // Turns scores into weights 2^(scale * score - offset); `scale` must be positive.
  template <int kCount>
  DEVICE void weigh(float (&scores)[kCount], float scale) {
    float peak[2][2] = {{scores[0], scores[1]}, {scores[2], scores[3]}}, shift[2], added[2][2] = {};
#pragma unroll
    for (int i = 4; i < kCount; ++i) peak[half_of(i)][i % 2] = fmaxf(peak[half_of(i)][i % 2], scores[i]);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float highest = quad_max(fmaxf(peak[h][0], peak[h][1])) * scale;
      const bool moves = highest > offset[h] + kSlack;
      correction[h] = moves ? fast_exp2(offset[h] - highest) : 1;
      offset[h] = moves ? highest : offset[h];
      shift[h] = offset[h] == -INFINITY ? 0 : offset[h];  // no key seen yet: avoid inf - inf
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fast_exp2(scores[i] * scale - shift[half_of(i)]);
      added[half_of(i)][i % 2] = i < 4 ? scores[i] : added[half_of(i)][i % 2] + scores[i];
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) sum[h] = sum[h] * correction[h] + (added[h][0] + added[h][1]);
  }

  // Brings the output of earlier blocks to the offset of the last `weigh`.
  template <int kCount>
  DEVICE void correct(float (&out)[kCount]) const {
    if (!__any_sync(kAllLanes, correction[0] != 1 || correction[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] *= correction[half_of(i)];
  }

  // Divides by the sum and writes the warp's rows, which start at `row` of the tile, from this `column` of the head
  // on. A query with no key gets zeros.
  template <class T, bool kAligned, bool kSinks, int kCount>
  DEVICE void store(const float (&out)[kCount], const AttentionParams& p, const QueryTile& tile, int row,
                    int column) const {
    float inverse[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float total = quad_sum(sum[h]);
      if constexpr (kSinks) total = with_sink(p.scores, total, offset[h], tile.head);
      inverse[h] = total == 0 ? 0 : fast_reciprocal(total);
    }
    uint32_t packed[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount; i += 2)
      packed[i / 2] = pack<T>(out[i] * inverse[half_of(i)], out[i + 1] * inverse[half_of(i)]);
    const int64_t pitch = p.heads * p.head_size;
    T* corner = static_cast<T*>(p.out) + (tile.queries.start + tile.first + row) * pitch + tile.head * p.head_size;
    store_fragment<2 * kCount, kAligned>(packed, corner + column, pitch, tile.queries.length - tile.first - row,
                                         p.head_size - column);
  }
};

}  // namespace warpnet
