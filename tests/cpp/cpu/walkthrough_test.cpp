// The dumps in docs/walkthrough.md are what the compiler makes of the graph that it shows.
// UPDATE_SNAPSHOTS=1 rewrites them.
#include <gtest/gtest.h>

#include <regex>
#include <set>

#include "cpu/decompose/decompose.h"
#include "cpu/fusion/form_nests.h"
#include "cpu/pipeline.h"
#include "harness/inner_loop.h"
#include "harness/snapshot.h"
#include "ir/text.h"
#include "passes/pipeline.h"
#include "support/errors.h"

namespace quickmatch::cpu {
namespace {

// The code block that follows the comment <!-- name -->.
class Page {
 public:
  std::string get(const std::string& name) const {
    const auto [begin, size] = find(name);
    return text.substr(begin, size);
  }
  void set(const std::string& name, const std::string& dump) {
    const auto [begin, size] = find(name);
    text.replace(begin, size, dump);
  }

  static constexpr const char* kPath = "docs/walkthrough.md";
  std::string text = testing::read_source_file(kPath);

 private:
  std::pair<size_t, size_t> find(const std::string& name) const {
    const std::string opening = "<!-- " + name + " -->\n```\n";
    require(text.find(opening) != std::string::npos, kPath, " has no dump called ", name);
    const size_t begin = text.find(opening) + opening.size();
    return {begin, text.find("```", begin) - begin};
  }
};

// Each release of LLVM has its own choice of registers, of order and of scalar instructions.
std::multiset<std::string> vector_instructions(const std::string& loop) {
  const std::regex mnemonic("v[a-z0-9]+");
  return {std::sregex_token_iterator(loop.begin(), loop.end(), mnemonic), {}};
}

TEST(Walkthrough, ShowsRealDumps) {
  Page page;
  const Graph graph = parse(page.get("graph"));
  const Machine machine{Target::named("avx2"), 2, int64_t{1} << 30};

  const Graph decomposed = decompose(optimize(graph), machine);
  page.set("decomposed", print(decomposed));
  std::string nests;
  for (const Step& step : form_nests(decomposed).steps) nests += join_text(step);
  page.set("nests", nests);
  const Program program = plan(graph, machine);
  page.set("plan", join_text(program));

  const Nest& matmul = std::get<Kernel>(program.steps.at(1)).stages.at(0);
  const std::string loop = testing::inner_loop(matmul, machine.target, "vfmadd");
  ASSERT_FALSE(loop.empty());
  if (vector_instructions(loop) != vector_instructions(page.get("loop"))) page.set("loop", loop);
  testing::expect_snapshot(Page::kPath, page.text);
}

}  // namespace
}  // namespace quickmatch::cpu
