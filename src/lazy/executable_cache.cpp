#include "lazy/executable_cache.h"

#include <c10/util/Exception.h>
#include <llvm/ADT/StringMap.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <mutex>

#include "backend/metrics.h"
#include "backend/settings.h"
#include "bridge/device/backend_selection.h"
#include "ir/text.h"
#include "lazy/observer.h"
#include "lazy/subtrace.h"

namespace quickmatch::bridge {
namespace {

constexpr size_t kMostExecutables = 1024;
constexpr int64_t kMostExecutableBytes = int64_t{256} << 20;

// Where one read of a storage that is never written starts, from the lowest such read.
struct Distance {
  int64_t slot;
  int64_t bytes;
  bool operator==(const Distance&) const = default;
};

// All that an executable assumes about the steps that it runs.
struct Survey {
  std::vector<Usage> usage;
  std::vector<int64_t> key;
  std::vector<Distance> distances;  // assumed only until they are seen to change

  llvm::StringRef key_bytes() const {
    return {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t)};
  }
};

struct Program {
  std::shared_ptr<const Executable> executable;
  std::vector<TraceGraph::Input> inputs;
  std::vector<int32_t> outputs;
  std::vector<Distance> distances;
  std::vector<bool> scattered;  // by slot
  int64_t serial = 0;
};

Survey survey(const Trace& trace, Steps steps, Route route) {
  Survey result{usage_of(trace, steps), {static_cast<int64_t>(route)}, {}};
  std::vector<int64_t>& key = result.key;
  key.reserve(2 * (1 + steps.size() + trace.accesses.size() + trace.slots.size()));
  key.push_back(std::ssize(steps));
  for (const Step& step : steps) {
    key.push_back(step.recipe->id);
    key.push_back(int64_t{step.first_access} << 32 | step.first_scalar);
    trace.for_each_access(step, [&](const Footprint&, const Access& access) {
      const Usage& usage = result.usage[access.slot];
      key.push_back(2 * int64_t{access.slot} + (usage.written ? 1 : 0));
      if (usage.written) {
        key.push_back(access.offset);
      } else if (trace.slots[access.slot].buffer) {
        result.distances.push_back({access.slot, access.offset - usage.begin});
      }
    });
  }
  for (size_t index = 0; index < trace.slots.size(); ++index) {
    const Slot& slot = trace.slots[index];
    Usage& usage = result.usage[index];
    const bool spent = usage.written || (!slot.needed && usage.end - usage.begin == slot.bytes);
    usage.donated = usage.touched() && spent && !slot.borrowed && slot.buffer.use_count() == 1;
    key.push_back((slot.buffer ? 1 : 0) | (usage.donated ? 2 : 0) |
                  (usage.written && slot.needed ? 4 : 0));
    key.push_back(usage.written || usage.donated ? slot.bytes : 0);
  }
  return result;
}

class ProgramCache {
 public:
  std::shared_ptr<const Program> find(llvm::StringRef key) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    found->second.last_use = ++clock_;
    return found->second.program;
  }

  void insert(llvm::StringRef key, std::shared_ptr<const Program> program) {
    const int64_t bytes = program->executable->footprint() + std::ssize(key);
    const std::scoped_lock lock(mutex_);
    Entry& entry = entries_[key];
    bytes_ += bytes - entry.bytes;
    entry = {std::move(program), bytes, ++clock_};
    while (entries_.size() > kMostExecutables ||
           (bytes_ > kMostExecutableBytes && entries_.size() > 1)) {
      const auto oldest = std::min_element(
          entries_.begin(), entries_.end(),
          [](const auto& a, const auto& b) { return a.second.last_use < b.second.last_use; });
      bytes_ -= oldest->second.bytes;
      entries_.erase(oldest);
    }
  }

  int64_t size() {
    const std::scoped_lock lock(mutex_);
    return entries_.size();
  }

 private:
  struct Entry {
    std::shared_ptr<const Program> program;
    int64_t bytes = 0;
    int64_t last_use = 0;
  };

  std::mutex mutex_;
  llvm::StringMap<Entry> entries_;
  int64_t bytes_ = 0;
  int64_t clock_ = 0;
};

