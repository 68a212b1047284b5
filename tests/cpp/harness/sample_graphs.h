// Small graphs of the patterns that models are built from, at realistic sizes.
#pragma once

#include <string>
#include <vector>

#include "ir/graph.h"

namespace quickmatch::testing {

struct NamedGraph {
  std::string name;
  Graph graph;
};

std::vector<NamedGraph> sample_graphs();

}  // namespace quickmatch::testing
