// TMA's im2col mode, which reads one pixel of a window at each of many consecutive places.
#pragma once

#include "hopper/tensor_map.cuh"
#include "interface/convolution.h"

namespace warpnet {

// A box is `places` rows of `channels` 16-bit channels, which must be 128 bytes.
inline CUtensorMap windows_map(const ConvParams& p, uint32_t places, uint32_t channels) {
  static const auto encode = [] {  // looked up at run time, so that the module imports without a driver
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeIm2col", &function, 12000, cudaEnableDefault, nullptr));
    if (!function) throw std::runtime_error("the driver lacks cuTensorMapEncodeIm2col");
    return reinterpret_cast<PFN_cuTensorMapEncodeIm2col_v12000>(function);
  }();
  const AxisParams &x = p.across, &y = p.down;
  const cuuint64_t sizes[] = {cuuint64_t(p.channels), cuuint64_t(x.size), cuuint64_t(y.size), cuuint64_t(p.images)};
  const cuuint64_t byte_strides[] = {2ull * x.pitch, 2ull * y.pitch, 2ull * y.pitch * y.size};
  const cuuint32_t steps[] = {1, cuuint32_t(x.stride), cuuint32_t(y.stride), 1};
  // Where the first place starts, counted from the first pixel, and where the last does, counted from the last pixel.
  const auto last = [](const AxisParams& axis) {
    return (axis.places - 1) * axis.stride - axis.before - axis.size + 1;
  };
  const int lower[] = {-x.before, -y.before}, upper[] = {last(x), last(y)};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(p.x), sizes, byte_strides, lower, upper,
             channels, places, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeIm2col failed with " + std::to_string(status));
  return map;
}

// The first place's window starts at `left` and `top`, and the pixel that is read lies `right` and `down` from there.
DEVICE void tma_load_windows(uint32_t to, const CUtensorMap& map, Barrier full, int channel, int left, int top,
                             int image, uint16_t right, uint16_t down) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
      "l"(&map), "r"(full.address), "r"(channel), "r"(left), "r"(top), "r"(image), "h"(right), "h"(down)
      : "memory");
}

}  // namespace warpnet
