// Convolution and pooling of images whose channels come last.
#pragma once

#include "cpu/product.h"

namespace warpnet::cpu {
namespace {

long pixels_of(const Windows& w) { return w.images * w.down.places * w.across.places; }
long taps_of(const Windows& w) { return w.down.window * w.across.window; }

// Calls `body(tap, index)` for each pixel of an output pixel's window. `index` is its first channel's, or -1 in
// padding.
template <class Body>
WARPNET_INLINE void for_each_tap(const Windows& w, long pixel, const Body& body) {
  const long line = pixel / w.across.places, image = line / w.down.places;
  const long top = line % w.down.places * w.down.stride - w.down.before;
  const long left = pixel % w.across.places * w.across.stride - w.across.before;
  for (long i = 0, y = top; i < w.down.window; ++i, y += w.down.dilation) {
    for (long j = 0, x = left; j < w.across.window; ++j, x += w.across.dilation) {
      const bool inside = y >= 0 && y < w.down.size && x >= 0 && x < w.across.size;
      body(i * w.across.window + j, inside ? ((image * w.down.size + y) * w.across.size + x) * w.channels : -1);
    }
  }
}

// Each channel has a filter of its own, so each lane is a channel.
void convolve_depthwise(const ConvolveParams& p, Team& team) {
  const long channels = p.windows.channels, taps = taps_of(p.windows), room = round_up(channels, kLanes);
  float* filters = team.reserve(taps * room, room);
  std::memset(filters, 0, taps * room * sizeof(float));
  for (long i = 0; i < channels * taps; ++i) filters[i % taps * room + i / taps] = element(p.weight.data, i);
  for_each(team, pixels_of(p.windows), 4 * taps * room, [&](long pixel, float* totals) {
    std::memset(totals, 0, room * sizeof(float));
    for_each_tap(p.windows, pixel, [&](long tap, long index) {
      for (long i = 0; i < channels; i += kLanes) {
        const Floats x = index < 0 ? Floats{} : load(p.x, index + i, channels - i);
        write(totals + i, multiply_add(x, read<Floats>(filters + tap * room + i), read<Floats>(totals + i)));
      }
    });
    if (p.bias.bytes) add_row(totals, p.bias, 0, channels);
    if (p.residual.bytes) add_row(totals, p.residual, pixel * channels, channels);
    for (long i = 0; i < channels; i += kLanes) {
      store(p.out, pixel * channels + i, channels - i, activate(read<Floats>(totals + i), p.activation));
    }
  });
}

// A window is a row of the product's input, which is only ever held in its panels.
void convolve(const ConvolveParams& p, Team& team) {
  const long taken = p.windows.channels / p.groups, outputs = p.weight.rows / p.groups;
  if (taken == 1 && outputs == 1) return convolve_depthwise(p, team);
  Span* groups = (Span*)team.hold(p.groups * sizeof(Span) / sizeof(float));
  for (long group = 0; group < p.groups; ++group) {
    groups[group] = {0, pixels_of(p.windows), group * outputs, group * outputs};
  }
  const Product product{p.weight, outputs, p.weight.rows, false, true, p.activation, p.bias, p.residual, p.out};
  multiply_spans(product, groups, p.groups, team, [&](const Span& group, long pixel, float* values) {
    const long first = group.column / outputs * taken, available = p.x_size - first;
    for_each_tap(p.windows, pixel, [&](long tap, long index) {
      // Whole vectors are quicker to move. The next tap, or the product's zeros, overwrite what is too much.
      for (long i = 0; i < taken; i += kLanes) {
        write(values + tap * taken + i, index < 0 ? Floats{} : load(p.x, first + index + i, available - index - i));
      }
    });
  });
}

void pool_windows(const PoolWindowsParams& p, Team& team) {
  const long channels = p.windows.channels, taps = taps_of(p.windows);
  team.reserve(0, round_up(channels, kLanes));
  for_each(team, pixels_of(p.windows), 4 * taps * channels, [&](long pixel, float* totals) {
    for (long i = 0; i < channels; i += kLanes) write(totals + i, splat(p.mean ? 0 : -kInfinity));
    for_each_tap(p.windows, pixel, [&](long, long index) {
      for (long i = 0; index >= 0 && i < channels; i += kLanes) {
        const Floats total = read<Floats>(totals + i), x = load(p.x, index + i, channels - i);
        write(totals + i, p.mean ? total + x : larger_or_nan(total, x));
      }
    });
    for (long i = 0; i < channels; i += kLanes) {
      store(p.out, pixel * channels + i, channels - i, read<Floats>(totals + i) / float(p.mean ? taps : 1));
    }
  });
}

}  // namespace
}  // namespace warpnet::cpu
