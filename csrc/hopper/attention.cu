// The tiles of attention.cuh for plain heads of up to 128. The others compile beside them, in attention_general.cu.
#include "hopper/attention.cuh"

namespace warpnet {
namespace {

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<T, Tile<__VA_ARGS__>>);
  WARPNET_WGMMA_TILES(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
