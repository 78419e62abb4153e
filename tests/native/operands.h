// Random operands for exercise.cpp. Each is an allocation of exactly its size.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <random>
#include <vector>

#include "cpu/kernels.h"

using namespace warpnet::cpu;

struct Coding {
  Format format;
  long bits;
};

class Operands {
 protected:
  Data allocate(long bytes, Type type) { return {memory_.emplace_back(bytes).data(), type}; }

  Data integers(const std::vector<int32_t>& values) {
    const Data data = allocate(4 * values.size(), Type::kInt32);
    std::memcpy(data.bytes, values.data(), 4 * values.size());
    return data;
  }

  // Random signs and fractions, with magnitudes from 2^exponent to twice that.
  Data values(long count, Type type, int exponent = -1) {
    const int bytes = type == Type::kFloat32 ? 4 : 2;
    const Data data = allocate(count * bytes, type);
    for (long i = 0; i < count; ++i) {
      uint32_t bits = (random_() & 0x807FFFFF) | (127 + exponent) << 23;
      if (type == Type::kBfloat16) bits >>= 16;
      if (type == Type::kFloat16) bits = (bits >> 16 & 0x8000) | (15 + exponent) << 10 | (bits & 0x3FF);
      std::memcpy(data.bytes + i * bytes, &bits, bytes);
    }
    return data;
  }

  // Small numbers serve as a matrix's scales, and their bits as its codes.
  Matrix matrix(long rows, long columns, Coding coding, long input_bits = 0) {
    const auto [format, bits] = coding;
    Matrix matrix{{}, rows, columns, format, 0, bits, type_, input_bits};
    const long tiles = (columns + 63) / 64, bands = (rows + 15) / 16;
    long& bytes = matrix.band_bytes;
    if (format == Format::kPlain) {
      matrix.data = values(rows * columns, type_, -4);
    } else if (format == Format::kBanded) {
      bytes = bits == 8 ? 64 + 1024 * tiles : 576 * tiles;
      matrix.data = values(bands * bytes / 2, Type::kBfloat16, -3 - bits);
    } else if (format == Format::kFp8) {
      matrix.grouping.group = rows % 4 ? 20 : 128;
      bytes = (columns + 127) / 128 * 2048 + ((columns - 1) / matrix.grouping.group / 2 + 1) * 128;
      matrix.data = values(bands * bytes / 4, Type::kFloat32, -11);
    } else if (format == Format::kMxfp4) {
      bytes = 544 * tiles;
      matrix.data = values(bands * bytes / 4, Type::kFloat32);
      for (long i = 0; i < bands * tiles * 32; ++i) matrix.data.bytes[i / 32 * 544 + i % 32] = 120 + random_() % 3;
    } else {  // every field is present, and the scales are small enough for steps of any value
      const long group = bits == 6 ? 16 : 32, scales = columns, steps = 16 * columns / group;
      std::vector<int32_t> places(columns);
      for (long i = 0; i < columns; ++i) places[i] = i ^ 1;
      matrix.grouping = {32,
                         group,
                         -2,
                         scales,
                         scales + steps,
                         2 * scales + steps,
                         2 * (scales + steps),
                         Type::kBfloat16,
                         bits == 5 ? integers(places) : Data{}};
      bytes = matrix.grouping.codes + 2 * bits * columns;
      matrix.data = values(bands * bytes / 2, Type::kBfloat16, -10 - bits);
    }
    if (bits) matrix.data.type = Type::kUint8;
    return matrix;
  }

  Norm norm(NormKind kind, long width) {
    return {kind, 1e-5f, values(width, type_), kind == NormKind::kLayer ? values(width, type_) : Data{}};
  }

  Rotation rotation(long rows, long size, bool computed) {
    std::vector<int32_t> positions(rows);
    for (int32_t& position : positions) position = random_() % 9;
    const long width = size - 4;
    const Data table = computed ? Data{} : values(9 * width, Type::kFloat32), speeds = values(width, Type::kFloat32);
    return {integers(positions), 9, width, table, speeds, 4, 1.1f, norm(NormKind::kRms, size), Norm{}};
  }

  static float element(Data data, long i) {
    if (data.type == Type::kFloat32) return reinterpret_cast<float*>(data.bytes)[i];
    const int bits = reinterpret_cast<uint16_t*>(data.bytes)[i], places = data.type == Type::kFloat16 ? 10 : 7;
    const int exponent = (bits & 0x7FFF) >> places, bias = (1 << (14 - places)) - 1;
    const int significand = (bits & ((1 << places) - 1)) + (exponent ? 1 << places : 0);
    return std::ldexp(float(bits >> 15 ? -significand : significand), std::max(exponent, 1) - bias - places);
  }

  Type type_ = Type::kFloat32;
  std::mt19937 random_;
  std::deque<std::vector<char>> memory_;
};
