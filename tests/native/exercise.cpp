// Runs every CPU kernel on ragged shapes, without Python, for the sanitizers and for qemu. Each operand is an
// allocation of exactly its size. Several callers on several threads must get the bits that one thread gets.
//
//   exercise write FILE     also stores the results
//   exercise compare FILE   also holds them to the stored ones, which came from a variant that pytest has checked
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <fstream>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "cpu/kernels.h"

using namespace warpnet::cpu;

struct Result {
  float value, tolerance;
};

class Exercise {
 public:
  Exercise(const Kernels& kernels, int threads) : kernels_(kernels), threads_(threads) {}

  std::vector<Result> run() {
    for (Type type : {Type::kFloat32, Type::kFloat16, Type::kBfloat16}) {
      type_ = type;
      for (long bits : {0, 8, 4}) {
        for (long rows : {1, 3, 7, 53}) linear(rows, rows < 7 ? 270 : 21, 139, bits);
        linear(18, 32, 64, bits);
        embed(bits);
      }
      for (long bits : {2, 4, 5, 6, 8}) {
        for (long rows : {1, 9}) grouped_linear(rows, rows == 1 ? 288 : 32, bits);
      }
      for (long size : {26, 128}) {
        packed_attention(size);
        cached_attention(size);
      }
      row_kernels();
    }
    return results_;
  }

 private:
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

  // Small bfloat16 numbers serve as a banded matrix's headers, and their bits as its codes.
  Matrix matrix(long rows, long columns, long bits) {
    if (!bits) return {values(rows * columns, type_, -4), rows, columns, 0, type_};
    const long tiles = (columns + 63) / 64, bytes = (rows + 15) / 16 * (bits == 8 ? 64 + 1024 * tiles : 576 * tiles);
    return {{values(bytes / 2, Type::kBfloat16, -3 - bits).bytes, Type::kUint8}, rows, columns, bits, type_};
  }

  Norm norm(NormKind kind, long width) {
    return {kind, 1e-5f, values(width, type_), kind == NormKind::kLayer ? values(width, type_) : Data{}};
  }

  Rotation rotation(long rows, long size) {
    std::vector<int32_t> positions(rows);
    for (int32_t& position : positions) position = random_() % 9;
    const long width = size - 4;
    return {integers(positions), values(9 * width, Type::kFloat32), 9, width, norm(NormKind::kRms, size), Norm{}};
  }

  template <class Params>
  void call(void (*kernel)(const Params&, Team&), Params& params, long count) {
    params.out = values(count, type_);
    Team team(threads_);
    kernel(params, team);
    for (long i = 0; i < count; ++i) {
      const float value = element(params.out, i);
      const float step = type_ == Type::kFloat32 ? 1e-5f : type_ == Type::kFloat16 ? 0x1p-9f : 0x1p-6f;
      results_.push_back({value, step * (1 + std::abs(value))});
    }
    memory_.clear();
  }

  static float element(Data data, long i) {
    if (data.type == Type::kFloat32) return reinterpret_cast<float*>(data.bytes)[i];
    const int bits = reinterpret_cast<uint16_t*>(data.bytes)[i], places = data.type == Type::kFloat16 ? 10 : 7;
    const int exponent = (bits & 0x7FFF) >> places, bias = (1 << (14 - places)) - 1;
    const int significand = (bits & ((1 << places) - 1)) + (exponent ? 1 << places : 0);
    return std::ldexp(float(bits >> 15 ? -significand : significand), std::max(exponent, 1) - bias - places);
  }

  void linear(long rows, long outputs, long depth, long bits) {
    LinearParams p{};
    p.rows = rows;
    p.gated = random_() % 2;
    p.activation = Activation(random_() % 6);
    p.weight = matrix(p.gated ? 2 * outputs : outputs, depth, bits);
    p.bias = values(p.weight.rows, type_);
    p.residual = values(rows * outputs, type_);
    if (random_() % 2) p.pre_norm = norm(NormKind(1 + random_() % 2), depth);
    p.x = values(rows * depth, p.pre_norm.kind == NormKind::kNone ? type_ : Type::kFloat32);
    call(kernels_.linear, p, rows * outputs);
  }

  // Every field is present. The scales are small enough for steps of any value.
  void grouped_linear(long rows, long depth, long bits) {
    const long codes = bits * depth / 8, field = depth / 16, row_bytes = codes + 4 * field;
    LinearParams p{};
    p.rows = rows;
    p.x = values(rows * depth, type_);
    p.weight = {{values(19 * row_bytes / 2, Type::kBfloat16, -10 - bits).bytes, Type::kUint8}, 19, depth, bits, type_};
    p.weight.grouping = {
        32, 16, -2, row_bytes, codes, codes + field, codes + 2 * field, codes + 3 * field, Type::kBfloat16};
    call(kernels_.linear, p, rows * 19);
  }

