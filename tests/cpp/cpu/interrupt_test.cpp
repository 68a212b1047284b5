// A signal stops a run at any point, and its arguments or its results are then whole.
#include <gtest/gtest.h>

#include "cpu/backend.h"
#include "harness/backend_harness.h"
#include "ir/builder.h"

namespace quickmatch::testing {
namespace {

constexpr int64_t kSide = 512;
constexpr int kProducts = 24;  // long enough for a poll on the widest vectors

struct Stop : std::exception {};

class Interrupts : public ::testing::Test {
 protected:
  // x is doubled, and then goes through products with the identity.
  std::shared_ptr<const Executable> compile(bool donates) {
    Graph graph;
    const Value doubled = parameter(graph, 0, type_, donates) * 2;
    Value result = doubled;
    for (int count = 0; count < kProducts; ++count)
      result = transpose(dot(result, parameter(graph, count + 1, type_)), 0, 1) + 1;
    graph.outputs = {doubled.id(), result.id()};
    return backend_->compile(std::move(graph));
  }

  std::vector<Argument> arguments() {
    std::vector<float> values(kSide * kSide, 1);
    std::vector<Argument> all{{backend_->upload(values.data(), type_)}};
    for (int64_t at = 0; at < kSide * kSide; ++at) values[at] = at % (kSide + 1) == 0 ? 1 : 0;
    all.resize(kProducts + 1, {backend_->upload(values.data(), type_)});
    return all;
  }

  static bool is_all(const Buffer& buffer, float expected) {
    std::vector<float> values(kSide * kSide);
    buffer.download(0, buffer.size(), values.data());
    return values == std::vector(values.size(), expected);
  }

  const Type type_{DType::F32, {kSide, kSide}};
  const std::shared_ptr<Backend> backend_ = cpu::make_backend(threads(2));
  int polls_ = 0;
  const RunOptions stopping_{[this] {
    ++polls_;
    throw Stop();
  }};
};

TEST_F(Interrupts, ARunThatHasOverwrittenNothingIsAbandoned) {
  const std::vector<Argument> given = arguments();
  EXPECT_THROW(compile(false)->run(given, {}, stopping_), Stop);
  EXPECT_TRUE(is_all(*given[0].buffer, 1));
}

TEST_F(Interrupts, ARunThatHasOverwrittenAnArgumentEndsWhenAResultIsRead) {
  const std::shared_ptr<const Executable> executable = compile(true);
  std::vector<Argument> given = arguments();
  given[0].buffer = executable->run(given, {}, {})[0];  // which also packs the weights
  const std::vector<BufferRef> results = executable->run(given, {}, stopping_);
  given.clear();
  EXPECT_EQ(polls_, 1);
  EXPECT_TRUE(is_all(*results[1], 4 + kProducts));
  EXPECT_TRUE(is_all(*results[0], 4));
}

}  // namespace
}  // namespace quickmatch::testing
