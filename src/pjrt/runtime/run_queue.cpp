#include "pjrt/runtime/run_queue.h"

#include <algorithm>
#include <map>

#include "backend/metrics.h"
#include "support/errors.h"
#include "support/memory_limit.h"

namespace quickmatch::pjrt {
namespace {

// This also bounds the runs in flight, and so their memory, in a loop that never reads a result.
constexpr size_t kMaxJournalRuns = 16;

std::exception_ptr overwritten() {
  return std::make_exception_ptr(Error("this tensor's memory was overwritten by a later run"));
}

}  // namespace

RunQueue::~RunQueue() {
  for (const Run& run : journal_) {
    if (run.done) client_->wait(run.done);
  }
}

// The journal gives up its memory when the device runs out.
template <typename Work>
auto RunQueue::with_room(Work work) {
  client_->require_same_process();  // a forked child's mutex may be locked for ever
  const std::scoped_lock lock(mutex_);
  try {
    return work();
  } catch (const OutOfMemory&) {
    if (journal_.empty()) throw;
  }
  close_journal();
  return work();
}

ArrayRef RunQueue::upload(const void* data, const PaddedType& type, const Sharding& sharding) {
  const auto array = std::make_shared<Array>(type);
  array->handle_ = with_room([&] { return client_->upload(data, type, sharding); });
  return array;
}

Handle RunQueue::shards_of(const Array& array) {
  const std::scoped_lock lock(mutex_);
  finish_runs();
  if (!array.handle_) std::rethrow_exception(array.error_ ? array.error_ : overwritten());
  return array.handle_;
}

void RunQueue::download(const Array& array, void* destination) {
  client_->require_same_process();
  std::unique_lock lock(mutex_);
  if (const Handle handle = array.handle_) {
    lock.unlock();
    try {
      client_->download(handle, array.type_, destination);
      if (!is_ready(array)) last_ended_run_ = array.run_;
      return;
    } catch (const Error&) {
      lock.lock();
      finish_runs();
    }
  }
  if (!array.handle_) std::rethrow_exception(array.error_ ? array.error_ : overwritten());
  client_->download(array.handle_, array.type_, destination);
}

std::vector<ArrayRef> RunQueue::start(const Launch& launch) {
  return with_room([&] { return enqueue(launch); });
}

void RunQueue::wait() {
  if (!client_->is_same_process()) return;
  const std::scoped_lock lock(mutex_);
  finish_runs();
}

void RunQueue::report_fault() {
  if (!client_->is_same_process()) return;
  const std::scoped_lock lock(mutex_);
  if (!fault_) return;
  const std::string outcome = join_text(
      "\nThe device reported this after the run had started. Runs that were skipped: ",
      std::exchange(skipped_runs_, 0), ". The tensors that they updated are as they were before.");
  try {
    std::rethrow_exception(std::exchange(fault_, nullptr));
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(error.what() + outcome);
  } catch (const Error& error) {
    throw Error(error.what() + outcome);
  }
}

// A replay holds three versions of what is kept. A device that does not tell has the host's memory.
int64_t RunQueue::room() const { return client_->spare_bytes().value_or(memory_limit() / 4) / 4; }

int64_t RunQueue::kept_bytes() const {
  int64_t bytes = 0;
  for (const ArrayRef& array : kept_) {
    if (array.use_count() == 1) bytes += array->type_.whole().bytes();
  }
  return bytes;
}

std::vector<ArrayRef> RunQueue::enqueue(const Launch& launch) {
  const auto is_shared = [&](const ArrayRef& array) {
    // After a skipped run, two arrays may have one handle. `handles` has it too.
    return array.use_count() > (kept_.contains(array) ? 3 : 2) || array->handle_.use_count() > 2;
  };
  int64_t donated_bytes = 0;
  for (const int64_t index : launch.donated)
    donated_bytes += launch.arguments[index]->type_.whole().bytes();
  const int64_t limit = room();
  const bool has_room = donated_bytes <= limit;
  const bool waits = !launch.module->has_run;
  if (waits || !has_room || journal_.size() == kMaxJournalRuns || kept_bytes() > limit)
    close_journal();

  Run run{.launch = {launch.module, launch.results, {}, launch.donated, launch.updates}};
  std::vector<Handle> handles;
  for (const ArrayRef& array : launch.arguments) {
    if (!array->handle_) std::rethrow_exception(array->error_ ? array->error_ : overwritten());
    handles.push_back(array->handle_);
    run.sources.push_back(is_in_journal(*array)
                              ? Source{nullptr, array->run_ - first_run_, array->result_}
                              : Source{array.get()});
  }
  std::vector<int64_t> undonated;
  std::vector<int64_t> consumed;
  for (const int64_t index : launch.donated) {
    const ArrayRef& array = launch.arguments[index];
    const bool keeps = is_shared(array) || (has_room && !is_in_journal(*array));
    (keeps ? undonated : consumed).push_back(index);
  }

  Client::Started started =
      client_->start(*launch.module, handles, launch.results.size(), undonated, launch.updates);
  for (const int64_t index : consumed) {
    launch.arguments[index]->handle_ = nullptr;
    run.sources[index].kept = nullptr;
  }
  if (!waits) {
    run.done = std::move(started.done);
  } else if (const std::exception_ptr error = client_->wait(started.done)) {
    std::rethrow_exception(error);
  }
  if (waits) last_ended_run_ = first_run_;
  launch.module->has_run = true;

  std::vector<ArrayRef> results;
  for (size_t index = 0; index < launch.results.size(); ++index) {
    Array& result = *results.emplace_back(std::make_shared<Array>(launch.results[index]));
    result.handle_ = std::move(started.results[index]);
    result.run_ = first_run_ + std::ssize(journal_);
    result.result_ = index;
  }
  for (size_t index = 0; index < run.sources.size(); ++index) {
    if (run.sources[index].kept != nullptr) kept_.insert(launch.arguments[index]);
  }
  run.results.assign(results.begin(), results.end());
  journal_.push_back(std::move(run));
  return results;
}

void RunQueue::finish_runs() {
  bool has_failed = false;
  for (Run& run : journal_) {
    if (run.done && !has_failed && !client_->wait(run.done)) run.done = nullptr;
    has_failed |= run.done != nullptr;
  }
  if (has_failed) replay();
}

void RunQueue::close_journal() {
  finish_runs();
  first_run_ += std::ssize(journal_);
  journal_.clear();
  kept_.clear();
}

// Fills in `results`, and overwrites no argument.
std::exception_ptr RunQueue::rerun(const Launch& launch, Span<ArrayRef> arguments,
                                   Span<ArrayRef> results) {
  std::exception_ptr error;
  try {
    std::vector<Handle> handles;
    for (const ArrayRef& array : arguments) {
      if (!array->handle_) std::rethrow_exception(array->error_);
      handles.push_back(array->handle_);
    }
    const Client::Started started =
        client_->start(*launch.module, handles, results.size(), launch.donated, launch.updates);
    error = client_->wait(started.done);
    for (size_t index = 0; !error && index < results.size(); ++index)
      results[index]->handle_ = started.results[index];
  } catch (const Error&) {
    error = std::current_exception();
  }
  if (!error) return nullptr;

  for (const ArrayRef& result : results) result->error_ = error;
  for (const auto& [to, from] : launch.updates) {
    const Array& old = *arguments[from];
    Array& result = *results[to];
    if (!old.handle_ || old.type_ == result.type_) {
      result.handle_ = old.handle_;
      continue;
    }
    try {
      std::vector<std::byte> bytes(old.type_.type.bytes());
      client_->download(old.handle_, old.type_, bytes.data());
      result.handle_ = client_->upload(bytes.data(), result.type_);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the result keeps the run's error
    }
  }
  return error;
}

void RunQueue::replay() {
  ++counter("PluginReplay");
  const std::vector<Run> runs = std::exchange(journal_, {});
  const std::unordered_set<ArrayRef> kept = std::exchange(kept_, {});
  first_run_ += std::ssize(runs);

  // A run that succeeded is repeated only for results that a repeated run reads.
  using Place = std::pair<int64_t, size_t>;
  std::map<Place, int64_t> last_reader;
  std::vector<bool> is_repeated(runs.size());
  for (int64_t index = std::ssize(runs); index-- > 0;) {
    if (runs[index].done) is_repeated[index] = true;
    if (!is_repeated[index]) continue;
    for (const Source& source : runs[index].sources) {
      if (source.run < 0) continue;
      last_reader.try_emplace({source.run, source.result}, index);
      const ArrayRef live = runs[source.run].results[source.result].lock();
      if (!live || !live->handle_) is_repeated[source.run] = true;
    }
  }

  std::map<Place, ArrayRef> values;
  for (int64_t index = 0; index < std::ssize(runs); ++index) {
    const Run& run = runs[index];
    std::vector<ArrayRef> results;
    for (const PaddedType& type : run.launch.results)
      results.push_back(std::make_shared<Array>(type));
    if (is_repeated[index]) {
      const auto lost = std::make_shared<Array>(PaddedType{});
      lost->error_ = run.done ? client_->wait(run.done) : nullptr;
      if (!lost->error_) lost->error_ = overwritten();
      std::vector<ArrayRef> arguments;
      for (const Source& source : run.sources) {
        arguments.push_back(source.kept != nullptr ? ArrayRef(ArrayRef(), source.kept)
                            : source.run >= 0      ? values.at({source.run, source.result})
                                                   : lost);
      }
      if (const std::exception_ptr error = rerun(run.launch, arguments, results)) {
        if (!fault_) fault_ = error;
        ++skipped_runs_;
      }
    }
    for (size_t result = 0; result < results.size(); ++result) {
      ArrayRef value = results[result];
      if (const ArrayRef live = run.results[result].lock()) {
        if (run.done || (is_repeated[index] && !live->handle_)) {
          live->handle_ = value->handle_;
          live->error_ = value->error_;
        }
        value = live;
      }
      if (last_reader.contains({index, result})) values[{index, result}] = value;
    }
    std::erase_if(values, [&](const auto& entry) { return last_reader[entry.first] == index; });
  }
}

}  // namespace quickmatch::pjrt
