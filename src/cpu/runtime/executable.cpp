#include "cpu/runtime/executable.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/ScopeExit.h>

#include <algorithm>
#include <chrono>
#include <variant>

#include "backend/settings.h"
#include "cpu/codegen/emitter.h"
#include "cpu/runtime/launch.h"
#include "cpu/runtime/prepacker.h"
#include "cpu/runtime/profile.h"
#include "cpu/runtime/sort.h"
#include "support/allocator.h"
#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kCyclesBetweenPolls = 3e7;

struct Task {
  std::variant<Launch, HostStep> work;
  llvm::SmallVector<ArrayId, 1> releases;  // host results that nothing later reads
  bool is_undoable = false;
  // As a KernelObserver takes them.
  ShortVector<int32_t, 4> origins;
  ShortVector<int32_t, 4> producers;
};

void describe(Task& task, const Step& step, int position, std::vector<int>& last_writer) {
  if (const auto* kernel = std::get_if<Kernel>(&step)) {
    for (const Nest& nest : kernel->stages) {
      task.origins.push_back(nest.origin);
      task.origins.append(nest.merged_origins);
    }
  } else {
    task.origins.push_back(std::get<HostStep>(step).origin);
  }
  for_each_use(step, [&](ArrayId id, bool is_write) {
    const int writer = is_write ? std::exchange(last_writer[id], position) : last_writer[id];
    if (writer == kNone || writer == position || llvm::is_contained(task.producers, writer)) return;
    task.producers.push_back(writer);
  });
}

