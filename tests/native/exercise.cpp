// Runs every CPU kernel on ragged shapes, without Python, for the sanitizers and for qemu.
// Several callers on several threads must get the bits that one thread gets.
//
//   exercise write FILE     also stores the results
//   exercise compare FILE   also holds them to the stored ones, which came from a variant that pytest has checked
#include <cstdio>
#include <fstream>
#include <string>
#include <thread>

#include "operands.h"

struct Result {
  float value, tolerance;
};

constexpr Coding kCodings[] = {{Format::kPlain, 0},   {Format::kBanded, 8},  {Format::kBanded, 4},
                               {Format::kFp8, 8},     {Format::kMxfp4, 4},   {Format::kGrouped, 4},
                               {Format::kGrouped, 5}, {Format::kGrouped, 6}, {Format::kGrouped, 8}};

class Exercise : Operands {
 public:
  Exercise(const Kernels& kernels, int threads) : kernels_(kernels), threads_(threads) {}

  std::vector<Result> run() {
    for (Type type : {Type::kFloat32, Type::kFloat16, Type::kBfloat16}) {
      type_ = type;
      for (Coding coding : kCodings) {
        const long depth = coding.format == Format::kGrouped ? 160 : coding.bits ? 139 : 138 + random_() % 2;
        for (long rows : {1, 7, 53, 64}) linear(rows, rows == 1 ? 270 : 21, depth, coding, 0);
        if (type == Type::kFloat32) {
          for (long rows : {1, 3, 9, 30, 53}) linear(rows, rows == 1 ? 544 : 32, depth, coding, 8);
          linear(9, 21, depth, coding, 8);
          linear(10, 16, 576, coding, 8);  // rows of several segments, which are rounded where they lie
          linear(2, 48, depth, coding, 16);
        }
        embed(depth, coding);
      }
      for (long size : {26, 136}) {
        packed_attention(size);
        cached_attention(size, false);
      }
      cached_attention(26, true);
      row_kernels();
      for (long rows : {1, 37}) experts(rows);
      gated_delta();
      images();
    }
    type_ = Type::kFloat32;
    for (long rows : {18, 771}) linear(rows, 37, 70, kCodings[0], 0);
    for (long rows : {1443, 2903}) linear(rows, 32, 70, kCodings[1], 8);
    tokens();
    return results_;
  }

 private:
  // `slack` is for results that went through roundings, which may fall either way on another variant.
  template <class Params>
  void call(void (*kernel)(const Params&, Team&), Params& params, long count, float slack = 0) {
    params.out = values(count, type_);
    Team team(threads_);
    kernel(params, team);
    for (long i = 0; i < count; ++i) {
      const float value = element(params.out, i);
      const float step = type_ == Type::kFloat32 ? 2e-5f : type_ == Type::kFloat16 ? 0x1p-9f : 0x1p-6f;
      results_.push_back({value, (step + slack) * (1 + std::abs(value))});
    }
    memory_.clear();
  }

  void linear(long rows, long outputs, long depth, Coding coding, long input_bits) {
    LinearParams p{};
    p.rows = rows;
    p.gated = random_() % 2;
    p.activation = Activation(random_() % 6);
    p.weight = matrix(p.gated ? 2 * outputs : outputs, depth, coding, input_bits);
    p.bias = values(p.weight.rows, type_);
    p.residual = values(rows * outputs, type_);
    if (random_() % 2) p.pre_norm = norm(NormKind(1 + random_() % 2), depth);
    p.x = values(rows * depth, p.pre_norm.kind == NormKind::kNone ? type_ : Type::kFloat32);
    call(kernels_.linear, p, rows * outputs,
         !input_bits                                        ? 0
         : input_bits == 8 && (rows > 3 || coding.bits < 8) ? 0.08f
                                                            : 1e-3f);
  }

  void embed(long width, Coding coding) {
    EmbedParams p{};
    p.lookups = 2;
    p.rows = 3;
    for (int i = 0; i < p.lookups; ++i) {
      p.tables[i] = matrix(19, width, coding);
      p.ids[i] = integers({18, 0, 7 + i});
    }
    p.norm = norm(NormKind::kLayer, width);
    call(kernels_.embed, p, p.rows * width);
  }

  AttentionParams attention(long size, long rows) {
    AttentionParams p{};
    const Data qkv = values(rows * 4 * size, type_);
    p.q = {qkv, 0, 4 * size};
    p.k = {qkv, 2 * size, 4 * size};
    p.v = {qkv, 3 * size, 4 * size};
    p.heads = {2, 1, size};
    p.rows = p.key_rows = rows;
    p.sequences.count = 3;
    p.scale = 0.2f;
    p.window = size == 26 ? 40 : 1 << 30;
    p.cap = size == 26 ? 0 : 3;
    if (size == 26) p.sinks = values(2, Type::kFloat32);
    return p;
  }

