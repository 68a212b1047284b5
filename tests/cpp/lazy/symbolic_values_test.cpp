#include "lazy/executable_cache.h"
#include "lazy/fixture.h"

namespace quickmatch::lazy {
namespace {

using SymbolicValues = LazyTest;

// Runs the calls behind `output`, with `values` in the place of the placeholder `input`.
Floats evaluate(const Tensor& output, const Tensor& input, const Floats& values) {
  const Version last = version_of(*output.storage);
  Trace trace = gather(std::array{last.writer}, std::array{version_of(*input.storage), last});
  trace.slots[0].buffer = contents(*tensor(values).storage);
  trace.slots[1].needed = true;
  execute(trace, trace.calls, Route::Lowered);
  return floats_of(*trace.slots[1].buffer);
}

size_t calls_behind(const Tensor& x) {
  return gather(std::array{version_of(*x.storage).writer}, {}).calls.size();
}

TEST_F(SymbolicValues, NeverRunAndCannotBeRead) {
  const Tensor y = apply(kScale, {placeholder({2})}, 2);
  flush();
  EXPECT_EQ(device.runs, 0);
  EXPECT_TRUE(is_symbolic(*y.storage));
  EXPECT_EQ(error_of([&] { read(y); }),
            "this tensor has no value: it is a placeholder, or is computed from one");
  assign(y, kFill, {}, 4);
  EXPECT_EQ(read(y), (Floats{4, 4}));
}

TEST_F(SymbolicValues, TakeInPendingValuesAsTheyWereAndLeaveThemPending) {
  const Tensor input = placeholder({2});
  const Tensor bias = apply(kScale, {tensor({1, 2})}, 10);
  const Tensor y = apply(kAdd, {input, bias});
  assign(bias, kScale, {bias}, -1);
  EXPECT_EQ(device.runs, 0);
  EXPECT_EQ(read(bias), (Floats{-10, -20}));
  EXPECT_EQ(evaluate(y, input, {3, 4}), (Floats{13, 24}));
}

TEST_F(SymbolicValues, DependOnAPartialWritesOldContentsButNotOnAWholeWrites) {
  const Tensor input = placeholder({2});
  const Tensor y = apply(kScale, {input}, 2);
  assign(y.view(1, {1}), kFill, {}, 9);
  EXPECT_EQ(calls_behind(y), 2);
  EXPECT_EQ(evaluate(y, input, {3, 4}), (Floats{6, 9}));
  assign(y, kScale, {input}, 5);
  EXPECT_EQ(calls_behind(y), 1);
  EXPECT_EQ(evaluate(y, input, {3, 4}), (Floats{15, 20}));
}

TEST_F(SymbolicValues, ALongChainIsFreedWithItsLastResult) {
  Tensor x = apply(kScale, {placeholder({1})}, 1);
  const std::weak_ptr<const SymbolicCall> first = version_of(*x.storage).writer;
  const std::shared_ptr<const CallSpec> spec = gather(std::array{first.lock()}, {}).calls[0].spec;
  for (int count = 0; count < 100'000; ++count) {
    record(spec, std::array{x.location(), x.location()}, std::array{int64_t{0}});
  }
  EXPECT_FALSE(first.expired());
  x = {};
  EXPECT_TRUE(first.expired());
}

TEST_F(SymbolicValues, ACaptureRefusesToWriteAnExistingTensor) {
  const Tensor x = tensor({1});
  std::vector<CallRef> calls;
  capture_calls(&calls);
  const Tensor y = apply(kScale, {x}, 2);
  const std::string error = error_of([&] { assign(x, kFill, {}, 0); });
  capture_calls(nullptr);
  EXPECT_EQ(error,
            "fill cannot be replayed: it writes to, or waits for, a tensor that is not an input");
  EXPECT_EQ(calls.size(), 1);
  EXPECT_TRUE(is_symbolic(*y.storage));
  EXPECT_EQ(read(x), Floats{1});
}

}  // namespace
}  // namespace quickmatch::lazy
