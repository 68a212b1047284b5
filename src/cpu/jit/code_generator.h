// LLVM's code generator, set up once and used for one kernel after another.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "cpu/target/target.h"

namespace llvm {
class Function;
}

namespace quickmatch::cpu {

// For one thread at a time.
class CodeGenerator {
 public:
  enum class Output : uint8_t { Object, Assembly };

  CodeGenerator(Target target, Output output);
  ~CodeGenerator();
  CodeGenerator(const CodeGenerator&) = delete;
  CodeGenerator& operator=(const CodeGenerator&) = delete;

  // Compiles a `void (ptr)` function called `name`, whose body `emit` fills in.
  std::string compile(const std::string& name, const std::function<void(llvm::Function&)>& emit);

 private:
  struct Pipeline;
  Target target_;
  Output output_;
  std::unique_ptr<Pipeline> pipeline_;
};

}  // namespace quickmatch::cpu
