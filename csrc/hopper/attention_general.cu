// The tiles of attention.cuh for soft caps, sinks, wide heads and FP8 caches.
#include "hopper/attention.cuh"

namespace warpnet {
namespace {

const bool registered = for_each_type<half, bfloat16>([](auto value) {
  using T = decltype(value);
#define ADD(name, ...) add_launcher<T>(name, launch<T, Tile<__VA_ARGS__>>);
  WARPNET_GENERAL_TILES(ADD)
#undef ADD
});

}  // namespace
}  // namespace warpnet
