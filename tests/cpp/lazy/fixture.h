// A tiny float32 tensor library on the lazy engine, which stands in for the PyTorch bridge.
#pragma once

#include <gtest/gtest.h>

#include <map>

#include "ir/builder.h"
#include "lazy/fake_embedder.h"
#include "lazy/scheduler.h"

namespace quickmatch::lazy {

using Floats = std::vector<float>;

struct Tensor {
  std::shared_ptr<Storage> storage;
  Footprint footprint;
  int64_t offset = 0;  // in bytes

  Location location() const { return {storage.get(), offset}; }
  // Row-major elements of the same storage, from element `first` on.
  Tensor view(int64_t first, const Dims& shape) const;
  Part part() const { return {footprint, offset}; }
};

Tensor blank(const Dims& shape);
Tensor tensor(const Floats& values, const Dims& shape = {});
Tensor placeholder(const Dims& shape);
// The elements of a contiguous tensor.
Floats read(const Tensor& x);
Floats floats_of(const Buffer& buffer);
// The message of what `action` throws, or "no error".
std::string error_of(const std::function<void()>& action);

// An operator with one result and one scalar. It may lack either function.
struct Kernel {
  std::string_view name;
  std::function<Value(Values inputs, Value scalar)> lowering;
  // Computes one element. It takes contiguous tensors only.
  std::function<float(const Floats& inputs, float scalar)> fallback;
};

extern const Kernel kAdd;
extern const Kernel kScale;
extern const Kernel kFill;
extern const Kernel kSqrt;  // its check fails on a negative number, and its fallback throws
extern const Kernel kMatmul;
// A copy with no lowering, which calls `hook` for each element.
Kernel host_copy(std::function<void()> hook);

class LazyTest : public ::testing::Test {
 protected:
  LazyTest();
  ~LazyTest() override;

  // The result has the shape of the first input, unless `shape` is given.
  Tensor apply(const Kernel& kernel, const std::vector<Tensor>& inputs, float scalar = 0,
               const Dims& shape = {});
  // Overwrites `target`, which may be among the inputs.
  void assign(const Tensor& target, const Kernel& kernel, const std::vector<Tensor>& inputs,
              float scalar = 0);

  FakeEmbedder::State device;

 private:
  void record_call(const Kernel& kernel, std::vector<Tensor> tensors, const Tensor& target,
                   bool is_new, float scalar);

  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<const CallSpec>> specs_;
};

}  // namespace quickmatch::lazy
