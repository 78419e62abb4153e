// The module warpnet._cpu. Python describes each kernel's params once, and a `Program` then runs any stretch of them
// in one call, without the GIL.
#include <pybind11/pybind11.h>

#include <exception>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace py = pybind11;

namespace warpnet::cpu {
namespace {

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

  void fields(py::handle from, Grouping& to) {
    all(from, to.block, to.group, to.low, to.band_bytes, to.scale_steps, to.offsets, to.offset_steps, to.codes,
        to.floats, to.places);
  }

  void fields(py::handle from, Matrix& to) {
    all(from, to.data, to.rows, to.columns, to.bits, to.type, to.input_bits, to.grouping);
  }

  void fields(py::handle from, Norm& to) { all(from, to.kind, to.eps, to.weight, to.bias); }
  void fields(py::handle from, Heads& to) { all(from, to.count, to.kv_count, to.size); }
  void fields(py::handle from, Columns& to) { all(from, to.data, to.first, to.stride); }

  void fields(py::handle from, Rotation& to) {
    all(from, to.positions, to.table, to.table_rows, to.width, to.query_norm, to.key_norm);
  }

  void fields(py::handle from, Cache& to) {
    all(from, to.pool, to.lengths, to.first_pages, to.pages, to.pool_pages, to.layers, to.layer, to.listed_pages);
  }

  void fields(py::handle from, LinearParams& to) {
    all(from, to.x, to.bias, to.residual, to.out, to.weight, to.pre_norm, to.activation, to.rows, to.gated);
  }

  void fields(py::handle from, AttentionParams& to) {
    all(from, to.q, to.k, to.v, to.table, to.bias, to.out, to.heads, to.rows, to.key_rows, to.sequences, to.window,
        to.bias_reach, to.scale, to.causal, to.rotation, to.cache);
  }

  void fields(py::handle from, RotaryParams& to) { all(from, to.qkv, to.out, to.heads, to.rotation, to.rows); }
  void fields(py::handle from, NormalizeParams& to) {
    all(from, to.x, to.residual, to.out, to.norm, to.rows, to.width);
  }

  void fields(py::handle from, EmbedParams& to) {
    all(from, to.tables[0], to.tables[1], to.tables[2], to.ids[0], to.ids[1], to.ids[2], to.out, to.norm, to.lookups,
        to.rows);
  }

  const char* params_;
};

class Program {
 public:
  explicit Program(const std::string& variant) {
    for (const Variant* found = variants(); found->name; ++found) {
      if (variant == found->name) kernels_ = found->kernels;
    }
    if (!kernels_) throw std::invalid_argument("this processor does not run " + variant);
  }

  void add(const std::string& kernel, py::handle params) {
    if (kernel == "linear") return add_call(kernels_->linear, params);
    if (kernel == "attention") return add_call(kernels_->attention, params);
    if (kernel == "rotary") return add_call(kernels_->rotary, params);
    if (kernel == "normalize") return add_call(kernels_->normalize, params);
    if (kernel == "embed") return add_call(kernels_->embed, params);
    throw std::invalid_argument("there is no kernel named " + kernel);
  }

  void run(size_t start, size_t stop, py::handle addresses, int threads) const {
    Bases bases;
    for (py::handle address : addresses) bases.push_back(address.cast<size_t>());
    // No destructor may retake the GIL: at exit Python ends a daemon thread there, by unwinding its stack.
    std::exception_ptr error;
    PyThreadState* state = PyEval_SaveThread();
    try {
      Team team(threads);
      for (size_t index = start; index < stop; ++index) calls_.at(index)(bases, team);
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    PyEval_RestoreThread(state);
    if (error) std::rethrow_exception(error);
  }

 private:
  using Bases = std::vector<size_t>;

  template <class Params>
  void add_call(void (*kernel)(const Params&, Team&), py::handle given) {
    Params params{};
    Reader reader(&params);
    reader.read(given, params);
    calls_.push_back([kernel, params, relocations = reader.relocations](const Bases& bases, Team& team) {
      Params placed = params;
      for (const auto& [field, base] : relocations) {
        char*& pointer = *reinterpret_cast<char**>(reinterpret_cast<char*>(&placed) + field);
        pointer = reinterpret_cast<char*>(reinterpret_cast<size_t>(pointer) + bases.at(base));
      }
      kernel(placed, team);
    });
  }

  const Kernels* kernels_ = nullptr;
  std::vector<std::function<void(const Bases&, Team&)>> calls_;
};

}  // namespace
}  // namespace warpnet::cpu

PYBIND11_MODULE(_cpu, module) {
  using namespace warpnet::cpu;
  py::list names;
  for (const Variant* variant = variants(); variant->name; ++variant) names.append(variant->name);
  module.attr("variants") = py::tuple(names);
  py::class_<Program>(module, "Program", py::module_local())
      .def(py::init<const std::string&>())
      .def("add", &Program::add)
      .def("run", &Program::run);
}
