#include "bridge/dispatch/record_call.h"

#include <ATen/native/Resize.h>

#include <span>

#include "backend/metrics.h"
#include "bridge/device/generator.h"
#include "bridge/dispatch/analysis.h"
#include "bridge/dispatch/changing_shapes.h"
#include "bridge/dispatch/cpu_fallback.h"
#include "bridge/dispatch/recomputation.h"
#include "lazy/engine_lock.h"
#include "lazy/index_check.h"
#include "lazy/mode.h"
#include "lazy/observer.h"

namespace quickmatch::bridge {
namespace {

void count_fallback(const Operator& op, std::string_view reason) {
  TORCH_CHECK(lazy::mode() != Mode::Strict, op.name,
              " would be a fallback, which strict mode refuses: ", reason);
  op.fallback_calls->fetch_add(1, std::memory_order_relaxed);
}

bool any_argument(const Arguments& arguments, bool (*holds)(const lazy::Storage&)) {
  return std::ranges::any_of(arguments.tensors, [&](const Arguments::DeviceTensor& each) {
    return each.tensor->numel() > 0 && holds(*locate(*each.tensor, 1).storage);
  });
}

void require_values(const Arguments& arguments, std::string_view reason) {
  TORCH_CHECK(
      !lazy::is_capturing() && !any_argument(arguments, lazy::is_symbolic), arguments.op.name,
      " cannot be recorded without its arguments' values, which a placeholder lacks: ", reason);
}

Results moved_from(Stack stack) {
  return {std::make_move_iterator(stack.begin()), std::make_move_iterator(stack.end())};
}

Results run_eagerly(const Arguments& arguments, std::string_view reason) {
  require_values(arguments, reason);
  const lazy::FlushScope flush_scope({kNeedsValues, arguments.op.name});
  Results results = moved_from(run_on_cpu(arguments));
  count_eager_fallback(arguments.op, reason);
  return results;
}

Results run_small_call(const Arguments& arguments) {
  static std::atomic<int64_t>& calls = counter("SmallCallsRunAtOnce");
  Results results = moved_from(run_on_cpu(arguments));
  ++calls;
  if (lazy::Observer* const current = lazy::observer())
    current->ran_at_once(arguments.op.name, "it is small, and its shapes keep changing");
  return results;
}

// Whether the call writes to memory that another of its tensors shares in a way that eager may
// refuse. As in eager, only dense tensors are examined.
bool has_suspect_overlap(const Arguments& arguments, const Signature& signature,
                         std::span<const lazy::Location> locations) {
  constexpr int kMaxExamined = 4;  // an optimizer's long lists would take quadratic time
  int examined = 0;
  for (int first = 0; first < signature.arguments && examined < kMaxExamined; ++first) {
    const lazy::Footprint& target = signature.tensors[first];
    if (!target.written || !target.dense || target.bytes == 0) continue;
    ++examined;
    for (int second = 0; second < signature.arguments; ++second) {
      const lazy::Footprint& other = signature.tensors[second];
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
  c10::SmallVector<lazy::Location, 8> locations;
  for (int index = 0; index < signature->arguments; ++index) {
    locations.push_back(locate(*arguments.tensors[index].tensor, signature->tensors[index].bytes));
  }
  if (has_suspect_overlap(arguments, *signature, locations)) [[unlikely]] {
    return run_eagerly(arguments, "it writes to memory that it also reads");
  }
  bool can_fail = signature->can_fail;
  if (!signature->index_ranges.empty()) {
    const lazy::Verdict verdict = lazy::check_indices(*signature, locations);
    if (verdict == lazy::Verdict::Bad) [[unlikely]] {
      const lazy::FlushScope flush_scope({"has an index that is out of range", op.name, true});
      return run_eagerly(arguments, "it seemed to have an index that is out of range");
    }
    can_fail = verdict == lazy::Verdict::Unknown || !signature->body;
  }
  if (signature->handling == Handling::Lower) {
    op.lowered_calls->fetch_add(1, std::memory_order_relaxed);
  } else {
    count_fallback(op, signature->reason);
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
  // A captured function draws new keys each time that it is replayed.
  if (signature->takes_key)
    arguments.scalars.push_back(lazy::is_capturing() ? 0 : draw_key(arguments.values));
  separate_recomputation();
  lazy::record(std::move(signature), locations, arguments.scalars, can_fail);
  return results;
}

// For a call whose signature, or whose error, only a real run can determine.
Results run_and_learn(Analysis& analysis, const Arguments& arguments) {
  require_values(arguments, analysis.reason());
  const bool breaks_graph = any_argument(arguments, lazy::is_pending);
  ResultMetadata metadata;
  Stack results = [&] {
    const lazy::FlushScope flush_scope(
        {"had to be run to learn its results' shapes", arguments.op.name, true});
    return run_on_cpu(arguments, &metadata);
  }();
  analysis.report_failed_lowering();
  // After a resize, the tensors no longer fit the key.
  const std::shared_ptr<const Signature> signature =
      metadata.resizes.empty() ? analysis.after_running(std::move(metadata)) : nullptr;
  // This graph break is allowed only if the next such call will not cause one.
  if (breaks_graph && (!signature || signature->handling == Handling::RunEagerly)) {
    lazy::require_flush_allowed({kNeedsValues, arguments.op.name});
  }
  count_eager_fallback(arguments.op, analysis.reason());
  return moved_from(std::move(results));
}

}  // namespace

void count_eager_fallback(const Operator& op, std::string_view reason) {
  count_fallback(op, reason);
  if (lazy::Observer* const current = lazy::observer()) current->ran_at_once(op.name, reason);
}

Results record_call(const Operator& op, c10::ArrayRef<c10::IValue> values) {
  if (op.form != Form::Functional && is_running_meta_function()) [[unlikely]] {
    return Results(op.returned_arguments.size());
  }
  const Charge charge(Activity::Recording);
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
    const lazy::BlockingScope blocking;
    if (prepare_to_run_at_once(arguments)) return run_small_call(arguments);
    Analysis analysis(arguments, std::move(guards));
    signature = analysis.without_running();
    if (!signature) return run_and_learn(analysis, arguments);
  }
  if (signature->handling == Handling::RunEagerly) return run_eagerly(arguments, signature->reason);
  if (signature->handling != Handling::Resize) return record_with(std::move(signature), arguments);
  for (const auto& [index, geometry] : signature->resizes) {
    const at::Tensor& tensor = *arguments.tensors[index].tensor;
    at::native::resize_output_check(tensor, geometry.sizes);  // warns as eager does
    resize_to(tensor, geometry.sizes, at::IntArrayRef(geometry.strides));
  }
  return record_call(op, values);
}

}  // namespace quickmatch::bridge
