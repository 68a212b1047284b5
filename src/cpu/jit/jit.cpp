#include "cpu/jit/jit.h"

#include <llvm/Config/llvm-config.h>
#include <llvm/ExecutionEngine/Orc/Core.h>
#include <llvm/ExecutionEngine/Orc/ObjectLinkingLayer.h>
#include <pthread.h>
#if LLVM_VERSION_MAJOR >= 20
#include <llvm/ExecutionEngine/Orc/AbsoluteSymbols.h>
#endif
#if LLVM_VERSION_MAJOR >= 21
#include <llvm/ExecutionEngine/Orc/SelfExecutorProcessControl.h>
#endif

#include <atomic>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>

#include "backend/code_cache.h"
#include "backend/metrics.h"
#include "cpu/codegen/huge_angles.h"
#include "cpu/jit/code_generator.h"
#include "support/errors.h"
#include "support/lru_cache.h"

namespace quickmatch::cpu {
namespace {

namespace orc = llvm::orc;

// Shared by every Jit, so that fork() and exit() can wait until no thread is inside LLVM.
struct Locks {
  std::mutex misses;  // held while code is compiled, linked or unloaded; taken before `tables`
  std::mutex tables;  // held briefly, so that a hit never waits for a compilation
  bool exiting = false;
};

Locks& locks() {
  static Locks* const kLocks = [] {
    const auto acquire = [] {
      locks().misses.lock();
      locks().tables.lock();
    };
    const auto release = [] {
      locks().tables.unlock();
      locks().misses.unlock();
    };
    pthread_atfork(acquire, release, release);
    return new Locks;
  }();
  return *kLocks;
}

// Makes exit() stop compilation before it destroys those of LLVM's statics that exist by now.
void stop_compiling_at_exit() {
  std::ignore = std::atexit([] {
    const std::lock_guard lock(locks().misses);
    locks().exiting = true;
  });
}

template <typename T>
T unwrap(llvm::Expected<T> result) {
  if (!result) throw Error("cannot load a kernel: " + llvm::toString(result.takeError()));
  return std::move(*result);
}

void unwrap(llvm::Error error) {
  if (error) throw Error("cannot load a kernel: " + llvm::toString(std::move(error)));
}

// What a kernel may call, by the emitter's choice or by LLVM's.
orc::SymbolMap runtime_symbols(orc::ExecutionSession& session) {
  using Unary = double(double);
  using Binary = double(double, double);
  orc::SymbolMap symbols;
  const auto add = [&](const std::string& name, auto* function) {
    symbols[session.intern(name)] = {orc::ExecutorAddr::fromPtr(function),
                                     llvm::JITSymbolFlags::Exported};
  };
  const auto unary = [&](const std::string& name, Unary* wide, float (*narrow)(float)) {
    add(name, wide);
    add(name + "f", narrow);
  };
  const auto binary = [&](const std::string& name, Binary* wide, float (*narrow)(float, float)) {
    add(name, wide);
    add(name + "f", narrow);
  };
  unary("sin", ::sin, ::sinf);
  unary("cos", ::cos, ::cosf);
  unary("tan", ::tan, ::tanf);
  unary("erf", ::erf, ::erff);
  unary("floor", ::floor, ::floorf);
  unary("ceil", ::ceil, ::ceilf);
  unary("trunc", ::trunc, ::truncf);
  unary("nearbyint", ::nearbyint, ::nearbyintf);
  binary("pow", ::pow, ::powf);
  binary("atan2", ::atan2, ::atan2f);
  binary("fmod", ::fmod, ::fmodf);
  add(kReduceHugeAnglesSymbol, &reduce_huge_angles);
  add("memcpy", &::memcpy);
  add("memmove", &::memmove);
  add("memset", &::memset);
  return symbols;
}

// Maps object code into this process, on the calling thread.
class Linker {
 public:
  Linker()
      : session_(unwrap(orc::SelfExecutorProcessControl::Create(
            nullptr, std::make_unique<orc::InPlaceTaskDispatcher>()))),
        layer_(session_),
        library_(session_.createBareJITDylib("kernels")) {
    session_.setErrorReporter([this](llvm::Error error) { cause_ = toString(std::move(error)); });
    unwrap(library_.define(orc::absoluteSymbols(runtime_symbols(session_))));
  }
  ~Linker() { llvm::consumeError(session_.endSession()); }
  Linker(const Linker&) = delete;
  Linker& operator=(const Linker&) = delete;

  std::pair<MachineCode, orc::ResourceTrackerSP> link(const std::string& name,
                                                      const std::string& object) {
    orc::ResourceTrackerSP tracker = library_.createResourceTracker();
    unwrap(layer_.add(tracker, llvm::MemoryBuffer::getMemBufferCopy(object)));
    auto symbol = session_.lookup({&library_}, name);
    if (!symbol) {
      llvm::consumeError(symbol.takeError());
      unload(*tracker);
      throw Error("cannot load a kernel: " + cause_);
    }
    return {{symbol->getAddress().toPtr<decltype(MachineCode::run)>()}, tracker};
  }

  static void unload(orc::ResourceTracker& tracker) { llvm::consumeError(tracker.remove()); }
  void forget_unloaded_names() { session_.getSymbolStringPool()->clearDeadEntries(); }

