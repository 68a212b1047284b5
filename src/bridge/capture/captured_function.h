// A function of device tensors that is traced once, and from then on is recorded as a single call.
#pragma once

#include <span>

#include "bridge/device/tensors.h"
#include "lazy/index_check.h"

namespace quickmatch::bridge {

class CapturedFunction {
 public:
  using Tensors = std::vector<at::Tensor>;

  // Calls `function` on placeholders like `inputs`. Throws if it needs any of their values, or
  // writes to an existing tensor that is not an input.
  CapturedFunction(const Tensors& inputs, const std::function<Tensors(const Tensors&)>& function);

  // Everything that a capture assumes about its inputs and the process.
  static std::string key(const Tensors& inputs);

  // Records what the function would do, with new random keys. `inputs` must have the capture's key.
  // If an index is out of range, it records nothing: the function itself must then be called.
  std::optional<Tensors> replay(const Tensors& inputs) const;

  // Whether it draws no random numbers, and calls no operator that may have effects.
  bool is_repeatable() const;

  // Records a loop that calls the function for as long as its first input is true. The function
  // must be repeatable, have no results, and set that input.
  void repeat(const Tensors& inputs) const;

 private:
  struct Output {
    enum class Kind : uint8_t {
      Input,         // input `index` itself
      ViewOfInput,   // `offset` bytes from where that input starts
      Output,        // the earlier output `index` itself
      ViewOfOutput,  // `offset` bytes into the storage of that earlier output
      New,           // `offset` bytes into a new storage of `bytes`
    };
    Kind kind = Kind::New;
    int index = 0;
    int64_t offset = 0;
    int64_t bytes = 0;
    bool is_written = false;  // a new storage that is not left blank
    bool is_conj = false;
    bool is_neg = false;
    Geometry geometry;
  };

  std::vector<lazy::Version> describe_outputs(const Tensors& outputs, const Tensors& placeholders);
  void make_spec(std::span<const lazy::CallRef> calls, std::vector<lazy::Version> arguments,
                 std::span<const lazy::Version> results);
  std::vector<lazy::Location> locate_arguments(const Tensors& inputs) const;
  static at::Tensor make(const Output& output, const Tensors& inputs, const Tensors& outputs);

  std::shared_ptr<const lazy::CallSpec>
      spec_;  // its tensors: inputs that are used, constants, results
  std::optional<lazy::SubtraceIndexCheck> index_check_;
  std::vector<int> used_inputs_;
  Tensors constants_;
  std::vector<Output> outputs_;
  std::vector<int32_t> keys_;  // the positions of the scalars that are random keys
};

}  // namespace quickmatch::bridge
