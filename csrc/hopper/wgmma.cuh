// Named wrappers of wgmma, with which four warps multiply a 64 x 16 operand by a 16 x N one in the background.
#pragma once

#include "common/types.cuh"
#include "interface/gemm.h"

namespace warpnet {

// Describes a tile in shared memory whose rows are kRowBytes (128 or 64) long and swizzled as TMA writes them.
// `slab_bytes` is the distance to the tile's next kRowBytes of columns; only a transposed operand reads it.
template <int kRowBytes>
DEVICE uint64_t describe(uint32_t address, int slab_bytes = 16) {
  constexpr uint64_t kSwizzle = kRowBytes == 128 ? 1 : 2, kEightRows = 8 * kRowBytes;
  return kSwizzle << 62 | kEightRows >> 4 << 32 | uint32_t(slab_bytes >> 4 << 16 | (address & 0x3ffff) >> 4);
}

// The same tile, this many steps of 16 bytes on. Only the low word can change.
DEVICE uint64_t stepped(uint64_t descriptor, uint32_t steps) {
  return (descriptor & 0xffffffff00000000) | (uint32_t(descriptor) + steps);
}

DEVICE uint64_t advanced(uint64_t descriptor, int bytes) { return stepped(descriptor, bytes >> 4); }

// Orders earlier writes to the registers before the wgmmas that follow.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of registers that a wgmma touches across a fence or a wait.
template <int kCount>
DEVICE void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
DEVICE void pin(uint32_t (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// Inline PTX has no loops, so the operand lists for each N are spelled out, each extending the last.
// clang-format off
#define WARPNET_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define WARPNET_SUMS_8 WARPNET_FOUR(0)
#define WARPNET_SUMS_16 WARPNET_SUMS_8, WARPNET_FOUR(4)
#define WARPNET_SUMS_24 WARPNET_SUMS_16, WARPNET_FOUR(8)
#define WARPNET_SUMS_32 WARPNET_SUMS_24, WARPNET_FOUR(12)
#define WARPNET_SUMS_40 WARPNET_SUMS_32, WARPNET_FOUR(16)
#define WARPNET_SUMS_48 WARPNET_SUMS_40, WARPNET_FOUR(20)
#define WARPNET_SUMS_56 WARPNET_SUMS_48, WARPNET_FOUR(24)
#define WARPNET_SUMS_64 WARPNET_SUMS_56, WARPNET_FOUR(28)
#define WARPNET_SUMS_72 WARPNET_SUMS_64, WARPNET_FOUR(32)
#define WARPNET_SUMS_80 WARPNET_SUMS_72, WARPNET_FOUR(36)
#define WARPNET_SUMS_88 WARPNET_SUMS_80, WARPNET_FOUR(40)
#define WARPNET_SUMS_96 WARPNET_SUMS_88, WARPNET_FOUR(44)
#define WARPNET_SUMS_104 WARPNET_SUMS_96, WARPNET_FOUR(48)
#define WARPNET_SUMS_112 WARPNET_SUMS_104, WARPNET_FOUR(52)
#define WARPNET_SUMS_120 WARPNET_SUMS_112, WARPNET_FOUR(56)
#define WARPNET_SUMS_128 WARPNET_SUMS_120, WARPNET_FOUR(60)
#define WARPNET_SUMS_136 WARPNET_SUMS_128, WARPNET_FOUR(64)
#define WARPNET_SUMS_144 WARPNET_SUMS_136, WARPNET_FOUR(68)
#define WARPNET_SUMS_152 WARPNET_SUMS_144, WARPNET_FOUR(72)
#define WARPNET_SUMS_160 WARPNET_SUMS_152, WARPNET_FOUR(76)
#define WARPNET_SUMS_168 WARPNET_SUMS_160, WARPNET_FOUR(80)
#define WARPNET_SUMS_176 WARPNET_SUMS_168, WARPNET_FOUR(84)
#define WARPNET_SUMS_184 WARPNET_SUMS_176, WARPNET_FOUR(88)
#define WARPNET_SUMS_192 WARPNET_SUMS_184, WARPNET_FOUR(92)
#define WARPNET_SUMS_200 WARPNET_SUMS_192, WARPNET_FOUR(96)
#define WARPNET_SUMS_208 WARPNET_SUMS_200, WARPNET_FOUR(100)
#define WARPNET_SUMS_216 WARPNET_SUMS_208, WARPNET_FOUR(104)
#define WARPNET_SUMS_224 WARPNET_SUMS_216, WARPNET_FOUR(108)
#define WARPNET_SUMS_232 WARPNET_SUMS_224, WARPNET_FOUR(112)
#define WARPNET_SUMS_240 WARPNET_SUMS_232, WARPNET_FOUR(116)
#define WARPNET_SUMS_248 WARPNET_SUMS_240, WARPNET_FOUR(120)
#define WARPNET_SUMS_256 WARPNET_SUMS_248, WARPNET_FOUR(124)
#define WARPNET_NAMES_8 "%0, %1, %2, %3"
#define WARPNET_NAMES_16 WARPNET_NAMES_8 ", %4, %5, %6, %7"
#define WARPNET_NAMES_24 WARPNET_NAMES_16 ", %8, %9, %10, %11"
#define WARPNET_NAMES_32 WARPNET_NAMES_24 ", %12, %13, %14, %15"
#define WARPNET_NAMES_40 WARPNET_NAMES_32 ", %16, %17, %18, %19"
#define WARPNET_NAMES_48 WARPNET_NAMES_40 ", %20, %21, %22, %23"
#define WARPNET_NAMES_56 WARPNET_NAMES_48 ", %24, %25, %26, %27"
#define WARPNET_NAMES_64 WARPNET_NAMES_56 ", %28, %29, %30, %31"
#define WARPNET_NAMES_72 WARPNET_NAMES_64 ", %32, %33, %34, %35"
#define WARPNET_NAMES_80 WARPNET_NAMES_72 ", %36, %37, %38, %39"
#define WARPNET_NAMES_88 WARPNET_NAMES_80 ", %40, %41, %42, %43"
#define WARPNET_NAMES_96 WARPNET_NAMES_88 ", %44, %45, %46, %47"
#define WARPNET_NAMES_104 WARPNET_NAMES_96 ", %48, %49, %50, %51"
#define WARPNET_NAMES_112 WARPNET_NAMES_104 ", %52, %53, %54, %55"
#define WARPNET_NAMES_120 WARPNET_NAMES_112 ", %56, %57, %58, %59"
#define WARPNET_NAMES_128 WARPNET_NAMES_120 ", %60, %61, %62, %63"
#define WARPNET_NAMES_136 WARPNET_NAMES_128 ", %64, %65, %66, %67"
#define WARPNET_NAMES_144 WARPNET_NAMES_136 ", %68, %69, %70, %71"
#define WARPNET_NAMES_152 WARPNET_NAMES_144 ", %72, %73, %74, %75"
#define WARPNET_NAMES_160 WARPNET_NAMES_152 ", %76, %77, %78, %79"
#define WARPNET_NAMES_168 WARPNET_NAMES_160 ", %80, %81, %82, %83"
#define WARPNET_NAMES_176 WARPNET_NAMES_168 ", %84, %85, %86, %87"
#define WARPNET_NAMES_184 WARPNET_NAMES_176 ", %88, %89, %90, %91"
#define WARPNET_NAMES_192 WARPNET_NAMES_184 ", %92, %93, %94, %95"
#define WARPNET_NAMES_200 WARPNET_NAMES_192 ", %96, %97, %98, %99"
#define WARPNET_NAMES_208 WARPNET_NAMES_200 ", %100, %101, %102, %103"
#define WARPNET_NAMES_216 WARPNET_NAMES_208 ", %104, %105, %106, %107"
#define WARPNET_NAMES_224 WARPNET_NAMES_216 ", %108, %109, %110, %111"
#define WARPNET_NAMES_232 WARPNET_NAMES_224 ", %112, %113, %114, %115"
#define WARPNET_NAMES_240 WARPNET_NAMES_232 ", %116, %117, %118, %119"
#define WARPNET_NAMES_248 WARPNET_NAMES_240 ", %120, %121, %122, %123"
#define WARPNET_NAMES_256 WARPNET_NAMES_248 ", %124, %125, %126, %127"

#define WARPNET_ISSUE(n, type, flag, operands, ...)                                    \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #flag ", 0;\n"                     \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type         \
               " {" WARPNET_NAMES_##n "}, " operands ";\n}" : WARPNET_SUMS_##n : __VA_ARGS__)

#define WARPNET_TYPED(n, ...) \
  if constexpr (kIsHalf<T>) WARPNET_ISSUE(n, "f16", __VA_ARGS__); else WARPNET_ISSUE(n, "bf16", __VA_ARGS__)

// wgmma: d (+)= a b^T, with both in shared memory.
// wgmma_from_registers: d (+)= a b, with a in registers and b's rows along k.
// i0 to i5 number the operands that follow the sums.
#define WARPNET_WGMMA(n, i0, i1, i2, i3, i4, i5)                                                            \
  template <class T>                                                                                        \
  DEVICE void wgmma(float (&d)[n / 2], uint64_t a, uint64_t b, int accumulate) {                            \
    WARPNET_TYPED(n, i2, "%" #i0 ", %" #i1 ", p, 1, 1, 0, 0", "l"(a), "l"(b), "r"(accumulate));             \
  }                                                                                                         \
  template <class T>                                                                                        \
  DEVICE void wgmma_from_registers(float (&d)[n / 2], const uint32_t* a, uint64_t b, int accumulate) {      \
    WARPNET_TYPED(n, i5, "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", p, 1, 1, 1",                  \
                  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(accumulate));                     \
  }

WARPNET_WGMMA(8, 4, 5, 6, 7, 8, 9)
WARPNET_WGMMA(16, 8, 9, 10, 11, 12, 13)
WARPNET_WGMMA(24, 12, 13, 14, 15, 16, 17)
WARPNET_WGMMA(32, 16, 17, 18, 19, 20, 21)
WARPNET_WGMMA(40, 20, 21, 22, 23, 24, 25)
WARPNET_WGMMA(48, 24, 25, 26, 27, 28, 29)
WARPNET_WGMMA(56, 28, 29, 30, 31, 32, 33)
WARPNET_WGMMA(64, 32, 33, 34, 35, 36, 37)
WARPNET_WGMMA(72, 36, 37, 38, 39, 40, 41)
WARPNET_WGMMA(80, 40, 41, 42, 43, 44, 45)
WARPNET_WGMMA(88, 44, 45, 46, 47, 48, 49)
WARPNET_WGMMA(96, 48, 49, 50, 51, 52, 53)
WARPNET_WGMMA(104, 52, 53, 54, 55, 56, 57)
WARPNET_WGMMA(112, 56, 57, 58, 59, 60, 61)
WARPNET_WGMMA(120, 60, 61, 62, 63, 64, 65)
WARPNET_WGMMA(128, 64, 65, 66, 67, 68, 69)
WARPNET_WGMMA(136, 68, 69, 70, 71, 72, 73)
WARPNET_WGMMA(144, 72, 73, 74, 75, 76, 77)
WARPNET_WGMMA(152, 76, 77, 78, 79, 80, 81)
WARPNET_WGMMA(160, 80, 81, 82, 83, 84, 85)
WARPNET_WGMMA(168, 84, 85, 86, 87, 88, 89)
WARPNET_WGMMA(176, 88, 89, 90, 91, 92, 93)
WARPNET_WGMMA(184, 92, 93, 94, 95, 96, 97)
WARPNET_WGMMA(192, 96, 97, 98, 99, 100, 101)
WARPNET_WGMMA(200, 100, 101, 102, 103, 104, 105)
WARPNET_WGMMA(208, 104, 105, 106, 107, 108, 109)
WARPNET_WGMMA(216, 108, 109, 110, 111, 112, 113)
WARPNET_WGMMA(224, 112, 113, 114, 115, 116, 117)
WARPNET_WGMMA(232, 116, 117, 118, 119, 120, 121)
WARPNET_WGMMA(240, 120, 121, 122, 123, 124, 125)
WARPNET_WGMMA(248, 124, 125, 126, 127, 128, 129)
WARPNET_WGMMA(256, 128, 129, 130, 131, 132, 133)
// clang-format on

// The GEMMs walk k in slices whose rows fill the widest swizzle.
constexpr int kSlice = kGemmSlice, kSliceBytes = 2 * kSlice;

template <int kSlabs, int kCount>
DEVICE void clear(float (&sums)[kSlabs][kCount]) {
#pragma unroll
  for (int s = 0; s < kSlabs; ++s) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[s][i] = 0;
    pin(sums[s]);
  }
}

// The two operands in each stage of a ring. Between small products, every instruction is time that the tensor cores
// idle, so a stage's descriptors are one multiplication away.
class Slices {
 public:
  DEVICE Slices(uint32_t first_left, uint32_t first_right, int stage_bytes)
      : left_(describe<kSliceBytes>(first_left)), right_(describe<kSliceBytes>(first_right)), step_(stage_bytes >> 4) {}

  // Starts sums += left right^T, for each slab of 64 rows of the left operand and the first kN rows of the right.
  template <class T, int kN, int kSlabs, int kCount>
  DEVICE void multiply(float (&sums)[kSlabs][kCount], int stage) const {
    static_assert(kN <= 2 * kCount);
    const uint64_t left = stepped(left_, stage * step_), right = stepped(right_, stage * step_);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kSlice; k += 16) {
#pragma unroll
      for (int s = 0; s < kSlabs; ++s) {
        wgmma<T>(reinterpret_cast<float (&)[kN / 2]>(sums[s]), advanced(left, s * 64 * kSliceBytes + 2 * k),
                 advanced(right, 2 * k), true);
      }
    }
    wgmma_commit();
  }

 private:
  uint64_t left_, right_;
  uint32_t step_;
};

}  // namespace warpnet
