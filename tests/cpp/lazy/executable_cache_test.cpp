#include "lazy/executable_cache.h"
#include "lazy/fixture.h"

namespace quickmatch::lazy {
namespace {

using Executables = LazyTest;

TEST_F(Executables, AreReusedForOtherValuesAndScalarsButNotOtherShapes) {
  const Tensor x = tensor({1, 2});
  const Tensor y = tensor({3, 4});
  EXPECT_EQ(read(apply(kScale, {x}, 2)), (Floats{2, 4}));
  EXPECT_EQ(read(apply(kScale, {y}, 3)), (Floats{9, 12}));
  EXPECT_EQ(device.compilations, 1);
  EXPECT_EQ(read(apply(kScale, {y.view(0, {1})}, 3)), Floats{9});
  EXPECT_EQ(device.compilations, 2);
}

TEST_F(Executables, DependOnWhichResultsAreAlive) {
  const Tensor x = tensor({1});
  Tensor middle = apply(kScale, {x}, 2);
  const Tensor first = apply(kScale, {middle}, 3);
  middle = {};
  flush();
  middle = apply(kScale, {x}, 2);
  EXPECT_EQ(read(apply(kScale, {middle}, 3)), read(first));
  EXPECT_EQ(read(middle), Floats{2});
  EXPECT_EQ(device.compilations, 2);
}

TEST_F(Executables, TakeReadOffsetsAsParametersOnceTheyVary) {
  const Tensor x = tensor({1, 10, 100, 1000});
  const auto sum = [&](int64_t i, int64_t j) {
    return read(apply(kAdd, {x.view(i, {1}), x.view(j, {1})}));
  };
  EXPECT_EQ(sum(0, 1), Floats{11});
  EXPECT_EQ(sum(2, 3), Floats{1100});
  EXPECT_EQ(device.compilations, 1);
  EXPECT_EQ(sum(0, 2), Floats{101});
  EXPECT_EQ(sum(3, 0), Floats{1001});
  EXPECT_EQ(sum(0, 1), Floats{11});
  EXPECT_EQ(device.compilations, 2);
}

TEST_F(Executables, TakeWriteOffsetsAsParametersOnceTheyVary) {
  const Tensor x = tensor({0, 0, 0, 0, 0, 0, 0, 0});
  for (const int64_t offset : {0, 2, 6}) {
    assign(x.view(offset, {2}), kFill, {}, offset + 1);
    flush();
  }
  EXPECT_EQ(read(x), (Floats{1, 1, 3, 3, 0, 0, 7, 7}));
  EXPECT_EQ(device.compilations, 2);
  assign(x.view(3, {2}), kFill, {}, 9);  // no longer a whole pair
  EXPECT_EQ(read(x), (Floats{1, 1, 3, 9, 9, 0, 7, 7}));
  EXPECT_EQ(device.compilations, 3);
}

TEST_F(Executables, ThatAreSlowToCompileRunAsFallbacksUntilThatIsRepaid) {
  static const Kernel kTellsItsRoute = {"route", [](Values x, Value) { return x[0] + 1; },
                                        [](const Floats& x, float) { return x[0] + 2; }};
  device.break_even_runs = 3;
  const Tensor x = tensor({0});
  Floats routes;
  for (int run = 0; run < 5; ++run) routes.push_back(read(apply(kTellsItsRoute, {x}))[0]);
  EXPECT_EQ(routes, (Floats{2, 2, 2, 1, 1}));
  EXPECT_EQ(device.compilations, 2);
}

TEST_F(Executables, AreBoundedAndTheLeastRecentlyUsedGoes) {
  const Tensor hot = tensor({1});
  const auto write_at = [&](int64_t offset) {
    const Tensor x = blank({offset + 1});
    assign(x.view(offset, {1}), kFill, {}, 5);
    return read(x.view(offset, {1}));
  };
  for (int offset = 0; offset < 1100; ++offset) {
    ASSERT_EQ(write_at(offset), Floats{5});
    read(apply(kScale, {hot}, 2));
  }
  EXPECT_EQ(cached_executables(), 1024);
  write_at(1099);
  EXPECT_EQ(device.compilations, 1101);
  write_at(0);
  EXPECT_EQ(device.compilations, 1102);
}

using Donation = LazyTest;

TEST_F(Donation, TakesAnOverwrittenBufferAndADeadInput) {
  const Tensor x = tensor({1, 2});
  assign(x, kAdd, {x, tensor({10, 20})});
  EXPECT_EQ(read(x), (Floats{11, 22}));
  EXPECT_EQ(device.donations, 2);
}

TEST_F(Donation, SparesABufferThatSomethingElseHolds) {
  const Tensor x = tensor({1, 2});
  const Tensor y = tensor({10, 20});
  const BufferRef old = contents(*x.storage);
  assign(x, kAdd, {x, y});
  EXPECT_EQ(read(x), (Floats{11, 22}));
  EXPECT_EQ(floats_of(*old), (Floats{1, 2}));
  EXPECT_EQ(device.donations, 0);
}

TEST_F(Donation, SparesBorrowedMemory) {
  const Tensor x = tensor({1, 2});
  x.storage->borrowed = true;
  assign(x, kScale, {x}, 2);
  EXPECT_EQ(read(x), (Floats{2, 4}));
  EXPECT_EQ(device.donations, 0);
}

}  // namespace
}  // namespace quickmatch::lazy
