#include "lazy/fixture.h"
#include "lazy/storage_registry.h"

namespace quickmatch::lazy {
namespace {

using Tracing = LazyTest;

TEST_F(Tracing, RunsNothingUntilAValueIsReadAndThenOneGraph) {
  const Tensor x = tensor({1, 2, 3});
  const Tensor doubled = apply(kScale, {x}, 2);
  const Tensor sum = apply(kAdd, {doubled, x});
  EXPECT_EQ(read(x), (Floats{1, 2, 3}));
  EXPECT_TRUE(is_pending(*sum.storage));
  EXPECT_EQ(device.runs, 0);
  EXPECT_EQ(read(sum), (Floats{3, 6, 9}));
  EXPECT_EQ(read(doubled), (Floats{2, 4, 6}));
  EXPECT_EQ(device.runs, 1);
}

TEST_F(Tracing, AResultWhoseStorageIsGoneIsNoOutput) {
  const Tensor y = apply(kScale, {apply(kScale, {tensor({1, 2})}, 2)}, 3);
  EXPECT_EQ(read(y), (Floats{6, 12}));
  EXPECT_EQ(device.output_bytes, 8);
}

TEST_F(Tracing, AReadSeesOnlyTheWritesBeforeIt) {
  const Tensor x = tensor({1, 2, 3, 4});
  const Tensor before = apply(kScale, {x}, 1);
  assign(x.view(1, {2}), kFill, {}, 9);
  const Tensor after = apply(kScale, {x.view(2, {2})}, 1);
  EXPECT_EQ(read(before), (Floats{1, 2, 3, 4}));
  EXPECT_EQ(read(after), (Floats{9, 4}));
  EXPECT_EQ(read(x), (Floats{1, 9, 9, 4}));
}

TEST_F(Tracing, ReadsAndWritesThroughStrides) {
  const Tensor x = tensor({1, 2, 3, 4, 5, 6});
  Tensor transposed = x.view(0, {3, 2});
  transposed.footprint.window.strides = {1, 3};
  const Tensor copy = apply(kScale, {transposed}, 1);
  assign(transposed, kScale, {x.view(0, {3, 2})}, 10);
  EXPECT_EQ(read(copy), (Floats{1, 4, 2, 5, 3, 6}));
  EXPECT_EQ(read(x), (Floats{10, 30, 50, 20, 40, 60}));
}

TEST_F(Tracing, AFallbackRunsInsideTheGraphAndMayWritePartOfAStorage) {
  const Tensor x = tensor({1, 2, 3});
  assign(x.view(1, {2}), host_copy([] {}), {apply(kScale, {x.view(0, {2})}, 5)});
  EXPECT_EQ(read(apply(kAdd, {x, x})), (Floats{2, 10, 20}));
  EXPECT_EQ(device.runs, 1);
}

TEST_F(Tracing, TheDigestDependsOnTheCallsAndNotOnTheirScalars) {
  const Tensor x = tensor({1});
  const auto digest = [&](const Kernel& kernel, float scalar) {
    take_digest();
    apply(kernel, {x}, scalar);
    return take_digest();
  };
  EXPECT_EQ(digest(kScale, 1), digest(kScale, 2));
  EXPECT_NE(digest(kScale, 1), digest(kSqrt, 1));
}

using Storages = LazyTest;

TEST_F(Storages, ABlankOneReadsAsZeros) {
  const Tensor x = blank({3});
  EXPECT_TRUE(is_blank(*x.storage));
  EXPECT_EQ(read(apply(kAdd, {x, tensor({1, 2, 3})})), (Floats{1, 2, 3}));
  assign(x.view(2, {1}), kFill, {}, 7);
  EXPECT_FALSE(is_blank(*x.storage));
  EXPECT_EQ(read(x), (Floats{0, 0, 7}));
}

TEST_F(Storages, NewContentsDoNotReachCallsRecordedEarlier) {
  const Tensor x = tensor({1});
  const Tensor y = apply(kScale, {x}, 2);
  set_contents(*x.storage, contents(*tensor({5}).storage));
  EXPECT_EQ(read(apply(kAdd, {x, y})), Floats{7});
}

TEST_F(Storages, AreFoundByAnyAddressInTheirRange) {
  const Tensor first = blank({16});
  Tensor second = blank({16});
  const uintptr_t address = second.storage->token;
  EXPECT_EQ(storage_at(first.storage->token + 64), first.storage.get());
  EXPECT_EQ(storage_at(address), second.storage.get());
  second = {};
  EXPECT_EQ(storage_at(address), nullptr);
}

TEST_F(Storages, CountTheBytesThatTheyHold) {
  const Tensor x = tensor({1, 2});
  const Tensor y = apply(kScale, {x}, 2);
  assign(x, kFill, {}, 0);
  EXPECT_EQ(bytes_in_use(), 8);
  flush();
  EXPECT_EQ(bytes_in_use(), 16);
}

}  // namespace
}  // namespace quickmatch::lazy
