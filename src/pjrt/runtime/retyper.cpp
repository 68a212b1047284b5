#include "pjrt/runtime/retyper.h"

#include "backend/metrics.h"
#include "pjrt/buckets/repack.h"
#include "pjrt/text/windows.h"
#include "support/errors.h"

namespace quickmatch::pjrt {
namespace {

// Up to this size, a trip through the host is quicker than compiling a module.
constexpr int64_t kMaxHostBytes = int64_t{4} << 20;
// And up to this size it is as quick as running one, unless the host has to wait.
constexpr int64_t kTinyBytes = int64_t{16} << 10;

Terms add_numbers(Function& main, int64_t count) {
  const Term all = main.add_parameters({{DType::I64, {count}}}).front();
  Terms numbers;
  for (int64_t index = 0; index < count; ++index)
    numbers.push_back(read_window(all, {{}, {}, index}));
  return numbers;
}

// Its number is the part's offset in elements of `unit`.
Function retyping(const Type& source, DType unit, const Type& type) {
  Function main;
  Term x = main.add_parameters({source}).front();
  const Term start = add_numbers(main, 1).front();
  if (type.bytes() < source.bytes()) {
    x = main.add(form::DynamicSlice{}, {unit, {type.bytes() / size_of(unit)}},
                 {reinterpreted(x, {unit, {source.bytes() / size_of(unit)}}), start});
  }
  main.finish({reinterpreted(x, type)});
  return main;
}

// Its numbers are the sizes of the source's contents, those of the part, and the part's offset.
Function repadding(const Type& source, const Type& type) {
  Function main;
  const Term x = main.add_parameters({source}).front();
  const Terms all = add_numbers(main, source.rank() + type.rank() + 1);
  const Span<Term> numbers(all);
  const Term part =
      repack(reshaped(x, {source.elements()}), {source.shape, numbers.take_front(source.rank())},
             {type.shape, numbers.slice(source.rank(), type.rank())}, numbers.back());
  main.finish({reshaped(part, type.shape)});
  return main;
}

}  // namespace

ArrayRef Retyper::run(const std::string& key, FunctionRef<Function()> write, const ArrayRef& source,
                      DimsRef numbers, const PaddedType& type) {
  std::unique_lock lock(mutex_);
  const ModuleRef* const found = modules_.find(key);
  ModuleRef module = found != nullptr ? *found : nullptr;
  if (!module) {
    lock.unlock();
    module = queue_.client().compile(write());
    lock.lock();
    modules_.insert(key, module);
  }
  lock.unlock();
  const ArrayRef uploaded = queue_.upload(numbers.data(), {{DType::I64, {std::ssize(numbers)}}});
  Launch launch{module, {type}, {source, uploaded}};
  if (type.type.bytes() == source->type().type.bytes()) launch.updates = {{0, 0}};
  return queue_.start(launch).front();
}

ArrayRef Retyper::read(const ArrayRef& source, int64_t offset, const PaddedType& type) {
  static std::atomic<int64_t>& reads = counter("PluginRetype");
  ++reads;
  const PaddedType& from = source->type();
  const int64_t size = size_of(from.type.dtype);
  // By way of the host, it would lose its sharding.
  const bool is_at_hand = from.type.bytes() <= kTinyBytes && queue_.is_ready(*source) &&
                          queue_.client().device_count() == 1;
  if (!from.is_padded() && !type.is_padded() && !is_at_hand) {
    const DType unit =
        offset % size == 0 && type.type.bytes() % size == 0 ? from.type.dtype : DType::U8;
    const auto write = [&] { return retyping(from.type, unit, type.type); };
    return run(join_text(from.type, unit, type.type), write, source, {offset / size_of(unit)},
               type);
  }
  if (from.type.bytes() > kMaxHostBytes && from.type.dtype == type.type.dtype &&
      offset % size == 0) {
    Dims numbers = from.type.shape;
    numbers.append(type.type.shape);
    numbers.push_back(offset / size);
    const auto write = [&] { return repadding(from.whole(), type.whole()); };
    return run(join_text(from.whole(), " padded ", type.whole()), write, source, numbers, type);
  }
  std::vector<uint8_t> bytes(from.type.bytes());
  queue_.download(*source, bytes.data());
  if (type.type.dtype == DType::Bool) {
    for (uint8_t& byte : bytes) byte = byte != 0 ? 1 : 0;
  }
  return queue_.upload(bytes.data() + offset, type);
}

}  // namespace quickmatch::pjrt
