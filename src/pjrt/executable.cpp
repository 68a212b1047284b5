#include "pjrt/executable.h"

#include <algorithm>

#include "backend/metrics.h"
#include "pjrt/partition.h"
#include "pjrt/runtime/buffer.h"

namespace quickmatch::pjrt {
namespace {

// A padded graph is steady once it has made this many of the backend's last so many runs.
constexpr int64_t kSteadyRuns = 16;
constexpr int64_t kRecentRuns = 256;

// The values of one run, by slot.
class Values {
 public:
  Values(std::span<const Argument> arguments, const Partition& partition)
      : slots_(partition.slot_count) {
    require(std::ssize(arguments) >= partition.argument_count, "argument ", arguments.size(),
            " is missing");
    std::copy_n(arguments.begin(), partition.argument_count, slots_.begin());
  }

  void set(int slot, BufferRef buffer) { slots_[slot] = {std::move(buffer), 0}; }
  ArrayRef on_device(const Slice& slice, const Dims& bounds) const {
    return buffer(slice).on_device(start(slice), {slice.type, bounds});
  }
  // The output that replaces this slice, if it is all of an argument that the run updates.
  int32_t successor(const Slice& slice) const {
    return slice.type.bytes() == buffer(slice).size() ? slots_[slice.slot].successor : -1;
  }
  HostMemory on_host(const Slice& slice) const {
    return buffer(slice).on_host(start(slice), slice.type.bytes());
  }
  BufferRef own_buffer(const Slice& slice) const {
    return buffer(slice).part(start(slice), slice.type);
  }
  void download(const Slice& slice, void* destination) const {
    buffer(slice).copy_to_host(start(slice), slice.type.bytes(), destination);
  }
  bool has(const Slice& slice) const { return slots_[slice.slot].buffer != nullptr; }

 private:
  DeviceBuffer& buffer(const Slice& slice) const {
    require(has(slice), "argument ", slice.slot, " is missing");
    return static_cast<DeviceBuffer&>(*slots_[slice.slot].buffer);
  }
  int64_t start(const Slice& slice) const { return slots_[slice.slot].offset + slice.offset; }

  std::vector<Argument> slots_;
};

// A task's code, for the plugin or for the host.
struct CompiledTask {
  ModuleRef module;
  std::vector<Dims> input_bounds;
  std::vector<PaddedType> results;
  std::vector<int64_t> lengths;  // the last argument of a padded module
  std::shared_ptr<const Executable> on_host;
};

class TaskList final : public Executable {
 public:
  TaskList(Graph graph, Dialect dialect, std::shared_ptr<Context> context, bool may_pad)
      : partition_(partition_graph(std::move(graph), dialect, context->host != nullptr)),
        context_(std::move(context)),
        device_(context_->device) {
    for (Task& task : partition_.tasks) {
      CompiledTask& compiled = compiled_.emplace_back();
      if (auto* const on_device = std::get_if<DeviceTask>(&task.work)) {
        compiled = compile(std::exchange(on_device->function, {}), may_pad);
      } else if (auto* const small = std::get_if<BookkeepingTask>(&task.work)) {
        compiled.on_host = context_->host->compile(std::exchange(small->graph, {}));
        footprint_ += compiled.on_host->footprint();
      }
    }
  }

  bool calls_host() const {
    return std::ranges::any_of(partition_.tasks, [](const Task& task) {
      return std::holds_alternative<HostTask>(task.work);
    });
  }
  bool is_padded() const {
    return std::ranges::any_of(compiled_,
                               [](const CompiledTask& task) { return !task.lengths.empty(); });
  }

