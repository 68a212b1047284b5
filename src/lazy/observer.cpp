#include "lazy/observer.h"

#include <algorithm>

#include "backend/time_ledger.h"
#include "lazy/trace/profiler_ranges.h"

namespace quickmatch::lazy {
namespace {

using Clock = std::chrono::steady_clock;

thread_local int32_t pinned_site = -1;

// addmm, for aten::addmm.out
std::string_view short_name(std::string_view name) {
  if (name.starts_with("aten::")) name.remove_prefix(6);
  return name.substr(0, name.find('.'));
}

std::string kernel_name(const Trace& trace, std::span<const int32_t> calls) {
  std::vector<std::string_view> names;
  std::string text = "quickmatch::kernel[";
  for (const int32_t call : calls) {
    const std::string_view name = short_name(trace.calls[call].spec->name);
    if (std::ranges::find(names, name) != names.end()) continue;
    text.append(names.empty() ? "" : "+").append(name);
    names.push_back(name);
  }
  return text + "]";
}

bool has_contraction(const CallSpec& spec) {
  for (NodeId id = 0; spec.body && id < spec.body->size(); ++id) {
    if (const Op op = (*spec.body)[id].op; op >= Op::Dot && op <= Op::AttentionGrad) return true;
  }
  return false;
}

// A fused kernel is charged to its contraction, or else to its call that touches the most memory.
uint16_t range_of(const Trace& trace, std::span<const int32_t> calls) {
  const auto weight = [&](int32_t call) {
    const CallSpec& spec = *trace.calls[call].spec;
    int64_t bytes = 0;
    for (const Footprint& tensor : spec.tensors) bytes += tensor.bytes;
    return std::pair(has_contraction(spec), bytes);
  };
  return calls.empty() ? 0 : trace.calls[std::ranges::max(calls, {}, weight)].range;
}

// Ranges must nest, so the previous one ends before the next one starts.
void open_range(std::unique_ptr<ProfilerRange>& range, const std::function<std::string()>& name) {
  range.reset();
  range = embedder().open_range(name, false);
}

}  // namespace

std::atomic<Observer*>& observer() {
  static std::atomic<Observer*> current = nullptr;
  return current;
}

int32_t current_site() {
  Observer* const current = observer().load(std::memory_order_acquire);
  if (current == nullptr) return pinned_site;
  const Charge charge(Activity::Observing);
  const int32_t site = pinned_site >= 0 ? pinned_site : current->site();
  Charge::note_site(site);
  return site;
}

void pin_site(int32_t site) { pinned_site = site; }

RunRecorder::RunRecorder(const Trace& trace, Calls calls, std::span<const Usage> usage, Route route)
    : run_{ExpandedTrace(trace, calls, usage), route, FlushScope::current(), Clock::now()} {
  open_range(phase_, [] { return "quickmatch::prepare"; });
}

RunRecorder::~RunRecorder() {
  if (is_in_kernel_) RunRecorder::end();
  reopen_ranges(0);
  phase_.reset();
  run_.end = Clock::now();
  if (run_.executable == 0) run_.ready = run_.end;
  for (const GraphRun::Kernel& kernel : run_.kernels) Charge::waive(kernel.end - kernel.begin);
  const Charge charge(Activity::Observing);
  if (Observer* const current = observer()) current->ran(run_);
}

void RunRecorder::start(int64_t executable, bool was_compiled, bool is_postponed) {
  run_.is_postponed = is_postponed;
  run_.executable = executable;
  run_.was_compiled = was_compiled;
  open_range(phase_, [] { return "quickmatch::graph"; });
  run_.ready = Clock::now();
}

TaskTimes* RunRecorder::begin(std::span<const int32_t> origins,
                              std::span<const int32_t> producers) {
  GraphRun::Kernel& kernel = run_.kernels.emplace_back();
  std::ranges::copy_if(origins, std::back_inserter(kernel.calls), [](int32_t n) { return n >= 0; });
  std::ranges::sort(kernel.calls);
  kernel.calls.erase(std::ranges::unique(kernel.calls).begin(), kernel.calls.end());
  kernel.producers.assign(producers.begin(), producers.end());
  if (embedder().is_profiling()) reopen_ranges(range_of(run_.expanded.trace, kernel.calls));
  open_range(kernel_, [&] { return kernel_name(run_.expanded.trace, kernel.calls); });
  is_in_kernel_ = true;
  const Observer* const current = observer();
  kernel.begin = Clock::now();
  return current != nullptr && current->wants_task_times() ? &kernel.tasks : nullptr;
}

// Those that the flush itself is in are still open.
void RunRecorder::reopen_ranges(uint16_t range) {
  if (std::exchange(range_, range) == range) return;
  while (!reopened_.empty()) reopened_.pop_back();
  const std::vector<std::string> names = range_names(range);
  const std::vector<std::string> open = range_names(current_range());
  for (auto name = std::ranges::mismatch(names, open).in1; name != names.end(); ++name)
    reopened_.push_back(embedder().open_range([&] { return *name; }, true));
}

void RunRecorder::end() {
  run_.kernels.back().end = Clock::now();
  is_in_kernel_ = false;
  kernel_.reset();
}

}  // namespace quickmatch::lazy
