#include "bridge/dispatch/analysis.h"

#include <ATen/Version.h>
#include <c10/util/ScopeExit.h>

#include "backend/metrics.h"
#include "bridge/device/backend_selection.h"
#include "bridge/dispatch/cpu_fallback.h"
#include "bridge/dispatch/index_ranges.h"
#include "bridge/dispatch/result_strides.h"
#include "lazy/mode.h"
#include "passes/dead_code.h"

namespace quickmatch::bridge {
namespace {

using lowering::decline_unless;
using lowering::Declined;
using lowering::Question;

thread_local bool running_meta_function = false;

// Throws what the meta function throws. An in-place form has no new results.
ResultMetadata run_meta_function(const Arguments& arguments,
                                 const c10::OperatorHandle& structured) {
  Stack stack = arguments.values.slice(0, structured.schema().arguments().size()).vec();
  const bool outer = std::exchange(running_meta_function, true);
  const auto restore = c10::make_scope_exit([&] { running_meta_function = outer; });
  structured.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional,
                                     stack);
  return metadata_of(operator_for(structured), stack);
}

// A lowering's view of one call.
class LoweringCall final : public lowering::Call {
 public:
  using Ask = std::function<std::optional<int64_t>(const Question&)>;

  LoweringCall(const Arguments& call, Ask ask) : call_(call), ask_(std::move(ask)) {
    default_dtype = to_dtype(c10::get_default_dtype_as_scalartype()).value_or(DType::F32);
    for (int index = 0; index < std::ssize(call.values); ++index) {
      if (call.op.parameters[index].is_hidden) continue;
      arguments.push_back(argument(call.values[index], index));
    }
  }

  std::optional<DType> out_dtype() override {
    knows_out_dtype = true;
    for (const auto& [tensor, place] : call_.tensors) {
      if (call_.op.parameters[place.argument].is_out) return to_dtype(tensor->scalar_type());
    }
    return std::nullopt;
  }

  Value random_key() override {
    takes_key = true;
    return scalar(graph, std::ssize(call_.scalars), DType::I64);
  }

  int64_t int4_block_columns() const override {
    const std::string capability = at::get_cpu_capability();
    return capability == "AVX512" ? 64 : capability == "AVX2" ? 32 : 0;
  }

  std::optional<int64_t> answer(const Question& question) override { return ask_(question); }

  bool knows_out_dtype = false;
  bool takes_key = false;

 private:
  lowering::Argument argument(const c10::IValue& value, int index) {
    const Operator::Parameter& parameter = call_.op.parameters[index];
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return {};
    if (value.isTensor()) return tensor(value);
    if (value.isString()) return value.toStringRef();
    if (value.isList()) return list(value, parameter);
    if (parameter.is_number) return next_scalar();
    if (parameter.is_dtype) return to_dtype(value.toScalarType()).value_or(DType::F32);
    return integer(value);
  }

  lowering::Argument list(const c10::IValue& value, const Operator::Parameter& parameter) {
    const auto each = [&]<typename List>(List list, auto convert) {
      for (const c10::IValue& element : value.toListRef()) list.push_back(convert(element));
      return list;
    };
    if (parameter.is_number) {
      return each(std::vector<lowering::Scalar>(), [&](auto&) { return next_scalar(); });
    }
    if (value.isIntList() || value.isSymIntList() || value.isBoolList())
      return each(Dims(), integer);
    return each(std::vector<lowering::Tensor>(), [&](auto& element) { return tensor(element); });
  }

  static int64_t integer(const c10::IValue& value) {
    return value.isBool() ? int64_t{value.toBool()} : value.toInt();
  }

  // Tensors and scalars come up in the order in which Arguments met them.
  lowering::Scalar next_scalar() {
    const int index = scalars_seen_++;
    return {*this, index, call_.scalar_sites[index].kind};
  }

  lowering::Tensor tensor(const c10::IValue& value) {
    if (value.isNone() || !value.toTensor().defined()) return {};
    const at::Tensor& source = value.toTensor();
    const std::optional<DType> dtype = to_dtype(source.scalar_type());
    if (!dtype) throw Declined(join_text("the IR has no type ", source.scalar_type()));
    decline_unless(!source.is_conj() && !source.is_neg(), "an argument is a negated view");
    if (source.is_cpu()) {
      const lowering::Scalar number = next_scalar();
      return {number.as(*dtype), {}, source.unsafeGetTensorImpl()->is_wrapped_number(), number};
    }
    const int operand = tensors_seen_++;
    return {parameter(graph, operand, {*dtype, to_dims(source.sizes())}), to_dims(source.strides()),
            false, std::nullopt, operand};
  }