  std::vector<BufferRef> run(std::span<const Argument> arguments, std::span<const int64_t> scalars,
                             const RunOptions& options) const override {
    ++context_->runs;
    Values values(arguments, partition_);
    std::vector<BufferRef> outputs(partition_.outputs.size());
    const auto collect_outputs = [&] {
      for (size_t index = 0; index < outputs.size(); ++index) {
        const Slice& slice = partition_.outputs[index];
        if (!outputs[index] && values.has(slice)) outputs[index] = values.own_buffer(slice);
      }
    };
    bool may_stop = static_cast<bool>(options.poll);
    for (size_t index = 0; index < partition_.tasks.size(); ++index) {
      if (may_stop) options.poll();
      const Task& task = partition_.tasks[index];
      if (const auto* on_device = std::get_if<DeviceTask>(&task.work)) {
        // Anything that reads a donated argument, or can fail, must run before the donation.
        if (!on_device->donated.empty()) collect_outputs();
        start(*on_device, compiled_[index], scalars, values);
      } else if (const auto* small = std::get_if<BookkeepingTask>(&task.work)) {
        keep_books(*small, *compiled_[index].on_host, scalars, values);
      } else if (const auto* check = std::get_if<CheckTask>(&task.work)) {
        if (*static_cast<const char*>(values.on_host(check->ok).get()) == 0) {
          throw CheckFailed(check->origin);
        }
      } else {
        call_host(std::get<HostTask>(task.work), scalars, values);
        may_stop &= !std::get<HostTask>(task.work).call->runs_once;
      }
      for (const int slot : task.releases) values.set(slot, nullptr);
    }
    collect_outputs();
    return outputs;
  }

  int64_t footprint() const override { return footprint_; }

 private:
  CompiledTask compile(const Function& exact, bool may_pad) {
    std::optional<PaddedFunction> padded = may_pad ? context_->pad(exact) : std::nullopt;
    const Function& function = padded ? padded->function : exact;
    CompiledTask compiled{device_->queue().client().compile(function, &footprint_)};
    for (const Type& type : function.parameter_types()) compiled.input_bounds.push_back(type.shape);
    for (size_t index = 0; index < exact.results.size(); ++index) {
      compiled.results.push_back(
          {exact.type_of(exact.results[index]), function.type_of(function.results[index]).shape});
    }
    if (padded) compiled.lengths = std::move(padded->numbers);
    return compiled;
  }

  void start(const DeviceTask& task, const CompiledTask& compiled, std::span<const int64_t> scalars,
             Values& values) const {
    RunQueue& queue = device_->queue();
    Launch launch{compiled.module, compiled.results, {}, task.donated};
    for (size_t index = 0; index < task.inputs.size(); ++index) {
      launch.arguments.push_back(
          values.on_device(task.inputs[index], compiled.input_bounds[index]));
      const int32_t successor = values.successor(task.inputs[index]);
      if (successor < 0) continue;
      const int result = partition_.outputs[successor].slot - task.first_result;
      if (result >= 0 && result < std::ssize(launch.results) &&
          launch.results[result].type.bytes() == task.inputs[index].type.bytes()) {
        launch.updates.emplace_back(result, index);
      }
    }
    const auto add_words = [&](DType dtype, const std::vector<int64_t>& words) {
      const Dims& bounds = compiled.input_bounds[launch.arguments.size()];
      launch.arguments.push_back(
          queue.upload(words.data(), {{dtype, {std::ssize(words)}}, bounds}));
    };
    for (const auto& [dtype, indices] : task.scalars) {
      std::vector<int64_t> words;
      for (const int64_t index : indices) words.push_back(scalars[index]);
      add_words(dtype, words);
    }
    if (!compiled.lengths.empty()) add_words(DType::I64, compiled.lengths);
    int slot = task.first_result;
    for (ArrayRef& result : queue.start(launch)) {
      values.set(slot++, std::make_shared<DeviceBuffer>(device_, std::move(result)));
    }
  }

  void keep_books(const BookkeepingTask& task, const Executable& executable,
                  std::span<const int64_t> scalars, Values& values) const {
    std::vector<Argument> arguments;
    for (const Slice& input : task.inputs) {
      arguments.push_back({context_->host->upload(values.on_host(input).get(), input.type)});
    }
    int slot = task.first_result;
    for (const BufferRef& result : executable.run(arguments, scalars, {})) {
      HostMemory memory = allocate_on_host(result->size());
      result->download(0, result->size(), memory.get());
      values.set(slot++,
                 std::make_shared<DeviceBuffer>(device_, std::move(memory), result->size()));
    }
  }

