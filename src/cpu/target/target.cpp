#include "cpu/target/target.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringMap.h>
#include <llvm/TargetParser/Host.h>

#include <algorithm>
#include <vector>

#include "support/errors.h"

namespace quickmatch::cpu {
namespace {

Target describe(std::string triple, std::string cpu, std::string features) {
  Target target{std::move(triple), std::move(cpu), std::move(features)};
  if (target.has("avx512f")) {
    target.vector_bytes = 64;
  } else if (target.has("avx2")) {
    target.vector_bytes = 32;
  }
  if (target.has("avx512f") || !target.is_x86()) target.vector_registers = 32;
  return target;
}

Target detect_host() {
  std::vector<std::string> features;
  for (const auto& feature : llvm::sys::getHostCPUFeatures()) {
    features.push_back((feature.second ? "+" : "-") + feature.first().str());
  }
  std::ranges::sort(features);
  return describe(llvm::sys::getProcessTriple(), llvm::sys::getHostCPUName().str(),
                  llvm::join(features, ","));
}

}  // namespace

bool Target::has(const std::string& feature) const {
  const std::string wanted = "+" + feature;
  for (size_t at = features.find(wanted); at != std::string::npos;
       at = features.find(wanted, at + 1)) {
    const size_t end = at + wanted.size();
    if (end == features.size() || features[end] == ',') return true;
  }
  return false;
}

bool Target::is_x86() const { return triple.starts_with("x86_64"); }

Target Target::host() {
  static const Target* const kHost = new Target(detect_host());  // usable during exit
  return *kHost;
}

Target Target::named(const std::string& name) {
  const std::string x86 = "x86_64-unknown-linux-gnu";
  const std::string avx2 = "+sse2,+sse4.1,+avx,+avx2,+fma,+f16c";
  if (name == "sse2") return describe(x86, "x86-64", "+sse2");
  if (name == "avx2") return describe(x86, "x86-64-v3", avx2);
  if (name == "avx512") {
    return describe(x86, "x86-64-v4", avx2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl");
  }
  if (name == "neon") return describe("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon");
  throw Error("unknown target '" + name + "': expected sse2, avx2, avx512 or neon");
}

}  // namespace quickmatch::cpu
