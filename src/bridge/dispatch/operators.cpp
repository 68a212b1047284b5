#include "bridge/dispatch/operators.h"

#include <algorithm>

#include "backend/metrics.h"
#include "lazy/engine_lock.h"

namespace quickmatch::bridge {
namespace {

using c10::DispatchKey;
using c10::OperatorHandle;

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

std::optional<int> returned_argument(const c10::FunctionSchema& schema,
                                     const c10::Argument& result) {
  const c10::AliasInfo* const alias = result.alias_info();
  if (alias == nullptr || !alias->isWrite()) return std::nullopt;
  for (int argument = 0; argument < std::ssize(schema.arguments()); ++argument) {
    const c10::AliasInfo* const other = schema.arguments()[argument].alias_info();
    if (other != nullptr && other->beforeSets() == alias->beforeSets()) return argument;
  }
  return std::nullopt;
}

Form form_of(const c10::FunctionSchema& schema) {
  const auto& arguments = schema.arguments();
  if (arguments.empty()) return Form::Functional;
  if (arguments.back().is_out()) return Form::Out;
  const bool returns_self = schema.returns().size() == 1 && is_written(schema.returns().front());
  return is_written(arguments.front()) && returns_self ? Form::InPlace : Form::Functional;
}

std::string base_name_of(const c10::FunctionSchema& schema) {
  std::string name = schema.name().substr(schema.name().find("::") + 2);
  if (form_of(schema) != Form::InPlace) return name;
  if (name.starts_with("__i")) return name.erase(2, 1);
  if (name.ends_with('_')) name.pop_back();
  return name;
}

// Equal for the functional, in-place and out= forms of one operation, among those with one name.
std::string inputs_of(const c10::FunctionSchema& schema) {
  std::string text;
  bool is_self = form_of(schema) == Form::InPlace;
  for (const c10::Argument& argument : schema.arguments()) {
    if (argument.is_out()) break;
    text += argument.type()->str() + (is_written(argument) && !is_self ? "!," : ",");
    is_self = false;
  }
  return text;
}

// The ATen operators by base name.
const std::unordered_map<std::string, std::vector<OperatorHandle>>& families() {
  static const auto* const all = [] {
    auto* const found = new std::unordered_map<std::string, std::vector<OperatorHandle>>;
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
      if (!name.name.starts_with("aten::")) continue;
      if (const auto handle = c10::Dispatcher::singleton().findSchema(name)) {
        (*found)[base_name_of(handle->schema())].push_back(*handle);
      }
    }
    return found;
  }();
  return *all;
}

std::vector<OperatorHandle> forms_of(const OperatorHandle& handle) {
  const auto family = families().find(base_name_of(handle.schema()));
  if (family == families().end()) return {handle};
  const std::string inputs = inputs_of(handle.schema());
  std::vector<OperatorHandle> forms;
  for (const OperatorHandle& other : family->second) {
    if (inputs_of(other.schema()) == inputs) forms.push_back(other);
  }
  return forms;
}

// Only structured operators have both kernels. The composite one runs the meta function and then
// the out= form.
bool is_structured(const OperatorHandle& handle) {
  if (has_quirk(Quirk::WrongMetaFunction, handle)) return false;
  return handle.hasKernelForDispatchKey(DispatchKey::CPU) &&
         handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional);
}

c10::TypePtr element_type(c10::TypePtr type) {
  while (type->kind() == c10::TypeKind::OptionalType || type->kind() == c10::TypeKind::ListType) {
    type = type->containedType(0);
  }
  return type;
}

Operator::Parameter describe(const Operator& op, const c10::Argument& argument) {
  using Kind = c10::TypeKind;
  const Kind kind = element_type(argument.real_type())->kind();
  const std::string& name = argument.name();
  return {
      .is_number = kind == Kind::NumberType || kind == Kind::FloatType,
      .is_float = kind == Kind::FloatType,
      .is_dtype = kind == Kind::ScalarTypeType,
      .is_generator = kind == Kind::GeneratorType,
      .is_hidden = argument.is_out() || kind == Kind::GeneratorType || kind == Kind::LayoutType ||
                   kind == Kind::DeviceObjType || name == "pin_memory",
      .is_written = is_written(argument) || op.has(Quirk::UndeclaredWrite, name),
      .is_out = argument.is_out(),
      .takes_host_tensors = !op.is_aten || op.has(Quirk::TakesCpuTensors, name),
  };
}

class Registry final : public c10::OpRegistrationListener {
 public:
  static Registry& instance() {
    static Registry* const registry = [] {
      auto owned = std::make_unique<Registry>();
      Registry* const pointer = owned.get();
      // Dropping the handle would remove the listener.
      [[maybe_unused]] static const auto* const handle = new c10::RegistrationHandleRAII(
          c10::Dispatcher::singleton().addRegistrationListener(std::move(owned)));
      return pointer;
    }();
    return *registry;
  }

  const Operator& find(const OperatorHandle& handle) {
    std::unique_lock lock(lazy::engine_mutex());
    if (const auto found = known_.find(handle); found != known_.end()) return *found->second;
    lock.unlock();
    const lazy::BlockingScope blocking;
    const Operator* const described = new Operator(handle);
    const std::scoped_lock again(lazy::engine_mutex());
    return *known_.try_emplace(handle, described).first->second;
  }

