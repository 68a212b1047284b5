#include "ir/verifier.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <cmath>

#include "ir/conv_spec.h"
#include "ir/number.h"
#include "support/errors.h"

namespace quickmatch {
namespace {

// Leaves room to count bytes, and to add a few such counts, in 64 bits.
constexpr int64_t kMaxElements = int64_t{1} << 58;

bool yields_value(Op op) { return !has_many_results(op) && op != Op::Check; }

// The rules for one node. Nothing here allocates, or builds a message, unless a rule is broken.
class Rules {
 public:
  Rules(const Graph& graph, const Node& node)
      : graph_(graph), node_(node), dtype_(node.type.dtype), shape_(node.type.shape) {}

  void apply() const {
    const OpInfo& properties = info(node_.op);
    expect(properties.operands < 0 || properties.operands == count(), "wrong number of operands");
    if (node_.op == Op::Result) return result();
    for (const NodeId id : node_.operands) {
      expect(yields_value(graph_[id].op), "an operand is not a value");
    }
    if (count() > 0) {
      expect(accepts(properties.accepts, operand(0).dtype), "this element type is not allowed");
    }
    if (is_pointwise(node_.op)) return pointwise();
    switch (node_.op) {
      case Op::Parameter:
        attributes(2);
        return expect(ints(0) >= 0 && is_flag(ints(1)), "bad index or donation");
      case Op::Scalar:
        attributes(1);
        expect(ints(0) >= 0, "the index is negative");
        return expect(shape_.empty() && (dtype_ == DType::I64 || dtype_ == DType::F64),
                      "a scalar is i64[] or f64[]");
      case Op::Constant:
        return constant();
      case Op::Iota:
        attributes(0);
        return expect(shape_.size() == 1 && (dtype_ == DType::I32 || dtype_ == DType::I64),
                      "an iota is a vector of i32 or i64");
      case Op::Bitcast:
        return bitcast();
      case Op::View:
        return window_of(node_.type);
      case Op::Update:
        return update();
      case Op::Concat:
        return concat();
      case Op::Gather:
        attributes(0);
        return indexed(1, node_.type);
      case Op::Scatter:
        return scatter();
      case Op::Reduce:
        return reduce();
      case Op::Scan:
        attributes(2);
        combiner();
        expect(is_dim(ints(1)), "no such dimension");
        return expect(node_.type == operand(0), "the result must have the operand's type");
      case Op::Sort:
        return sort();
      case Op::Fft:
        return fft();
      case Op::Shard:
        return expect(node_.type == operand(0) && node_.ints.size() > shape_.size(),
                      "it keeps its operand's type, and needs tiles and devices");
      case Op::Assign:
        attributes(0);
        expect(operand(0).rank() == 3 && operand(0).shape[1] <= operand(0).shape[2],
               "the costs must be a batch of matrices with no more rows than columns");
        return expect(is(node_.type, DType::I64, DimsRef(operand(0).shape).drop_back()),
                      "wrong result type");
      case Op::Dot:
        return dot();
      case Op::Conv:
        return conv(operand(0), operand(1), node_.type);
      case Op::ConvInputGrad:
        return conv(node_.type, operand(1), operand(0));
      case Op::ConvWeightGrad:
        return conv(operand(1), node_.type, operand(0));
      case Op::Attention:
        return attention(0);
      case Op::AttentionGrad:
        return attention(3);
      case Op::Call:
        return call();
      default:
        attributes(0);
        return expect(is(operand(0), DType::Bool, {}) && node_.type == operand(0),
                      "a check takes and has the type bool[]");
    }
  }

 private:
  int64_t count() const { return std::ssize(node_.operands); }
  const Type& operand(int64_t index) const { return graph_[node_.operands[index]].type; }
  int64_t ints(size_t index) const { return node_.ints[index]; }
  bool is_dim(int64_t dim) const { return dim >= 0 && dim < operand(0).rank(); }
  static bool is_flag(int64_t value) { return value == 0 || value == 1; }
  static bool is(const Type& type, DType dtype, DimsRef shape) {
    return type.dtype == dtype && shape == type.shape;
  }

  void expect(bool condition, const char* complaint) const {
    if (!condition) [[unlikely]] {
      fail(complaint);
    }
  }