std::vector<MachineCodeRef> load_code(const Program& program, Jit& jit, const Target& target,
                                      int threads) {
  std::vector<CodeRequest> requests;
  requests.reserve(2 * program.steps.size());
  for (const Step& step : program.steps) {
    const auto* kernel = std::get_if<Kernel>(&step);
    if (kernel == nullptr) continue;
    for (const Nest& nest : kernel->stages) {
      requests.push_back(
          {code_key(nest), [&](llvm::Function& function) { emit_nest(nest, target, function); }});
    }
  }
  return jit.load(requests, threads);
}

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(const Program& program, std::vector<MachineCodeRef> code, const Tuning& tuning,
                PoolRef pool)
      : outputs_(program.outputs),
        arrays_(program.arrays),
        arena_bytes_(program.arena_bytes),
        code_(std::move(code)),
        pool_(std::move(pool)) {
    std::span<const MachineCodeRef> next_code = code_;
    std::vector<int> last_use(arrays_.size(), kNone);
    std::vector<int> last_writer(arrays_.size(), kNone);
    std::vector<Launch> prepacks;
    prepacks.reserve(std::ranges::count_if(
        program.steps, [&](const Step& step) { return program.is_prepack_step(step); }));
    tasks_.reserve(program.steps.size());
    for (size_t position = 0; position < program.steps.size(); ++position) {
      const Step& step = program.steps[position];
      for_each_use(step, [&](ArrayId id, bool /*is_write*/) {
        if (!program.is_prepack_step(step)) last_use[id] = static_cast<int>(tasks_.size());
      });
      if (const auto* kernel = std::get_if<Kernel>(&step)) {
        Launch launch(*kernel, program, next_code, tuning);
        workspace_bytes_ =
            std::max(workspace_bytes_, round_up(launch.workspace_bytes() + kReadSlack, 128));
        footprint_ += launch.footprint();
        if (program.is_prepack_step(step)) {
          prepacks.push_back(std::move(launch));
        } else if (kernel->kind == Kernel::Kind::Undo) {
          undoing_.push_back(std::move(launch));
        } else {
          tasks_.push_back({std::move(launch), {}, kernel->kind == Kernel::Kind::UndoableEdit});
        }
        next_code = next_code.subspan(kernel->stages.size());
      } else {
        tasks_.push_back({std::get<HostStep>(step)});
      }
      if (!program.is_prepack_step(step) && kind_of(step) != Kernel::Kind::Undo) {
        describe(tasks_.back(), step, static_cast<int>(tasks_.size()) - 1, last_writer);
      }
      if (position < program.commit_point) commit_point_ = tasks_.size();
    }
    for (ArrayId id = 0; id < std::ssize(arrays_); ++id) {
      const Array& array = arrays_[id];
      if (array.kind == Array::Kind::HostResult && !array.is_output)
        tasks_[last_use[id]].releases.push_back(id);
      if (array.kind != Array::Kind::Scratch && (last_use[id] != kNone || array.is_output))
        used_.push_back(id);
    }
    prepacker_ = Prepacker(program, std::move(prepacks));
    std::ranges::sort(code_);
    code_.erase(std::ranges::unique(code_).begin(), code_.end());
    code_.shrink_to_fit();
    if (!settings().dump_directory.empty()) {
      profile_ = std::make_unique<Profile>(program, settings().dump_directory);
    }
  }

  std::vector<BufferRef> run(std::span<const Argument> arguments, std::span<const int64_t> scalars,
                             const RunOptions& options) const override {
    RunState run{arguments, scalars, *pool_, std::max(1, pool_->size())};
    bind(run);
    prepacker_.bind(run);
    // From the commit point on nothing may fail, so the results are wrapped there.
    std::vector<BufferRef> results(outputs_.size());
    double cycles = 0;
    size_t edits = 0;
    auto undo = llvm::make_scope_exit([&] {
      while (edits > 0) undoing_[--edits].run(run);
    });
    std::vector<Profile::Times> times(profile_ ? tasks_.size() : 0);
    for (size_t position = 0; position <= tasks_.size(); ++position) {
      if (position == commit_point_) {
        wrap_outputs(run, results);
        undo.release();
      }
      if (position == tasks_.size()) break;
      if (cycles >= kCyclesBetweenPolls && position < commit_point_ && options.poll) {
        cycles = 0;
        options.poll();
      }
      const Task& task = tasks_[position];
      const Clock::time_point start = profile_ ? Clock::now() : Clock::time_point();
      if (profile_) run.stage_seconds = &times[position].stage_seconds;
      if (options.observer != nullptr) options.observer->begin(task.origins, task.producers);
      if (const auto* launch = std::get_if<Launch>(&task.work)) {
        launch->run(run);
        cycles += launch->cycles();
        edits += task.is_undoable ? 1 : 0;
      } else {
        run_on_host(std::get<HostStep>(task.work), run);
        cycles += kCyclesBetweenPolls / 16;
      }
      if (options.observer != nullptr) options.observer->end();
      for (const ArrayId id : task.releases) run.owners[id].reset();
      if (profile_) {
        times[position].seconds = std::chrono::duration<double>(Clock::now() - start).count();
        run.stage_seconds = nullptr;
      }
    }
    if (profile_) profile_->record(times);
    return results;
  }

  int64_t footprint() const override {
    return footprint_ + std::ssize(arrays_) * int64_t{sizeof(Array)};
  }

 private:
  void bind(RunState& run) const {
    const int64_t scalar_bytes = round_up(static_cast<int64_t>(run.scalars.size_bytes()), 64);
    run.arena = allocate(arena_bytes_ + scalar_bytes + run.threads * workspace_bytes_);
    auto* arena = static_cast<char*>(run.arena.get());
    std::ranges::copy(run.scalars, reinterpret_cast<int64_t*>(arena + arena_bytes_));
    run.addresses.resize(arrays_.size());
    run.owners.resize(arrays_.size());
    run.workspace = arena + arena_bytes_ + scalar_bytes;
    run.workspace_bytes = workspace_bytes_;
    for (const ArrayId id : used_) {
      const Array& array = arrays_[id];
      if (array.kind == Array::Kind::Temporary) run.addresses[id] = arena + array.offset;
      if (array.kind == Array::Kind::Scalars) run.addresses[id] = arena + arena_bytes_;
      if (array.kind == Array::Kind::Output) run.own(id, allocate(array.bytes));
      if (array.kind != Array::Kind::Argument) continue;
      run.own(id, buffer_of(run.arguments, array.index, array.bytes).plain_memory(),
              run.arguments[array.index].offset);
    }
  }

  void run_on_host(const HostStep& step, RunState& run) const {
    llvm::SmallVector<void*, 8> operands;
    for (const auto& [array, offset] : step.operands)
      operands.push_back(run.addresses[array] + offset);
    if (step.sort) {
      return sort_rows(*step.sort, operands[0],
                       reinterpret_cast<int64_t*>(run.addresses[step.results[0]]), *pool_);
    }
    if (!step.call) {
      if (*static_cast<const char*>(operands[0]) == 0) throw CheckFailed(step.origin);
      return;
    }
    llvm::SmallVector<HostMemory, 4> results(step.results.size());
    step.call->run(operands, run.scalars, results);
    for (size_t index = 0; index < results.size(); ++index) {
      if (step.call->results[index].updated_operand >= 0) continue;
      const int64_t bytes = arrays_[step.results[index]].bytes;
      invariant(results[index] != nullptr || bytes == 0, step.call->name, " gave no result ",
                index);
      run.own(step.results[index], with_read_slack(std::move(results[index]), bytes));
    }
  }

  void wrap_outputs(const RunState& run, std::vector<BufferRef>& results) const {
    for (size_t index = 0; index < outputs_.size(); ++index) {
      const ArrayId id = outputs_[index];
      results[index] = std::make_shared<HostBuffer>(run.owners[id], arrays_[id].bytes, pool_);
    }
  }

  std::vector<ArrayId> outputs_;
  std::vector<Array> arrays_;
  std::vector<ArrayId> used_;
  Prepacker prepacker_;
  std::vector<Task> tasks_;
  std::vector<Launch> undoing_;
  size_t commit_point_ = 0;
  int64_t arena_bytes_;
  int64_t workspace_bytes_ = 0;
  int64_t footprint_ = 0;
  std::vector<MachineCodeRef> code_;
  PoolRef pool_;
  std::unique_ptr<Profile> profile_;
};

}  // namespace

std::shared_ptr<const Executable> make_executable(const Program& program, Jit& jit,
                                                  const Target& target, PoolRef pool) {
  std::vector<MachineCodeRef> code = load_code(program, jit, target, pool->size());
  return std::make_shared<CpuExecutable>(program, std::move(code), target.tuning, std::move(pool));
}

}  // namespace quickmatch::cpu
