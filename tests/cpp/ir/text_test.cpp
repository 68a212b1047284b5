#include "ir/text.h"

#include <gmock/gmock.h>

#include <set>

#include "harness/random_graph.h"
#include "ir/verifier.h"
#include "support/errors.h"

namespace quickmatch::testing {
namespace {

void expect_refused(std::string_view text, const std::string& complaint) {
  EXPECT_THAT([&] { parse(text); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr(complaint)))
      << text;
}

TEST(Text, PrintsWhatItParses) {
  const std::string text =
      R"(function 0 "a \"quoted\" # name" effects -> (f32[2,3] updates=0, i64[])
%0 = f32[2,3] parameter index=0 donated
%1 = f32[] constant value=0.1
%2 = u64[] constant value=18446744073709551615
%3 = f32[2,3] mul(%0, %1) origin=7
%4 = f32[] call(%3) function=0
%5 = f32[2,3] result(%4) index=0
%6 = f32[2] reduce(%5) combiner=max dims=[1]
%7 = f32[1,2,3] view(%5) offset=0 strides=[0,3,1]
%8 = i64[1,2] assign(%7)
return %6, %2, %8
)";
  EXPECT_EQ(print(parse(text)), text);
}

TEST(Text, RoundTripsRandomProgramsOverEveryPrimitive) {
  std::set<Op> seen = {Op::Assign};  // its ties fall either way, so no random program has it
  for (int seed = 0; seed < 400; ++seed) {
    const Graph graph = random_case(seed).graph;
    const Graph copy = parse(print(graph));
    ASSERT_EQ(copy.outputs, graph.outputs);
    ASSERT_EQ(copy.size(), graph.size());
    for (NodeId id = 0; id < graph.size(); ++id) {
      const Node& a = graph[id];
      const Node& b = copy[id];
      ASSERT_TRUE(a.op == b.op && a.type == b.type && a.operands == b.operands &&
                  a.ints == b.ints && a.origin == b.origin)
          << "%" << id << " of\n"
          << print(graph);
      seen.insert(a.op);
    }
  }
  // Only a plugin runs an FFT or shards an array, so no random program does.
  const std::string transform =
      "%0 = f32[3,8] parameter index=0\n%1 = f32[3,5,2] fft(%0) kind=2\n"
      "%2 = f32[3,5,2] shard(%1) sharding=[1,1,2,1,0]\nreturn %2\n";
  EXPECT_EQ(print(parse(transform)), transform);
  EXPECT_EQ(seen.size() + 2, kOpCount);
}

TEST(Text, DamagedTextIsRefusedOrGivesAWellFormedGraph) {
  int refused = 0;
  for (int seed = 0; seed < 60; ++seed) {
    const std::string text = print(random_case(seed).graph);
    Random random(seed);
    for (int round = 0; round < 100; ++round) {
      const int64_t start = random.between(0, std::ssize(text));
      const int64_t length = random.among({0, 1, 1, 1, 5, 1000});
      std::string damaged = text;
      damaged.replace(
          start, length,
          random.among({"", "0", "1", "7", "-", "-1", ",", "[", "]", "(", "%0", "\"", "\\", "\xff",
                        ",2", "9223372036854775807", "99999999999", "nan", " i8"}));
      Graph graph;
      try {
        graph = parse(damaged);
      } catch (const Error&) {
        ++refused;
      }
      ASSERT_NO_THROW(verify(parse(print(graph)))) << damaged;
    }
  }
  EXPECT_GT(refused, 3000);
}

TEST(Text, NamesTheLineAndTheFault) {
  expect_refused("%a = f32[2] parameter index=0\n%b = f32[2] frob(%a)",
                 "line 2: 'frob' is not an operation");
  expect_refused("%a = f32[2] neg(%b)", "'%b' is not defined");
  expect_refused("%a = i32[2] iota %a = i32[2] iota", "defined twice");
  expect_refused("%a = i32[2] iota", "expected 'return'");
}

TEST(Verifier, RefusesNodesThatDoNotFitTheirOperands) {
  const auto after_inputs = [](std::string_view node) {
    return join_text("%x = f32[2,3] parameter index=0 %h = f16[2] parameter index=1 ",
                     "%i = i64[2] iota %r = ", node, " return %r");
  };
  expect_refused(after_inputs("f16[2] add(%h, %h)"), "element type is not allowed");
  expect_refused(after_inputs("f32[3,2] neg(%x)"), "shapes do not fit");
  expect_refused(after_inputs("f32[2,3] lt(%x, %x)"), "wrong result type");
  expect_refused(after_inputs("f32[4] view(%x) offset=0 strides=[2]"), "reaches outside 6");
  expect_refused(after_inputs("i64[2] update(%i, %i) offset=0 strides=[0]"), "overlaps itself");
  expect_refused(after_inputs("f32[2,3] dot(%x, %x)"), "shapes do not fit");
  expect_refused(after_inputs("f32[2] gather(%x, %i)"), "do not fit the indices");
  expect_refused(after_inputs("f32[] reduce(%x) combiner=add dims=[1,0]"), "dimensions");
  expect_refused(after_inputs("f32[2] reduce(%x) combiner=replace dims=[1]"), "no such combiner");
  expect_refused(after_inputs("f32[5,3] concat(%x, %x) dim=0"), "do not fill");
  expect_refused(after_inputs("u8[] constant value=256"), "cannot hold");
  expect_refused(after_inputs("f32[4294967296,4294967296] parameter index=2"), "2^58");
  expect_refused(after_inputs("f32[2,3] result(%x) index=0"), "no list of results");
}

}  // namespace
}  // namespace quickmatch::testing
