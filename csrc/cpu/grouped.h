// Reads the matrices of other programs' formats. warpnet/formats/grouped.py describes their layout.
#pragma once

#include "cpu/simd.h"

namespace warpnet::cpu {
namespace {

// Adds a plane of `kWidth` bits to the codes of a row, above the `shift` bits that they have. Returns the plane's end.
template <int kWidth>
const char* add_plane(const char* plane, long columns, int shift, char* codes) {
  constexpr uint16_t kMask = ((1 << kWidth) - 1) * 0x0101;  // x86 cannot shift bytes, so they go in pairs
  constexpr long kBytes = sizeof(Halves);
  const long size = columns * kWidth / 8;
  WARPNET_UNROLL
  for (int part = 0; part < 8 / kWidth; ++part, codes += size) {
    if (size < kBytes) {
      for (long i = 0; i < size; ++i) codes[i] = (shift ? codes[i] : 0) | (plane[i] >> part * kWidth & kMask) << shift;
      continue;
    }
    for (long start = 0; start < size; start += kBytes) {
      const long i = least(start, size - kBytes);  // the last vector may repeat some codes, which changes nothing
      const Halves bits = (read<Halves>(plane + i) >> part * kWidth & kMask) << shift;
      write(codes + i, shift ? read<Halves>(codes + i) | bits : bits);
    }
  }
  return plane + size;
}

WARPNET_INLINE Floats splat_element(const char* values, long index, Type type) {
  if (type == Type::kFloat32) return splat(read<float>(values + 4 * index));
  const Halves halves = read<uint16_t>(values + 2 * index) + Halves{};
  return widen((const char*)&halves, type);
}

void decode_grouped_row(const Matrix& matrix, long row, float* out) {
  const Grouping form = matrix.grouping;
  const long columns = matrix.columns, bits = matrix.bits;
  const char* from = matrix.data.bytes + row * form.row_bytes;

  // One byte for each code, in the last quarter of `out`. The values never overtake the codes that are still unread.
  char* codes = (char*)out + 3 * columns;
  const char* unpacked = bits == 8 ? from : codes;
  const char* plane = from;
  if (bits & 4) plane = add_plane<4>(plane, columns, 0, codes);
  if (bits & 2) plane = add_plane<2>(plane, columns, bits & 4, codes);
  if (bits & 1) add_plane<1>(plane, columns, bits & 6, codes);

  const int32_t low = form.low;
  for (long block = 0, group = 0, column = 0; column < columns; ++block) {
    const Floats block_scale = splat_element(from + form.scales, block, form.floats);
    const Floats block_offset = form.offsets ? splat_element(from + form.offsets, block, form.floats) : Floats{};
    for (const long block_end = column + form.block; column < block_end; ++group) {
      Floats scale = block_scale, offset = block_offset;
      if (form.scale_steps) scale *= float(read<int8_t>(from + form.scale_steps + group));
      if (form.offset_steps) offset *= float(read<int8_t>(from + form.offset_steps + group));
      for (const long group_end = column + form.group; column < group_end; column += kLanes) {
        const Floats values = __builtin_convertvector(widen_bytes(unpacked + column) + low, Floats);
        write(out + column, in_register(values * scale) + offset);  // not fused, so rounded as the format defines
      }
    }
  }
  round_all(out, columns, matrix.type);
}

}  // namespace
}  // namespace warpnet::cpu
