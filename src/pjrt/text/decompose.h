// Rewrites the primitives that XLA lacks, or defines differently, in terms of other primitives.
#pragma once

#include "ir/graph.h"

namespace quickmatch::pjrt {

// Cuda is StableHLO with calls to cuDNN.
enum class Dialect : uint8_t { Hlo, StableHlo, Cuda };

// A graph that is a Sample of a program with dynamic shapes is not optimized for its sizes.
enum class Shapes : uint8_t { Fixed, Sample };

// Takes an unoptimized graph, and also runs the common passes. Afterwards each
// pointwise primitive has a name in `dialect`, attention that is not for cuDNN is expanded into
// matmuls and a softmax, and the indices of a gather or a scatter are in range and of one type.
Graph decompose(Graph graph, Dialect dialect, Shapes shapes = Shapes::Fixed);

}  // namespace quickmatch::pjrt
