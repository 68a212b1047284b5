// The meaning of each primitive, written to be obviously right and with no care for speed.
#pragma once

#include <cstddef>
#include <vector>

#include "ir/builder.h"

namespace quickmatch::testing {

// Each element is held as a Constant holds its value: an integer, or the bits of a double.
struct Array {
  Type type;
  std::vector<int64_t> words;

  static Array zeros(const Type& type);
  static Array of(const Type& type, const std::vector<double>& numbers);
  static Array from_bytes(const Type& type, const void* data);
  std::vector<std::byte> bytes() const;

  int64_t size() const { return std::ssize(words); }
  double number(int64_t index) const;
  std::vector<double> numbers() const;
};

struct Inputs {
  std::vector<Array> arguments;
  std::vector<int64_t> scalars;
};

// Keeps the value of every node, and can follow a graph as it grows.
class Interpreter {
 public:
  Interpreter(Graph& graph, const Inputs& inputs) : graph_(graph), inputs_(inputs) {}

  // Evaluates the nodes that have no value yet. A Check does nothing here.
  void catch_up();
  void forget_from(NodeId id) { results_.resize(std::min<size_t>(id, results_.size())); }
  const Array& operator[](NodeId id) const { return results_[id].front(); }

 private:
  std::vector<Array> evaluate(NodeId id);

  Graph& graph_;
  const Inputs& inputs_;
  std::vector<std::vector<Array>> results_;
};

// The graph's outputs. Throws CheckFailed for the first Check that fails.
std::vector<Array> interpret(Graph graph, const Inputs& inputs = {});

// One element of a pointwise operation. `from` is the type of the last operand.
int64_t evaluate_pointwise(Op op, DType from, DType to, DimsRef words);

// Dot, the convolutions and attention, which have a file of their own.
std::vector<Array> evaluate_contraction(Value node, const Interpreter& values);

// Calls visit(point) for each point of `shape`, in row-major order.
template <typename Visit>
void for_each_point(DimsRef shape, Visit visit) {
  Dims point(shape.size(), 0);
  for (int64_t left = product(shape); left > 0; --left) {
    visit(DimsRef(point));
    for (size_t dim = shape.size(); dim-- > 0 && ++point[dim] == shape[dim];) point[dim] = 0;
  }
}

int64_t position_of(DimsRef point, DimsRef shape);
std::vector<int64_t> positions_of(const Window& window);

}  // namespace quickmatch::testing
