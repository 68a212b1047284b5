#include "lazy/executable_cache.h"

#include <llvm/ADT/ScopeExit.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <mutex>

#include "backend/metrics.h"
#include "backend/settings.h"
#include "ir/text.h"
#include "lazy/assumptions.h"
#include "lazy/embedder.h"
#include "lazy/mode.h"
#include "lazy/observer.h"
#include "lazy/trace/loop_cuts.h"
#include "lazy/trace/subtrace.h"
#include "support/lru_cache.h"

namespace quickmatch::lazy {
namespace {

constexpr std::chrono::milliseconds kPollInterval(10);
constexpr size_t kMaxExecutables = 1024;
constexpr size_t kMaxTransientExecutables = 32;
constexpr int64_t kMaxExecutableBytes = int64_t{256} << 20;

struct CompiledTrace {
  std::shared_ptr<const Executable> executable;
  std::vector<TraceGraph::Input> inputs;
  std::vector<int32_t> outputs;
  std::vector<int32_t> output_of;  // by slot, or -1
  CompiledOffsets offsets;
  size_t trace_scalars = 0;  // the moving offsets come after this many
  int64_t serial = 0;
  // For a graph of fallbacks that stands in for one too slow to compile: how often it may yet run.
  std::unique_ptr<std::atomic<int64_t>> runs_left;
};

class ExecutableCache {
 public:
  explicit ExecutableCache(size_t capacity)
      : entries_({.entries = capacity, .weight = kMaxExecutableBytes}) {}
  std::shared_ptr<const CompiledTrace> find(std::string_view key) {
    const std::scoped_lock lock(mutex_);
    const auto* const found = entries_.find(key);
    return found != nullptr ? *found : nullptr;
  }

  void insert(std::string_view key, std::shared_ptr<const CompiledTrace> compiled) {
    const int64_t bytes = compiled->executable->footprint() + std::ssize(key);
    const std::scoped_lock lock(mutex_);
    entries_.insert(key, std::move(compiled), bytes);
  }

  int64_t size() {
    const std::scoped_lock lock(mutex_);
    return static_cast<int64_t>(entries_.size());
  }

