// The compiled kernels by name. warpnet/backends/cuda makes every choice of tile and grid, and says so in a struct of
// params. The build generates those structs and the lists of tiles, as "interface/*.h", from
// warpnet/backends/cuda/interface/, where they are documented.
#pragma once

#include <cstring>
#include <functional>
#include <map>
#include <string>

#include "queue.h"

namespace warpnet {

struct Launcher {
  const char* source;  // the file that was compiled
  const char* params_name;
  size_t params_bytes;
  std::function<void(const void* params, Queue&)> launch;
};

// Each source file adds its own when the module loads. Most names end in a dtype, as in "pool.float16".
inline std::map<std::string, Launcher>& launchers() {
  static std::map<std::string, Launcher> all;
  return all;
}

template <class Params>
static void add_launcher(const std::string& name, void (*launch)(const Params&, Queue&)) {
  launchers()[name] = {__BASE_FILE__, Params::kName, sizeof(Params), [launch](const void* bytes, Queue& queue) {
                         Params params;
                         std::memcpy(&params, bytes, sizeof params);
                         launch(params, queue);
                       }};
}

}  // namespace warpnet
