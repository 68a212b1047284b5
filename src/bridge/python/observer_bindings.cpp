// Reports what the device does to python/quickmatch/_events.py, which documents these values.
#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>

#include "backend/time_ledger.h"
#include "bridge/python/bindings.h"
#include "ir/text.h"
#include "lazy/observer.h"
#include "support/hash.h"
#include "support/lru_cache.h"

namespace quickmatch::bridge {
namespace {

namespace py = pybind11;

// On Linux, time.monotonic() reads the same clock.
double seconds(lazy::GraphRun::Time time) {
  return std::chrono::duration<double>(time.time_since_epoch()).count();
}

std::string describe(const lazy::Footprint& footprint) {
  std::string text = join_text(Type{footprint.dtype, footprint.window.shape});
  if (footprint.bytes == 0 || footprint.window.is_contiguous()) return text;
  const char* separator = " strides ";
  for (const int64_t stride : footprint.window.strides) {
    text += std::exchange(separator, ",") + std::to_string(stride);
  }
  return text;
}

py::tuple describe(const lazy::Trace& trace, const lazy::TracedCall& call,
                   const lazy::GraphRun& run) {
  const lazy::CallSpec& spec = *call.spec;
  py::list operands;
  for (int index = 0; index < std::ssize(spec.tensors); ++index) {
    const lazy::Footprint& footprint = spec.tensors[index];
    const auto [slot, offset] = trace.refs[call.first_ref + index];
    operands.append(py::make_tuple(describe(footprint), slot, offset, index < spec.arguments,
                                   footprint.read, footprint.written));
  }
  const bool is_lowered =
      lazy::uses_body(spec, run.is_postponed ? lazy::Route::Fallback : run.route);
  const std::string reason = !spec.body              ? spec.reason
                             : spec.prefers_fallback ? "PyTorch's kernel is faster for this call"
                             : run.is_postponed
                                 ? "its graph has not yet run enough to repay compiling"
                                 : "it was run as the reference";
  return py::make_tuple(spec.name, call.site, spec.id, spec.hash,
                        is_lowered ? py::object(py::none()) : py::str(reason), operands);
}

py::tuple describe(const lazy::GraphRun& run, bool with_text) {
  const lazy::Trace& trace = run.expanded.trace;
  py::list calls;
  for (const lazy::TracedCall& call : trace.calls) calls.append(describe(trace, call, run));
  py::list storages;
  for (size_t slot = 0; slot < trace.slots.size(); ++slot) {
    const lazy::Usage& usage = run.expanded.usage[slot];
    storages.append(py::make_tuple(trace.slots[slot].bytes, trace.slots[slot].buffer != nullptr,
                                   usage.written, usage.written && trace.slots[slot].needed,
                                   usage.donated));
  }
  py::list kernels;
  for (const lazy::GraphRun::Kernel& kernel : run.kernels) {
    kernels.append(py::make_tuple(kernel.calls, kernel.producers));
  }
  const std::string text =
      with_text ? print(lazy::to_graph(trace, trace.calls, run.expanded.usage, run.route).graph)
                : "";
  return py::make_tuple(calls, storages, kernels, text);
}

// The GIL guards its members.
class PythonObserver final : public lazy::Observer {
 public:
  void listen(py::object listener, bool with_text, bool with_task_times) {
    with_task_times_ = with_task_times;
    lazy::observer() = listener.is_none() ? nullptr : this;
    listener_ = std::move(listener);
    with_text_ = with_text;
    graphs_.emplace(kGraphLimits);
  }

  bool wants_task_times() const override { return with_task_times_; }

  int32_t site() override {
    int32_t site = -1;
    notify([&](const py::object& listener) { site = listener.attr("site")().cast<int32_t>(); });
    return site;
  }

  void ran_at_once(std::string_view operation, std::string_view reason) override {
    notify_safely(
        [&](const py::object& listener) { listener.attr("ran_at_once")(operation, reason); });
  }

  void ran(const lazy::GraphRun& run) override {
    std::vector<int64_t> identity = {run.executable, std::ssize(run.kernels)};
    for (const lazy::TracedCall& call : run.expanded.trace.calls) identity.push_back(call.site);
    const uint64_t key = hash_bytes(bytes_of(identity));
    std::vector<double> times;
    std::vector<std::tuple<int, int, bool, std::vector<double>>> tasks;
    for (const lazy::GraphRun::Kernel& kernel : run.kernels) {
      times.insert(times.end(), {seconds(kernel.begin), seconds(kernel.end)});
      const auto& [threads, first_thread, joins_previous, seconds] = kernel.tasks;
      if (with_task_times_) tasks.emplace_back(threads, first_thread, joins_previous, seconds);
    }
    notify_safely([&](const py::object& listener) {
      // Python code may let another thread in, which may replace the cache or evict from it.
      const py::object* const known = run.executable != 0 ? graphs_->find(key) : nullptr;
      const py::object graph =
          known != nullptr ? *known : listener.attr("describe")(key, *describe(run, with_text_));
      if (known == nullptr && listener.is(listener_)) graphs_->insert(key, graph);
      listener.attr("ran")(graph, run.cause.what, run.cause.operation, run.was_compiled,
                           run.has_failed, seconds(run.begin), seconds(run.ready), seconds(run.end),
                           times, tasks);
    });
  }

 private:
  static constexpr CacheLimits kGraphLimits{.entries = 256};

  // Dynamo must not trace the listener, which may be called between two graphs of a compiled
  // function.
  template <typename Notify>
  void notify(Notify message) {
    if (Py_IsInitialized() == 0) return;
    const Charge charge(Activity::Observing);
    const py::gil_scoped_acquire lock;
    const py::object listener = listener_;
    if (listener.is_none()) return;
    const py::object set_eval_frame = listener.attr("set_eval_frame");
    const py::object dynamo = set_eval_frame(py::none());
    const auto restore = c10::make_scope_exit([&] { set_eval_frame(dynamo); });
    message(listener);
  }

  // The work is done by now, so the listener's exception must not propagate. Ctrl-C is raised
  // later.
  template <typename Notify>
  void notify_safely(Notify message) {
    notify([&](const py::object& listener) {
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
  std::atomic<bool> with_task_times_ = false;
  std::optional<LruCache<uint64_t, py::object>> graphs_;  // what `describe` has returned
};

// The ledger asks in a destructor, so a Ctrl-C is raised later.
int32_t site_for_ledger() {
  try {
    return lazy::current_site();
  } catch (py::error_already_set& error) {
    const py::gil_scoped_acquire lock;
    if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    return -1;
  }
}

py::list rows_of(const TimeTotals& totals) {
  py::list rows;
  for (const auto& [key, seconds] : totals)
    rows.append(py::make_tuple(key.first, static_cast<int>(key.second), seconds));
  return rows;
}

}  // namespace

void bind_observer(py::module_& module) {
  static auto* const instance = new PythonObserver;
  module.def("set_observer", [](py::object listener, bool with_text, bool with_task_times) {
    instance->listen(std::move(listener), with_text, with_task_times);
  });
  module.def("open_ledger", [] { return rows_of(open_ledger(site_for_ledger)); });
  module.def("close_ledger", [] { return rows_of(close_ledger()); });
  module.def("read_ledger", [] { return rows_of(read_ledger()); });
  module.def("pin_site", lazy::pin_site);
}

}  // namespace quickmatch::bridge
