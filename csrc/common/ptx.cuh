// Named wrappers of the PTX instructions that the portable kernels use. Shared addresses are 32-bit window offsets.
#pragma once

#include "common/types.cuh"

namespace warpnet {

DEVICE uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

// Under dependent launch a kernel starts early. Until this returns it may read only constants and write nothing
// global, and every block must call it, or the order of the kernels before and after is lost. It then lets the next
// kernel start, so at most two run at once.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A copy that the compiler cannot merge with its neighbours into a block move, which would put an array in memory.
DEVICE float moved(float x) {
  float y;
  asm("mov.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Unlike fmaxf, this keeps a NaN.
DEVICE float max_or_nan(float a, float b) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

DEVICE void prefetch_to_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

// Four bytes, or 0 without reading. As one predicated load it costs no branch, and nothing waits until it is used.
DEVICE uint32_t load_word_if(bool wanted, const void* pointer) {
  uint32_t word = 0;
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p ld.global.u32 %0, [%2];\n}"
               : "+r"(word)
               : "r"(int(wanted)), "l"(pointer)
               : "memory");
  return word;
}

// 16 bytes that are read once, so they should not displace anything in L1.
DEVICE uint4 load_streaming(const void* pointer) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(pointer));
  return v;
}

// Copies 16 bytes in the background, or writes zeros without reading.
DEVICE void copy_async(uint32_t to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0));
}

DEVICE void copy_async_commit() { asm volatile("cp.async.commit_group;"); }

template <int kPending>
DEVICE void copy_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8x8 matrices; lanes 8i to 8i + 7 give the row addresses of matrix i.
DEVICE void load_matrices(uint32_t* r, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

DEVICE void load_matrices_transposed(uint32_t* r, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

// d[16 x 8] += a[16 x 16] b[16 x 8]
template <class T>
DEVICE void mma(float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
#define WARPNET_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsHalf<T>) {
    WARPNET_MMA("f16");
  } else {
    WARPNET_MMA("bf16");
  }
#undef WARPNET_MMA
}

}  // namespace warpnet