 private:
  orc::ExecutionSession session_;
  orc::ObjectLinkingLayer layer_;
  orc::JITDylib& library_;
  std::string cause_;
};

struct LoadedKernel : MachineCode {
  std::shared_ptr<Linker> linker;  // which owns the memory, and may outlive the Jit
  orc::ResourceTrackerSP tracker;
};

bool unload_if_idle(const std::shared_ptr<LoadedKernel>& kernel) {
  if (kernel.use_count() > 1) return false;
  Linker::unload(*kernel->tracker);
  return true;
}

std::string symbol_name(const CodeRequest& request) { return "kernel_" + digest(request.key); }

// Calls work(thread, item) for every item, on the calling thread and up to `threads - 1` new ones.
void share_out(size_t items, size_t threads, const std::function<void(size_t, size_t)>& work) {
  std::atomic<size_t> next = 0;
  std::vector<std::exception_ptr> failures(threads);
  const auto drain = [&](size_t thread) {
    try {
      for (size_t item = next++; item < items; item = next++) work(thread, item);
    } catch (...) {
      failures[thread] = std::current_exception();
      next = items;
    }
  };
  {
    std::vector<std::jthread> helpers;
    for (size_t thread = 1; thread < threads; ++thread) {
      try {
        helpers.emplace_back(drain, thread);
      } catch (const std::system_error&) {
        break;  // the threads that we did get will do it all
      }
    }
    drain(0);
  }
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace

struct Jit::State {
  State(Target chosen, const CacheOptions& options)
      : target(std::move(chosen)),
        disk(options.directory, target.triple + " " + target.cpu + " " + target.features,
             options.disk_bytes, options.is_read_only),
        kernels({.entries = options.loaded_kernels}, unload_if_idle) {}

  // Fills the gaps in `code` from memory, and returns one request for each key that is not there.
  std::vector<const CodeRequest*> look_up(std::span<const CodeRequest> requests,
                                          std::span<MachineCodeRef> code) {
    std::vector<const CodeRequest*> missing;
    llvm::DenseSet<llvm::StringRef> seen;
    const std::lock_guard lock(locks().tables);
    for (size_t index = 0; index < requests.size(); ++index) {
      if (code[index]) continue;
      if (const auto* found = kernels.find(requests[index].key)) {
        code[index] = *found;
      } else if (seen.insert(requests[index].key).second) {
        missing.push_back(&requests[index]);
      }
    }
    return missing;
  }

  void install(const CodeRequest& request, const std::string& object) {
    auto [code, tracker] = linker->link(symbol_name(request), object);
    auto kernel = std::make_shared<LoadedKernel>(LoadedKernel{code, linker, std::move(tracker)});
    const std::lock_guard lock(locks().tables);
    installed.push_back(kernels.insert(request.key, std::move(kernel)));
  }

  // Installs those that the disk holds, and leaves the others in `missing`.
  void read(std::vector<const CodeRequest*>& missing) {
    std::erase_if(missing, [&](const CodeRequest* request) {
      const std::optional<std::string> object = disk.find(request->key);
      if (!object) return false;
      install(*request, *object);
      ++counter("KernelsLoaded");
      return true;
    });
  }

  void compile(std::span<const CodeRequest* const> missing, int threads) {
    const Timed timed("KernelCompileTime", Activity::Compiling);
    const size_t workers = std::min<size_t>(std::max(threads, 1), missing.size());
    const bool first_time = generators.empty();
    if (first_time) stop_compiling_at_exit();
    while (generators.size() < workers) {
      generators.emplace_back(target, CodeGenerator::Output::Object);
    }
    std::mutex linking;
    share_out(missing.size(), workers, [&](size_t thread, size_t item) {
      const CodeRequest& request = *missing[item];
      const std::string object = generators[thread].compile(symbol_name(request), request.emit);
      disk.store(request.key, object);
      const std::lock_guard lock(linking);
      install(request, object);
      ++counter("KernelsCompiled");
    });
    if (first_time) stop_compiling_at_exit();  // LLVM makes some statics on first use
  }

  Target target;
  CodeCache disk;
  std::deque<CodeGenerator> generators;  // one for each compiling thread
  std::shared_ptr<Linker> linker = std::make_shared<Linker>();
  LruCache<std::string, std::shared_ptr<LoadedKernel>> kernels;
  std::vector<MachineCodeRef>
      installed;  // keeps new kernels from eviction until they are handed out
};

Jit::Jit(Target target, const CacheOptions& options)
    : state_(std::make_shared<State>(std::move(target), options)) {}

Jit::~Jit() {
  const std::lock_guard lock(locks().misses);
  // During exit LLVM's statics may be gone, so its objects are left to the operating system.
  static auto* const abandoned = new std::vector<std::shared_ptr<State>>;
  if (locks().exiting) abandoned->push_back(state_);
  state_.reset();
}

std::vector<MachineCodeRef> Jit::load(std::span<const CodeRequest> requests, int threads) {
  std::vector<MachineCodeRef> code(requests.size());
  if (state_->look_up(requests, code).empty()) return code;

  const Charge charge(Activity::Compiling);
  const std::lock_guard lock(locks().misses);
  require(!locks().exiting, "cannot compile while the process is exiting");
  // Another thread may have compiled some of them while we waited.
  std::vector<const CodeRequest*> missing = state_->look_up(requests, code);
  state_->read(missing);
  if (!missing.empty()) state_->compile(missing, threads);
  state_->look_up(requests, code);
  state_->installed.clear();
  state_->linker->forget_unloaded_names();
  return code;
}

std::string assembly(const Target& target, const CodeRequest& request) {
  const std::lock_guard lock(locks().misses);
  return CodeGenerator(target, CodeGenerator::Output::Assembly).compile("kernel", request.emit);
}

}  // namespace quickmatch::cpu
