// Hands what the device does to python/quickmatch/_events.py, which describes these values.
#include <c10/util/ScopeExit.h>
#include <llvm/ADT/Hashing.h>
#include <pybind11/stl.h>

#include <unordered_set>

#include "bridge/python/bindings.h"
#include "ir/text.h"
#include "lazy/observer.h"

namespace quickmatch::bridge {
namespace {

namespace py = pybind11;

// On Linux, time.monotonic() reads the same clock.
double seconds(GraphRun::Time time) {
  return std::chrono::duration<double>(time.time_since_epoch()).count();
}

std::string describe(const Footprint& footprint) {
  std::string text = join_text(Type{footprint.dtype, footprint.window.shape});
  if (footprint.bytes == 0 || footprint.window.is_contiguous()) return text;
  const char* separator = " strides ";
  for (const int64_t stride : footprint.window.strides) {
    text += std::exchange(separator, ",") + std::to_string(stride);
  }
  return text;
}

py::tuple describe(const Trace& trace, const Step& step, Route route) {
  const Recipe& recipe = *step.recipe;
  py::list operands;
  for (int index = 0; index < std::ssize(recipe.tensors); ++index) {
    const Footprint& footprint = recipe.tensors[index];
    const auto [slot, offset] = trace.accesses[step.first_access + index];
    operands.append(py::make_tuple(describe(footprint), slot, offset, index < recipe.arguments,
                                   footprint.read, footprint.written));
  }
  const bool is_lowered = uses_body(recipe, route);
  const std::string reason = recipe.body ? "it was run as the reference" : recipe.reason;
  return py::make_tuple(recipe.name, step.site, recipe.id, recipe.hash,
                        is_lowered ? py::object(py::none()) : py::str(reason), operands);
}

py::tuple describe(const GraphRun& run, bool with_text) {
  const Trace& trace = run.steps.trace;
  py::list calls;
  for (const Step& step : trace.steps) calls.append(describe(trace, step, run.route));
  py::list storages;
  for (size_t slot = 0; slot < trace.slots.size(); ++slot) {
    const Usage& usage = run.steps.usage[slot];
    storages.append(py::make_tuple(trace.slots[slot].bytes, trace.slots[slot].buffer != nullptr,
                                   usage.written, usage.written && trace.slots[slot].needed,
                                   usage.donated));
  }
  py::list kernels;
  for (const GraphRun::Kernel& kernel : run.kernels) {
    kernels.append(py::make_tuple(kernel.calls, kernel.producers));
  }
  const std::string text =
      with_text ? print(to_graph(trace, trace.steps, run.steps.usage, run.route).graph) : "";
  return py::make_tuple(calls, storages, kernels, text);
}

// Its members are guarded by the interpreter's lock.
class PythonWatcher final : public Watcher {
 public:
  void listen(py::object listener, bool with_text) {
    watcher() = listener.is_none() ? nullptr : this;
    listener_ = std::move(listener);
    with_text_ = with_text;
    described_.clear();
  }

  int32_t site() override {
    int32_t site = -1;
    tell([&](const py::object& listener) { site = listener.attr("site")().cast<int32_t>(); });
    return site;
  }

  void ran_at_once(std::string_view operation, std::string_view reason) override {
    tell_safely(
        [&](const py::object& listener) { listener.attr("ran_at_once")(operation, reason); });
  }

  void ran(const GraphRun& run) override {
    llvm::hash_code graph = llvm::hash_combine(run.program, run.kernels.size());
    for (const Step& step : run.steps.trace.steps) graph = llvm::hash_combine(graph, step.site);
    std::vector<double> times;
    for (const GraphRun::Kernel& kernel : run.kernels) {
      times.insert(times.end(), {seconds(kernel.begin), seconds(kernel.end)});
    }
    tell_safely([&](const py::object& listener) {
      const size_t key = graph;
      if (!described_.contains(key) || run.program == 0) {
        if (described_.size() >= kMostDescribed) {
          described_.clear();
          listener.attr("forget")();
        }
        listener.attr("describe")(key, *describe(run, with_text_));
        described_.insert(key);
      }
      listener.attr("ran")(key, run.cause.what, run.cause.operation, run.was_compiled,
                           run.has_failed, seconds(run.begin), seconds(run.ready), seconds(run.end),
                           times);
    });
  }

 private:
  static constexpr size_t kMostDescribed = 256;

  // Dynamo must not trace the listener, which may be called between two graphs of a compiled
  // function.
  template <typename Tell>
  void tell(Tell message) {
    if (Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire lock;
    const py::object listener = listener_;
    if (listener.is_none()) return;
    const py::object set_eval_frame = listener.attr("set_eval_frame");
    const py::object dynamo = set_eval_frame(py::none());
    const auto restore = c10::make_scope_exit([&] { set_eval_frame(dynamo); });
    message(listener);
  }

  // The work is done by now, so an exception would only hide that. Ctrl-C is raised again later.
  template <typename Tell>
  void tell_safely(Tell message) {
    tell([&](const py::object& listener) {
      try {
        message(listener);
      } catch (py::error_already_set& error) {
        if (error.matches(PyExc_KeyboardInterrupt)) return PyErr_SetInterrupt();
        error.discard_as_unraisable("a listener to the xla device");
      } catch (const std::exception& error) {
        PyErr_SetString(PyExc_RuntimeError, error.what());
        PyErr_WriteUnraisable(listener.ptr());
      }
    });
  }

  py::object listener_ = py::none();
  bool with_text_ = false;
  std::unordered_set<size_t> described_;
};

}  // namespace

void bind_watcher(py::module_& module) {
  static auto* const instance = new PythonWatcher;
  module.def("watch", [](py::object listener, bool with_text) {
    instance->listen(std::move(listener), with_text);
  });
  module.def("pin_site", pin_site);
}

}  // namespace quickmatch::bridge