  const Arguments& call_;
  Ask ask_;
  int scalars_seen_ = 0;
  int tensors_seen_ = 0;
};

// The device tensors that take a lowering's results, in order.
std::vector<int> targets_of(const Arguments& arguments) {
  std::vector<int> targets;
  for (int index = 0; index < std::ssize(arguments.tensors); ++index) {
    const int argument = arguments.tensors[index].place.argument;
    const bool is_self = arguments.op.form == Form::InPlace && argument == 0;
    if (is_self || arguments.op.parameters[argument].is_out) targets.push_back(index);
  }
  return targets;
}

std::vector<Return> returns_of(const Operator& op, size_t results) {
  const c10::OperatorHandle handle = op.handle();
  const auto& schema = handle.schema().returns();
  std::vector<Return> returns;
  for (size_t index = 0; index < schema.size(); ++index) {
    const c10::TypeKind kind = schema[index].type()->kind();
    if (op.returned_arguments[index]) {
      returns.push_back({Return::Kind::Argument});
    } else if (kind == c10::TypeKind::ListType) {
      returns.push_back({Return::Kind::List, static_cast<int>(results / schema.size())});
    } else {
      returns.push_back(
          {kind == c10::TypeKind::TensorType ? Return::Kind::Tensor : Return::Kind::Zero});
    }
  }
  return returns;
}

Geometry result_geometry(const Arguments& arguments, const LoweringCall& lowered, int index,
                         Value value, const std::optional<ResultMetadata>& meta) {
  if (!value) return {};
  const bool is_overridden = std::ranges::any_of(
      lowered.layouts, [&](const auto& layout) { return layout.result == index; });
  if (!meta || index >= std::ssize(meta->results) || is_overridden) {
    return {to_scalar_type(value.dtype()), value.shape(),
            result_strides(arguments, lowered.layouts, index, value.shape())};
  }
  const Geometry& expected = meta->results[index];
  const bool type_fits = lowered.knows_out_dtype || expected.type == to_scalar_type(value.dtype());
  require(type_fits && expected.sizes == value.shape(), "its lowering gives ", value.type(),
          " where its meta function gives ", expected.type, at::IntArrayRef(expected.sizes));
  return {to_scalar_type(value.dtype()), expected.sizes, expected.strides};
}

// Operators differ in whether an out= form may cast its result, so such calls fall back.
Value cast_to_target(const Operator& op, Value value, const at::Tensor& target) {
  const at::ScalarType type = to_scalar_type(value.dtype());
  const bool may_cast = op.form == Form::InPlace;
  const std::optional<DType> dtype = to_dtype(target.scalar_type());
  if (!dtype || target.is_neg() ||
      (type != target.scalar_type() && !(may_cast && at::canCast(type, target.scalar_type())))) {
    throw Declined(join_text("its ", type, " result goes to a ", target.scalar_type(), " tensor"));
  }
  return convert(value, *dtype);
}

void describe_behaviour(const Arguments& arguments, Signature& signature) {
  const Operator& op = arguments.op;
  const bool has_only_integers =
      std::ranges::all_of(signature.tensors, [](const lazy::Footprint& footprint) {
        return !footprint.opaque && !is_float(footprint.dtype);
      });
  signature.is_cheap = op.is_aten && !op.multiplies_matrices &&
                       (has_only_integers || op.is_pointwise ||
                        std::ranges::none_of(signature.tensors, &lazy::Footprint::read));
  signature.index_ranges = index_ranges_of(arguments);
  signature.is_reproducible = arguments.state.is_deterministic;
  if (op.multiplies_matrices) signature.allows_tf32 = arguments.allows_tf32;
  signature.can_fail = !signature.body;
  for (NodeId id = 0; signature.body && id < signature.body->size(); ++id) {
    const Op kind = (*signature.body)[id].op;
    signature.can_fail |= kind == Op::Check;
    signature.convolves |=
        kind == Op::Conv || kind == Op::ConvInputGrad || kind == Op::ConvWeightGrad;
  }
}

// Fusion gains less on such a call than a slow kernel loses.
bool is_large(const Signature& signature) {
  constexpr int64_t kMinElements = 1 << 15;
  const Graph& body = *signature.body;
  return std::ranges::any_of(body.outputs,
                             [&](NodeId id) { return body[id].type.elements() >= kMinElements; });
}

bool is_only_lowered(const Operator& op) {
  return op.is_random || !op.handle().hasComputedKernelForDispatchKey(c10::DispatchKey::CPU);
}

}  // namespace

