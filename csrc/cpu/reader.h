// Reads a kernel's params from Python.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>
#include <vector>

#include "cpu/kernels.h"

namespace warpnet::cpu {
namespace {

namespace py = pybind11;

// A pointer in some params, to which each run adds one of its base addresses.
struct Relocation {
  size_t field, base;
};

// Fills params from nested tuples, which list their fields in the order of the `fields` functions below.
// None leaves a field as zeros.
class Reader {
 public:
  explicit Reader(const void* params) : params_(static_cast<const char*>(params)) {}

  std::vector<Relocation> relocations;

  template <class T>
  void read(py::handle from, T& to) {
    if (from.is_none()) return;
    if constexpr (std::is_enum_v<T>) {
      to = static_cast<T>(from.cast<int>());
    } else if constexpr (std::is_arithmetic_v<T>) {
      to = from.cast<T>();
    } else {
      fields(from, to);
    }
  }

 private:
  template <class... T>
  void all(py::handle from, T&... to) {
    const auto values = from.cast<py::tuple>();
    if (values.size() != sizeof...(T)) throw std::invalid_argument("warpnet._cpu is out of date; build it again");
    size_t index = 0;
    (read(PyTuple_GET_ITEM(values.ptr(), index++), to), ...);
  }

  void fields(py::handle from, Data& to) {
    size_t base = 0, offset = 0;
    all(from, base, offset, to.type);
    to.bytes = reinterpret_cast<char*>(offset);
    relocations.push_back({size_t(reinterpret_cast<const char*>(&to.bytes) - params_), base});
  }

  // An array may be given fewer elements than it has room for.
  template <class T, size_t kRoom>
  void fields(py::handle from, T (&to)[kRoom]) {
    const auto values = from.cast<py::tuple>();
    if (values.size() > kRoom) throw std::invalid_argument("warpnet._cpu is out of date; build it again");
    for (size_t index = 0; index < values.size(); ++index) read(PyTuple_GET_ITEM(values.ptr(), index), to[index]);
  }

  void fields(py::handle from, Grouping& to) {
    all(from, to.block, to.group, to.low, to.scale_steps, to.offsets, to.offset_steps, to.codes, to.floats, to.places);
  }
  void fields(py::handle from, Matrix& to) {
    all(from, to.data, to.rows, to.columns, to.format, to.band_bytes, to.bits, to.type, to.input_bits, to.grouping);
  }
  void fields(py::handle from, Norm& to) { all(from, to.kind, to.eps, to.weight, to.bias); }
  void fields(py::handle from, Heads& to) { all(from, to.count, to.kv_count, to.size); }
  void fields(py::handle from, Columns& to) { all(from, to.data, to.first, to.stride); }
  void fields(py::handle from, Rotation& to) {
    all(from, to.positions, to.table_rows, to.width, to.table, to.speeds, to.short_rows, to.gain, to.query_norm,
        to.key_norm, to.value_norm);
  }
  void fields(py::handle from, Sequences& to) { all(from, to.count, to.table); }
  void fields(py::handle from, BlockTable& to) {
    all(from, to.sequences, to.lengths, to.first_pages, to.pages, to.listed_pages);
  }
  void fields(py::handle from, Cache& to) { all(from, to.pool, to.table, to.pool_pages, to.layers, to.layer); }
  void fields(py::handle from, History& to) { all(from, to.tokens, to.table, to.pool_pages); }
  void fields(py::handle from, Clamp& to) { all(from, to.limit, to.alpha); }
  void fields(py::handle from, Slide& to) {
    all(from, to.size, to.places, to.window, to.stride, to.before, to.dilation);
  }
  void fields(py::handle from, Windows& to) { all(from, to.images, to.channels, to.down, to.across); }
  void fields(py::handle from, LinearParams& to) {
    all(from, to.x, to.bias, to.residual, to.out, to.weight, to.pre_norm, to.activation, to.rows, to.gated);
  }
  void fields(py::handle from, AttentionParams& to) {
    all(from, to.q, to.k, to.v, to.bias, to.sinks, to.out, to.sequences, to.heads, to.rows, to.key_rows, to.window,
        to.bias_reach, to.scale, to.cap, to.causal, to.rotation, to.cache);
  }
  void fields(py::handle from, RotaryParams& to) { all(from, to.qkv, to.out, to.heads, to.rotation, to.rows); }
  void fields(py::handle from, NormalizeParams& to) {
    all(from, to.x, to.residual, to.out, to.norm, to.rows, to.width);
  }
  void fields(py::handle from, PostNormParams& to) {
    all(from, to.x, to.residual, to.out, to.norm, to.rows, to.width, to.scale);
  }
  void fields(py::handle from, EmbedParams& to) { all(from, to.tables, to.ids, to.out, to.norm, to.lookups, to.rows); }
  void fields(py::handle from, PoolParams& to) {
    all(from, to.x, to.out, to.sequences, to.rows, to.width, to.mode_count, to.modes);
  }
  void fields(py::handle from, MapParams& to) {
    all(from, to.x, to.other, to.out, to.number, to.combine, to.activation, to.size);
  }
  void fields(py::handle from, ExpertsParams& to) {
    all(from, to.x, to.router_bias, to.scales, to.up_bias, to.down_bias, to.shared, to.residual, to.out, to.router,
        to.up, to.down, to.router_norm, to.pre_norm, to.activation, to.clamp, to.rows, to.experts, to.active,
        to.renormalize);
  }
  void fields(py::handle from, DeltaParams& to) {
    all(from, to.x, to.steps, to.filters, to.log_rates, to.step_bias, to.out, to.sequences, to.norm, to.rows, to.count,
        to.key_count, to.size, to.key_size, to.taps, to.tiled, to.l2_eps, to.pool, to.lengths, to.slots, to.pool_slots,
        to.layers, to.record_size, to.layer, to.most_drafts, to.drafts);
  }
  void fields(py::handle from, GatesParams& to) { all(from, to.projected, to.mixed, to.out, to.heads, to.rows); }
  void fields(py::handle from, ConvolveParams& to) {
    all(from, to.x, to.bias, to.residual, to.out, to.weight, to.windows, to.activation, to.groups, to.x_size);
  }
  void fields(py::handle from, PoolWindowsParams& to) { all(from, to.x, to.out, to.windows, to.mean); }
  void fields(py::handle from, FeedParams& to) { all(from, to.history, to.ids, to.out, to.rows); }
  void fields(py::handle from, SampleParams& to) {
    all(from, to.history, to.logits, to.parameters, to.output_rows, to.targets, to.bias_starts, to.biases, to.masks,
        to.out, to.rows, to.vocab, to.bias_capacity);
  }

  const char* params_;
};

}  // namespace
}  // namespace warpnet::cpu
