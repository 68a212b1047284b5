#include "bridge/dispatch/record_call.h"

#include <ATen/native/Resize.h>

#include "bridge/device/generator.h"
#include "bridge/device/process.h"
#include "bridge/dispatch/analysis.h"
#include "lazy/mode.h"
#include "lazy/observer.h"

namespace quickmatch::bridge {
namespace {

void count_library_call(const Operator& op, std::string_view reason) {
  TORCH_CHECK(mode() != Mode::Strict, op.name,
              " would be a library call, which the strict mode refuses: ", reason);
  op.library_calls->fetch_add(1, std::memory_order_relaxed);
}

void count_call_at_once(const Operator& op, std::string_view reason) {
  count_library_call(op, reason);
  if (Watcher* const current = watcher()) current->ran_at_once(op.name, reason);
}

bool any_argument(const Arguments& arguments, bool (*holds)(const Storage&)) {
  return std::ranges::any_of(arguments.tensors, [&](const Arguments::DeviceTensor& each) {
    return each.tensor->numel() > 0 && holds(*locate(*each.tensor, 1).storage);
  });
}

void require_values(const Arguments& arguments, std::string_view reason) {
  TORCH_CHECK(
      !is_capturing() && !any_argument(arguments, is_symbolic), arguments.op.name,
      " cannot be recorded without its arguments' values, which a placeholder lacks: ", reason);
}

constexpr std::string_view kNeedsValues = "needs its arguments' values at once";

Results run_at_once(const Arguments& arguments, std::string_view reason) {
  require_values(arguments, reason);
  const Because because({kNeedsValues, arguments.op.name});
  Observation observation;
  Stack results = run_now(arguments, observation);
  count_call_at_once(arguments.op, reason);
  return {results.begin(), results.end()};
}

// Whether the call writes to memory that another of its tensors shares in a way that eager may
// refuse. As in eager, only dense tensors are examined.
bool has_suspect_overlap(const Arguments& arguments, const Signature& signature,
                         std::span<const Location> locations) {
  constexpr int kMostExamined = 4;  // an optimizer's long lists would take quadratic time
  int examined = 0;
  for (int first = 0; first < signature.arguments && examined < kMostExamined; ++first) {
    const Footprint& target = signature.tensors[first];
    if (!target.written || !target.dense || target.bytes == 0) continue;
    ++examined;
    for (int second = 0; second < signature.arguments; ++second) {
      const Footprint& other = signature.tensors[second];
      if (second == first || locations[second].storage != locations[first].storage) continue;
      const int64_t distance = locations[second].offset - locations[first].offset;
      if (!other.dense || distance >= target.bytes || -distance >= other.bytes) continue;
      const bool is_same =
          distance == 0 && other.window == target.window && other.bytes == target.bytes;
      if (!is_same || !arguments.op.is_pointwise) return true;
    }
  }
  return false;
}

Results record_with(std::shared_ptr<const Signature> signature, Arguments& arguments) {
  const Operator& op = arguments.op;
  llvm::SmallVector<Location, 8> locations;
  for (int index = 0; index < signature->arguments; ++index) {
    locations.push_back(locate(*arguments.tensors[index].tensor, signature->tensors[index].bytes));
  }
  if (has_suspect_overlap(arguments, *signature, locations)) [[unlikely]] {
    return run_at_once(arguments, "it writes to memory that it also reads");
  }
  if (signature->treatment == Treatment::Lower) {
    op.lowered_calls->fetch_add(1, std::memory_order_relaxed);
  } else {
    count_library_call(op, signature->reason);
  }

  auto geometry = signature->results.begin();
  const auto next_result = [&] {
    if (geometry == signature->results.end()) return at::Tensor();
    const Geometry& result = *geometry++;
    if (!result.defined()) return at::Tensor();
    const int64_t bytes = signature->tensors[locations.size()].bytes;
    at::Tensor tensor = blank_tensor(result, bytes);
    locations.push_back(locate(tensor, bytes));
    return tensor;
  };
  Results results;
  for (const auto [kind, length] : signature->returns) {
    if (kind == Return::Kind::Tensor) {
      results.emplace_back(next_result());
    } else if (kind == Return::Kind::List) {
      c10::List<at::Tensor> list;
      for (int element = 0; element < length; ++element) list.push_back(next_result());
      results.emplace_back(std::move(list));
    } else {
      results.push_back(kind == Return::Kind::Argument ? c10::IValue() : c10::IValue(0));
    }
  }
  invariant(locations.size() == signature->tensors.size(), "too many results for ", op.name);
  // A replay draws its own keys.
  if (signature->takes_key)
    arguments.scalars.push_back(is_capturing() ? 0 : draw_key(arguments.values));
  record(std::move(signature), locations, arguments.scalars);
  return results;
}

// Only running the call can tell what it is, or what is wrong with it.
Results run_and_learn(Analysis& analysis, const Arguments& arguments) {
  require_values(arguments, analysis.reason());
  const bool cuts = any_argument(arguments, is_pending);
  Observation observation;
  Stack results = [&] {
    const Because because({"had to be run to learn its results' shapes", arguments.op.name, true});
    return run_now(arguments, observation);
  }();
  analysis.report_failed_lowering();
  // After a resize, the tensors no longer fit the key.
  const std::shared_ptr<const Signature> signature =
      observation.resizes.empty() ? analysis.after_running(std::move(observation)) : nullptr;
  // The cut is excused only if the next such call will not make one.
  if (cuts && (!signature || signature->treatment == Treatment::RunNow)) {
    require_cut_allowed({kNeedsValues, arguments.op.name});
  }
  count_call_at_once(arguments.op, analysis.reason());
  return {results.begin(), results.end()};
}

}  // namespace

Results record_call(const Operator& op, c10::ArrayRef<c10::IValue> values) {
  if (op.form != Form::Functional && is_running_meta_function()) [[unlikely]] {
    return Results(op.returned_arguments.size());
  }
  Arguments arguments(op, values);
  if (!arguments.host_tensors.empty()) [[unlikely]] {
    Stack moved = values.vec();
    for (const Place place : arguments.host_tensors) {
      set_value_at(moved, place, value_at(values, place).toTensor().to(device()));
    }
    return record_call(op, moved);
  }

  std::vector<Guard> guards;
  std::shared_ptr<const Signature> signature = find_signature(arguments, guards);
  if (!signature) [[unlikely]] {
    const Busy busy;
    Analysis analysis(arguments, std::move(guards));
    signature = analysis.without_running();
    if (!signature) return run_and_learn(analysis, arguments);
  }
  if (signature->treatment == Treatment::RunNow) return run_at_once(arguments, signature->reason);
  if (signature->treatment != Treatment::Resize)
    return record_with(std::move(signature), arguments);
  for (const auto& [index, geometry] : signature->resizes) {
    const at::Tensor& tensor = *arguments.tensors[index].tensor;
    at::native::resize_output_check(tensor, geometry.sizes);  // warns as eager does
    resize_to(tensor, geometry.sizes, at::IntArrayRef(geometry.strides));
  }
  return record_call(op, values);
}

}  // namespace quickmatch::bridge
