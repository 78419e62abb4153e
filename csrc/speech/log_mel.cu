// LogMel of warpnet/core/ops/speech.py.
//
// mel_power gives a block 16 frames of one clip. Each thread sums one frequency of their Fourier transforms, term by
// term in float32, and then one band of the mel filters. That is far more arithmetic than an FFT's, yet under 1% of a
// large encoder's time. mel_scale then applies the floor, which needs the maximum of the whole clip.
#include "common/ptx.cuh"
#include "interface/speech.h"

namespace warpnet {
namespace {

constexpr int kWarps = ceil_div(kFrequencies, 32), kThreads = 32 * kWarps;

DEVICE float block_max(float x) {
  __shared__ float parts[kWarps];
  for (int d = 16; d; d /= 2) x = max_or_nan(x, __shfl_xor_sync(kAllLanes, x, d));
  if (lane_index() == 0) parts[threadIdx.x / 32] = x;
  __syncthreads();
  for (const float part : parts) x = max_or_nan(x, part);
  return x;
}

// The frames that a block has.
struct Frames {
  int per_clip, blocks_per_clip, clip, first, count;

  DEVICE explicit Frames(const MelParams& p)
      : per_clip(p.length / kHopSamples), blocks_per_clip(ceil_div(per_clip, kMelFrames)) {
    clip = blockIdx.x / blocks_per_clip, first = blockIdx.x % blocks_per_clip * kMelFrames;
    count = min(kMelFrames, per_clip - first);
  }

  DEVICE int64_t offset(const MelParams& p) const { return (int64_t(clip) * per_clip + first) * p.mels; }
};

__global__ void __launch_bounds__(kThreads) mel_power(const MelParams p) {
  __shared__ float2 turns[kFrameSamples];                            // the cosine and sine of each 400th of a circle
  __shared__ __align__(16) float values[kFrameSamples][kMelFrames];  // windowed samples, and later each power
  const Frames frames(p);
  for (int i = threadIdx.x; i < kFrameSamples; i += kThreads) {
    sincospif(2.f * (i <= kFrameSamples / 2 ? i : i - kFrameSamples) / kFrameSamples, &turns[i].y, &turns[i].x);
  }
  __syncthreads();
  wait_for_previous_kernel();
  const float* samples = p.samples + int64_t(frames.clip) * p.length;
  for (int i = threadIdx.x; i < kFrameSamples * kMelFrames; i += kThreads) {
    const int n = i / kMelFrames, frame = frames.first + min(i % kMelFrames, frames.count - 1);
    const int at = abs(frame * kHopSamples + n - kFrameSamples / 2);
    values[n][i % kMelFrames] = samples[min(at, 2 * (p.length - 1) - at)] * (0.5f - 0.5f * turns[n].x);
  }
  __syncthreads();

  float real[kMelFrames] = {}, imaginary[kMelFrames] = {};
  int angle = 0;
#pragma unroll 4
  for (int n = 0; n < kFrameSamples; ++n) {
    const float2 turn = turns[angle];
#pragma unroll
    for (int f = 0; f < kMelFrames; ++f) real[f] += values[n][f] * turn.x, imaginary[f] += values[n][f] * turn.y;
    angle += threadIdx.x;
    if (angle >= kFrameSamples) angle -= kFrameSamples;
  }
  __syncthreads();  // every thread has read the samples
#pragma unroll
  for (int f = 0; f < kMelFrames; ++f) values[threadIdx.x][f] = real[f] * real[f] + imaginary[f] * imaginary[f];
  __syncthreads();

  float peak = -INFINITY;
  for (int band = threadIdx.x; band < p.mels; band += kThreads) {
    float sums[kMelFrames] = {};
#pragma unroll 4
    for (int k = 0; k < kFrequencies; ++k) {
      const float weight = p.filters[k * p.mels + band];
#pragma unroll
      for (int f = 0; f < kMelFrames; ++f) sums[f] += values[k][f] * weight;
    }
#pragma unroll
    for (int f = 0; f < kMelFrames; ++f) {
      const float level = log10f(max_or_nan(sums[f], 1e-10f));
      peak = max_or_nan(peak, level);
      if (f < frames.count) p.logs[frames.offset(p) + f * p.mels + band] = level;
    }
  }
  peak = block_max(peak);
  if (threadIdx.x == 0) p.peaks[blockIdx.x] = peak;
}

template <class T>
__global__ void __launch_bounds__(kThreads) mel_scale(const MelParams p) {
  const Frames frames(p);
  wait_for_previous_kernel();
  float peak = -INFINITY;
  for (int i = threadIdx.x; i < frames.blocks_per_clip; i += kThreads) {
    peak = max_or_nan(peak, p.peaks[frames.clip * frames.blocks_per_clip + i]);
  }
  const float floor = block_max(peak) - 8;
  const int kept = p.frames[frames.clip] - frames.first;
  for (int i = threadIdx.x; i < frames.count * p.mels; i += kThreads) {
    const int64_t at = frames.offset(p) + i;
    static_cast<T*>(p.out)[at] = T(i < kept * p.mels ? max_or_nan(p.logs[at], floor) / 4 + 1 : 0);
  }
}

template <void (*kKernel)(MelParams)>
void launch(const MelParams& p, Queue& queue) {
  queue.launch(kKernel, {int64_t(p.clips) * ceil_div(p.length / kHopSamples, kMelFrames), kThreads}, p);
}

const bool registered = [] {
  add_launcher("mel_power", launch<mel_power>);
  return for_each_type<float, half, bfloat16>([](auto value) {
    using T = decltype(value);
    add_launcher<T>("mel_scale", launch<mel_scale<T>>);
  });
}();

}  // namespace
}  // namespace warpnet