bool is_running_meta_function() { return running_meta_function; }

Analysis::Analysis(const Arguments& arguments, std::vector<Guard> guards)
    : arguments_(arguments), op_(arguments.op), guards_(std::move(guards)) {}

std::shared_ptr<const Signature> Analysis::without_running() {
  const bool lowers =
      op_.lowering != nullptr && (lazy::mode() != Mode::Reference || is_only_lowered(op_));
  std::optional<ResultMetadata> meta;
  // With a mask among its indices, the meta function of `index` would flush.
  if (lowers && op_.structured && (has_static_results() || !op_.has(Quirk::DynamicOnlyByMask))) {
    try {
      meta = run_meta_function(arguments_, *op_.structured);
    } catch (const c10::Error& error) {
      reason_ = error.what_without_backtrace();
      return nullptr;
    }
  }

  if (lowers) {
    try {
      return finish(lower(meta));
    } catch (const Declined& declined) {
      reason_ = declined.what();
    } catch (const std::exception& error) {
      reason_ = error.what();
      lowering_failed_ = true;
    }
  }
  if (!has_static_results()) return nullptr;
  // The meta function is not enough for a fallback: the kernel itself refuses many types.
  std::optional<ResultMetadata> metadata = dry_run(arguments_);
  if (!metadata) return nullptr;
  report_failed_lowering();
  return as_fallback(std::move(*metadata));
}

void Analysis::report_failed_lowering() {
  if (!std::exchange(lowering_failed_, false)) return;
  reason_ = join_text("internal error in Quickmatch, please report it: the lowering of ", op_.name,
                      " failed on arguments that eager accepts: ", reason_);
  ++counter("LoweringErrors");
  if (lazy::mode() != Mode::Strict && !op_.has_warned_of_lowering_error.exchange(true)) {
    TORCH_WARN(reason_, ". The call falls back to PyTorch's CPU kernel.");
  }
}

std::shared_ptr<const Signature> Analysis::after_running(ResultMetadata metadata) {
  // One run proves nothing about the shapes of an operator that is not PyTorch's.
  if (!op_.is_described_by_fake_kernel && has_static_results())
    return as_fallback(std::move(metadata));
  return finish(start(Handling::RunEagerly));
}

bool Analysis::has_static_results() const {
  if (!arguments_.has_key || op_.returns_views) return false;
  if (op_.is_random && !op_.has_generator) return false;
  if (!op_.has(Quirk::DynamicOnlyByMask)) return op_.has_static_results;
  return std::ranges::none_of(arguments_.tensors, [](const Arguments::DeviceTensor& each) {
    const at::ScalarType type = each.tensor->scalar_type();
    return each.place.argument == 1 && (type == at::kBool || type == at::kByte);
  });
}

std::optional<int64_t> Analysis::ask(const Question& question) {
  if (asked_ < guards_.size() && guards_[asked_].first == question) return guards_[asked_++].second;
  guards_.resize(asked_++);
  return guards_.emplace_back(question, arguments_.answer(question)).second;
}

std::shared_ptr<Signature> Analysis::start(Handling handling) const {
  auto signature = std::make_shared<Signature>();
  signature->handling = handling;
  if (handling != Handling::Lower) signature->reason = reason_;
  signature->name = op_.name;
  signature->is_only_lowered = is_only_lowered(op_);
  signature->arguments = static_cast<int>(arguments_.tensors.size());
  for (const auto& each : arguments_.tensors) {
    signature->tensors.push_back(Geometry::of(*each.tensor).footprint());
  }
  return signature;
}

