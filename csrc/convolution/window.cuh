// Where a window lies in its image, for the portable kernels.
#pragma once

#include "common/activation.cuh"
#include "interface/convolution.h"

namespace warpnet {

// Of `ConvParams` or `WindowParams`: the rows of the result.
template <class Params>
__host__ DEVICE int place_count(const Params& p) {
  return p.images * p.down.places * p.across.places;
}

struct Window {
  int top, left;
  int64_t image;  // the offset of its first element

  Window() = default;

  template <class Params>
  DEVICE Window(const Params& p, unsigned place) {
    const unsigned line = place / p.across.places, index = line / p.down.places;
    top = (line - index * p.down.places) * p.down.stride - p.down.before;
    left = (place - line * p.across.places) * p.across.stride - p.across.before;
    image = int64_t(index) * p.down.size * p.down.pitch;
  }

  // The offset of the window's pixel in this row and column, or -1 in the padding.
  template <class Params>
  DEVICE int64_t pixel(const Params& p, int row, int column) const {
    const unsigned y = top + row * p.down.dilation, x = left + column * p.across.dilation;
    return y < p.down.size && x < p.across.size ? image + y * p.down.pitch + x * p.across.pitch : -1;
  }
};

// A column of the weight, as a channel of one of the window's pixels.
struct Tap {
  int channel, row, column;

  DEVICE Tap(const ConvParams& p, unsigned k) {
    const unsigned pixel = k / p.channels;
    channel = k - pixel * p.channels, row = pixel / p.across.window, column = pixel - row * p.across.window;
  }
};

// One block for each tile of each group. Neighbouring blocks read the same pixels.
template <int kM, int kN>
struct ConvTile {
  int group, row, column;  // the column counts within the group

  static int64_t blocks(const ConvParams& p) {
    return int64_t(ceil_div(place_count(p), kM)) * p.groups * ceil_div(p.outputs, kN);
  }

  DEVICE explicit ConvTile(const ConvParams& p) {
    const unsigned across = ceil_div(p.outputs, kN), rest = blockIdx.x / across;
    group = rest % p.groups, row = rest / p.groups * kM, column = blockIdx.x % across * kN;
  }
};

// What is added to the sum for this place and output channel before the activation.
template <class T>
DEVICE float bias_and_residual(const ConvParams& p, int64_t place, int output) {
  const float bias = p.bias ? float(static_cast<const T*>(p.bias)[output]) : 0;
  return p.residual ? bias + float(static_cast<const T*>(p.residual)[place * p.groups * p.outputs + output]) : bias;
}

}  // namespace warpnet
