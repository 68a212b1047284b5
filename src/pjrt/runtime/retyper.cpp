#include "pjrt/runtime/retyper.h"

#include "backend/metrics.h"
#include "pjrt/text/writers.h"
#include "support/errors.h"

namespace quickmatch::pjrt {
namespace {

// The second parameter, if there is one, is the part's offset in elements of `unit`.
std::string retyping_module(const Type& source, DType unit, const Type& type) {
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

LoadedExecutable Retyper::executable_for(const Type& source, DType unit, const Type& type) {
  const std::string key = join_text(source, unit, type);
  std::unique_lock lock(mutex_);
  if (const LoadedExecutable* const found = executables_.find(key)) return *found;
  lock.unlock();
  LoadedExecutable executable = client_->compile(retyping_module(source, unit, type), {type});
  lock.lock();
  return executables_.insert(key, std::move(executable));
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
  return client_->start(executable_for(source.type, unit, type), arguments).front();
}

}  // namespace quickmatch::pjrt
