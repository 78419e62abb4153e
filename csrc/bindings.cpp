// The module warpnet._kernels. It launches kernels by name, one by one or as a CUDA graph.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "host_copy.h"
#include "launchers.h"
#include "reservation.h"

namespace py = pybind11;

namespace warpnet {

int loaded_architecture();
int cluster_room(int size);

static std::map<std::string, Launcher>& launchers() {
  static std::map<std::string, Launcher> all;
  return all;
}

void register_launcher(const std::string& name, const Launcher& launcher) { launchers()[name] = launcher; }

namespace {

// `Bound` of warpnet/backends/cuda/launch.py: a kernel, the name and the bytes of its params, and whether it is serial.
using Launches = std::vector<std::tuple<std::string, std::string, std::string, bool>>;

// Without a queue this only checks that each kernel exists and takes such params.
void enqueue(const Launches& launches, Queue* queue) {
  for (const auto& [kernel, params_name, params, serial] : launches) {
    const auto found = launchers().find(kernel);
    if (found == launchers().end() || params_name != found->second.params_name ||
        params.size() != found->second.params_bytes) {
      throw std::runtime_error("this build has no kernel " + kernel + " that takes " + params_name +
                               "; build WarpNet again");
    }
    if (!queue) continue;
    if (serial) queue->serialize();
    found->second.call(found->second.function, params.data(), *queue);
  }
}

class Graph {
 public:
  Graph(int device, const Launches& launches, bool dependent) : device_(device) {
    py::gil_scoped_release released;
    OnDevice scope(device);
    cudaGraph_t graph;
    check(cudaGraphCreate(&graph, 0));
    const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(graph, cudaGraphDestroy);
    Queue queue(graph, dependent);
    enqueue(launches, &queue);
    check(cudaGraphInstantiate(&executable_, graph, 0));
  }
  Graph(const Graph&) = delete;
  ~Graph() { cudaGraphExecDestroy(executable_); }

  // An event, if given, is recorded behind the graph.
  void launch(uintptr_t stream, uintptr_t event) const {
    OnDevice scope(device_);
    check(cudaGraphLaunch(executable_, reinterpret_cast<cudaStream_t>(stream)));
    if (event) check(cudaEventRecord(reinterpret_cast<cudaEvent_t>(event), reinterpret_cast<cudaStream_t>(stream)));
  }

 private:
  int device_;
  cudaGraphExec_t executable_;
};

// What each launch would ask of a card. Hopper's launchers call the driver, so only the others do without one.
py::list grids_of(const Launches& launches) {
  using namespace py::literals;
  py::list found;
  for (const auto& launch : launches) {
    std::vector<Grid> grids;
    Queue queue(grids);
    enqueue({launch}, &queue);
    const std::string& kernel = std::get<0>(launch);
    for (const Grid& grid : grids) {
      found.append(py::dict("kernel"_a = kernel, "source"_a = launchers()[kernel].source, "threads"_a = grid.threads,
                            "blocks"_a = py::make_tuple(grid.blocks, grid.blocks_y, grid.blocks_z),
                            "shared_bytes"_a = grid.shared_bytes, "cluster"_a = grid.cluster));
    }
  }
  return found;
}

py::dict device_properties(int device) {
  using namespace py::literals;
  cudaDeviceProp p;
  check(cudaGetDeviceProperties(&p, device));
  return py::dict("name"_a = std::string(p.name), "major"_a = p.major, "minor"_a = p.minor,
                  "multiprocessors"_a = p.multiProcessorCount, "shared_bytes"_a = p.sharedMemPerBlockOptin,
                  "memory_bytes"_a = p.totalGlobalMem, "integrated"_a = bool(p.integrated),
                  "virtual_memory"_a = Reservation::supported(device));
}

}  // namespace
}  // namespace warpnet

#define TEXT_OF(value) #value
#define TEXT(value) TEXT_OF(value)

PYBIND11_MODULE(_kernels, module) {
  using namespace warpnet;
  module.attr("cuda_version") = CUDART_VERSION;
  module.attr("architectures") = TEXT(WARPNET_ARCHITECTURES);
  py::list names;
  for (const auto& entry : launchers()) names.append(entry.first);
  module.attr("names") = py::tuple(names);

  module.def("device_count", [] {
    int count;
    check(cudaGetDeviceCount(&count));
    return count;
  });
  module.def("device_properties", device_properties);
  module.def("thread_has_context", thread_has_context);
  module.def("loaded_architecture", [](int device) {
    OnDevice scope(device);
    return loaded_architecture();
  });
  module.def("cluster_room", [](int device, int size) {
    OnDevice scope(device);
    return cluster_room(size);
  });
  module.def("check", [](const Launches& launches) { enqueue(launches, nullptr); });
  module.def("grids_of", grids_of);
  module.def("launch", [](int device, const Launches& launches, uintptr_t stream) {
    OnDevice scope(device);
    Queue queue(reinterpret_cast<cudaStream_t>(stream));
    enqueue(launches, &queue);
  });
  module.def("copy_on_host", [](uintptr_t to, uintptr_t from, size_t bytes) {
    py::gil_scoped_release released;
    copy_on_host(reinterpret_cast<char*>(to), reinterpret_cast<const char*>(from), bytes);
  });
  py::class_<Graph>(module, "Graph")
      .def(py::init<int, const Launches&, bool>())
      .def("launch", &Graph::launch, py::arg("stream"), py::arg("event") = 0, py::call_guard<py::gil_scoped_release>());
  py::class_<Reservation>(module, "Reservation")
      .def(py::init<int, size_t>())
      .def_property_readonly("address", &Reservation::address)
      .def("commit", &Reservation::commit, py::call_guard<py::gil_scoped_release>())
      .def("release", &Reservation::release, py::call_guard<py::gil_scoped_release>());
}
