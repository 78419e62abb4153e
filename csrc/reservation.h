// A range of device addresses that is given memory from its start, piece by piece.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

namespace warpnet {

class Reservation {
 public:
  // Whether the device has virtual memory management. A virtual GPU may not.
  static bool supported(int device);

  Reservation(int device, size_t bytes);
  Reservation(const Reservation&) = delete;
  ~Reservation();  // waits for the device

  uintptr_t address() const { return address_; }

  // Gives memory to at least the first `bytes`. Throws std::bad_alloc, and changes nothing, if there is too little.
  void commit(size_t bytes);

  // Waits for the device, and takes all memory away. The addresses stay.
  void release();

 private:
  int device_;
  size_t granule_, bytes_, committed_ = 0;
  uintptr_t address_;
  std::vector<size_t> pieces_;
  std::mutex mutex_;
};

}  // namespace warpnet
