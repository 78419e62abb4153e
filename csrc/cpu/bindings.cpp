// The module warpnet._cpu. Python describes each kernel's params once, and a `Program` then runs any stretch of them
// in one call, without the GIL.
#include <pybind11/pybind11.h>

#include <exception>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/reader.h"

namespace warpnet::cpu {
namespace {

class Program {
 public:
  explicit Program(const std::string& variant) {
    for (const Variant* found = variants(); found->name; ++found) {
      if (variant == found->name) kernels_ = found->kernels;
    }
    if (!kernels_) throw std::invalid_argument("this processor does not run " + variant);
  }

  void add(const std::string& kernel, py::handle params) {
#define WARPNET_ADD(name, Params) \
  if (kernel == #name) return add_call(kernels_->name, params);
    WARPNET_CPU_KERNELS(WARPNET_ADD)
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