  [[noreturn]] void fail(const char* complaint) const {
    std::string operands;
    for (int index = 0; index < count(); ++index) {
      operands += join_text(index > 0 ? ", " : "", operand(index));
    }
    throw Error(
        join_text(info(node_.op).name, "(", operands, ") -> ", node_.type, ": ", complaint));
  }

  void attributes(size_t wanted) const {
    expect(node_.ints.size() == wanted, "wrong number of attributes");
  }

  void fft() const {
    attributes(1);
    expect(ints(0) >= 0 && ints(0) <= static_cast<int64_t>(FftKind::ToReal), "no such transform");
    const auto kind = static_cast<FftKind>(ints(0));
    const DimsRef signal = kind == FftKind::FromReal ? DimsRef(operand(0).shape) : shape_;
    const DimsRef spectrum = kind == FftKind::FromReal ? shape_ : DimsRef(operand(0).shape);
    const bool is_real = kind >= FftKind::FromReal;
    expect(dtype_ == operand(0).dtype && signal.size() == (is_real ? 2 : 3) &&
               spectrum == Dims{signal[0], is_real ? signal[1] / 2 + 1 : signal[1], 2} &&
               (is_real || signal == spectrum),
           "the shapes do not fit");
  }

  void sort() const {
    attributes(1);
    expect(ints(0) >= 0 && ints(0) <= static_cast<int64_t>(SortOrder::TopUnsorted),
           "no such order");
    const Type& keys = operand(0);
    expect(keys.rank() == 2 && (keys.dtype == DType::U32 || keys.dtype == DType::U64),
           "the keys must be a matrix of u32 or u64");
    expect(dtype_ == DType::I64 && shape_.size() == 2 && shape_[0] == keys.shape[0] &&
               shape_[1] <= keys.shape[1],
           "wrong result type");
  }

  void constant() const {
    attributes(1);
    expect(shape_.empty(), "a constant has rank 0");
    const double real = node_.number();
    expect(is_float(dtype_) ? std::isnan(real) || round_to(dtype_, real) == real
                            : wrap_to(dtype_, ints(0)) == ints(0),
           "the type cannot hold the value");
  }

  void pointwise() const {
    attributes(0);
    const DType data = operand(count() - 1).dtype;
    for (int index = 0; index < count(); ++index) {
      const Type& type = operand(index);
      const bool is_condition = node_.op == Op::Select && index == 0;
      expect(type.dtype == (is_condition ? DType::Bool : data) || node_.op == Op::DotTerm,
             "the element types do not fit");
      expect(type.shape.empty() || shape_ == type.shape, "the shapes do not fit");
    }
    if (node_.op == Op::RandomBits) {
      expect(data == DType::I64 && dtype_ == DType::U32, "it takes i64 and gives u32");
    } else if (node_.op == Op::DotTerm) {
      factors();
    } else if (node_.op != Op::Convert) {
      expect(dtype_ == (is_comparison(node_.op) ? DType::Bool : data), "wrong result type");
    }
  }

  void bitcast() const {
    attributes(0);
    expect(node_.type.bytes() == operand(0).bytes(), "the numbers of bytes differ");
    expect(size_of(dtype_) != size_of(operand(0).dtype) || shape_ == operand(0).shape,
           "elements of one size must keep their shape");
  }

  // The attributes are a window over operand 0 with the shape of `part`.
  void window_of(const Type& part) const {
    attributes(part.shape.size() + 1);
    expect(part.dtype == operand(0).dtype, "the element types differ");
    verify_window(part.shape, DimsRef(node_.ints).drop_front(), ints(0), operand(0).elements());
  }

  void update() const {
    window_of(operand(1));
    expect(node_.type == operand(0), "the result must have the first operand's type");
    expect(node_.window(operand(1).shape).is_injective(), "the window overlaps itself");
  }

