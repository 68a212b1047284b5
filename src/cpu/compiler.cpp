#include "cpu/compiler.h"

#include <algorithm>
#include <random>

#include "cpu/compile_time.h"
#include "cpu/pipeline.h"
#include "cpu/runtime/executable.h"
#include "ir/builder.h"

namespace quickmatch::cpu {
namespace {

// Beyond this, holding float weights twice costs a user more than packing them in each run does.
constexpr int64_t kMaxPrepackedModelBytes = int64_t{1} << 30;

// A plan runs on any number of threads, with the same result. This is the number that it suits.
constexpr int kReproducibleThreads = 8;

// Whether a few rows meet a matrix of halves as large as a vocabulary's. Such a model goes on to
// read its plain weights for each token, so packed copies would double its memory for the prompt
// alone.
bool predicts_a_token(const Graph& graph) {
  constexpr int64_t kMaxRows = 8;
  constexpr int64_t kMinBytes = int64_t{32} << 20;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op != Op::Dot || node.type.rank() != 2 || node.type.shape[0] > kMaxRows) continue;
    const Type& matrix = graph[node.operands[1]].type;
    if (is_half(matrix.dtype) && matrix.bytes() >= kMinBytes) return true;
  }
  return false;
}

// Values whose sums are exact in any order: any bytes, or signed powers of two.
BufferRef random_operand(const Type& type, const Bounds& bounds, std::minstd_rand& random,
                         PoolRef pool) {
  const HostMemory memory = allocate(type.bytes());
  for (int64_t index = 0; index < type.elements(); ++index) {
    if (is_byte(type.dtype)) {
      static_cast<int8_t*>(memory.get())[index] =
          static_cast<int8_t>(bounds.min + random() % (bounds.max - bounds.min + 1));
    } else {
      const int exponent_bit = type.dtype == DType::BF16 ? 7 : 10;
      static_cast<uint16_t*>(memory.get())[index] =
          0x4000 | (random() % 2) << 15 | (random() % 4) << exponent_bit;
    }
  }
  return std::make_shared<HostBuffer>(memory, type.bytes(), std::move(pool));
}

}  // namespace

Compiler::Compiler(PoolRef pool, Target target, Warn warn)
    : pool_(std::move(pool)), warn_(std::move(warn)), jit_(target), target_(std::move(target)) {}

std::shared_ptr<const Executable> Compiler::compile(Graph graph, const ArgumentBounds& bounds,
                                                    FirstWithRoom room) {
  const Target target = current_target();
  const bool may_decline = graph.may_be_declined && !graph.numerics.is_reproducible;
  const NodeId nodes = graph.size();
  const std::optional<Graph> kept =
      may_meet_unchecked_dots(graph) ? std::optional(graph) : std::nullopt;
  const Program program = plan_for(std::move(graph), bounds, target, room);
  if (may_decline) decline_if_slow_to_compile(program, nodes);
  if (kept && !check_dots(program)) return compile(*kept, bounds, room);
  return make_executable(program, jit_, target, pool_);
}

Program Compiler::plan_for(Graph graph, const ArgumentBounds& bounds, Target target,
                           FirstWithRoom room) const {
  const int threads = graph.numerics.is_reproducible ? kReproducibleThreads : pool_->size();
  const int64_t prepack_bytes =
      predicts_a_token(graph) ? 0 : std::min(prepack_budget(), kMaxPrepackedModelBytes);
  const Machine machine{std::move(target), std::max(1, threads), prepack_bytes};
  return plan(std::move(graph), machine, bounds, room);
}

Target Compiler::current_target() {
  const std::scoped_lock lock(mutex_);
  return target_;
}

// If so, the graph is kept for planning again.
bool Compiler::may_meet_unchecked_dots(const Graph& graph) {
  bool has_bytes = false;
  bool has_halves = false;
  for (NodeId id = 0; id < graph.size(); ++id) {
    has_bytes |= is_byte(graph[id].type.dtype);
    has_halves |= is_half(graph[id].type.dtype);
  }
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(target_.dots, [&](const Dot& dot) {
    return (is_half(dot->a) ? has_halves : has_bytes) && !checked_.contains(dot.instruction);
  });
}

// Returns whether all the instructions that the program uses may stay.
bool Compiler::check_dots(const Program& program) {
  for (const Step& step : program.steps) {
    const auto* kernel = std::get_if<Kernel>(&step);
    if (kernel == nullptr) continue;
    for (const Nest& nest : kernel->stages) {
      const Dot& dot = nest.schedule.dot;
      if (!dot || dot.is_emulated) continue;
      std::unique_lock lock(mutex_);
      if (checked_.contains(dot.instruction)) continue;
      lock.unlock();
      const bool agrees = run_sample(dot) == run_sample({dot.instruction, dot.rate, true});
      lock.lock();
      if (agrees) {
        checked_.insert(dot.instruction);
        continue;
      }
      std::erase_if(target_.dots,
                    [&](const Dot& each) { return each.instruction == dot.instruction; });
      lock.unlock();
      warn_(join_text("Quickmatch will not use the dot instruction ", dot->name,
                      ", which gave a wrong result on this processor"));
      return false;
    }
  }
  return true;
}

// The bytes of a small matmul's result, which has whole register tiles and partial ones.
std::string Compiler::run_sample(const Dot& dot) {
  const DType dtype = is_half(dot->a) ? dot->a : DType::I8;
  const Type rows{dtype, {37, 128}};
  const Type columns{dtype, {70, 128}};
  const Bounds whole = Bounds::of(DType::I8);
  const Bounds weights = dot->needs_nibbles() ? Bounds{-8, 7} : whole;
  Graph graph;
  const Value a = parameter(graph, 0, rows);
  graph.outputs = {quickmatch::dot(a, transpose(parameter(graph, 1, columns), 0, 1)).id()};
  Target target = current_target();
  target.dots = {dot};
  const Program program = plan_for(
      std::move(graph), is_half(dtype) ? ArgumentBounds() : ArgumentBounds{{1, weights}}, target);

  std::minstd_rand random;
  const Argument arguments[] = {{random_operand(rows, whole, random, pool_)},
                                {random_operand(columns, weights, random, pool_)}};
  const BufferRef result = make_executable(program, jit_, target, pool_)->run(arguments, {}, {})[0];
  return {static_cast<const char*>(result->host_memory().get()),
          static_cast<size_t>(result->size())};
}

}  // namespace quickmatch::cpu
