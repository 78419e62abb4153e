// The module warpnet._kernels. A launch is a kernel's name and a dict of its params; absent fields are zero.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <vector>

#include "api.h"
#include "host_copy.h"
#include "reservation.h"

namespace py = pybind11;

namespace warpnet {

int loaded_architecture();
int cluster_room(int size);

namespace {

class Fields {
 public:
  explicit Fields(py::dict dict) : dict_(std::move(dict)) {}

  template <class Value>
  void read(const char* name, Value& value) {
    if (PyObject* item = PyDict_GetItemString(dict_.ptr(), name)) {
      assign(item, value);
      ++used_;
    }
  }

  void require_all_read() const {
    if (used_ != dict_.size()) throw py::key_error("unknown kernel parameter in " + std::string(py::repr(dict_)));
  }

 private:
  template <class Value>
  static void assign(py::handle item, Value& value) {
    if constexpr (std::is_pointer_v<Value>) {
      value = reinterpret_cast<Value>(item.cast<uintptr_t>());
    } else if constexpr (std::is_enum_v<Value>) {
      value = Value(item.cast<int>());
    } else if constexpr (std::is_array_v<Value>) {
      const auto items = item.cast<py::tuple>();
      if (items.size() > std::extent_v<Value>) throw py::value_error("too many values for a kernel parameter");
      for (size_t i = 0; i < items.size(); ++i) assign(items[i], value[i]);
    } else {
      value = item.cast<Value>();
    }
  }

  py::dict dict_;
  size_t used_ = 0;
};

#define READ(field) f.read(#field, p.field)

void read(Fields& f, GemmParams& p) {
  READ(x), READ(weight), READ(bias), READ(residual), READ(out), READ(m), READ(n), READ(k), READ(activation);
  READ(gated), READ(wide), READ(weight_is_constant), READ(batch), READ(blocks), READ(cluster), READ(band), READ(stages);
  READ(stats_in), READ(shift), READ(stats_in_parts), READ(stats_scale_residual), READ(norm), READ(eps);
  READ(stats_out), READ(gain), READ(cluster_across), READ(tile_columns), READ(tile_rows), READ(rows_aligned),
      READ(backwards), READ(vector_pitch);
}

void read(Fields& f, SequenceParams& p) { READ(table), READ(count), READ(length); }

void read(Fields& f, PagingParams& p) { READ(histories), READ(pages), READ(page_rows), READ(decoding); }

void read(Fields& f, OverlapParams& p) { READ(constants), READ(early), READ(rehearse); }

void read(Fields& f, AttentionParams& p) {
  read(f, p.paging);
  READ(q), READ(k), READ(v), READ(out), READ(q_pitch), READ(kv_pitch), READ(key_length), READ(heads), READ(kv_heads);
  READ(head_size), READ(scale), READ(causal), READ(window), READ(relative_bias), READ(bias_reach), READ(backwards),
      READ(blocks);
  read(f, p.sequences);
}

void read(Fields& f, RowParams& p) {
  READ(sources), READ(ids), READ(weight), READ(bias), READ(out), READ(rows), READ(width), READ(norm), READ(eps);
  READ(row_threads), READ(cluster), READ(backwards), READ(early);
}

void read(Fields& f, PoolParams& p) {
  READ(x), READ(out), READ(out_pitch), READ(width), READ(mode);
  read(f, p.sequences);
}

void read(Fields& f, MapParams& p) {
  READ(a), READ(b), READ(out), READ(count), READ(scalar), READ(combine), READ(activation), READ(in_dtype);
  READ(out_dtype), READ(rank), READ(shape), READ(a_strides), READ(b_strides);
}

void read(Fields& f, RepackParams& p) {
  READ(in), READ(out), READ(batch), READ(rows), READ(columns), READ(pitch), READ(transposed);
}

void read(Fields& f, RotaryParams& p) {
  READ(qkv), READ(out), READ(cache), READ(rows), READ(heads), READ(kv_heads), READ(head_size), READ(positions);
  READ(angles), READ(rotated), READ(gains), READ(eps);
  read(f, p.sequences), read(f, p.paging);
}

void read(Fields& f, ProjectParams& p) {
  READ(x), READ(weight), READ(bias), READ(residual), READ(out), READ(m), READ(n), READ(k), READ(activation);
  READ(gated), READ(wide), READ(norm), READ(eps), READ(gain), READ(shift), READ(row_threads), READ(blocks);
  READ(tile_columns), READ(chunk), READ(stages), READ(bulk), READ(evict_first);
  read(f, p.overlap);
}

void read(Fields& f, DecodeParams& p) {
  READ(scale), READ(window), READ(warps), READ(splits), READ(least_slices), READ(partials), READ(counters);
  read(f, p.step), read(f, p.overlap);
}

void read(Fields& f, TokenParams& p) {
  READ(ids), READ(logits), READ(out), READ(tokens), READ(latest), READ(rows), READ(vocab), READ(penalised), READ(peaks);
  read(f, p.sequences), read(f, p.paging), read(f, p.overlap);
}

void read(Fields& f, PackedParams& p) { READ(in), READ(out), READ(rows), READ(columns), READ(ids), READ(importance); }

void read(Fields& f, PatchParams& p) {
  READ(pixels), READ(scale), READ(offset), READ(out), READ(pixel_dtype), READ(images), READ(height), READ(width);
  READ(channels), READ(size);
}

template <class Params>
void enqueue(Launcher<Params> launcher, const py::dict& dict, Queue* queue) {
  Params params{};
  Fields fields(dict);
  read(fields, params);
  fields.require_all_read();
  if (queue) launcher(params, *queue);
}

using Launches = std::vector<std::pair<std::string, py::dict>>;

// Without a queue this only checks the names and the params.
void enqueue(const Launches& launches, Queue* queue) {
  for (const auto& launch : launches) {
    const auto found = launchers().find(launch.first);
    if (found == launchers().end()) throw py::key_error("no kernel is named " + launch.first);
    std::visit([&](auto launcher) { enqueue(launcher, launch.second, queue); }, found->second);
  }
}

class Graph {
 public:
  Graph(int device, const Launches& launches, bool dependent) : device_(device) {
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

py::dict device_properties(int device) {
  using namespace py::literals;
  cudaDeviceProp p;
  check(cudaGetDeviceProperties(&p, device));
  return py::dict("name"_a = std::string(p.name), "major"_a = p.major, "minor"_a = p.minor,
                  "multiprocessors"_a = p.multiProcessorCount, "shared_bytes"_a = p.sharedMemPerBlockOptin,
                  "memory_bytes"_a = p.totalGlobalMem);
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
  module.def("loaded_architecture", [](int device) {
    OnDevice scope(device);
    return loaded_architecture();
  });
  module.def("cluster_room", [](int device, int size) {
    OnDevice scope(device);
    return cluster_room(size);
  });
  module.def("check", [](const Launches& launches) { enqueue(launches, nullptr); });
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
      .def("commit", &Reservation::commit, py::call_guard<py::gil_scoped_release>());
}