  void concat() const {
    attributes(1);
    expect(count() > 0 && is_dim(ints(0)), "no such dimension");
    const int64_t along = ints(0);
    expect(operand(0).rank() == node_.type.rank(), "the ranks differ");
    int64_t left = shape_[along];
    for (int index = 0; index < count(); ++index) {
      const Type& part = operand(index);
      expect(part.dtype == dtype_ && part.rank() == node_.type.rank(), "the types do not fit");
      for (int dim = 0; dim < part.rank(); ++dim) {
        expect(dim == along || part.shape[dim] == shape_[dim], "the shapes do not fit");
      }
      left -= part.shape[along];
      expect(left >= 0, "the parts overfill the result");
    }
    expect(left == 0, "the parts do not fill the result");
  }

  // The operands from `first` on are indices, which pick `picked` out of operand 0.
  void indexed(int first, const Type& picked) const {
    const int64_t indices = count() - first;
    expect(indices > 0 && indices <= operand(0).rank(), "wrong number of indices");
    const DimsRef points = operand(first).shape;
    for (int index = first; index < count(); ++index) {
      expect(is_integer(operand(index).dtype) && points == operand(index).shape,
             "the indices must be integers of one shape");
    }
    const DimsRef shape = picked.shape;
    expect(picked.dtype == operand(0).dtype && shape.take_front(points.size()) == points &&
               shape.drop_front(points.size()) == DimsRef(operand(0).shape).drop_front(indices),
           "the elements do not fit the indices");
  }

  void combiner() const {
    expect(!node_.ints.empty() && ints(0) >= 0 && ints(0) < int64_t(Combiner::Replace),
           "no such combiner");
    expect(accepts(info(op_of(node_.combiner())).accepts, dtype_),
           "the combiner does not apply to this element type");
  }

  void scatter() const {
    attributes(1);
    expect(count() > 2 && node_.type == operand(0), "it updates its first operand at indices");
    if (ints(0) != int64_t(Combiner::Replace)) combiner();
    indexed(2, operand(1));
  }

  void reduce() const {
    combiner();
    DimsRef dims = DimsRef(node_.ints).drop_front();
    Dims kept;
    for (int dim = 0; dim < operand(0).rank(); ++dim) {
      if (!dims.empty() && dims.front() == dim) {
        dims = dims.drop_front();
      } else {
        kept.push_back(operand(0).shape[dim]);
      }
    }
    expect(dims.empty(), "the dimensions must be the operand's, each at most once");
    expect(is(node_.type, operand(0).dtype, kept), "wrong result type");
  }

  void factors() const {
    const DType a = operand(0).dtype;
    const DType b = operand(1).dtype;
    expect(a == b || (is_byte(a) && is_byte(b)), "the element types differ");
    expect(dtype_ == accumulator_of(a), "the result must have the accumulator type");
  }

  void dot() const {
    attributes(0);
    const size_t rank = shape_.size();
    const DimsRef a = operand(0).shape;
    const DimsRef b = operand(1).shape;
    factors();
    expect(rank >= 2 && a.size() == rank && b.size() == rank &&
               a.drop_back() == shape_.drop_back() && b.drop_back(2) == shape_.drop_back(2) &&
               b.back() == shape_.back() && a.back() == b[rank - 2],
           "the shapes do not fit");
  }

  void conv(const Type& input, const Type& weight, const Type& output) const {
    factors();
    expect(ConvSpec::decode(node_.ints).output_shape(input.shape, weight.shape) == output.shape,
           "the shapes do not fit");
  }

  // The query is operand `first`.
  void attention(int first) const {
    attributes(4);
    const double dropout = std::bit_cast<double>(ints(3));
    expect(is_flag(ints(0)) && is_flag(ints(1)), "bad flags");
    expect(dropout >= 0 && dropout <= 1, "the dropout must be in [0, 1]");
    expect(count() == first + 3 + ints(1) + (dropout > 0 ? 1 : 0),
           "wrong number of operands; there is a seed exactly when there is dropout");
    for (int index = first; index < first + 3; ++index) {
      expect(operand(index).rank() == 4, "the query, the key and the value must have rank 4");
    }
    const DType dtype = operand(first).dtype;
    const DType wide = accumulator_of(dtype);
    const DimsRef query = operand(first).shape;
    const DimsRef key = operand(first + 1).shape;
    const int64_t value_depth = operand(first + 2).shape[3];
    expect(is(operand(first + 1), dtype, {query[0], key[1], key[2], query[3]}) &&
               is(operand(first + 2), dtype, {query[0], key[1], key[2], value_depth}) &&
               (key[1] == 0 ? query[1] == 0 : query[1] % key[1] == 0),
           "the query, the key and the value do not fit");
    expect(ints(1) == 0 || is(operand(first + 3), wide, {query[0], query[1], query[2], key[2]}),
           "the bias does not fit");
    expect(dropout == 0 || is(operand(count() - 1), DType::I64, {}), "the seed must be i64[]");
    if (first == 0) return;
    expect(is(operand(0), dtype, {query[0], query[1], query[2], value_depth}) &&
               operand(1) == operand(0) && is(operand(2), wide, query.drop_back()),
           "the gradient or the forward results do not fit");
  }

