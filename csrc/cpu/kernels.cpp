// Compiled once for each instruction set, with WARPNET_VARIANT as the name of its table.
//
// All else here is private to this file, and uses no template of the standard library. The linker keeps one copy of
// such a function, which might be the one with instructions that the processor lacks.
#include "cpu/kernels.h"

#include "cpu/attention.h"
#include "cpu/convolution.h"
#include "cpu/delta.h"
#include "cpu/experts.h"
#include "cpu/linear.h"
#include "cpu/rows.h"
#include "cpu/tokens.h"

namespace warpnet::cpu {

#define WARPNET_ENTRY(name, Params) name,
extern const Kernels WARPNET_VARIANT = {WARPNET_CPU_KERNELS(WARPNET_ENTRY)};

}  // namespace warpnet::cpu