  void packed_attention(long size) {
    AttentionParams p = attention(size, 77);
    p.sequences.table = integers({3, 70, 0, 0, 2, 7, 77});
    p.bias_reach = 3;
    p.bias = values(2 * 7, Type::kFloat32);
    call(kernels_.attention, p, p.rows * 2 * size);
  }

  void cached_attention(long size, bool fp8) {
    AttentionParams p = attention(size, 24);
    p.causal = true;
    p.sequences.table = integers({2, 21, 0, 0, 1, 22, 0});
    p.rotation = rotation(p.rows, size, false);
    const long count = 4 * 2 * 2 * kPageTokens * size;
    const Data pool = fp8 ? allocate(count, Type::kUint8) : values(count, type_);
    for (long i = 0; fp8 && i < count; ++i) pool.bytes[i] = random_() & 0xB7;
    p.cache = {pool, {p.sequences, integers({128, 75, 0}), integers({0, 2, 0}), integers({0, 3, 2, 1}), 4}, 4, 2, 1};
    call(kernels_.attention, p, p.rows * 2 * size);
  }

  void row_kernels() {
    constexpr long kRows = 60, kSize = 22, kWidth = 4 * kSize;
    RotaryParams rotary{values(kRows * kWidth, type_), {}, {2, 1, kSize}, rotation(kRows, kSize, true), kRows};
    call(kernels_.rotary, rotary, kRows * kWidth);
    for (NormKind kind : {NormKind::kLayer, NormKind::kRms, NormKind::kL2}) {
      NormalizeParams p{values(kRows * 75, type_), values(kRows * 75, type_), {}, norm(kind, 75), kRows, 75};
      call(kernels_.normalize, p, kRows * 75);
    }
    PostNormParams post{values(3 * 75, type_), values(3 * 75, type_), {}, norm(NormKind::kRms, 75), 3, 75, 0.5f};
    call(kernels_.post_norm, post, 3 * 75);
    PoolParams pool{values(9 * 21, type_), {}, {3, integers({2, 7, 1, 0, 7, 9, 0})}, 9, 21, 6};
    for (int mode = 0; mode < 6; ++mode) pool.modes[mode] = Pooling(mode);
    call(kernels_.pool, pool, 3 * 6 * 21);
    MapParams map{values(4099, type_), values(4099, type_), {}, 0, Combine::kAdd, Activation::kTanh, 4099};
    call(kernels_.map, map, 4099);
    for (bool applies : {false, true}) {
      GatesParams gates{
          values(3 * 6 * kSize, type_), applies ? values(3 * 2 * kSize, type_) : Data{}, {}, {2, 1, kSize}, 3};
      call(kernels_.gates, gates, 3 * (applies ? 2 : 4) * kSize);
    }
  }

  void experts(long rows) {
    constexpr long kCount = 5, kWidth = 35, kInner = 19;
    ExpertsParams p{};
    p.rows = rows, p.experts = kCount, p.active = 2, p.renormalize = rows == 1;
    for (Data* stream : {&p.x, &p.shared, &p.residual}) *stream = values(rows * kWidth, Type::kFloat32);
    p.router = matrix(kCount + 1, kWidth, kCodings[0]);
    p.up = matrix(kCount * 2 * kInner, kWidth, kCodings[0]);
    p.down = matrix(kCount * kWidth, kInner, kCodings[1]);
    p.up_bias = values(p.up.rows, type_), p.down_bias = values(p.down.rows, type_);
    p.scales = values(kCount, Type::kFloat32);
    p.router_norm = p.pre_norm = norm(NormKind::kRms, kWidth);
    rows == 1 ? void(p.activation = Activation::kSilu) : void(p.clamp = {0.7f, 1.7f});
    call(kernels_.experts, p, rows * kWidth);
  }

  // One sequence is new and takes a snapshot, and the other goes on from a slot with drafts.
  void gated_delta() {
    constexpr long kRows = 73, kSize = 21, kKeySize = 18, kConvolved = 2 * kKeySize + 2 * kSize;
    constexpr long kWidth = kConvolved + 2 * kSize + 4, kRecord = kSize * kKeySize + 5 * (2 * kKeySize + kSize + 2) + 1;
    const Data x = values(kRows * kWidth, type_);
    DeltaParams p{{x, 0, kWidth},
                  {x, kWidth - 4, kWidth},
                  values(4 * kConvolved, Type::kFloat32),
                  values(2, Type::kFloat32),
                  values(2, Type::kFloat32)};
    p.sequences = {2, integers({2, 70, 0, 0, 70, kRows})};
    p.norm = norm(NormKind::kRms, kSize);
    p.rows = kRows, p.count = 2, p.key_count = 1, p.size = kSize, p.key_size = kKeySize, p.taps = 4, p.l2_eps = 1e-6f;
    p.pool = values(3 * 2 * kRecord, Type::kFloat32);
    p.lengths = integers({70, 9}), p.slots = integers({0, 0, 64, 1, 0, 0, 2, 2, 0, 0, 0, 0});
    p.pool_slots = 3, p.layers = 1, p.record_size = kRecord, p.most_drafts = p.drafts = 2;
    call(kernels_.gated_delta, p, kRows * 2 * kSize);
  }