  void call() const {
    attributes(1);
    expect(ints(0) >= 0 && ints(0) < graph_.host_call_count(), "no such host call");
    Dims updated;
    for (const HostCall::Result& result : graph_.host_call(ints(0))->results) {
      const int index = result.updated_operand;
      if (index < 0) continue;
      expect(index < count() && operand(index).bytes() == result.type.bytes() &&
                 !llvm::is_contained(updated, index),
             "a result does not fit the operand that it updates");
      updated.push_back(index);
    }
  }

  void result() const {
    attributes(1);
    const Node& source = graph_[node_.operands[0]];
    expect(has_many_results(source.op), "the operand has no list of results");
    const auto input = [&](int64_t index) -> const Type& {
      return graph_[source.operands[index]].type;
    };
    const auto index = static_cast<size_t>(ints(0));
    bool fits = false;
    if (source.op == Op::Call) {
      const auto& results = graph_.host_call(source.ints[0])->results;
      fits = index < results.size() && results[index].type == node_.type;
    } else if (source.op == Op::AttentionGrad) {
      fits = index < 3 && is(node_.type, accumulator_of(input(0).dtype), input(3 + ints(0)).shape);
    } else {
      Dims shape(DimsRef(input(0).shape).drop_back());
      if (index == 0) shape.push_back(input(2).shape[3]);
      fits = index < 2 && is(node_.type, accumulator_of(input(0).dtype), shape);
    }
    expect(fits, "the operand has no such result");
  }

  const Graph& graph_;
  const Node& node_;
  DType dtype_;
  DimsRef shape_;
};

void verify_before(const Graph& graph, const Node& node, NodeId end) {
  for (const NodeId operand : node.operands) {
    require(operand >= 0 && operand < end, "an operand does not come before its user");
  }
  verify_shape(node.type.shape);
  Rules(graph, node).apply();
}

}  // namespace

void verify_shape(DimsRef shape) {
  int64_t reach = 1;  // without the zeros, so that an empty shape's strides fit too
  for (const int64_t size : shape) {
    require(size >= 0, "the shape ", Listed{shape}, " has a negative dimension");
    const bool overflows = __builtin_mul_overflow(reach, std::max<int64_t>(size, 1), &reach);
    require(!overflows && reach <= kMaxElements, "the shape ", Listed{shape},
            " has more than 2^58 elements");
  }
}

void verify_window(DimsRef shape, DimsRef strides, int64_t offset, int64_t elements) {
  verify_shape(shape);
  require(strides.size() == shape.size(), "a window needs one stride for each dimension");
  if (product(shape) == 0) return;
  __int128 lowest = offset;
  __int128 highest = offset;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    (strides[axis] < 0 ? lowest : highest) += __int128{strides[axis]} * (shape[axis] - 1);
  }
  require(lowest >= 0 && highest < elements, "the window ", Listed{shape}, " with strides ",
          Listed{strides}, " at ", offset, " reaches outside ", elements, " elements");
}

void verify_node(const Graph& graph, const Node& node) { verify_before(graph, node, graph.size()); }

void verify(const Graph& graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    try {
      verify_before(graph, graph[id], id);
    } catch (const Error& error) {
      throw Error(join_text("node %", id, ": ", error.what()));
    }
  }
  for (const NodeId output : graph.outputs) {
    require(output >= 0 && output < graph.size() && yields_value(graph[output].op), "the output %",
            output, " is not a value");
  }
}

}  // namespace quickmatch
