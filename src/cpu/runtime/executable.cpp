#include "cpu/runtime/executable.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/ScopeExit.h>
#include <llvm/ADT/SmallVector.h>

#include <algorithm>
#include <chrono>
#include <variant>

#include "backend/metrics.h"
#include "backend/settings.h"
#include "cpu/codegen/emitter.h"
#include "cpu/runtime/parallel_region.h"
#include "cpu/runtime/prepacker.h"
#include "cpu/runtime/profile.h"
#include "cpu/runtime/scan.h"
#include "cpu/runtime/sort.h"
#include "cpu/runtime/suspended_runs.h"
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

  bool is_plain_kernel() const { return std::holds_alternative<Launch>(work) && !is_undoable; }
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

// A run, and how far it has come.
struct Run {
  RunState state;
  KernelObserver* observer = nullptr;
  size_t position = 0;
  int64_t next_task = 0;  // of a kernel that is partly done
  size_t edits = 0;       // that a failure must undo
  double cycles = 0;      // since the last poll
  std::vector<Profile::Times> times;
  TaskTimes* task_times = nullptr;  // of the current kernel, if the observer wants them
};

class CpuExecutable final : public Executable, public std::enable_shared_from_this<CpuExecutable> {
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
          cycles_ += static_cast<int64_t>(kernel->cycles);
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
    for (size_t position = commit_point_; position-- > 0;) {
      const auto* const step = std::get_if<HostStep>(&tasks_[position].work);
      if (step == nullptr || step->routine) continue;
      if (step->call && step->call->runs_once) commit_point_ = position + 1;
      break;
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
    static std::atomic<int64_t>& total_cycles = counter("KernelCycles");
    total_cycles.fetch_add(cycles_, std::memory_order_relaxed);
    finish_suspended_runs(options.poll);
    Run run{{arguments, scalars, *pool_, std::max(1, pool_->size())}, options.observer};
    run.times.resize(profile_ ? tasks_.size() : 0);
    bind(run.state);
    prepacker_.bind(run.state, options.poll);
    auto undo = llvm::make_scope_exit([&] {
      while (run.edits > 0) run_whole(undoing_[--run.edits], run.state);
    });
    while (!advance(run, commit_point_)) {
      if (options.poll) options.poll();
    }
    // From the commit point on nothing may fail, so the results are wrapped there.
    std::vector<BufferRef> results = wrap_outputs(run.state);
    undo.release();
    while (!advance(run, tasks_.size())) {
      try {
        if (options.poll) options.poll();
      } catch (const std::exception&) {
        run.observer = nullptr;
        suspend_run([self = shared_from_this(), rest = std::move(run)]() mutable {
          return self->advance(rest, self->tasks_.size());
        });
        return results;
      }
    }
    if (profile_) profile_->record(run.times);
    return results;
  }

  int64_t footprint() const override {
    return footprint_ + std::ssize(arrays_) * int64_t{sizeof(Array)};
  }

 private:
  // Runs the tasks before `end`, and returns true, unless it is time to poll first.
  bool advance(Run& run, size_t end) const {
    run.cycles = 0;
    while (run.position < end) {
      if (run.cycles >= kCyclesBetweenPolls || !run_next(run, end)) return false;
      for (const ArrayId id : tasks_[run.position++].releases) run.state.owners[id].reset();
    }
    return true;
  }

  // Runs one or more tasks, and leaves the position at the last. Returns whether that one is over.
  bool run_next(Run& run, size_t end) const {
    const Task& task = tasks_[run.position];
    const Clock::time_point start = profile_ ? Clock::now() : Clock::time_point();
    if (profile_) run.state.stage_seconds = &run.times[run.position].stage_seconds;
    if (run.observer != nullptr && run.next_task == 0)
      run.task_times = run.observer->begin(task.origins, task.producers);
    if (const auto* step = std::get_if<HostStep>(&task.work)) {
      run_on_host(*step, run.state);
      run.cycles += kCyclesBetweenPolls / 16;
    } else if (task.is_undoable) {
      run_whole(std::get<Launch>(task.work), run.state);
      ++run.edits;
    } else {
      run_kernels(run, profile_ || run.observer != nullptr ? run.position + 1 : end);
    }
    if (profile_) {
      run.times[run.position].seconds +=
          std::chrono::duration<double>(Clock::now() - start).count();
      run.state.stage_seconds = nullptr;
    }
    if (run.next_task != 0) return false;
    if (run.observer != nullptr) run.observer->end();
    return true;
  }

  // As many kernels as can share a parallel region.
  void run_kernels(Run& run, size_t end) const {
    llvm::SmallVector<Launch::Part, 32> parts;
    for (;; ++run.position) {
      const Task& task = tasks_[run.position];
      const auto& launch = std::get<Launch>(task.work);
      const Launch::Part& part =
          parts.emplace_back(launch.part_from(run.next_task, run.state.threads));
      run.next_task = part.is_last() ? 0 : part.end;
      run.cycles += launch.cycles() / part.threads;
      if (run.position + 1 == end || !tasks_[run.position + 1].is_plain_kernel() ||
          !part.is_last() || !task.releases.empty() || run.cycles >= kCyclesBetweenPolls ||
          parts.size() == kMaxPartsPerRegion) {
        break;
      }
    }
    if (run.observer == nullptr || run.task_times == nullptr) return run_in_order(parts, run.state);
    run.task_times->threads = std::max(run.task_times->threads, parts[0].threads);
    run.task_times->first_thread = parts[0].launch->first_thread();
    run.task_times->joins_previous = parts[0].launch->joins_previous();
    time_tasks(parts[0], run.state, run.task_times->seconds);
  }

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
    llvm::SmallVector<HostMemory, 8> operands;
    for (const auto& [id, offset] : step.operands) {
      // Holding an argument's buffer keeps later runs from taking over its memory.
      const Array& array = arrays_[id];
      operands.emplace_back(
          step.call && array.is_constant() ? run.arguments[array.index].buffer : nullptr,
          run.addresses[id] + offset);
    }
    if (step.routine) {
      void* const result = run.addresses[step.results[0]];
      if (const auto* sort = std::get_if<RowSort>(&*step.routine))
        return sort_rows(*sort, operands[0].get(), static_cast<int64_t*>(result), *pool_);
      return scan_rows(std::get<RowScan>(*step.routine), operands[0].get(), result, *pool_);
    }
    if (!step.call) {
      if (*static_cast<const char*>(operands[0].get()) == 0) throw CheckFailed(step.origin);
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

  std::vector<BufferRef> wrap_outputs(const RunState& run) const {
    std::vector<BufferRef> results;
    results.reserve(outputs_.size());
    for (const ArrayId id : outputs_)
      results.push_back(std::make_shared<HostBuffer>(run.owners[id], arrays_[id].bytes, pool_));
    return results;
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
  int64_t cycles_ = 0;  // of all its kernels, as estimated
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