std::shared_ptr<Signature> Analysis::lower(const std::optional<ResultMetadata>& meta) {
  decline_unless(arguments_.fits_ir, "the IR has no type for one of its arguments");
  // Autograd passes an undefined tensor for a gradient that is zero.
  const c10::ArrayRef<c10::IValue> given = arguments_.values;
  decline_unless(
      given.empty() || !given[0].isTensor() || given[0].toTensor().defined() ||
          op_.handle().schema().arguments()[0].type()->kind() == c10::TypeKind::OptionalType,
      "its first argument is undefined");
  LoweringCall lowered(arguments_, [this](const Question& question) { return ask(question); });
  const std::vector<Value> values = op_.lowering->build(lowered);
  const std::shared_ptr<Signature> signature = start(Handling::Lower);

  std::vector<Value> written(arguments_.tensors.size());
  for (const auto& [operand, value] : lowered.writes) {
    decline_unless(operand >= 0, "it would write to a CPU tensor");
    written[operand] = value;
  }
  const std::vector<int> targets = targets_of(arguments_);
  require(op_.form == Form::Functional || targets.size() == values.size(),
          "its results and their tensors differ in number");
  for (int index = 0; index < std::ssize(values); ++index) {
    const Value value = values[index];
    if (op_.form == Form::Functional) {
      signature->results.push_back(result_geometry(arguments_, lowered, index, value, meta));
      if (value) written.push_back(value);
    } else if (value) {
      const at::Tensor& target = *arguments_.tensors[targets[index]].tensor;
      written[targets[index]] = cast_to_target(op_, value, target);
      if (to_dims(target.sizes()) == value.shape()) continue;
      decline_unless(op_.form == Form::Out, "its result does not have the shape of `self`");
      // Most operators resize such a tensor, but some, like arange, fill it as it is.
      decline_unless(target.numel() != value.elements() || target.numel() == 0,
                     "its out= tensor has as many elements in another shape");
      signature->resizes.emplace_back(targets[index],
                                      result_geometry(arguments_, lowered, index, value, meta));
    }
  }
  if (!signature->resizes.empty()) return signature;

  for (size_t index = 0; index < written.size(); ++index) {
    if (!written[index]) continue;
    lowered.graph.outputs.push_back(written[index].id());
    if (index >= arguments_.tensors.size()) continue;
    lazy::Footprint& footprint = signature->tensors[index];
    invariant(written[index].type() == Type{footprint.dtype, footprint.window.shape},
              "the lowering of ", op_.name, " writes a ", written[index].type(),
              " that does not fit");
    footprint.written = true;
  }
  const Graph& body = signature->body.emplace(remove_dead_code(std::move(lowered.graph)));
  for (NodeId id = 0; id < body.size(); ++id) {
    if (body[id].op == Op::Parameter) signature->tensors[body[id].ints[0]].read = true;
  }
  signature->returns = returns_of(op_, values.size());
  signature->takes_key = lowered.takes_key;
  signature->prefers_fallback = lowered.prefers_cpu_kernel && is_large(*signature) &&
                                lazy::mode() == Mode::Compile && !runs_on_plugin();
  return signature;
}

std::shared_ptr<const Signature> Analysis::as_fallback(ResultMetadata metadata) {
  const std::shared_ptr<Signature> signature = start(Handling::Fallback);
  bool reads = false;
  for (size_t index = 0; index < arguments_.tensors.size(); ++index) {
    const Operator::Parameter& parameter = op_.parameters[arguments_.tensors[index].place.argument];
    signature->tensors[index].read = !parameter.is_out;
    signature->tensors[index].written = parameter.is_written;
    reads |= !parameter.is_out;
  }
  if (op_.form == Form::InPlace && op_.has(Quirk::OverwritesSelf)) {
    signature->tensors[0].read = false;
  }
  // A scalar that might decide a shape becomes a guard. Any other stays data.
  for (int index = 0; index < std::ssize(arguments_.scalar_sites); ++index) {
    const Operator::Parameter& parameter =
        op_.parameters[arguments_.scalar_sites[index].place.argument];
    if (!reads || parameter.is_float || (parameter.is_number && !op_.is_aten)) {
      ask({Question::Kind::Value, index});
    }
  }
  signature->results = std::move(metadata.results);
  signature->returns = std::move(metadata.returns);
  signature->resizes = std::move(metadata.resizes);
  signature->takes_key = op_.has_generator || op_.is_custom;
  signature->runs_once = op_.is_custom;
  return finish(signature);
}

std::shared_ptr<const Signature> Analysis::finish(std::shared_ptr<Signature> signature) {
  for (const auto& resize : signature->resizes) signature->tensors[resize.first].written = true;
  const bool overlaps =
      std::ranges::any_of(signature->tensors, [](const lazy::Footprint& footprint) {
        return footprint.written && !footprint.window.is_injective();
      });
  if (overlaps) {
    reason_ = "it writes to a tensor whose elements may share memory";
    signature = start(Handling::RunEagerly);
  } else if (!signature->resizes.empty()) {
    signature->handling = Handling::Resize;
  } else if (signature->handling != Handling::RunEagerly) {
    for (const Geometry& result : signature->results) {
      if (result.defined()) signature->tensors.emplace_back(result.footprint()).written = true;
    }
    signature->fallback = fallback_function(arguments_, *signature);
    describe_behaviour(arguments_, *signature);
  }
  guards_.resize(asked_);
  return memoize(arguments_, guards_, std::move(signature));
}

}  // namespace quickmatch::bridge