  void images() {
    const Windows windows{2, 6, {9, 5, 3, 2, 1, 1}, {7, 7, 2, 1, 1, 2}};
    constexpr long kInput = 2 * 9 * 7 * 6, kPixels = 2 * 5 * 7;
    for (long groups : {1, 2, 6}) {
      const long outputs = groups == 6 ? 6 : 22;
      ConvolveParams p{values(kInput, type_),
                       values(outputs, type_),
                       values(kPixels * outputs, type_),
                       {},
                       matrix(outputs, 36 / groups, kCodings[0]),
                       windows,
                       Activation::kRelu,
                       groups,
                       kInput};
      call(kernels_.convolve, p, kPixels * outputs);
    }
    for (bool mean : {false, true}) {
      PoolWindowsParams p{values(kInput, type_), {}, windows, mean};
      call(kernels_.pool_windows, p, kPixels * 6);
    }
  }

  // Each sequence has every filter and penalty, a bias and a mask.
  void tokens() {
    constexpr long kRows = 3, kVocab = 3001, kWords = (kVocab + 31) / 32;
    std::vector<int32_t> seen(kRows * kPageTokens), settings;
    for (int32_t& token : seen) token = random_() % kVocab;
    const auto bits = [](float value) {
      int32_t word;
      std::memcpy(&word, &value, 4);
      return word;
    };
    for (int32_t row = 0; row < kRows; ++row) {
      settings.insert(settings.end(), {40, bits(0.5f * row), bits(0.9f), bits(0.01f), bits(1.2f), bits(0.1f),
                                       bits(0.1f), 2, row, 0, -1, 1});
    }
    const BlockTable table{{kRows, {}}, integers({5, 63, 1}), integers({0, 1, 2}), integers({2, 0, 1}), kRows};
    const History history{integers(seen), table, kRows};
    const FeedParams feed{history, integers({7, -1, 9}), integers({0, 0, 0}), kRows};
    const SampleParams sample{history,
                              values(kRows * kVocab, Type::kFloat32, 1),
                              integers(settings),
                              {},
                              {},
                              integers({0, 1, 1, 1}),
                              integers({kVocab - 1, bits(2), 99}),
                              values(kRows * kWords, Type::kFloat32),
                              integers({0, 0, 0}),
                              kRows,
                              kVocab,
                              1};
    Team team(threads_);
    kernels_.feed(feed, team);
    kernels_.sample(sample, team);
    for (Data out : {feed.out, sample.out}) {
      for (long row = 0; row < kRows; ++row) results_.push_back({float(reinterpret_cast<int32_t*>(out.bytes)[row]), 0});
    }
  }

  const Kernels& kernels_;
  int threads_;
  std::vector<Result> results_;
};

static bool agree(const std::vector<Result>& found, const std::vector<Result>& expected, bool exactly) {
  const auto near = [&](Result a, Result b) { return std::abs(a.value - b.value) <= (exactly ? 0 : b.tolerance); };
  const auto [own, other] = std::mismatch(found.begin(), found.end(), expected.begin(), near);
  if (own != found.end()) std::printf("result %td is %g, not %g\n", own - found.begin(), own->value, other->value);
  return own == found.end();
}

// Another library that uses AMX sets its registers' shapes once, and would crash if it found them changed.
static bool keeps_amx_shapes([[maybe_unused]] const Variant& variant) {
#if WARPNET_BUILDS_AMX
  if (variant.name != std::string("amx")) return true;
  alignas(64) uint8_t theirs[64] = {1}, found[64];
  theirs[16] = 12, theirs[48] = 5;  // the bytes and the rows of register 0
  asm volatile("ldtilecfg %0" : : "m"(theirs));
  Exercise(*variant.kernels, 1).run();
  asm volatile("sttilecfg %0\n tilerelease" : "=m"(found));
  return std::equal(theirs, theirs + 64, found);
#else
  return true;
#endif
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
    if (!keeps_amx_shapes(*variant)) return fail(variant->name, "changes the shapes of AMX's registers");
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
