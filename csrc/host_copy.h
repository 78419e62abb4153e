#pragma once

#include <cstddef>

namespace warpnet {

// memcpy by several threads, for a GPU to read. One core copies about a tenth of what the bus to a GPU can take.
void copy_on_host(char* to, const char* from, size_t bytes);

}  // namespace warpnet
