// The layer or RMS norm of rows of the float32 residual stream, rounded to 16 bits, by the first eight warps of a
// block.
//
// A row's threads hold it in registers, kVectors vectors of four each. One reduction gives both moments. They are taken
// about the row's first element, which lies within sqrt(k) deviations of the mean, so the subtraction that gives the
// variance loses at most a factor k of float32's precision, whatever the mean.
#pragma once

#include "decode/overlap.cuh"
#include "interface/project.h"

namespace warpnet {

// A barrier of those warps alone.
DEVICE void sync_norm_warps() { asm volatile("bar.sync 1, %0;" ::"n"(kNormThreads) : "memory"); }

template <class T, int kVectors>
class PreNorm {
 public:
  // Reads only the norm's weight and bias.
  DEVICE explicit PreNorm(const ProjectParams& p)
      : p_(p), first_(4 * (threadIdx.x & (p.row_threads - 1))), inverse_width_(1.f / p.k) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      gain_[v] = {pack<T>(1, 1), pack<T>(1, 1)}, shift_[v] = {};
      if (p.gain && column(v) < p.k) gain_[v] = static_cast<const uint2*>(p.gain)[column(v) / 4];
      if (p.shift && column(v) < p.k) shift_[v] = static_cast<const uint2*>(p.shift)[column(v) / 4];
    }
  }

  // Which of the block's rows this thread shares.
  DEVICE int row() const { return threadIdx.x >> (__ffs(p_.row_threads) - 1); }

  // Normalises the row `x` into `out`, if `wanted`. `moments` is shared memory with a place for each warp.
  DEVICE void operator()(const float* x, T* out, bool wanted, float2* moments) const {
    const int width = wanted ? p_.k : 0;
    const bool centred = p_.norm == NormKind::kLayer;
    const float pivot = centred && wanted ? __ldcg(x) : 0;
    float4 values[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      values[v] = {};
      if (column(v) < width) values[v] = __ldcg(reinterpret_cast<const float4*>(x + column(v)));
    }
    float sum = 0, squares = 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const float origin = column(v) < width ? pivot : 0;
      float4& d = values[v];
      d = {d.x - origin, d.y - origin, d.z - origin, d.w - origin};
      sum += (d.x + d.y) + (d.z + d.w);
      squares += (d.x * d.x + d.y * d.y) + (d.z * d.z + d.w * d.w);
    }
#pragma unroll
    for (int distance = 16; distance; distance /= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
      squares += __shfl_xor_sync(kAllLanes, squares, distance);
    }
    const int warp = threadIdx.x / 32, warps = p_.row_threads / 32;
    if (lane_index() == 0) moments[warp] = {sum, squares};
    sync_norm_warps();
    sum = squares = 0;
#pragma unroll
    for (int w = 0; w < kNormWarps; ++w) {
      const float2 part = w < warps ? moments[(warp & -warps) + w] : float2{};
      sum += part.x, squares += part.y;
    }
    const float mean = centred ? sum * inverse_width_ : 0;
    const float scale = rsqrtf(max_or_nan(squares * inverse_width_ - mean * mean, 0) + p_.eps);
    const auto finish = [&](float a, float b, uint32_t gains, uint32_t shifts) {
      const float2 gain = unpack<T>(gains), shift = unpack<T>(shifts);
      return pack<T>((a - mean) * scale * gain.x + shift.x, (b - mean) * scale * gain.y + shift.y);
    };
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      uint2 gain = gain_[v], shift = shift_[v];
      // Stops the compiler from converting these to float32 outside the loop of after_previous_kernel, which would take
      // twice the registers.
      if (kVectors > 2) asm volatile("" : "+r"(gain.x), "+r"(gain.y), "+r"(shift.x), "+r"(shift.y));
      const uint2 four{finish(values[v].x, values[v].y, gain.x, shift.x),
                       finish(values[v].z, values[v].w, gain.y, shift.y)};
      if (column(v) < width) *reinterpret_cast<uint2*>(out + column(v)) = four;
    }
  }

 private:
  DEVICE int column(int v) const { return first_ + 4 * v * p_.row_threads; }

  const ProjectParams& p_;
  const int first_;
  const float inverse_width_;
  uint2 gain_[kVectors], shift_[kVectors];
};

}  // namespace warpnet
