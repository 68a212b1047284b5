// Very large graphs, given to the compiler whole. Work that grew with the square of their size
// would not finish, and recursion over their nodes would overflow the small stack that they run on.
#include <gmock/gmock.h>
#include <llvm/Support/thread.h>

#include "cpu/backend.h"
#include "harness/interpreter.h"

namespace quickmatch::testing {
namespace {

constexpr unsigned kStackBytes = 1 << 20;

// Each of these adds about `size` operations on the i32[4,4] x, and gives the outputs.
using Shape = std::vector<Value> (*)(Value x, int size);

std::vector<Value> pointwise_chain(Value x, int size) {
  for (int step = 0; step < size; step += 2) x = x * 3 + 1;
  return {x};
}

// Inlining every use would double the work at each level.
std::vector<Value> diamond_chain(Value x, int size) {
  for (int step = 0; step < size; step += 4) x = (x + transpose(x, 0, 1)) ^ (x + 1);
  return {x};
}

std::vector<Value> layer_chain(Value x, int size) {
  const Value weight = x;
  for (int step = 0; step < size; step += 4) x = dot(x, weight) + sum(x, {1}, true);
  return {x};
}

std::vector<Value> update_chain(Value x, int size) {
  for (int step = 0; step < size / 3; ++step) {
    const Value previous = slice(x, 0, (step + 3) % 4, 1);
    x = update(x, previous + 1, {{1, 4}, {4, 1}, int64_t{4} * (step % 4)});
  }
  return {x};
}

std::vector<Value> many_outputs(Value x, int size) {
  std::vector<Value> outputs;
  outputs.reserve(size);
  for (int index = 0; index < size; ++index) outputs.push_back(x * index);
  return outputs;
}

std::vector<Value> wide_sum(Value x, int size) {
  for (const Value term : many_outputs(x, size / 2)) x = x + term;
  return {x};
}

std::vector<Value> wide_concat(Value x, int size) {
  const Value all = concat(many_outputs(x, size / 2), 0);
  std::vector<Value> outputs{all};
  for (int row = 0; row < size / 2; ++row) outputs.push_back(slice(all, 0, row, 1));
  return outputs;
}

// Compiles and runs a graph, checks it against the interpreter, and gives the executable's size.
int64_t footprint_of(Shape shape, int size) {
  Graph graph;
  const Type type{DType::I32, {4, 4}};
  for (const Value output : shape(parameter(graph, 0, type), size)) {
    graph.outputs.push_back(output.id());
  }
  const Array input = Array::of(type, {3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3});
  const std::vector<Array> expected = interpret(graph, {{input}});

  const std::shared_ptr<Backend> backend = cpu::make_backend({});
  const auto executable = backend->compile(std::move(graph));
  const Argument argument{backend->upload(input.bytes().data(), type)};
  const std::vector<BufferRef> outputs = executable->run({&argument, 1}, {}, {});
  int wrong = 0;
  for (size_t index = 0; index < expected.size(); ++index) {
    const Array actual =
        Array::from_bytes(expected[index].type, outputs.at(index)->host_memory().get());
    if (actual.words != expected[index].words) ++wrong;
  }
  EXPECT_EQ(wrong, 0);
  return executable->footprint();
}

void expect_linear(Shape shape) {
  llvm::thread(std::optional(kStackBytes), [&] {
    EXPECT_NO_THROW(EXPECT_LT(footprint_of(shape, 100'000), 20 * footprint_of(shape, 10'000)));
  }).join();
}

TEST(Scale, DeepPointwiseChain) { expect_linear(pointwise_chain); }
TEST(Scale, DeepChainOfDiamonds) { expect_linear(diamond_chain); }
TEST(Scale, DeepChainOfLayers) { expect_linear(layer_chain); }
TEST(Scale, DeepChainOfUpdates) { expect_linear(update_chain); }
TEST(Scale, ManyOutputs) { expect_linear(many_outputs); }
TEST(Scale, WideSum) { expect_linear(wide_sum); }
TEST(Scale, WideConcatAndItsSlices) { expect_linear(wide_concat); }

}  // namespace
}  // namespace quickmatch::testing
