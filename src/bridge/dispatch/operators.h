// What the bridge knows about each of the dispatcher's operators, from its schema and its tags.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>

#include "bridge/dispatch/quirks.h"
#include "lowerings/lowering.h"

namespace quickmatch::bridge {

// Where a lowering's results go.
enum class Form : uint8_t { Functional, InPlace, Out };

struct Operator {
  struct Parameter {
    bool is_number = false;  // a Scalar or float, or a list of them
    bool is_float = false;
    bool is_dtype = false;
    bool is_generator = false;
    bool is_hidden = false;  // lowerings do not see it
    bool is_written = false;
    bool is_out = false;
    bool takes_host_tensors = false;  // of any size, as on CUDA
  };

  explicit Operator(const c10::OperatorHandle& handle);

  // A custom operator may have been deleted since a call to it was recorded.
  c10::OperatorHandle handle() const;
  bool has(Quirk quirk, const std::string& parameter = {}) const {
    return has_quirk(quirk, name, base_name, parameter);
  }

  int64_t id;
  c10::OperatorName dispatcher_name;
  std::string name;       // aten::add.Tensor
  std::string base_name;  // add, for each of its forms
  bool is_aten;
  std::optional<c10::OperatorHandle> lasting_handle;  // ATen's operators are never deleted
  // Neither PyTorch's own nor ours. It may have effects, draw random numbers or keep its arguments.
  bool is_custom;
  bool is_described_by_fake_kernel;  // and not by a run of its real one
  std::vector<Parameter> parameters;
  std::vector<std::optional<int>> returned_arguments;  // for each return: the argument that it is
  Form form = Form::Functional;
  bool is_pointwise;
  bool is_random;
  bool multiplies_matrices;
  bool grows_in_place;
  bool has_generator = false;
  bool returns_views = false;
  bool has_static_results;  // all are tensors, and their shapes do not depend on data

  const lowering::Lowering* lowering = nullptr;
  // The structured form whose meta function checks this operator's arguments.
  std::optional<c10::OperatorHandle> structured;

  std::atomic<int64_t>* lowered_calls;
  std::atomic<int64_t>* fallback_calls;
  mutable std::atomic<bool> has_warned_of_lowering_error = false;
};

// For an operator that may have no Operator yet.
bool has_quirk(Quirk quirk, const c10::OperatorHandle& handle);

// An Operator is never destroyed.
const Operator& operator_for(const c10::OperatorHandle& handle);

// The ATen operators that have a lowering, with all the forms that it serves.
const std::unordered_map<c10::OperatorHandle, const lowering::Lowering*>& lowered_operators();

}  // namespace quickmatch::bridge
