#include "lazy/fake_embedder.h"

#include <gtest/gtest.h>

#include <cstring>
#include <thread>

#include "harness/interpreter.h"

namespace quickmatch::lazy {
namespace {

using testing::Array;

std::mutex interpreter_mutex;
thread_local bool holds_interpreter = false;

FakeEmbedder::State& current() { return *FakeEmbedder::instance().state; }

struct FakeBuffer final : Buffer {
  explicit FakeBuffer(std::vector<std::byte> bytes) : bytes(std::move(bytes)) {}

  int64_t size() const override { return std::ssize(bytes); }
  HostMemory host_memory() const override { return nullptr; }
  void download(int64_t offset, int64_t count, void* destination) const override {
    invariant(!was_donated, "a donated buffer was read");
    invariant(offset >= 0 && offset + count <= size(), "a read is out of bounds");
    std::memcpy(destination, bytes.data() + offset, count);
  }

  std::vector<std::byte> bytes;
  bool was_donated = false;
};

class Interpreted final : public Executable {
 public:
  explicit Interpreted(Graph graph) : graph_(std::move(graph)) {}

  std::vector<BufferRef> run(std::span<const Argument> arguments, std::span<const int64_t> scalars,
                             const RunOptions& options) const override {
    ++current().runs;
    if (current().has_signal) std::this_thread::sleep_for(std::chrono::milliseconds(60));
    if (options.poll) options.poll();

    testing::Inputs inputs{std::vector<Array>(arguments.size()), {scalars.begin(), scalars.end()}};
    std::vector<FakeBuffer*> donated;
    std::vector<int32_t> origins;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      if (node.type.bytes() > current().max_value_bytes) throw OutOfMemory("out of memory");
      origins.push_back(node.origin);
      if (node.op != Op::Parameter) continue;
      const auto& [buffer, offset, successor] = arguments[node.ints[0]];
      std::vector<std::byte> bytes(node.type.bytes());
      buffer->download(offset, node.type.bytes(), bytes.data());
      inputs.arguments[node.ints[0]] = Array::from_bytes(node.type, bytes.data());
      if (node.ints[1] != 0) donated.push_back(static_cast<FakeBuffer*>(buffer.get()));
    }

    if (options.observer != nullptr) options.observer->begin(origins, {});
    std::vector<BufferRef> outputs = evaluate(inputs);
    if (options.observer != nullptr) options.observer->end();
    for (FakeBuffer* const buffer : donated) buffer->was_donated = true;
    current().donations += static_cast<int>(donated.size());
    int64_t bytes = 0;
    for (const BufferRef& output : outputs) bytes += output->size();
    current().output_bytes = bytes;
    return outputs;
  }

  int64_t footprint() const override { return graph_.size(); }

 private:
  // Node by node, so that a failed check stops the host calls after it.
  std::vector<BufferRef> evaluate(const testing::Inputs& inputs) const {
    Graph done = graph_.without_nodes();
    testing::Interpreter values(done, inputs);
    for (NodeId id = 0; id < graph_.size(); ++id) {
      done.add(graph_[id]);
      values.catch_up();
      if (done[id].op == Op::Check && values[id].words[0] == 0) throw CheckFailed(done[id].origin);
    }
    std::vector<BufferRef> outputs;
    for (const NodeId id : graph_.outputs) {
      outputs.push_back(std::make_shared<FakeBuffer>(values[id].bytes()));
    }
    return outputs;
  }

  Graph graph_;
};

class LoggedRange final : public ProfilerRange {
 public:
  explicit LoggedRange(std::string name) : name_(std::move(name)) {
    current().profile.push_back("+" + name_);
  }
  ~LoggedRange() override { current().profile.push_back("-" + name_); }

 private:
  std::string name_;
};

}  // namespace

FakeEmbedder& FakeEmbedder::instance() {
  static FakeEmbedder fake;
  return fake;
}

FakeEmbedder::InterpreterLock::InterpreterLock() { instance().restore_interpreter(nullptr); }
FakeEmbedder::InterpreterLock::~InterpreterLock() { instance().release_interpreter(); }
bool FakeEmbedder::InterpreterLock::is_held() { return holds_interpreter; }

void* FakeEmbedder::release_interpreter() {
  if (!std::exchange(holds_interpreter, false)) return nullptr;
  interpreter_mutex.unlock();
  return this;
}

void FakeEmbedder::restore_interpreter(void* /*released*/) {
  interpreter_mutex.lock();
  holds_interpreter = true;
}

void FakeEmbedder::check_signals() {
  if (state->has_signal.exchange(false)) {
    throw Interrupted(std::make_exception_ptr(KeyboardInterrupt()));
  }
}

std::unique_ptr<ProfilerRange> FakeEmbedder::open_range(const std::function<std::string()>& name,
                                                        bool /*is_users*/) {
  return state->is_profiling ? std::make_unique<LoggedRange>(name()) : nullptr;
}

std::exception_ptr FakeEmbedder::with_context(const std::exception_ptr& error,
                                              const std::string& context) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& cause) {
    return std::make_exception_ptr(Attributed(join_text(cause.what(), ": ", context)));
  }
}

void FakeEmbedder::warn(const std::string& message) { ADD_FAILURE() << message; }

BufferRef FakeEmbedder::upload(const void* data, const Type& type) {
  const auto* const bytes = static_cast<const std::byte*>(data);
  return std::make_shared<FakeBuffer>(std::vector(bytes, bytes + type.bytes()));
}

std::shared_ptr<const Executable> FakeEmbedder::compile(Graph graph) {
  if (graph.may_be_declined && state->break_even_runs > 0)
    throw SlowToCompile(state->break_even_runs);
  ++state->compilations;
  return std::make_shared<Interpreted>(std::move(graph));
}

}  // namespace quickmatch::lazy
