// Finds which builds of kernels.cpp this processor runs. This file is compiled for any processor.
#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#else
#include <sys/auxv.h>
#endif

#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace warpnet::cpu {

extern const Kernels amx, avx512_vnni, avx512, avx2, neon_dotprod, neon;

// Linux lets a process use AMX's registers only once it has asked. That holds for all its threads and forks.
[[maybe_unused]] static bool may_use_amx() {
#if WARPNET_BUILDS_AMX
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return __builtin_cpu_supports("amx-int8") && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

static std::vector<Variant> supported() {
  std::vector<Variant> found;
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  // These also ask whether the operating system saves the registers.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512vnni")) {
        if (may_use_amx()) found.push_back({"amx", &amx});
        found.push_back({"avx512_vnni", &avx512_vnni});
      }
      found.push_back({"avx512", &avx512});
    }
    found.push_back({"avx2", &avx2});
  }
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back({"neon_dotprod", &neon_dotprod});
  found.push_back({"neon", &neon});
#endif
  found.push_back({nullptr, nullptr});
  return found;
}

const Variant* variants() {
  static const std::vector<Variant> found = supported();
  return found.data();
}

// Intel's cores issue the instruction more seldom than the multiply-adds that it stands for.
bool has_fast_bfloat16() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

void refuse_index(const char* what, long index, long count) {
  throw std::out_of_range(std::string(what) + " " + std::to_string(index) + " is out of bounds for size " +
                          std::to_string(count));
}

}  // namespace warpnet::cpu