ProgramCache& programs() {
  static auto* const cache = new ProgramCache;
  return *cache;
}

// Marks the slots whose reads lie at other distances than `program` assumes, or than it already
// allows to change. Returns whether the program still fits.
bool compare_distances(const Program& program, Survey& now) {
  if (program.distances == now.distances) return true;
  bool fits = true;
  for (size_t index = 0; index < now.distances.size(); ++index) {
    const int64_t slot = now.distances[index].slot;
    const bool moved = now.distances[index] != program.distances[index];
    if (moved && !program.scattered[slot]) fits = false;
    if (moved || program.scattered[slot]) now.usage[slot].scattered = true;
  }
  return fits;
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
  if (!file.good()) {
    TORCH_WARN_ONCE("QUICKMATCH_DUMP: cannot write ", path);
  }
}

TraceGraph lower(const Trace& trace, Steps steps, std::span<const Usage> usage, Route route) {
  const Timed timed("LoweringTime");
  if (!has_replays(steps)) return to_graph(trace, steps, usage, route);
  const Expanded expanded(trace, steps, usage);
  TraceGraph lowered = to_graph(expanded.trace, expanded.trace.steps, expanded.usage, route);
  for (TraceGraph::Input& input : lowered.inputs) {
    if (input.access < 0) continue;
    const int64_t offset = expanded.trace.accesses[input.access].offset;
    input.access = expanded.wholes[input.access];
    input.shift = offset - trace.accesses[input.access].offset;
  }
  return lowered;
}

std::shared_ptr<const Program> compile(const Trace& trace, Steps steps, Route route,
                                       const Survey& now) {
  const Timed timed("CompileTime");
  TraceGraph lowered = lower(trace, steps, now.usage, route);
  dump(lowered.graph);
  static std::atomic<int64_t> count = 0;
  std::vector<bool> scattered;
  for (const Usage& usage : now.usage) scattered.push_back(usage.scattered);
  return std::make_shared<Program>(Program{backend().compile(std::move(lowered.graph)),
                                           std::move(lowered.inputs), std::move(lowered.outputs),
                                           now.distances, std::move(scattered), ++count});
}

}  // namespace

void execute(Trace& trace, Steps steps, Route route, const RunOptions& options) {
  static std::atomic<int64_t>& hits = counter("CachedCompile");
  static std::atomic<int64_t>& misses = counter("UncachedCompile");
  Survey now = survey(trace, steps, route);
  std::shared_ptr<const Program> program = programs().find(now.key_bytes());
  const bool is_hit = program && compare_distances(*program, now);
  std::optional<RunWatch> watch;
  if (RunWatch::is_wanted()) [[unlikely]]
    watch.emplace(trace, steps, now.usage, route);
  if (is_hit) {
    ++hits;
  } else {
    ++misses;
    program = compile(trace, steps, route, now);
    programs().insert(now.key_bytes(), program);
  }

  std::vector<Argument> arguments;
  arguments.reserve(program->inputs.size());
  for (const auto& [slot, access, shift] : program->inputs) {
    const Usage& usage = now.usage[slot];
    const int64_t start = usage.written ? 0 : usage.begin;
    arguments.push_back(
        {trace.slots[slot].buffer, access >= 0 ? trace.accesses[access].offset + shift : start});
  }
  std::vector<BufferRef> outputs;
  try {
    const Timed timed("ExecuteTime");
    if (watch) watch->start(program->serial, !is_hit);
    outputs = program->executable->run(arguments, trace.scalars,
                                       watch ? RunOptions{options.poll, &*watch} : options);
    if (watch) watch->succeed();
  } catch (const CheckFailed& failed) {
    throw StepFailed(failed.origin, nullptr);
  }

  for (size_t slot = 0; slot < trace.slots.size(); ++slot) {
    if (now.usage[slot].written || now.usage[slot].donated) trace.slots[slot].buffer.reset();
  }
  for (size_t index = 0; index < outputs.size(); ++index) {
    trace.slots[program->outputs[index]].buffer = std::move(outputs[index]);
  }
}

int64_t cached_executables() { return programs().size(); }

}  // namespace quickmatch::bridge
