#include "harness/inner_loop.h"

#include <algorithm>
#include <sstream>

#include "cpu/codegen/emitter.h"
#include "cpu/jit/jit.h"

namespace quickmatch::testing {

std::string inner_loop(const cpu::Nest& nest, const cpu::Target& target,
                       const std::string& mnemonic) {
  const auto emit = [&](llvm::Function& function) { cpu::emit_nest(nest, target, function); };
  std::istringstream lines(cpu::assembly(target, {"", emit}));
  std::string label;
  std::string block;
  std::string best;
  int count = 0;
  int best_count = 0;
  for (std::string line; std::getline(lines, line);) {
    std::ranges::replace(line, '\t', ' ');
    if (line.starts_with(" {vex}")) line.erase(0, std::string_view(" {vex}").size());
    if (line.starts_with(".LBB")) {
      label = line.substr(0, line.find(':'));
      block = "loop:\n";
      count = 0;
    } else if (line.ends_with(' ' + label) && count > best_count) {
      best = block + ' ' + line.substr(0, line.size() - label.size()) + "loop\n";
      best_count = count;
    } else if (line.starts_with(' ') && !line.starts_with(" .")) {
      block += ' ' + line + '\n';
      count += line.starts_with(' ' + mnemonic) ? 1 : 0;
    }
  }
  return best;
}

}  // namespace quickmatch::testing
