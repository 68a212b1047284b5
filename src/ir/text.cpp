#include "ir/text.h"

#include <llvm/ADT/SmallVector.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <iomanip>
#include <sstream>
#include <unordered_map>

#include "ir/number.h"
#include "ir/verifier.h"
#include "support/errors.h"

namespace quickmatch {
namespace {

// How a node's ints are spelled. A Number has the node's own element type. The lists come last,
// and share what is left of the ints equally.
enum class Kind : uint8_t { Integer, Flag, Real, Number, Combiner, List };

struct Attribute {
  std::string_view name;
  Kind kind;
};

llvm::SmallVector<Attribute, 4> attributes_of(Op op) {
  using enum Kind;
  switch (op) {
    case Op::Parameter:
      return {{"index", Integer}, {"donated", Flag}};
    case Op::Scalar:
    case Op::Result:
      return {{"index", Integer}};
    case Op::Constant:
      return {{"value", Number}};
    case Op::View:
    case Op::Update:
      return {{"offset", Integer}, {"strides", List}};
    case Op::Concat:
      return {{"dim", Integer}};
    case Op::Scatter:
      return {{"combiner", Combiner}};
    case Op::Reduce:
      return {{"combiner", Combiner}, {"dims", List}};
    case Op::Scan:
      return {{"combiner", Combiner}, {"dim", Integer}};
    case Op::Sort:
      return {{"order", Integer}};
    case Op::Fft:
      return {{"kind", Integer}};
    case Op::Shard:
      return {{"sharding", List}};
    case Op::Conv:
    case Op::ConvInputGrad:
    case Op::ConvWeightGrad:
      return {{"groups", Integer}, {"stride", List}, {"padding", List}, {"dilation", List}};
    case Op::Attention:
    case Op::AttentionGrad:
      return {{"causal", Flag}, {"biased", Flag}, {"scale", Real}, {"dropout", Real}};
    case Op::Call:
      return {{"function", Integer}};
    default:
      return {};
  }
}

constexpr std::array<std::string_view, 5> kCombiners = {"add", "mul", "min", "max", "replace"};

template <typename T>
std::string shortest_text(T value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

template <typename T>
std::optional<T> read_number(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

std::string number_text(DType dtype, int64_t word) {
  if (dtype == DType::Bool) return word != 0 ? "true" : "false";
  if (dtype == DType::U64) return shortest_text(static_cast<uint64_t>(word));
  if (!is_float(dtype)) return shortest_text(word);
  const auto value = std::bit_cast<double>(word);
  const std::string brief = shortest_text(static_cast<float>(value));
  const bool is_enough = round_to(dtype, read_number<double>(brief).value_or(0)) == value;
  return is_enough ? brief : shortest_text(value);
}

void print_attributes(std::ostream& out, const Node& node) {
  const auto attributes = attributes_of(node.op);
  DimsRef ints = node.ints;
  size_t left = attributes.size();
  for (const auto& [name, kind] : attributes) {
    const DimsRef own = ints.take_front(kind == Kind::List ? ints.size() / left : 1);
    ints = ints.drop_front(own.size());
    --left;
    if (kind == Kind::Flag) {
      if (own[0] != 0) out << ' ' << name;
      continue;
    }
    out << ' ' << name << '=';
    if (kind == Kind::Integer) out << own[0];
    if (kind == Kind::Real) out << number_text(DType::F64, own[0]);
    if (kind == Kind::Number) out << number_text(node.type.dtype, own[0]);
    if (kind == Kind::Combiner) out << kCombiners[own[0]];
    if (kind == Kind::List) out << Listed{own};
  }
  if (node.origin >= 0) out << " origin=" << node.origin;
}

void print_names(std::ostream& out, Span<NodeId> ids) {
  for (size_t index = 0; index < ids.size(); ++index)
    out << (index > 0 ? ", %" : "%") << ids[index];
}

void print_function(std::ostream& out, int64_t index, const HostCall& function) {
  out << "function " << index << ' ' << std::quoted(function.name)
      << (function.has_effects ? " effects" : "") << " -> (";
  const char* separator = "";
  for (const HostCall::Result& result : function.results) {
    out << std::exchange(separator, ", ") << result.type;
    if (result.updated_operand >= 0) out << " updates=" << result.updated_operand;
  }
  out << ")\n";
}

// A token is a word, a quoted string or one character of punctuation. At the end it is empty.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { advance(); }

  std::string_view peek() const { return current_; }
  int64_t line() const { return taken_line_; }

  std::string_view take() {
    taken_line_ = line_;
    const std::string_view token = current_;
    advance();
    return token;
  }

  bool skip(std::string_view token) {
    if (current_ != token) return false;
    take();
    return true;
  }

  void expect(std::string_view wanted) {
    const std::string_view token = take();
    require(token == wanted, "expected '", wanted, "' but found '", token, "'");
  }

 private:
  static bool is_in_word(char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
           std::string_view("%_.+->").find(letter) != std::string_view::npos;
  }

  void advance() {
    while (!rest_.empty()) {
      if (rest_[0] == '#') {
        rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
      } else if (std::isspace(static_cast<unsigned char>(rest_[0])) != 0) {
        if (rest_[0] == '\n') ++line_;
        rest_.remove_prefix(1);
      } else {
        break;
      }
    }
    size_t length = 1;
    if (rest_.starts_with('"')) {
      while (length < rest_.size() && rest_[length] != '"') length += rest_[length] == '\\' ? 2 : 1;
      ++length;
    } else if (!rest_.empty() && is_in_word(rest_[0])) {
      while (length < rest_.size() && is_in_word(rest_[length])) ++length;
    }
    current_ = rest_.substr(0, length);
    rest_.remove_prefix(current_.size());
  }

  std::string_view rest_;
  std::string_view current_;
  int64_t line_ = 1;
  int64_t taken_line_ = 1;
};

class Parser {
 public:
  explicit Parser(std::string_view text) : tokens_(text) {}

  Graph run() && {
    try {
      while (tokens_.skip("function")) function();
      while (tokens_.peek().starts_with('%')) node();
      tokens_.expect("return");
      items_until("", [&] { graph_.outputs.push_back(reference()); });
      verify(graph_);
    } catch (const Error& error) {
      throw Error(join_text("line ", tokens_.line(), ": ", error.what()));
    }
    return std::move(graph_);
  }

 private:
  template <typename Item>
  void items_until(std::string_view end, Item item) {
    if (tokens_.skip(end)) return;
    do {
      item();
    } while (tokens_.skip(","));
    tokens_.expect(end);
  }

  // The index of the next token among `count` names.
  template <typename NameOf>
  int one_of(std::string_view what, int count, NameOf name) {
    const std::string_view token = tokens_.take();
    for (int index = 0; index < count; ++index) {
      if (name(index) == token) return index;
    }
    throw Error(join_text("'", token, "' is not ", what));
  }

  template <typename T>
  T read() {
    const std::string_view token = tokens_.take();
    if (const std::optional<T> value = read_number<T>(token)) return *value;
    throw Error(join_text("'", token, "' is not a number that fits here"));
  }

  int64_t number(DType dtype) {
    if (dtype == DType::Bool) {
      return one_of("true or false", 2, [](int word) { return number_text(DType::Bool, word); });
    }
    if (dtype == DType::U64) return static_cast<int64_t>(read<uint64_t>());
    if (!is_float(dtype)) return read<int64_t>();
    return std::bit_cast<int64_t>(round_to(dtype, read<double>()));
  }

  Dims list() {
    Dims values;
    tokens_.expect("[");
    items_until("]", [&] { values.push_back(read<int64_t>()); });
    return values;
  }

  Type type() {
    const auto name = [](int index) { return name_of(static_cast<DType>(index)); };
    Type result{static_cast<DType>(one_of("an element type", kDTypeCount, name)), list()};
    verify_shape(result.shape);
    return result;
  }

  NodeId reference() {
    const std::string_view name = tokens_.take();
    const auto found = ids_.find(name);
    require(found != ids_.end(), "'", name, "' is not defined");
    return found->second;
  }

  int32_t optional_index(std::string_view name) {
    if (!tokens_.skip(name)) return -1;
    tokens_.expect("=");
    const auto index = read<int32_t>();
    require(index >= 0, name, " is negative");
    return index;
  }

  void function() {
    require(read<int64_t>() == graph_.host_call_count(), "functions are numbered in order from 0");
    auto callee = std::make_shared<HostCall>();
    std::istringstream name{std::string(tokens_.take())};
    require(name.peek() == '"', "a function's name goes in quotes");
    name >> std::quoted(callee->name);
    callee->has_effects = tokens_.skip("effects");
    tokens_.expect("->");
    tokens_.expect("(");
    items_until(")", [&] { callee->results.push_back({type(), optional_index("updates")}); });
    callee->run = [label = callee->name](auto, auto, auto) {
      throw Error(join_text("the host call ", label, " was read from text, and has no body"));
    };
    graph_.add_host_call(std::move(callee));
  }

  void attributes(Node& node) {
    std::optional<size_t> list_size;
    for (const auto& [name, kind] : attributes_of(node.op)) {
      if (kind == Kind::Flag) {
        node.ints.push_back(tokens_.skip(name) ? 1 : 0);
        continue;
      }
      tokens_.expect(name);
      tokens_.expect("=");
      if (kind == Kind::List) {
        const Dims values = list();
        require(values.size() == list_size.value_or(values.size()), "the lists differ in length");
        list_size = values.size();
        node.ints.append(values);
      } else if (kind == Kind::Combiner) {
        const auto combiner = [](int index) { return kCombiners[index]; };
        node.ints.push_back(one_of("a combiner", kCombiners.size(), combiner));
      } else if (kind == Kind::Integer) {
        node.ints.push_back(read<int64_t>());
      } else {
        node.ints.push_back(number(kind == Kind::Real ? DType::F64 : node.type.dtype));
      }
    }
    node.origin = optional_index("origin");
  }

  void node() {
    const std::string_view name = tokens_.take();
    require(!ids_.contains(name), "'", name, "' is defined twice");
    tokens_.expect("=");
    Node node{.type = type()};
    const auto op_name = [](int index) { return info(static_cast<Op>(index)).name; };
    node.op = static_cast<Op>(one_of("an operation", kOpCount, op_name));
    if (tokens_.skip("(")) items_until(")", [&] { node.operands.push_back(reference()); });
    attributes(node);
    verify_node(graph_, node);
    ids_[name] = graph_.add(std::move(node));
  }

  Tokens tokens_;
  Graph graph_;
  std::unordered_map<std::string_view, NodeId> ids_;
};

}  // namespace

std::string print(const Graph& graph) {
  std::ostringstream out;
  for (int64_t index = 0; index < graph.host_call_count(); ++index) {
    print_function(out, index, *graph.host_call(index));
  }
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    out << '%' << id << " = " << node.type << ' ' << info(node.op).name;
    if (!node.operands.empty()) {
      out << '(';
      print_names(out, node.operands);
      out << ')';
    }
    print_attributes(out, node);
    out << '\n';
  }
  out << (graph.outputs.empty() ? "return" : "return ");
  print_names(out, graph.outputs);
  out << '\n';
  return std::move(out).str();
}

Graph parse(std::string_view text) { return Parser(text).run(); }

}  // namespace quickmatch
