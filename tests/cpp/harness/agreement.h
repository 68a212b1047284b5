// How closely a correct compiler must agree with the interpreter. Sums may be taken in any order,
// and exp and its kin are approximate, so that depends on a node's operands as well as on the node.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "harness/interpreter.h"

namespace quickmatch::testing {

// From the strictest to the loosest.
enum class Agreement : uint8_t {
  Exact,        // the same bits, though any NaN is as good as another
  Equal,        // a zero may have either sign
  Close,        // each element has a small relative error
  Rough,        // errors are small beside the largest element
  Unspecified,  // nothing can be asked
};

// `earlier` has the agreement of each node before this one.
Agreement agreement_of(Value node, const Interpreter& values, std::span<const Agreement> earlier);

// A description of the first element that is out of line, if there is one.
std::optional<std::string> disagreement(const Array& expected, const Array& actual,
                                        Agreement agreement);

}  // namespace quickmatch::testing
