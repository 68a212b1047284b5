// A signature is what all calls with the same operator, tensor metadata, plain arguments and guards
// share. It is worked out once, and kept in a bounded memo.
#pragma once

#include "bridge/dispatch/arguments.h"

namespace quickmatch::bridge {

enum class Handling : uint8_t {
  Lower,       // record it, and compile it
  Fallback,    // record it, and call PyTorch's CPU kernel from the graph
  RunEagerly,  // flush and run it now, as when its results' shapes depend on data
  Resize,      // resize its out= tensors, and look it up again
};

// One of the schema's returns.
struct Return {
  enum class Kind : uint8_t { Argument, Tensor, List, Zero };
  Kind kind;
  int length = 0;  // of a list
};

// New shapes for some of a call's device tensors, by their indices.
using Resizes = std::vector<std::pair<int, Geometry>>;

struct Signature : lazy::CallSpec {
  Handling handling = Handling::RunEagerly;
  std::vector<Geometry> results;  // the new tensors, undefined ones too
  std::vector<Return> returns;
  Resizes resizes;
};

// A question about the call's scalars, with its answer: none if a value was not steady.
using Guard = std::pair<lowering::Question, std::optional<int64_t>>;

// The signature of this call, if it is known. If not, `guards` gets those that were passed on the
// way, which an analysis of the call will ask for in the same order.
std::shared_ptr<const Signature> find_signature(const Arguments& arguments,
                                                std::vector<Guard>& guards);

// Returns the signature that the memo keeps, which another thread may have added first.
std::shared_ptr<const Signature> memoize(const Arguments& arguments,
                                         const std::vector<Guard>& guards,
                                         std::shared_ptr<Signature> signature);

}  // namespace quickmatch::bridge