  void call_host(const HostTask& task, std::span<const int64_t> scalars, Values& values) const {
    static std::atomic<int64_t>& calls = counter("PluginHostCall");
    ++calls;
    const HostCall& callee = *task.call;
    std::vector<HostMemory> operands(task.inputs.size());
    for (const auto& [type, updated] : callee.results) {
      if (updated < 0) continue;
      operands[updated] = allocate_on_host(type.bytes());
      values.download(task.inputs[updated], operands[updated].get());
    }
    for (size_t index = 0; index < operands.size(); ++index) {
      if (!operands[index]) operands[index] = values.on_host(task.inputs[index]);
    }
    std::vector<HostMemory> results(callee.results.size());
    callee.run(operands, scalars, results);
    for (int index = 0; index < std::ssize(results); ++index) {
      const auto& [type, updated] = callee.results[index];
      HostMemory memory = updated >= 0 ? operands[updated] : std::move(results[index]);
      if (type.bytes() == 0) memory = allocate_on_host(0);
      invariant(memory != nullptr, callee.name, " gave no result ", index);
      values.set(task.first_result + index,
                 std::make_shared<DeviceBuffer>(device_, std::move(memory), type.bytes()));
    }
  }

  Partition partition_;
  std::shared_ptr<Context> context_;
  std::shared_ptr<Retyper> device_;
  std::vector<CompiledTask> compiled_;  // by task
  int64_t footprint_ = 0;
};

class PaddedUntilSteady final : public Executable {
 public:
  PaddedUntilSteady(Graph graph, Dialect dialect, std::shared_ptr<const TaskList> padded,
                    std::shared_ptr<Context> context)
      : graph_(std::move(graph)),
        dialect_(dialect),
        context_(std::move(context)),
        footprint_(padded->footprint() + graph_.size() * static_cast<int64_t>(sizeof(Node))),
        tasks_(std::move(padded)) {}

  std::vector<BufferRef> run(std::span<const Argument> arguments, std::span<const int64_t> scalars,
                             const RunOptions& options) const override {
    const std::shared_ptr<const TaskList> tasks = tasks_for_run(false);
    try {
      return tasks->run(arguments, scalars, options);
    } catch (const CheckFailed&) {
      throw;
    } catch (const Error&) {
      if (!tasks->is_padded() || tasks->calls_host()) throw;
    }
    // The padding may not fit in memory, or a plugin may lack a kernel for the padded shapes.
    return tasks_for_run(true)->run(arguments, scalars, options);
  }

  int64_t footprint() const override { return footprint_; }

 private:
  std::shared_ptr<const TaskList> tasks_for_run(bool must_be_exact) const {
    const std::scoped_lock lock(mutex_);
    const int64_t now = context_->runs;
    if (now - counted_since_ > kRecentRuns) std::tie(counted_since_, runs_) = std::pair(now, 0);
    if ((++runs_ >= kSteadyRuns || must_be_exact) && tasks_->is_padded()) {
      tasks_ = std::make_shared<TaskList>(graph_, dialect_, context_, false);
    }
    return tasks_;
  }

  Graph graph_;
  Dialect dialect_;
  std::shared_ptr<Context> context_;
  int64_t footprint_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const TaskList> tasks_;
  mutable int64_t counted_since_ = 0;
  mutable int64_t runs_ = 0;
};

}  // namespace

std::shared_ptr<const Executable> make_executable(Graph graph, Dialect dialect,
                                                  std::shared_ptr<Context> context) {
  // Padding would move the edges of shards.
  const bool may_pad = context->device->queue().client().device_count() == 1;
  auto tasks = std::make_shared<TaskList>(graph, dialect, context, may_pad);
  if (!tasks->is_padded()) return tasks;
  ++counter("PluginPadded");
  return std::make_shared<PaddedUntilSteady>(std::move(graph), dialect, std::move(tasks),
                                             std::move(context));
}

}  // namespace quickmatch::pjrt
