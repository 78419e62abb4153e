#include "reservation.h"

#include <cuda.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "queue.h"

namespace warpnet {
namespace {

void check_driver(const char* name, CUresult status) {
  if (status == CUDA_ERROR_OUT_OF_MEMORY) throw std::bad_alloc();
  if (status != CUDA_SUCCESS) throw std::runtime_error(std::string(name) + " failed with " + std::to_string(status));
}

#define DRIVER(name, ...) check_driver(#name, reinterpret_cast<decltype(&name)>(driver_function(#name))(__VA_ARGS__))

CUmemAllocationProp memory_of(int device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device;
  return properties;
}

size_t round_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

}  // namespace

bool Reservation::supported(int device) {
  int answer;
  DRIVER(cuDeviceGetAttribute, &answer, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device);
  return answer;
}

Reservation::Reservation(int device, size_t bytes) : device_(device) {
  OnDevice scope(device);
  const CUmemAllocationProp properties = memory_of(device);
  DRIVER(cuMemGetAllocationGranularity, &granule_, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
  bytes_ = round_up(std::max<size_t>(bytes, 1), granule_);
  CUdeviceptr address;
  DRIVER(cuMemAddressReserve, &address, bytes_, granule_, 0, 0);
  address_ = address;
}

Reservation::~Reservation() try {
  release();
  DRIVER(cuMemAddressFree, address_, bytes_);
} catch (const std::exception&) {
  return;  // CUDA may be gone, at exit or after a fork
}

void Reservation::release() {
  const std::lock_guard lock(mutex_);
  OnDevice scope(device_);
  check(cudaDeviceSynchronize());  // unlike cudaFree, unmapping need not wait for the kernels that use the memory
  for (; !pieces_.empty(); pieces_.pop_back()) {
    DRIVER(cuMemUnmap, address_ + committed_ - pieces_.back(), pieces_.back());
    committed_ -= pieces_.back();
  }
}

void Reservation::commit(size_t bytes) {
  const std::lock_guard lock(mutex_);
  const size_t wanted = round_up(std::min(bytes, bytes_), granule_);
  if (wanted <= committed_) return;
  OnDevice scope(device_);
  const CUmemAllocationProp properties = memory_of(device_);
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  const size_t piece = wanted - committed_;
  const CUdeviceptr start = address_ + committed_;
  CUmemGenericAllocationHandle memory;
  DRIVER(cuMemCreate, &memory, piece, &properties, 0);
  bool mapped = false;
  try {
    DRIVER(cuMemMap, start, piece, 0, memory, 0);
    mapped = true;
    DRIVER(cuMemSetAccess, start, piece, &access, 1);
  } catch (const std::exception&) {
    if (mapped) DRIVER(cuMemUnmap, start, piece);
    DRIVER(cuMemRelease, memory);
    throw;
  }
  pieces_.push_back(piece);
  committed_ = wanted;
  DRIVER(cuMemRelease, memory);  // the mapping keeps it
}

}  // namespace warpnet
