// Named wrappers of wgmma, with which four warps multiply a 64 x 16 operand by a 16 x N one in the background.
#pragma once

#include "common/types.cuh"

namespace warpnet {

// Describes a tile in shared memory whose rows are kRowBytes (128 or 64) long and swizzled as TMA writes them.
// `slab_bytes` is the distance to the tile's next kRowBytes of columns; only a transposed operand reads it.
template <int kRowBytes>
DEVICE uint64_t describe(uint32_t address, int slab_bytes = 16) {
  constexpr uint64_t kSwizzle = kRowBytes == 128 ? 1 : 2, kEightRows = 8 * kRowBytes;
  return kSwizzle << 62 | kEightRows >> 4 << 32 | uint32_t(slab_bytes >> 4 << 16 | (address & 0x3ffff) >> 4);
}

// The same tile, this many bytes on. Only the low word can change.
DEVICE uint64_t advanced(uint64_t descriptor, int bytes) {
  return (descriptor & 0xffffffff00000000) | (uint32_t(descriptor) + (bytes >> 4));
}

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
#define WARPNET_EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define WARPNET_SUMS_16 WARPNET_EIGHT(0)
#define WARPNET_SUMS_32 WARPNET_SUMS_16, WARPNET_EIGHT(8)
#define WARPNET_SUMS_48 WARPNET_SUMS_32, WARPNET_EIGHT(16)
#define WARPNET_SUMS_64 WARPNET_SUMS_48, WARPNET_EIGHT(24)
#define WARPNET_SUMS_80 WARPNET_SUMS_64, WARPNET_EIGHT(32)
#define WARPNET_SUMS_96 WARPNET_SUMS_80, WARPNET_EIGHT(40)
#define WARPNET_SUMS_112 WARPNET_SUMS_96, WARPNET_EIGHT(48)
#define WARPNET_SUMS_128 WARPNET_SUMS_112, WARPNET_EIGHT(56)
#define WARPNET_SUMS_144 WARPNET_SUMS_128, WARPNET_EIGHT(64)
#define WARPNET_SUMS_160 WARPNET_SUMS_144, WARPNET_EIGHT(72)
#define WARPNET_SUMS_176 WARPNET_SUMS_160, WARPNET_EIGHT(80)
#define WARPNET_SUMS_192 WARPNET_SUMS_176, WARPNET_EIGHT(88)
#define WARPNET_SUMS_208 WARPNET_SUMS_192, WARPNET_EIGHT(96)
#define WARPNET_SUMS_224 WARPNET_SUMS_208, WARPNET_EIGHT(104)
#define WARPNET_SUMS_240 WARPNET_SUMS_224, WARPNET_EIGHT(112)
#define WARPNET_SUMS_256 WARPNET_SUMS_240, WARPNET_EIGHT(120)
#define WARPNET_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define WARPNET_NAMES_32 WARPNET_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WARPNET_NAMES_48 WARPNET_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define WARPNET_NAMES_64 WARPNET_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WARPNET_NAMES_80 WARPNET_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define WARPNET_NAMES_96 WARPNET_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define WARPNET_NAMES_112 WARPNET_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define WARPNET_NAMES_128 WARPNET_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define WARPNET_NAMES_144 WARPNET_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define WARPNET_NAMES_160 WARPNET_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define WARPNET_NAMES_176 WARPNET_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define WARPNET_NAMES_192 WARPNET_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define WARPNET_NAMES_208 WARPNET_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define WARPNET_NAMES_224 WARPNET_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define WARPNET_NAMES_240 WARPNET_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define WARPNET_NAMES_256 WARPNET_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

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

WARPNET_WGMMA(16, 8, 9, 10, 11, 12, 13)
WARPNET_WGMMA(32, 16, 17, 18, 19, 20, 21)
WARPNET_WGMMA(48, 24, 25, 26, 27, 28, 29)
WARPNET_WGMMA(64, 32, 33, 34, 35, 36, 37)
WARPNET_WGMMA(96, 48, 49, 50, 51, 52, 53)
WARPNET_WGMMA(128, 64, 65, 66, 67, 68, 69)
WARPNET_WGMMA(144, 72, 73, 74, 75, 76, 77)
WARPNET_WGMMA(160, 80, 81, 82, 83, 84, 85)
WARPNET_WGMMA(176, 88, 89, 90, 91, 92, 93)
WARPNET_WGMMA(192, 96, 97, 98, 99, 100, 101)
WARPNET_WGMMA(208, 104, 105, 106, 107, 108, 109)
WARPNET_WGMMA(224, 112, 113, 114, 115, 116, 117)
WARPNET_WGMMA(256, 128, 129, 130, 131, 132, 133)
// clang-format on

// The GEMMs walk k in slices whose rows fill the widest swizzle.
constexpr int kSlice = 64, kSliceBytes = 2 * kSlice;

template <int kSlabs, int kCount>
DEVICE void clear(float (&sums)[kSlabs][kCount]) {
#pragma unroll
  for (int s = 0; s < kSlabs; ++s) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[s][i] = 0;
    pin(sums[s]);
  }
}

// Starts sums += x weight^T over one slice, for each slab of 64 rows of x.
template <class T, int kSlabs, int kCount>
DEVICE void multiply_slice(float (&sums)[kSlabs][kCount], uint32_t x, uint32_t weight) {
  const uint64_t a = describe<kSliceBytes>(x), b = describe<kSliceBytes>(weight);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < kSlice; k += 16) {
#pragma unroll
    for (int s = 0; s < kSlabs; ++s)
      wgmma<T>(sums[s], advanced(a, s * 64 * kSliceBytes + 2 * k), advanced(b, 2 * k), true);
  }
  wgmma_commit();
}

}  // namespace warpnet
