// Cuts images into rows of normalised patches, so that the patch convolution is a GEMM. A block writes one row.
#include "common/ptx.cuh"

namespace warpnet {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void __launch_bounds__(kThreads) patches(const PatchParams p) {
  const int across = p.width / p.size, rows = 1 + across * (p.height / p.size), line = p.size * p.channels;
  const int patch = int(blockIdx.x % rows) - 1;  // -1 is the class token's row
  const int64_t image = blockIdx.x / rows;
  T* out = static_cast<T*>(p.out) + int64_t(blockIdx.x) * p.size * line;
  wait_for_previous_kernel();
#pragma unroll 3
  for (int i = threadIdx.x; i < p.size * line; i += kThreads) {
    float value = 0;
    if (patch >= 0) {
      const int y = patch / across * p.size + i / line, x = patch % across * p.size;
      const int64_t at = ((image * p.height + y) * p.width + x) * p.channels + i % line;
      value = p.pixel_dtype == Dtype::kUint8 ? static_cast<const uint8_t*>(p.pixels)[at] : static_cast<const float*>(p.pixels)[at];
      value = value * p.scale[i % p.channels] + p.offset[i % p.channels];
    }
    out[i] = T(value);
  }
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>("patches", +[](const PatchParams& p, Queue& queue) {
    queue.launch(patches<T>, {int64_t(p.images) * (1 + (p.height / p.size) * (p.width / p.size)), kThreads}, p);
  });
});

}  // namespace
}  // namespace warpnet