  void onOperatorRegistered(const OperatorHandle& /*handle*/) override {}
  // Another operator may come to have the same handle.
  void onOperatorDeregistered(const OperatorHandle& handle) override {
    const std::scoped_lock lock(lazy::engine_mutex());
    known_.erase(handle);
  }

 private:
  std::unordered_map<OperatorHandle, const Operator*> known_;
};

std::atomic<int64_t> operator_count = 0;

// These are PyTorch's own too, and some of their fake kernels give the wrong dtype.
bool is_quantized_operator(const std::string& name) {
  return name.starts_with("quantized::") || name.starts_with("_quantized::");
}

}  // namespace

Operator::Operator(const OperatorHandle& handle)
    : id(operator_count++),
      dispatcher_name(handle.operator_name()),
      name(c10::toString(dispatcher_name)),
      base_name(base_name_of(handle.schema())),
      is_aten(name.starts_with("aten::")),
      lasting_handle(is_aten ? std::optional(handle) : std::nullopt),
      is_custom(!is_aten && !is_quantized_operator(name) && !name.starts_with("quickmatch::")),
      is_described_by_fake_kernel(!is_aten && !is_quantized_operator(name)),
      form(form_of(handle.schema())),
      is_pointwise(has(Quirk::Pointwise)),
      is_random(handle.hasTag(at::Tag::nondeterministic_seeded) && !has(Quirk::NotRandom)),
      multiplies_matrices(has(Quirk::MultipliesMatrices)),
      grows_in_place(has(Quirk::GrowsInPlace)),
      has_static_results(!handle.hasTag(at::Tag::dynamic_output_shape) &&
                         !handle.hasTag(at::Tag::data_dependent_output)) {
  for (const c10::Argument& argument : handle.schema().arguments()) {
    parameters.push_back(describe(*this, argument));
    has_generator |= parameters.back().is_generator;
  }
  for (const c10::Argument& result : handle.schema().returns()) {
    has_static_results &= element_type(result.type())->kind() == c10::TypeKind::TensorType;
    returned_arguments.push_back(returned_argument(handle.schema(), result));
    returns_views |= result.alias_info() != nullptr && !is_written(result);
  }
  const std::string counted = is_aten ? base_name : dispatcher_name.name;
  lowered_calls = &counter("xla::" + counted);
  fallback_calls = &counter(is_aten ? "aten::" + counted : counted);
  if (!is_aten) {
    const auto own = std::ranges::find(lowering::lowerings(), name, &lowering::Lowering::name);
    if (own != lowering::lowerings().end()) lowering = &*own;
    return;
  }

  if (const auto found = lowered_operators().find(handle); found != lowered_operators().end()) {
    lowering = found->second;
  }
  const Form checker = form == Form::InPlace ? Form::InPlace : Form::Functional;
  for (const OperatorHandle& other : forms_of(handle)) {
    is_pointwise |= other.hasTag(at::Tag::pointwise);
    has_static_results &= !other.hasTag(at::Tag::dynamic_output_shape);
    if (form_of(other.schema()) == checker && is_structured(other)) structured = other;
  }
}

OperatorHandle Operator::handle() const {
  if (lasting_handle) return *lasting_handle;
  return c10::Dispatcher::singleton().findSchemaOrThrow(dispatcher_name.name.c_str(),
                                                        dispatcher_name.overload_name.c_str());
}

bool has_quirk(Quirk quirk, const OperatorHandle& handle) {
  return has_quirk(quirk, c10::toString(handle.operator_name()), base_name_of(handle.schema()));
}

const Operator& operator_for(const OperatorHandle& handle) {
  return Registry::instance().find(handle);
}

const std::unordered_map<OperatorHandle, const lowering::Lowering*>& lowered_operators() {
  static const auto* const all = [] {
    auto* const found = new std::unordered_map<OperatorHandle, const lowering::Lowering*>;
    std::vector<std::pair<OperatorHandle, const lowering::Lowering*>> named;
    for (const lowering::Lowering& each : lowering::lowerings()) {
      if (each.name.find("::") != std::string::npos) continue;  // not one of ATen's
      const size_t dot = std::min(each.name.find('.'), each.name.size());
      const auto handle = c10::Dispatcher::singleton().findSchema(
          {"aten::" + each.name.substr(0, dot),
           each.name.substr(std::min(dot + 1, each.name.size()))});
      if (!handle) throw InternalError("the lowering of " + each.name + " has no such operator");
      invariant(found->emplace(*handle, &each).second, each.name, " has two lowerings");
      named.emplace_back(*handle, &each);
    }
    for (const auto& [handle, each] : named) {
      for (const OperatorHandle& other : forms_of(handle)) {
        // Leave these forms to PyTorch's composite kernel, which gives their results the right
        // strides.
        const bool is_composite = !other.hasKernelForDispatchKey(DispatchKey::CPU);
        if (is_composite && form_of(handle.schema()) == Form::InPlace) continue;
        if (is_composite && other.hasTag(at::Tag::generated)) continue;
        found->emplace(other, each);
      }
    }
    std::erase_if(*found, [](const auto& entry) {
      return !entry.first.hasKernelForDispatchKey(DispatchKey::CPU) &&
             entry.first.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
    });
    return found;
  }();
  return *all;
}

}  // namespace quickmatch::bridge
