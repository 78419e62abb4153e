#include "queue.h"

namespace warpnet {

__global__ void empty_kernel() {}

// The architecture that the code loaded on the current device was written for: 80 if that came from the sm_80 PTX.
int loaded_architecture() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, empty_kernel));
  return attributes.ptxVersion;
}

}  // namespace warpnet
