// What only a kernel can find out about the device.
#include "queue.h"

namespace warpnet {

__global__ void empty_kernel() {}

// The architecture that the code loaded on the current device was written for: 80 if that came from the sm_80 PTX.
int loaded_architecture() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, empty_kernel));
  return attributes.ptxVersion;
}

// How many blocks run at once in clusters of this size, if each needs an SM to itself. A cluster stays within one group
// of SMs, and the groups' sizes differ from card to card.
int cluster_room(int size) {
  constexpr int kSharedBytes = 200 * 1024;
  check(cudaFuncSetAttribute(empty_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(size), 1, 1};
  const cudaLaunchConfig_t config{dim3(size), dim3(32), kSharedBytes, nullptr, &cluster, 1};
  int clusters;
  const cudaError_t status = cudaOccupancyMaxActiveClusters(&clusters, empty_kernel, &config);
  if (status == cudaErrorInvalidClusterSize) return cudaGetLastError(), 0;  // a partition of a card may be too small
  check(status);
  return clusters * size;
}

}  // namespace warpnet
