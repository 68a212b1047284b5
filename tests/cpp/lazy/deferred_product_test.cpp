#include <numeric>
#include <thread>

#include "lazy/fixture.h"
#include "lazy/mode.h"

namespace quickmatch::lazy {
namespace {

constexpr int64_t kSide = 256;
constexpr int64_t kProductBytes = kSide * kSide * 4;

// Element (i, j) of `product()` is 2 * i.
class DeferredProducts : public LazyTest {
 protected:
  Tensor product() {
    Floats rows(kSide);
    std::iota(rows.begin(), rows.end(), 0.0F);
    const Tensor whole = apply(kMatmul, {tensor(rows, {kSide, 1}), weight_}, 0, {kSide, kSide});
    return apply(kScale, {whole}, 2);
  }

  static Tensor row_of(const Tensor& whole, int64_t row) {
    Tensor view = whole.view(row * kSide, {kSide});
    note_view(*whole.storage, view.part());
    return view;
  }

  Tensor weight_ = tensor(Floats(kSide, 1), {1, kSide});
};

TEST_F(DeferredProducts, ComputeOnlyTheViewUntilTheRestIsRead) {
  const Tensor whole = product();
  const Tensor last = row_of(whole, 255);
  ASSERT_TRUE(run_up_to_remainder(*whole.storage, last.part()));
  EXPECT_EQ(device.output_bytes, kSide * 4);
  EXPECT_EQ(read(apply(kScale, {last}, 1)), Floats(kSide, 510));
  EXPECT_TRUE(is_pending(*whole.storage));
  std::thread([&] { EXPECT_EQ(read(whole.view(3 * kSide, {kSide})), Floats(kSide, 6)); }).join();
  EXPECT_EQ(device.output_bytes, kProductBytes);
  EXPECT_EQ(read(last), Floats(kSide, 510));
}

TEST_F(DeferredProducts, TheRemainderUsesTheOperandsAsTheyWere) {
  const Tensor whole = product();
  row_of(whole, 255);
  flush();
  ASSERT_TRUE(is_pending(*whole.storage));
  assign(weight_, kFill, {}, 0);
  flush();
  EXPECT_EQ(read(whole.view(kSide, {kSide})), Floats(kSide, 2));
}

TEST_F(DeferredProducts, AreComputedWholeIfAnOperandIsOverwrittenInTheSameGraph) {
  const Tensor whole = product();
  row_of(whole, 255);
  assign(weight_, kFill, {}, 0);
  flush();
  EXPECT_FALSE(is_pending(*whole.storage));
  EXPECT_EQ(read(whole.view(kSide, {kSide})), Floats(kSide, 2));
}

TEST_F(DeferredProducts, AreComputedWholeWithTwoViewsOrInCheckMode) {
  const Tensor viewed_twice = product();
  row_of(viewed_twice, 0);
  row_of(viewed_twice, 1);
  flush();
  EXPECT_FALSE(is_pending(*viewed_twice.storage));
  mode() = Mode::Check;
  const Tensor checked = product();
  const Tensor row = row_of(checked, 1);
  EXPECT_FALSE(run_up_to_remainder(*checked.storage, row.part()));
  EXPECT_EQ(read(row), Floats(kSide, 2));
}

TEST_F(DeferredProducts, AreLostWithAFailedOperand) {
  weight_ = apply(kSqrt, {apply(kScale, {weight_}, -1)});
  const Tensor whole = product();
  row_of(whole, 255);
  EXPECT_THROW(flush(), FakeEmbedder::Attributed);
  EXPECT_THROW(read(whole), FakeEmbedder::Attributed);
  weight_ = {};
}

}  // namespace
}  // namespace quickmatch::lazy
