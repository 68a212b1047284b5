// The hot path of the TorchFunctionMode in python/quickmatch/_auto. In Python, it would cost more
// than most of the calls that it looks at.
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bridge/python/bindings.h"
#include "lazy/storage_registry.h"
#include "support/main_thread.h"

namespace quickmatch::bridge {
namespace {

namespace py = pybind11;
using Modes = at::impl::PythonTorchFunctionTLS;

// What the Python side provides. These are never released.
struct Callbacks {
  PyObject* mode = nullptr;
  PyObject* handlers = nullptr;  // a dict, whose keys always take the slow path
  PyObject* slow_path = nullptr;
  PyObject* recover = nullptr;
  PyObject* pytorchs_handler = nullptr;
} callbacks;

PyObject* review = nullptr;
PyObject* allocation_notice = nullptr;
bool has_other_threads = false;
int64_t calls = 0;  // of the main thread

// Calls `function` on the main thread, between two of its bytecodes. The stack of modes is then the
// program's own, which it is not while PyTorch is calling one of them.
void call_soon(PyObject* function) {
  const auto call = [](void* pending) {
    const auto result =
        py::reinterpret_steal<py::object>(PyObject_CallNoArgs(static_cast<PyObject*>(pending)));
    return result ? 0 : -1;
  };
  Py_AddPendingCall(call, function);
}

void count_call() {
  constexpr int kCallsPerReview = 1009;  // a prime, so that a loop is met at ever other places
  thread_local const bool is_main = is_main_thread();
  if (!is_main) {
    has_other_threads = true;
  } else if (++calls % kCallsPerReview == 0 && review != nullptr) {
    call_soon(review);
  }
}

void after_each_allocation(py::object notice) {
  if (notice.is_none()) return lazy::set_storage_listener(nullptr);
  allocation_notice = notice.release().ptr();
  lazy::set_storage_listener([] { call_soon(allocation_notice); });
}

constexpr int kOnHost = 1, kOnDevice = 2, kMixed = 3;

int places_in(PyObject* value) {
  if (THPVariable_Check(value)) {
    const at::Tensor& tensor = THPVariable_Unpack(value);
    if (!tensor.is_cpu()) return tensor.is_xla() ? kOnDevice : 0;
    return Py_TYPE(value) == reinterpret_cast<PyTypeObject*>(ParameterClass) ? kMixed : kOnHost;
  }
  int places = 0;
  if (!PyList_CheckExact(value) && !PyTuple_Check(value)) return places;
  for (Py_ssize_t index = 0; index < PySequence_Fast_GET_SIZE(value); ++index)
    places |= places_in(PySequence_Fast_GET_ITEM(value, index));
  return places;
}

// Looks through lists, tuples and the values of dicts. A plain number on the host is no array.
bool has_host_arrays(py::handle value) {
  if (THPVariable_Check(value.ptr())) {
    const int places = places_in(value.ptr());
    return places == kMixed || (places == kOnHost && THPVariable_Unpack(value.ptr()).dim() > 0);
  }
  if (PyDict_Check(value.ptr())) {
    for (const auto [key, each] : py::reinterpret_borrow<py::dict>(value)) {
      if (has_host_arrays(each)) return true;
    }
  } else if (PyList_Check(value.ptr()) || PyTuple_Check(value.ptr())) {
    for (const py::handle each : value) {
      if (has_host_arrays(each)) return true;
    }
  }
  return false;
}

bool needs_slow_path(PyObject* function, PyObject* args, PyObject* kwargs) {
  int places = places_in(args);
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t next = 0; kwargs != nullptr && PyDict_Next(kwargs, &next, &name, &value) != 0;) {
    if (value != Py_None && PyUnicode_CompareWithASCIIString(name, "device") == 0) return true;
    places |= places_in(value);
  }
  return places == kMixed || PyDict_GetItem(callbacks.handlers, function) != nullptr;
}

PyObject* dispatch(PyObject* function, PyObject* args, PyObject* kwargs) {
  count_call();
  PyObject* const options = kwargs != nullptr ? kwargs : Py_None;
  PyObject* const result =
      needs_slow_path(function, args, kwargs)
          ? PyObject_CallFunctionObjArgs(callbacks.slow_path, function, args, options, nullptr)
          : PyObject_Call(function, args, kwargs);
  if (result != nullptr) return result;
  py::error_already_set error;
  const auto retry = py::reinterpret_steal<py::object>(
      PyObject_CallFunctionObjArgs(callbacks.recover, error.value().ptr(), nullptr));
  if (!retry) return nullptr;
  if (!retry.is_none())
    return PyObject_CallFunctionObjArgs(retry.ptr(), function, args, options, nullptr);
  error.restore();
  return nullptr;
}

// __torch_function__(function, types, args=(), kwargs=None)
PyObject* torch_function(PyObject* /*mode*/, PyObject* const* given, Py_ssize_t count) {
  if (count < 3 || !PyTuple_Check(given[2])) {
    PyErr_SetString(PyExc_TypeError, "expected a function, its types and a tuple of arguments");
    return nullptr;
  }
  return dispatch(given[0], given[2], count > 3 && PyDict_Check(given[3]) ? given[3] : nullptr);
}

// handle_torch_function(function, relevant_args, *args, **kwargs)
PyObject* handle_torch_function(PyObject* /*mode*/, PyObject* given, PyObject* kwargs) {
  const int64_t depth = at::impl::torch_function_mode_enabled() ? Modes::stack_len() : 0;
  if (depth == 0 || PyTuple_GET_SIZE(given) < 2 ||
      Modes::get_stack_at(depth - 1)->ptr(getPyInterpreter()) != callbacks.mode) {
    return PyObject_Call(callbacks.pytorchs_handler, given, kwargs);
  }
  const auto args = py::reinterpret_steal<py::object>(PyTuple_GetSlice(given, 2, PY_SSIZE_T_MAX));
  if (!args) return nullptr;
  const auto restore =
      c10::make_scope_exit([mode = Modes::pop_stack()] { Modes::push_onto_stack(mode); });
  return dispatch(PyTuple_GET_ITEM(given, 0), args.ptr(), kwargs);
}

template <typename Function>
py::object bound(PyMethodDef& definition, Function function) {
  definition.ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, callbacks.mode));
}

