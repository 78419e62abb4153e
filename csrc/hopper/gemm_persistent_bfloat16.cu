// Each dtype has a file of its own, so that the two compile in parallel.
#include "hopper/gemm_persistent.cuh"

static const bool registered = warpnet::persistent::add_all<warpnet::bfloat16>();
