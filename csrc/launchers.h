// The compiled kernels by name. warpnet/backends/cuda makes every choice of tile and grid, and says so in a struct of
// params. The build generates those structs and the lists of tiles, as "interface/*.h", from
// warpnet/backends/cuda/interface/, where they are documented.
#pragma once

#include <cstring>
#include <string>

#include "queue.h"

namespace warpnet {

// Every source file reads this header, so it does without <functional> and <map>, which add a second to each.
struct Launcher {
  const char* source;  // the file that was compiled
  const char* params_name;
  size_t params_bytes;
  void (*function)();  // whose real type only `call` knows
  void (*call)(void (*function)(), const void* params, Queue&);
};

// Each source file adds its own when the module loads. Most names end in a dtype, as in "pool.float16".
void register_launcher(const std::string& name, const Launcher& launcher);

template <class Params>
static void add_launcher(const std::string& name, void (*launch)(const Params&, Queue&)) {
  const auto call = [](void (*function)(), const void* bytes, Queue& queue) {
    Params params;
    std::memcpy(&params, bytes, sizeof params);
    reinterpret_cast<decltype(launch)>(function)(params, queue);
  };
  register_launcher(name, {__BASE_FILE__, Params::kName, sizeof(Params), reinterpret_cast<void (*)()>(launch), call});
}

}  // namespace warpnet
