#include "bridge/python/torch_embedder.h"

#include <ATen/record_function.h>
#include <pybind11/pybind11.h>

#include <thread>

#include "bridge/device/backend_selection.h"
#include "bridge/python/source_lines.h"
#include "lazy/trace/profiler_ranges.h"
#include "support/main_thread.h"

namespace quickmatch::bridge {
namespace {

struct RecordedRange final : lazy::ProfilerRange {
  explicit RecordedRange(at::RecordScope scope) : function(scope) {}
  at::RecordFunction function;
};

bool has_profiler() {
  return at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value();
}

struct EnteredRange final : at::ObserverContext {
  explicit EnteredRange(const char* name) : outer(lazy::enter_range(name)) {}
  uint16_t outer;
  std::thread::id thread = std::this_thread::get_id();
};

// Tells the engine of each `record_function` block, but not of the profiler's own steps.
void follow_users_ranges() {
  const auto enter = [](const at::RecordFunction& range) -> std::unique_ptr<at::ObserverContext> {
    if (!has_profiler() || std::string_view(range.name()).starts_with("ProfilerStep#"))
      return nullptr;
    return std::make_unique<EnteredRange>(range.name());
  };
  const auto leave = [](const at::RecordFunction& /*range*/, at::ObserverContext* context) {
    const auto* const entered = static_cast<const EnteredRange*>(context);
    if (entered != nullptr && entered->thread == std::this_thread::get_id())
      lazy::leave_range(entered->outer);
  };
  at::addGlobalCallback(
      at::RecordFunctionCallback(enter, leave).scopes({at::RecordScope::USER_SCOPE}));
}

class TorchEmbedder final : public lazy::Embedder {
 public:
  TorchEmbedder() { follow_users_ranges(); }

  Backend& backend() override { return bridge::backend(); }

  void* release_interpreter() override {
    return Py_IsInitialized() != 0 && PyGILState_Check() != 0 ? PyEval_SaveThread() : nullptr;
  }

  void restore_interpreter(void* state) override {
    PyEval_RestoreThread(static_cast<PyThreadState*>(state));
  }

  // Python runs signal handlers on the main thread only.
  void check_signals() override {
    if (!is_main_thread() || Py_IsInitialized() == 0) return;
    const pybind11::gil_scoped_acquire lock;
    if (PyErr_CheckSignals() != 0) {
      throw lazy::Interrupted(std::make_exception_ptr(pybind11::error_already_set()));
    }
  }

  int32_t source_line() override {
    if (Py_IsInitialized() == 0) return -1;
    const pybind11::gil_scoped_acquire lock;
    return source_lines().here();
  }

  std::string describe_line(int32_t site) override {
    if (Py_IsInitialized() == 0) return "an unknown line";
    const pybind11::gil_scoped_acquire lock;
    return source_lines().describe(site);
  }

  bool is_profiling() override { return has_profiler(); }

  std::unique_ptr<lazy::ProfilerRange> open_range(const std::function<std::string()>& name,
                                                  bool is_users) override {
    if (!has_profiler()) return nullptr;
    auto range = std::make_unique<RecordedRange>(is_users ? at::RecordScope::USER_SCOPE
                                                          : at::RecordScope::FUNCTION);
    if (!range->function.isActive()) return nullptr;
    range->function.before(name());
    return range;
  }

  std::exception_ptr with_context(const std::exception_ptr& error,
                                  const std::string& context) override {
    try {
      std::rethrow_exception(error);
    } catch (c10::Error& eager) {
      eager.add_context(context);
    } catch (const OutOfMemory& ours) {
      return std::make_exception_ptr(
          c10::OutOfMemoryError(join_text(ours.what(), " (", context, ")"), nullptr));
    } catch (const std::bad_alloc&) {
      return std::make_exception_ptr(c10::OutOfMemoryError("out of memory, " + context, nullptr));
    } catch (pybind11::error_already_set& python) {
      const pybind11::gil_scoped_acquire lock;
      python.value().attr("add_note")(context);
    } catch (const std::exception&) {
      return error;
    }
    return error;
  }

  std::exception_ptr shareable(const std::exception_ptr& error) override {
    try {
      std::rethrow_exception(error);
    } catch (const c10::Error&) {
      return error;
    } catch (const std::exception& other) {
      return std::make_exception_ptr(Error(other.what()));
    }
  }

  void warn(const std::string& message) override { TORCH_WARN(message); }
};

}  // namespace

lazy::Embedder* torch_embedder() {
  static auto* const instance = new TorchEmbedder;
  return instance;
}

}  // namespace quickmatch::bridge
