#include "lazy/observer.h"

#include <algorithm>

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

// Ranges must nest, so the previous one ends before the next one starts.
void open_range(std::unique_ptr<ProfilerRange>& range, const std::function<std::string()>& name) {
  range.reset();
  range = embedder().open_range(name);
}

}  // namespace

std::atomic<Observer*>& observer() {
  static std::atomic<Observer*> current = nullptr;
  return current;
}

int32_t current_site() {
  if (pinned_site >= 0) return pinned_site;
  Observer* const current = observer().load(std::memory_order_acquire);
  return current != nullptr ? current->site() : -1;
}

void pin_site(int32_t site) { pinned_site = site; }

RunRecorder::RunRecorder(const Trace& trace, Calls calls, std::span<const Usage> usage, Route route)
    : run_{ExpandedTrace(trace, calls, usage), route, FlushScope::current(), Clock::now()} {
  open_range(phase_, [] { return "quickmatch::prepare"; });
}

RunRecorder::~RunRecorder() {
  if (is_in_kernel_) RunRecorder::end();
  phase_.reset();
  run_.end = Clock::now();
  if (run_.executable == 0) run_.ready = run_.end;
  if (Observer* const current = observer()) current->ran(run_);
}

void RunRecorder::start(int64_t executable, bool was_compiled) {
  run_.executable = executable;
  run_.was_compiled = was_compiled;
  open_range(phase_, [] { return "quickmatch::graph"; });
  run_.ready = Clock::now();
}

void RunRecorder::begin(std::span<const int32_t> origins, std::span<const int32_t> producers) {
  GraphRun::Kernel& kernel = run_.kernels.emplace_back();
  std::ranges::copy_if(origins, std::back_inserter(kernel.calls), [](int32_t n) { return n >= 0; });
  std::ranges::sort(kernel.calls);
  kernel.calls.erase(std::ranges::unique(kernel.calls).begin(), kernel.calls.end());
  kernel.producers.assign(producers.begin(), producers.end());
  open_range(kernel_, [&] { return kernel_name(run_.expanded.trace, kernel.calls); });
  is_in_kernel_ = true;
  kernel.begin = Clock::now();
}

void RunRecorder::end() {
  run_.kernels.back().end = Clock::now();
  is_in_kernel_ = false;
  kernel_.reset();
}

}  // namespace quickmatch::lazy
