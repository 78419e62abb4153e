#include "queue.h"

#include <cuda.h>

#include <climits>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>

namespace warpnet {
namespace {

// Lifts the 48 KB limit, once for each kernel and device. Asking for the largest carve-out as well keeps the SMs from
// being reconfigured between kernels, which would stop one from starting under another.
void allow_shared_memory(void* kernel) {
  static std::mutex mutex;
  static std::set<std::pair<int, void*>> done;
  int device, limit;
  check(cudaGetDevice(&device));
  std::lock_guard lock(mutex);
  if (done.count({device, kernel})) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit - attributes.sharedSizeBytes));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared));
  done.insert({device, kernel});
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a later call does not report it again
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  throw std::runtime_error(std::string(cudaGetErrorName(status)) + ": " + cudaGetErrorString(status));
}

void* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr));
  if (!function) throw std::runtime_error(std::string("the driver lacks ") + name);
  return function;
}

bool thread_has_context() {
  static const auto current = reinterpret_cast<decltype(&cuCtxGetCurrent)>(driver_function("cuCtxGetCurrent"));
  CUcontext context = nullptr;
  return current(&context) == CUDA_SUCCESS && context;
}

void Queue::submit(void* kernel, const Grid& grid, void** args) {
  if (grid.blocks > INT_MAX)
    throw std::runtime_error("a grid of " + std::to_string(grid.blocks) + " blocks is too large");
  if (grids_) return grids_->push_back(grid);
  if (grid.shared_bytes) allow_shared_memory(kernel);
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{dim3(grid.blocks, grid.blocks_y, grid.blocks_z),
                                  dim3(grid.threads),
                                  size_t(grid.shared_bytes),
                                  stream_,
                                  &cluster,
                                  grid.cluster > 1};
  if (graph_) {
    add_node(kernel, config, args);
  } else {
    check(cudaLaunchKernelExC(&config, kernel, args));
  }
}

void Queue::add_node(void* kernel, const cudaLaunchConfig_t& config, void** args) {
  const cudaKernelNodeParams params{kernel, config.gridDim, config.blockDim, unsigned(config.dynamicSmemBytes), args};
  cudaGraphNode_t node;
  const bool early = last_ && dependent_ && !serial_;
  check(cudaGraphAddKernelNode(&node, graph_, &last_, last_ && !early, &params));
  if (config.numAttrs) check(cudaGraphKernelNodeSetAttribute(node, config.attrs->id, &config.attrs->val));
  if (early) {  // only these calls need a driver for CUDA 12.3
    cudaGraphEdgeData edge{};
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
#if CUDART_VERSION >= 13000
    check(cudaGraphAddDependencies(graph_, &last_, &node, &edge, 1));
#else
    check(cudaGraphAddDependencies_v2(graph_, &last_, &node, &edge, 1));
#endif
  }
  last_ = node;
  serial_ = false;
}

}  // namespace warpnet
