// Where a launcher sends its kernel: onto a stream, into a graph, or onto a list.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <vector>

namespace warpnet {

// Throws std::bad_alloc when the device is out of memory and std::runtime_error on any other failure.
void check(cudaError_t status);

// A function of the driver. It is looked up at run time, so that the module imports without one.
void* driver_function(const char* name);

// Whether this thread has used a device yet.
bool thread_has_context();

// Makes a device current for a scope, and leaves the caller's as it was. A thread that had none keeps this one, since
// going "back" to device 0 would open a context there, which takes hundreds of megabytes.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device), previous_(device) {
    if (thread_has_context()) check(cudaGetDevice(&previous_));
    check(cudaSetDevice(device));  // even if unchanged: a new thread has no context until then
  }
  ~OnDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  int blocks_y = 1, blocks_z = 1;
};

class Queue {
 public:
  explicit Queue(cudaStream_t stream) : stream_(stream) {}

  // Nodes are added one by one rather than captured, since any thread's device-wide wait would break a capture.
  // With `dependent`, a kernel may start before the last has ended and must call wait_for_previous_kernel.
  Queue(cudaGraph_t graph, bool dependent) : graph_(graph), dependent_(dependent) {}

  // Only notes each kernel's grid, which needs no device.
  explicit Queue(std::vector<Grid>& grids) : grids_(&grids) {}

  // Makes the next kernel start only once the last has ended, even in a dependent graph.
  void serialize() { serial_ = true; }

  template <class... Args>
  void launch(void (*kernel)(Args...), const Grid& grid, const Args&... args) {
    void* pointers[] = {const_cast<Args*>(&args)...};
    submit(reinterpret_cast<void*>(kernel), grid, pointers);
  }

 private:
  void submit(void* kernel, const Grid& grid, void** args);
  void add_node(void* kernel, const cudaLaunchConfig_t& config, void** args);

  cudaStream_t stream_ = nullptr;
  cudaGraph_t graph_ = nullptr;
  cudaGraphNode_t last_ = nullptr;
  std::vector<Grid>* grids_ = nullptr;
  bool dependent_ = false, serial_ = false;
};

}  // namespace warpnet