// `slow_path(function, args, kwargs)` takes a call that has a handler, names a device, mixes the
// host with the device, or has a parameter on the host. After an exception, `recover(error)` gives
// None, or a function like `slow_path` to try instead. Returns the mode's `__torch_function__`, and
// a replacement for `pytorchs_handler`, which is torch.overrides.handle_torch_function.
py::tuple mode_functions(py::object mode, py::dict handlers, py::function slow_path,
                         py::function recover, py::function pytorchs_handler) {
  static PyMethodDef first{"__torch_function__", nullptr, METH_FASTCALL};
  static PyMethodDef second{"handle_torch_function", nullptr, METH_VARARGS | METH_KEYWORDS};
  callbacks = {mode.release().ptr(), handlers.release().ptr(), slow_path.release().ptr(),
               recover.release().ptr(), pytorchs_handler.release().ptr()};
  return py::make_tuple(bound(first, torch_function), bound(second, handle_torch_function));
}

}  // namespace

void bind_mode(py::module_& module) {
  module.def("mode_functions", mode_functions);
  module.def("has_host_arrays", has_host_arrays);
  module.def("mode_calls", [] { return calls; });
  module.def("mode_has_other_threads", [] { return has_other_threads; });
  module.def("review_now_and_then",
             [](py::function function) { review = function.release().ptr(); });
  module.def("after_each_allocation", after_each_allocation);
}

}  // namespace quickmatch::bridge
