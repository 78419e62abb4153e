// Windows on the CUDA cores.
//
// conv_simt is the implicit GEMM for float32: a block takes 64 places by 64 outputs, and a thread 4 by 4 of them.
// conv_direct gives a thread one element, for groups too narrow for a tile, as in a depthwise convolution.
// windows pools, pixels normalises images, and stack lays few channels out for the tensor cores. Memory bandwidth
// bounds those three.
#include "convolution/window.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 256, kSide = 64, kDepth = 16;

DEVICE int64_t thread_index() { return int64_t(blockIdx.x) * kThreads + threadIdx.x; }

__global__ void __launch_bounds__(kThreads) conv_simt(const __grid_constant__ ConvParams p) {
  __shared__ __align__(16) float pixels[kDepth][kSide + 4], weights[kDepth][kSide + 4];
  const ConvTile<kSide, kSide> tile(p);
  const int k = p.down.window * p.across.window * p.channels, low = threadIdx.x % 16, high = threadIdx.x / 16;
  const float* x = static_cast<const float*>(p.x) + tile.group * p.channels;
  const float* weight = static_cast<const float*>(p.weight) + int64_t(tile.group) * p.outputs * k;
  Window windows[4];  // rows past the edge, which are never stored, repeat the last
#pragma unroll
  for (int i = 0; i < 4; ++i) windows[i] = Window(p, min(tile.row + high + 16 * i, place_count(p) - 1));

  wait_for_previous_kernel();
  float sums[16] = {};
  for (int column = low; column - low < k; column += kDepth) {
    const Tap tap(p, column);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t pixel = column < k ? windows[i].pixel(p, tap.row, tap.column) : -1;
      const int64_t output = min(tile.column + high + 16 * i, p.outputs - 1);
      pixels[low][high + 16 * i] = pixel < 0 ? 0 : x[pixel + tap.channel];
      weights[low][high + 16 * i] = column < k ? weight[output * k + column] : 0;
    }
    __syncthreads();
#pragma unroll 4
    for (int step = 0; step < kDepth; ++step) {
      const auto a = Vector<float>::load(&pixels[step][4 * high]), b = Vector<float>::load(&weights[step][4 * low]);
#pragma unroll
      for (int i = 0; i < 16; ++i) sums[i] += a[i / 4] * b[i % 4];
    }
    __syncthreads();
  }
#pragma unroll 1
  for (int place = tile.row + 4 * high; place < min(tile.row + 4 * high + 4, place_count(p)); ++place) {
    const int column = tile.column + 4 * low, first = tile.group * p.outputs;
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values[i] = sums[i] + bias_and_residual<float>(p, place, first + min(column + i, p.outputs - 1));
    activate<float>(p.activation, values);
    float* out = static_cast<float*>(p.out) + int64_t(place) * p.groups * p.outputs + first;
    Vector<float>::from(values).store(out, column, p.outputs);
#pragma unroll
    for (int i = 0; i < 12; ++i) sums[i] = moved(sums[i + 4]);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) conv_direct(const __grid_constant__ ConvParams p) {
  const int64_t place = thread_index() / (p.groups * p.outputs);
  const int output = thread_index() - place * (p.groups * p.outputs);
  wait_for_previous_kernel();
  if (place >= place_count(p)) return;
  const Window window(p, place);
  const T* x = static_cast<const T*>(p.x) + output / p.outputs * p.channels;
  const T* weight = static_cast<const T*>(p.weight) + int64_t(output) * p.down.window * p.across.window * p.channels;
  float sum[] = {bias_and_residual<T>(p, place, output)};
  for (int row = 0; row < p.down.window; ++row) {
#pragma unroll 1
    for (int column = 0; column < p.across.window; ++column, weight += p.channels) {
      const int64_t pixel = window.pixel(p, row, column);
#pragma unroll 1
      for (int c = 0; c < p.channels && pixel >= 0; ++c) sum[0] += float(x[pixel + c]) * float(weight[c]);
    }
  }
  activate<T>(p.activation, sum);
  static_cast<T*>(p.out)[thread_index()] = T(sum[0]);
}

