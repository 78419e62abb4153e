// Builds the descriptors through which TMA reads and writes 16-bit tensors.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <stdexcept>

#include "hopper/pipeline.cuh"

namespace warpnet {

// Innermost dimension first. A box's rows are 128, 64 or 32 bytes and are swizzled at that width.
// Loads give zeros outside the tensor, and stores skip what lies there. A row of such zeros takes TMA several
// times as long as one of data, so a GEMM's last tile is shifted back inside the matrix, and writes some of its
// neighbour's results again with the same bits.
template <int kRank>
CUtensorMap tensor_map(const void* base, const cuuint64_t (&sizes)[kRank], const cuuint64_t (&byte_strides)[kRank - 1],
                       const cuuint32_t (&box)[kRank]) {
  static const auto encode =
      reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(driver_function("cuTensorMapEncodeTiled"));
  constexpr cuuint32_t kDense[] = {1, 1, 1, 1, 1};
  const auto swizzle = box[0] == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                       : box[0] == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                      : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(base), sizes,
                                 byte_strides, box, kDense, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(status));
  return map;
}

inline CUtensorMap matrix_map(const void* base, uint64_t rows, uint64_t columns, uint32_t box_rows,
                              uint32_t box_columns) {
  return tensor_map<2>(base, {columns, rows}, {2 * columns}, {box_columns, box_rows});
}

// Reads one head of one sequence, with zeros past the sequence's end.
//
// TMA clips only at a dimension's end, and rows past a sequence's belong to its neighbour or hold
// padding. So rows are indexed by a dimension of size kFar, entered `length` before its end. A second dimension adds
// the sequence's last row, and a third, whose stride times kFar wraps around 2^64, takes kFar rows off again.
struct SequenceMap {
  static constexpr uint32_t kFar = 1 << 30;
  CUtensorMap map;

  SequenceMap(const void* base, uint64_t pitch, uint64_t heads, uint64_t head_size, uint32_t box_rows,
              uint32_t box_columns)
      : map(tensor_map<5>(base, {head_size, kFar, heads, 2ull * kFar - 1, kFar + 1},
                          {2 * pitch, 2 * head_size, 2 * pitch, (1ull << 34) - 2 * pitch},
                          {box_columns, box_rows, 1, 1, 1})) {}

  DEVICE void load(uint32_t to, Barrier full, int start, int length, int row, int head, int column) const {
    tma_load(to, map, full, column, kFar - length + row, head, start + length, kFar);
  }
};

}  // namespace warpnet
