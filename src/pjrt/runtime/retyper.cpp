#include "pjrt/runtime/retyper.h"

#include "backend/metrics.h"
#include "pjrt/text/writers.h"

namespace quickmatch::pjrt {
namespace {

constexpr size_t kMostPrograms = 512;

// The second parameter, if there is one, is where the part starts, counted in units.
std::string retyping(const Type& source, DType unit, const Type& type) {
  Function main;
  Term x = main.add_parameters({source}).front();
  if (type.bytes() < source.bytes()) {
    const Term start = main.add_parameters({{DType::I64, {}}}).front();
    x = main.add(form::DynamicSlice{}, {unit, {type.bytes() / size_of(unit)}},
                 {reinterpreted(x, {unit, {source.bytes() / size_of(unit)}}), start});
  }
  main.finish({reinterpreted(x, type)});
  return write_stablehlo(main);
}

}  // namespace

Program Retyper::program_for(const Type& source, DType unit, const Type& type) {
  const std::string key = join_text(source, unit, type);
  std::unique_lock lock(mutex_);
  if (const auto found = programs_.find(key); found != programs_.end()) return found->second;
  lock.unlock();
  Program program = client_->compile(retyping(source, unit, type), {type});
  lock.lock();
  if (programs_.size() == kMostPrograms) programs_.clear();
  programs_.emplace(key, program);
  return program;
}

Array Retyper::read(const Array& source, int64_t offset, const Type& type) {
  static std::atomic<int64_t>& reads = counter("PluginRetype");
  ++reads;
  const int64_t size = size_of(source.type.dtype);
  const DType unit = offset % size == 0 && type.bytes() % size == 0 ? source.type.dtype : DType::U8;
  std::vector<Array> arguments{source};
  if (type.bytes() < source.type.bytes()) {
    const int64_t start = offset / size_of(unit);
    arguments.push_back(client_->upload(&start, {DType::I64, {}}));
  }
  return client_->start(program_for(source.type, unit, type), arguments).front();
}

}  // namespace quickmatch::pjrt