 private:
  std::mutex mutex_;
  LruCache<std::string, std::shared_ptr<const CompiledTrace>> entries_;
};

// The segments that a growing length makes must not push out the rest, or pile up.
ExecutableCache& cache(bool is_transient = false) {
  static auto* const lasting = new ExecutableCache(kMaxExecutables);
  static auto* const transient = new ExecutableCache(kMaxTransientExecutables);
  return is_transient ? *transient : *lasting;
}

void dump(const Graph& graph) {
  const std::filesystem::path& directory = settings().dump_directory;
  if (directory.empty()) return;
  static std::atomic<int> count = 0;
  std::error_code ignored;  // opening the file fails too, with a better message
  std::filesystem::create_directories(directory, ignored);
  const std::filesystem::path path = directory / join_text("graph-", getpid(), "-", count++, ".qm");
  std::ofstream file(path);
  file << print(graph) << std::flush;
  static std::atomic<bool> has_warned = false;
  if (!file.good() && !has_warned.exchange(true)) {
    embedder().warn(join_text("QUICKMATCH_DUMP: cannot write ", path));
  }
}

TraceGraph lower(const Trace& trace, Calls calls, const Assumptions& now, Route route) {
  const Timed timed("LoweringTime", Activity::Planning);
  if (!has_subtraces(calls)) return to_graph(trace, calls, now.usage, route, now.moving);
  const ExpandedTrace expanded(trace, calls, now.usage);
  TraceGraph lowered =
      to_graph(expanded.trace, expanded.trace.calls, expanded.usage, route, now.moving);
  for (TraceGraph::Input& input : lowered.inputs) {
    if (input.ref < 0) continue;
    const int64_t offset = expanded.trace.refs[input.ref].offset;
    input.ref = expanded.parents[input.ref];
    input.shift = offset - trace.refs[input.ref].offset;
  }
  fix_subtrace_scalars(lowered.graph, calls);
  return lowered;
}

std::shared_ptr<CompiledTrace> compile(const Trace& trace, Calls calls, Route route,
                                       const Assumptions& now, bool may_decline) {
  TraceGraph lowered = lower(trace, calls, now, route);
  lowered.graph.may_be_declined = may_decline;
  dump(lowered.graph);
  static std::atomic<int64_t> count = 0;
  std::vector<int32_t> output_of(now.usage.size(), -1);
  for (int32_t index = 0; const int32_t slot : lowered.outputs) output_of[slot] = index++;
  return std::make_shared<CompiledTrace>(
      embedder().backend().compile(std::move(lowered.graph)), std::move(lowered.inputs),
      std::move(lowered.outputs), std::move(output_of),
      CompiledOffsets(now, std::move(lowered.offset_multiples)), trace.scalars.size(), ++count);
}

std::shared_ptr<const CompiledTrace> compile_if_worthwhile(const Trace& trace, Calls calls,
                                                           Route route, const Assumptions& now) {
  const Timed timed("CompileTime", Activity::Planning);
  // A captured function is meant to be compiled.
  const bool may_decline =
      route == Route::Fastest && mode() == Mode::Compile && !now.is_hot && !has_subtraces(calls);
  try {
    return compile(trace, calls, route, now, may_decline);
  } catch (const SlowToCompile& slow) {
    ++counter("CompilationsPostponed");
    const std::shared_ptr<CompiledTrace> cold = compile(trace, calls, Route::Fallback, now, false);
    cold->runs_left = std::make_unique<std::atomic<int64_t>>(slow.break_even_runs);
    return cold;
  }
}

// The executable for some calls, or null if it is still to be compiled.
std::shared_ptr<const CompiledTrace> look_up(Assumptions& now) {
  std::shared_ptr<const CompiledTrace> compiled = cache(now.is_transient).find(bytes_of(now.key));
  if (!compiled) return nullptr;
  now.is_hot = !compiled->runs_left || --*compiled->runs_left <= 0;
  return compiled->offsets.fit(now) && !(compiled->runs_left && now.is_hot) ? compiled : nullptr;
}

void count_lookup(bool is_hit) {
  static std::atomic<int64_t>& hits = counter("CachedCompile");
  static std::atomic<int64_t>& misses = counter("UncachedCompile");
  ++(is_hit ? hits : misses);
}

// `arguments` is scratch, which several calls may share.
void invoke(Trace& trace, const Assumptions& now, const CompiledTrace& compiled,
            const RunOptions& options, std::vector<Argument>& arguments) {
  const auto release = llvm::make_scope_exit([&] { arguments.clear(); });
  arguments.reserve(compiled.inputs.size());
  for (const auto& [slot, ref, shift] : compiled.inputs) {
    const Usage& usage = now.usage[slot];
    const int64_t start = usage.written ? 0 : usage.begin;
    arguments.push_back({trace.slots[slot].buffer,
                         ref >= 0 ? trace.refs[ref].offset + shift : start,
                         compiled.output_of[slot]});
  }
  std::vector<int64_t> with_offsets;
  if (!compiled.offsets.moving().empty()) {
    with_offsets = trace.scalars;
    with_offsets.resize(compiled.trace_scalars);
    for (const int32_t ref : compiled.offsets.moving())
      with_offsets.push_back(trace.refs[ref].offset);
  }
  std::vector<BufferRef> outputs;
  try {
    outputs = compiled.executable->run(
        arguments, with_offsets.empty() ? trace.scalars : with_offsets, options);
  } catch (const CheckFailed& failed) {
    throw CallFailed(failed.origin, nullptr);
  }

  for (size_t slot = 0; slot < trace.slots.size(); ++slot) {
    if (now.usage[slot].written || now.usage[slot].donated) trace.slots[slot].buffer.reset();
  }
  for (size_t index = 0; index < outputs.size(); ++index) {
    trace.slots[compiled.outputs[index]].buffer = std::move(outputs[index]);
  }
}

std::shared_ptr<const CompiledTrace> compile_and_keep(const Trace& trace, Calls calls, Route route,
                                                      const Assumptions& now) {
  std::shared_ptr<const CompiledTrace> compiled = compile_if_worthwhile(trace, calls, route, now);
  cache(now.is_transient).insert(bytes_of(now.key), compiled);
  return compiled;
}

void run(Trace& trace, Calls calls, Route route, const Assumptions& now,
         std::shared_ptr<const CompiledTrace> compiled, const RunOptions& options) {
  const bool is_hit = compiled != nullptr;
  const Charge running(Activity::Kernels);
  std::optional<RunRecorder> recorder;
  if (RunRecorder::is_wanted()) [[unlikely]] {
    const Charge charge(Activity::Observing);
    recorder.emplace(trace, calls, now.usage, route);
  }
  if (!is_hit) compiled = compile_and_keep(trace, calls, route, now);

  const Timed timed("ExecuteTime", Activity::Kernels);
  if (recorder) recorder->start(compiled->serial, !is_hit, compiled->runs_left != nullptr);
  std::vector<Argument> arguments;
  invoke(trace, now, *compiled, recorder ? RunOptions{options.poll, &*recorder} : options,
         arguments);
  if (recorder) recorder->succeed();
}

}  // namespace

void execute(Trace& trace, Calls calls, Route route, const RunOptions& options) {
  Assumptions now = assumptions_of(trace, calls, route);
  std::shared_ptr<const CompiledTrace> compiled = look_up(now);
  count_lookup(compiled != nullptr);
  run(trace, calls, route, now, std::move(compiled), options);
}

void execute_while(Trace& trace, FunctionRef<bool()> goes_on) {
  Assumptions now = assumptions_of(trace, trace.calls, Route::Fastest);
  std::shared_ptr<const CompiledTrace> compiled = look_up(now);
  count_lookup(compiled != nullptr);
  now.is_hot = true;
  if (!compiled) compiled = compile_and_keep(trace, trace.calls, Route::Fastest, now);
  std::vector<Argument> arguments;
  do {
    invoke(trace, now, *compiled, {}, arguments);
  } while (goes_on());
}

void execute_segment(Segment& segment, std::span<Slot> slots, const RunOptions& options,
                     Progress& progress) {
  Trace& trace = segment.trace;
  // The segment borrows its buffers, so that they can be donated.
  const auto swap_buffers = [&] {
    for (size_t index = 0; index < trace.slots.size(); ++index)
      trace.slots[index].buffer.swap(slots[segment.originals[index]].buffer);
  };
  swap_buffers();
  const auto give_back = llvm::make_scope_exit(swap_buffers);
  Assumptions now = assumptions_of(trace, trace.calls, Route::Fastest);
  now.is_transient = std::ranges::any_of(
      trace.calls, [](const TracedCall& call) { return call.spec->is_transient().load(); });
  std::shared_ptr<const CompiledTrace> compiled = look_up(now);
  progress.is_hit &= compiled != nullptr;
  run(trace, trace.calls, Route::Fastest, now, std::move(compiled), options);
  for (Slot& slot : trace.slots) {
    if (!slot.needed) slot.buffer.reset();
  }
  progress.done = segment.end;
}

void execute_all(Trace& trace, const RunOptions& options, Progress& progress) {
  std::vector<size_t> cuts = required_cuts(trace.calls);
  if (cuts.empty() && progress.done == 0) {
    Assumptions now = assumptions_of(trace, trace.calls, Route::Fastest);
    std::shared_ptr<const CompiledTrace> compiled = look_up(now);
    // An observer is shown each flush as one graph.
    if (!compiled && !RunRecorder::is_wanted() && !embedder().backend().pads_lengths()) {
      Cuts chosen = choose_cuts(trace);
      cuts = chosen.positions;
      if (!cuts.empty()) progress.cuts = std::move(chosen);
      if (cuts.empty() && !trace.calls[0].spec->is_reproducible) cuts = cut_loops(trace);
    }
    if (cuts.empty()) {
      count_lookup(compiled != nullptr);
      return run(trace, trace.calls, Route::Fastest, now, std::move(compiled), options);
    }
  } else if (cuts.empty()) {
    cuts = progress.cuts.emplace(choose_cuts(trace)).positions;
  }
  auto next_poll = std::chrono::steady_clock::now() + kPollInterval;
  auto collective = trace.progress.begin();
  for_each_segment(trace, progress.done, cuts, [&](Segment& segment) {
    // A segment may be too short to poll by itself.
    if (options.poll && std::chrono::steady_clock::now() >= next_poll) {
      options.poll();
      next_poll = std::chrono::steady_clock::now() + kPollInterval;
    }
    execute_segment(segment, trace.slots, options, progress);
    // These will not be run again, so the results that they keep for recovery can go.
    for (const TracedCall& call : segment.trace.calls) {
      if (call.spec->collective) (collective++)->reset();
    }
  });
  count_lookup(progress.is_hit);
}

int64_t cached_executables() { return cache().size() + cache(true).size(); }

}  // namespace quickmatch::lazy
