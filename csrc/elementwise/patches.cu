// Cuts images into rows of normalised patches, so that the patch convolution is a GEMM. A block writes one row.
#include "common/ptx.cuh"
#include "interface/elementwise.h"

namespace warpnet {
namespace {

constexpr int kThreads = 192;

template <class T>
__global__ void __launch_bounds__(kThreads) patches(const PatchParams p) {
  const int across = p.width / p.size, rows = 1 + across * (p.height / p.size), line = p.size * p.channels;
  const int patch = int(blockIdx.x % rows) - 1;  // -1 is the class token's row
  const int64_t image = blockIdx.x / rows;
  T* out = static_cast<T*>(p.out) + int64_t(blockIdx.x) * p.size * line;
  const int lanes = min(line, kThreads), lines = kThreads / lanes, first_line = threadIdx.x / lanes;
  const int64_t pitch = p.width * p.channels,
                corner = (image * p.height + patch / across * p.size) * pitch + patch % across * line;
  wait_for_previous_kernel();
  for (int i = threadIdx.x % lanes; i < line && first_line < lines; i += lanes) {
    const float scale = p.scale[i % p.channels], offset = p.offset[i % p.channels];
    const auto copy = [&](const auto* pixels) {
#pragma unroll 4
      for (int y = first_line; y < p.size; y += lines)
        out[y * line + i] = T(patch < 0 ? 0 : pixels[corner + y * pitch + i] * scale + offset);
    };
    if (p.pixel_dtype == Dtype::kUint8) {
      copy(static_cast<const uint8_t*>(p.pixels));
    } else {
      copy(static_cast<const float*>(p.pixels));
    }
  }
}

const bool registered = for_each_type<float, half, bfloat16>([](auto value) {
  using T = decltype(value);
  add_launcher<T>(
      "patches", +[](const PatchParams& p, Queue& queue) {
        queue.launch(patches<T>, {int64_t(p.images) * (1 + (p.height / p.size) * (p.width / p.size)), kThreads}, p);
      });
});

}  // namespace
}  // namespace warpnet