  void embed(long bits) {
    EmbedParams p{};
    p.lookups = 2;
    p.rows = 3;
    for (int i = 0; i < p.lookups; ++i) {
      p.tables[i] = matrix(19, 75, bits);
      p.ids[i] = integers({18, 0, 7 + i});
    }
    p.norm = norm(NormKind::kLayer, 75);
    call(kernels_.embed, p, p.rows * 75);
  }

  AttentionParams attention(long size, long rows) {
    AttentionParams p{};
    const Data qkv = values(rows * 4 * size, type_);
    p.q = {qkv, 0, 4 * size};
    p.k = {qkv, 2 * size, 4 * size};
    p.v = {qkv, 3 * size, 4 * size};
    p.heads = {2, 1, size};
    p.rows = p.key_rows = rows;
    p.sequences = 3;
    p.scale = 0.2f;
    p.window = size == 26 ? 40 : 1 << 30;
    return p;
  }

  void packed_attention(long size) {
    AttentionParams p = attention(size, 77);
    p.table = integers({3, 70, 0, 0, 2, 7, 77});
    p.bias_reach = 3;
    p.bias = values(2 * 7, Type::kFloat32);
    call(kernels_.attention, p, p.rows * 2 * size);
  }

  void cached_attention(long size) {
    AttentionParams p = attention(size, 24);
    p.causal = true;
    p.table = integers({2, 21, 0, 0, 1, 22, 0});
    p.rotation = rotation(p.rows, size);
    const Data pool = values(4 * 2 * 2 * kPageTokens * size, type_);
    p.cache = {pool, integers({128, 75, 0}), integers({0, 2, 0}), integers({0, 3, 2, 1}), 4, 2, 1, 4};
    call(kernels_.attention, p, p.rows * 2 * size);
  }

  void row_kernels() {
    constexpr long kRows = 60, kSize = 22, kWidth = 4 * kSize;
    RotaryParams rotary{values(kRows * kWidth, type_), {}, {2, 1, kSize}, rotation(kRows, kSize), kRows};
    call(kernels_.rotary, rotary, kRows * kWidth);
    for (NormKind kind : {NormKind::kLayer, NormKind::kRms, NormKind::kL2}) {
      NormalizeParams p{values(kRows * 75, type_), values(kRows * 75, type_), {}, norm(kind, 75), kRows, 75};
      call(kernels_.normalize, p, kRows * 75);
    }
  }

  const Kernels& kernels_;
  int threads_;
  Type type_ = Type::kFloat32;
  std::mt19937 random_;
  std::deque<std::vector<char>> memory_;
  std::vector<Result> results_;
};

static bool agree(const std::vector<Result>& found, const std::vector<Result>& expected, bool exactly) {
  return std::equal(found.begin(), found.end(), expected.begin(), expected.end(),
                    [&](Result a, Result b) { return std::abs(a.value - b.value) <= (exactly ? 0 : b.tolerance); });
}

static int fail(const char* variant, const char* what) {
  std::printf("%s: %s\n", variant, what);
  return 1;
}

int main(int count, char** arguments) {
  if (count != 3) return fail("usage", "exercise write|compare FILE");
  if (!variants()->name) return fail("exercise", "this processor runs no variant");
  std::vector<Result> expected = Exercise(*variants()->kernels, 1).run();
  char* bytes = reinterpret_cast<char*>(expected.data());
  const long size = expected.size() * sizeof(Result);
  const bool writes = arguments[1] == std::string("write");
  if (writes ? !std::ofstream(arguments[2]).write(bytes, size) : !std::ifstream(arguments[2]).read(bytes, size)) {
    return fail(arguments[2], "cannot be used");
  }
  for (const Variant* variant = variants(); variant->name; ++variant) {
    const std::vector<Result> alone = Exercise(*variant->kernels, 1).run();
    if (!agree(alone, expected, false)) return fail(variant->name, "differs from the stored results");
    std::vector<Result> shared[3];
    std::vector<std::thread> callers;
    for (auto& results : shared) callers.emplace_back([&] { results = Exercise(*variant->kernels, 5).run(); });
    for (std::thread& caller : callers) caller.join();
    for (const auto& results : shared) {
      if (!agree(results, alone, true)) return fail(variant->name, "depends on the number of threads");
    }
    std::printf("%s: %zu results agree\n", variant->name, alone.size());
  }
}
