#include "lazy/observer.h"

#include <algorithm>

namespace quickmatch::bridge {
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
    const std::string_view name = short_name(trace.steps[call].recipe->name);
    if (std::ranges::find(names, name) != names.end()) continue;
    text.append(names.empty() ? "" : "+").append(name);
    names.push_back(name);
  }
  return text + "]";
}

template <typename Name>
void open_range(std::optional<at::RecordFunction>& range, Name name) {
  if (range.emplace(at::RecordScope::FUNCTION).isActive()) range->before(std::string(name()));
}

}  // namespace

std::atomic<Watcher*>& watcher() {
  static std::atomic<Watcher*> current = nullptr;
  return current;
}

int32_t current_site() {
  if (pinned_site >= 0) return pinned_site;
  Watcher* const current = watcher().load(std::memory_order_acquire);
  return current != nullptr ? current->site() : -1;
}

void pin_site(int32_t site) { pinned_site = site; }

RunWatch::RunWatch(const Trace& trace, Steps steps, std::span<const Usage> usage, Route route)
    : run_{Expanded(trace, steps, usage), route, Because::current(), Clock::now()} {
  open_range(phase_, [] { return "quickmatch::prepare"; });
}

RunWatch::~RunWatch() {
  if (kernel_) RunWatch::end();
  phase_.reset();
  run_.end = Clock::now();
  if (run_.program == 0) run_.ready = run_.end;
  if (Watcher* const current = watcher()) current->ran(run_);
}

void RunWatch::start(int64_t program, bool was_compiled) {
  run_.program = program;
  run_.was_compiled = was_compiled;
  open_range(phase_, [] { return "quickmatch::graph"; });
  run_.ready = Clock::now();
}

void RunWatch::begin(std::span<const int32_t> origins, std::span<const int32_t> producers) {
  GraphRun::Kernel& kernel = run_.kernels.emplace_back();
  std::ranges::copy_if(origins, std::back_inserter(kernel.calls), [](int32_t n) { return n >= 0; });
  std::ranges::sort(kernel.calls);
  kernel.calls.erase(std::ranges::unique(kernel.calls).begin(), kernel.calls.end());
  kernel.producers.assign(producers.begin(), producers.end());
  open_range(kernel_, [&] { return kernel_name(run_.steps.trace, kernel.calls); });
  kernel.begin = Clock::now();
}

void RunWatch::end() {
  run_.kernels.back().end = Clock::now();
  kernel_.reset();
}

}  // namespace quickmatch::bridge