// A thread takes kCount channels of one place: a whole vector, or one.
template <class T, int kCount>
__global__ void __launch_bounds__(kThreads) windows(const __grid_constant__ WindowParams p) {
  const int64_t place = thread_index() / (p.channels / kCount), first = thread_index() * kCount;
  wait_for_previous_kernel();
  if (place >= place_count(p)) return;
  const Window window(p, place);
  const T* x = static_cast<const T*>(p.x) + (first - place * p.channels);
  float totals[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) totals[i] = p.mean ? 0 : -INFINITY;
  const auto add = [&](int i, float value) { totals[i] = p.mean ? totals[i] + value : max_or_nan(totals[i], value); };
#pragma unroll 1
  for (int row = 0; row < p.down.window; ++row) {
#pragma unroll 1
    for (int column = 0; column < p.across.window; ++column) {
      const int64_t pixel = window.pixel(p, row, column);
      if (pixel < 0) continue;
      if constexpr (kCount == 1) {
        add(0, x[pixel]);
      } else {
        const auto vector = Vector<T>::load(x + pixel);
#pragma unroll
        for (int i = 0; i < kCount; ++i) add(i, vector[i]);
      }
    }
  }
  const float scale = p.mean ? 1 / (float(p.down.window) * p.across.window) : 1;
#pragma unroll
  for (int i = 0; i < kCount; ++i) totals[i] *= scale;
  if constexpr (kCount == 1) {
    static_cast<T*>(p.out)[first] = T(totals[0]);
  } else {
    Vector<T>::from(totals).store(static_cast<T*>(p.out) + first);
  }
}

template <class T>
void launch_windows(const WindowParams& p, Queue& queue) {
  constexpr int kSize = Vector<T>::kSize;
  const int64_t count = int64_t(place_count(p)) * p.channels;
  if (p.channels % kSize || !is_aligned(p.x, 16) || !is_aligned(p.out, 16))
    return queue.launch(windows<T, 1>, {ceil_div(count, kThreads), kThreads}, p);
  queue.launch(windows<T, kSize>, {ceil_div(count, kSize * kThreads), kThreads}, p);
}

// A thread writes 16 bytes.
template <class T>
__global__ void __launch_bounds__(kThreads) pixels(const PixelParams p) {
  constexpr int kSize = Vector<T>::kSize;
  const int64_t first = thread_index() * kSize;
  const int count = min(p.count - first, int64_t(kSize));
  int channel = (blockIdx.x % p.channels * kThreads + threadIdx.x) * kSize % p.channels;
  wait_for_previous_kernel();
  if (first >= p.count) return;
  float values[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    const int64_t at = first + min(i, count - 1);
    values[i] = p.are_bytes ? static_cast<const uint8_t*>(p.pixels)[at] : static_cast<const float*>(p.pixels)[at];
  }
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    values[i] = values[i] * p.scale[channel] + p.offset[channel];
    if (++channel == p.channels) channel = 0;
  }
  Vector<T>::from(values).store(static_cast<T*>(p.out) + first, 0, count);
}

template <class T>
void launch_pixels(const PixelParams& p, Queue& queue) {
  queue.launch(pixels<T>, {ceil_div(p.count, kThreads * Vector<T>::kSize), kThreads}, p);
}

// A block writes one line, 16 bytes a thread at a time.
__global__ void __launch_bounds__(kThreads) stack(const StackParams p) {
  const int first_line = blockIdx.x % p.out_height * p.lines - p.top;
  const int64_t pitch = int64_t(p.width) * p.channels, vectors = int64_t(p.out_width) * p.depth / 8;
  const uint16_t* image = static_cast<const uint16_t*>(p.x) + blockIdx.x / p.out_height * pitch * p.height;
  wait_for_previous_kernel();
  for (unsigned vector = threadIdx.x; vector < vectors; vector += kThreads) {
    const unsigned x = vector / (p.depth / 8) - p.left, first = vector % (p.depth / 8) * 8;
    int line = first / p.channels, channel = first % p.channels;
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const unsigned y = first_line + line;
      if (line < p.lines && y < p.height && x < p.width)
        words[i / 2] |= uint32_t(image[y * pitch + int64_t(x) * p.channels + channel]) << i % 2 * 16;
      if (++channel == p.channels) channel = 0, ++line;
    }
    static_cast<uint4*>(p.out)[blockIdx.x * vectors + vector] = {words[0], words[1], words[2], words[3]};
  }
}

const bool registered = [] {
  add_launcher<float>(
      "conv_simt", +[](const ConvParams& p, Queue& queue) {
        queue.launch(conv_simt, {ConvTile<kSide, kSide>::blocks(p), kThreads}, p);
      });
  add_launcher(
      "stack", +[](const StackParams& p, Queue& queue) {
        queue.launch(stack, {int64_t(p.images) * p.out_height, kThreads}, p);
      });
  return for_each_type<float, half, bfloat16>([](auto value) {
    using T = decltype(value);
    add_launcher<T>("windows", launch_windows<T>);
    add_launcher<T>("pixels", launch_pixels<T>);
    add_launcher<T>(
        "conv_direct", +[](const ConvParams& p, Queue& queue) {
          queue.launch(conv_direct<T>, {ceil_div(int64_t(place_count(p)) * p.groups * p.outputs, kThreads), kThreads},
                       p);
        });
  });
}();

}  // namespace
}  // namespace warpnet
