// Turns LLVM IR into callable code, and remembers the result in memory and on disk.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/settings.h"
#include "cpu/target/target.h"

namespace llvm {
class Function;
}

namespace quickmatch::cpu {

// The code stays loaded for as long as this object lives.
struct MachineCode {
  void (*run)(const int64_t* arguments) = nullptr;
};
using MachineCodeRef = std::shared_ptr<const MachineCode>;

struct CodeRequest {
  std::string key;  // any bytes; equal keys mean equal code
  // Fills in the body of a `void (ptr)` function. Called only on a miss, from any thread.
  std::function<void(llvm::Function&)> emit;
};

struct CacheOptions {
  std::string directory = settings().cache_directory;  // empty for no cache on disk
  int64_t disk_bytes = settings().cache_bytes;
  size_t loaded_kernels = 4096;  // beyond this many, those that nobody holds are unloaded
  bool is_read_only = settings().cache_is_read_only;
};

// Safe to use from any number of threads.
class Jit {
 public:
  explicit Jit(Target target, const CacheOptions& options = {});
  ~Jit();
  Jit(const Jit&) = delete;
  Jit& operator=(const Jit&) = delete;

  // The code for each request. What neither cache holds is compiled, on up to `threads` threads.
  std::vector<MachineCodeRef> load(std::span<const CodeRequest> requests, int threads);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// What `load` would generate, as assembly text. Works for targets that this machine cannot run.
std::string assembly(const Target& target, const CodeRequest& request);

}  // namespace quickmatch::cpu
