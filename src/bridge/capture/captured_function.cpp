#include "bridge/capture/captured_function.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "backend/time_ledger.h"
#include "bridge/capture/pending_graph.h"
#include "bridge/device/generator.h"
#include "bridge/dispatch/global_state.h"
#include "lazy/loop.h"
#include "lazy/mode.h"
#include "lazy/trace/subtrace.h"
#include "support/lru_cache.h"

namespace quickmatch::bridge {
namespace {

at::Tensor constant(BufferRef buffer, int64_t bytes) {
  at::Tensor tensor = blank_tensor({at::kByte, {bytes}, {1}}, bytes);
  lazy::set_contents(*locate(tensor, bytes).storage, std::move(buffer));
  return tensor;
}

lazy::Footprint all_of(int64_t bytes) { return Geometry{at::kByte, {bytes}, {1}}.footprint(); }

lazy::Storage& storage_of(const at::Tensor& tensor) { return *locate(tensor, 1).storage; }

}  // namespace

CapturedFunction::CapturedFunction(const Tensors& inputs,
                                   const std::function<Tensors(const Tensors&)>& function) {
  Tensors placeholders;
  std::vector<lazy::Version> arguments;
  for (const at::Tensor& input : inputs) {
    const at::Tensor& tensor = placeholders.emplace_back(placeholder(Geometry::of(input)));
    copy_lazy_bits(input, tensor);
    if (tensor.numel() == 0) continue;
    used_inputs_.push_back(static_cast<int>(placeholders.size()) - 1);
    arguments.push_back(lazy::version_of(storage_of(tensor)));
  }
  const std::string shapes = key(placeholders);

  std::vector<lazy::CallRef> calls;
  Tensors outputs;
  {
    std::vector<lazy::CallRef>* const outer = lazy::capture_calls(&calls);
    const auto restore = c10::make_scope_exit([&] { lazy::capture_calls(outer); });
    outputs = function(placeholders);
  }
  require(key(placeholders) == shapes, "the function changes the shape or strides of an input");
  make_spec(calls, std::move(arguments), describe_outputs(outputs, placeholders));
}

std::string CapturedFunction::key(const Tensors& inputs) {
  c10::SmallVector<int64_t, 256> words = {static_cast<int64_t>(lazy::mode().load()),
                                          GlobalState::current().bits(), allows_tf32() ? 1 : 0};
  for (const at::Tensor& tensor : inputs) {
    TORCH_CHECK(tensor.is_xla(), "expected a tensor on the xla device, but got one on ",
                tensor.device());
    words.push_back(tensor.dim() << 16 | static_cast<int64_t>(tensor.scalar_type()) << 8 |
                    (tensor.is_conj() ? 1 : 0) | (tensor.is_neg() ? 2 : 0));
    words.append(tensor.sizes().begin(), tensor.sizes().end());
    words.append(tensor.strides().begin(), tensor.strides().end());
  }
  return std::string(bytes_of(words));
}

// Returns the new storages that are written.
std::vector<lazy::Version> CapturedFunction::describe_outputs(const Tensors& outputs,
                                                              const Tensors& placeholders) {
  using Kind = Output::Kind;
  std::unordered_map<const void*, std::pair<Kind, int>> known;  // tensors, and storages
  const auto note = [&](const at::Tensor& tensor, int index, Kind same, Kind view) {
    known.try_emplace(tensor.unsafeGetTensorImpl(), same, index);
    known.try_emplace(tensor.storage().unsafeGetStorageImpl(), view, index);
  };
  for (int index = 0; index < std::ssize(placeholders); ++index) {
    note(placeholders[index], index, Kind::Input, Kind::ViewOfInput);
  }

  std::vector<lazy::Version> results;
  for (const at::Tensor& tensor : outputs) {
    require(tensor.is_xla(), "a result is not on the device");
    Output& output = outputs_.emplace_back(Output{.offset = byte_offset(tensor),
                                                  .is_conj = tensor.is_conj(),
                                                  .is_neg = tensor.is_neg(),
                                                  .geometry = Geometry::of(tensor)});
    auto found = known.find(tensor.unsafeGetTensorImpl());
    if (found == known.end()) found = known.find(tensor.storage().unsafeGetStorageImpl());
    if (found != known.end()) {
      std::tie(output.kind, output.index) = found->second;
    } else if (tensor.numel() > 0) {
      note(tensor, static_cast<int>(outputs_.size()) - 1, Kind::Output, Kind::ViewOfOutput);
      const lazy::Version version = lazy::version_of(storage_of(tensor));
      require(!version.initial->buffer, "a result is a tensor that was there before");
      output.bytes = version.initial->bytes;
      output.is_written = version.writer != nullptr;
      if (output.is_written) results.push_back(version);
    }
  }
  return results;
}

void CapturedFunction::make_spec(std::span<const lazy::CallRef> calls,
                                 std::vector<lazy::Version> arguments,
                                 std::span<const lazy::Version> results) {
  // A first pass finds which inputs and constants are used.
  const lazy::Trace draft = lazy::gather(calls, arguments);
  const std::vector<lazy::Usage> draft_usage = lazy::usage_of(draft, draft.calls);
  std::vector<lazy::Version> tensors;
  const std::vector<int> candidates = std::exchange(used_inputs_, {});
  for (size_t index = 0; index < draft.slots.size(); ++index) {
    const lazy::Slot& slot = draft.slots[index];
    if (!slot.buffer || !draft_usage[index].touched()) continue;
    if (index < arguments.size()) {
      used_inputs_.push_back(candidates[index]);
    } else {
      require(dynamic_cast<const lazy::Placeholder*>(slot.buffer.get()) == nullptr,
              "the function uses a placeholder that is not among its inputs");
      constants_.push_back(constant(slot.buffer, slot.bytes));
    }
    tensors.push_back(lazy::first_version(slot.buffer, slot.bytes));
  }
  lazy::CallSpec spec{.id = lazy::new_spec_id(), .name = "replay"};
  spec.arguments = static_cast<int>(tensors.size());
  tensors.insert(tensors.end(), results.begin(), results.end());

  lazy::Trace inner = lazy::gather(calls, tensors);
  lazy::expand_subtraces(inner);
  const std::vector<lazy::Usage> usage = lazy::usage_of(inner, inner.calls);
  for (int index = 0; index < std::ssize(tensors); ++index) {
    lazy::Footprint& footprint = spec.tensors.emplace_back(all_of(inner.slots[index].bytes));
    footprint.read = index < spec.arguments;
    footprint.written = usage[index].written;
    inner.slots[index].buffer.reset();
  }
  auto next_scalar = static_cast<int32_t>(inner.scalars.size());
  for (const lazy::TracedCall& call : std::views::reverse(inner.calls)) {
    if (call.spec->takes_key) keys_.push_back(next_scalar - 1);
    next_scalar = call.first_scalar;
    spec.hash = spec.hash * 31 + call.spec->hash;
    spec.runs_once |= call.spec->runs_once;
    spec.can_fail |= call.spec->can_fail;
    spec.convolves |= call.spec->convolves;
    spec.has_barrier |= call.follows_barrier;
  }
  std::ranges::reverse(keys_);
  spec.subtrace = std::make_shared<const lazy::Trace>(std::move(inner));
  spec_ = std::make_shared<const lazy::CallSpec>(std::move(spec));
  index_check_.emplace(spec_);
}

at::Tensor CapturedFunction::make(const Output& output, const Tensors& inputs,
                                  const Tensors& outputs) {
  using Kind = Output::Kind;
  if (output.kind == Kind::Input) return inputs.at(output.index);
  if (output.kind == Kind::Output) return outputs[output.index];
  const auto element = static_cast<int64_t>(c10::elementSize(output.geometry.type));
  at::Tensor tensor;
  if (output.kind == Kind::New) {
    tensor = blank_tensor(output.geometry, output.bytes);
    tensor.unsafeGetTensorImpl()->set_storage_offset(output.offset / element);
  } else {
    const bool of_input = output.kind == Kind::ViewOfInput;
    const at::Tensor& base = of_input ? inputs.at(output.index) : outputs[output.index];
    tensor = alias_of(base, output.geometry, output.offset + (of_input ? byte_offset(base) : 0));
  }
  if (output.is_conj) tensor._set_conj(true);
  if (output.is_neg) tensor._set_neg(true);
  return tensor;
}

std::vector<lazy::Location> CapturedFunction::locate_arguments(const Tensors& inputs) const {
  std::vector<lazy::Location> locations;
  locations.reserve(spec_->tensors.size());
  const auto add = [&](const at::Tensor& tensor) {
    locations.push_back(locate(tensor, spec_->tensors[locations.size()].bytes));
  };
  for (const int index : used_inputs_) add(inputs.at(index));
  std::ranges::for_each(constants_, add);
  return locations;
}

bool CapturedFunction::is_repeatable() const { return lazy::is_repeatable(*spec_->subtrace); }

void CapturedFunction::repeat(const Tensors& inputs) const {
  const Charge charge(Activity::Recording);
  invariant(outputs_.empty() && !used_inputs_.empty() && used_inputs_[0] == 0,
            "the body of a loop has results, or does not set its predicate");
  std::vector<lazy::Footprint> tensors = spec_->tensors;
  // With their own types, they need no conversion on a plugin.
  for (size_t index = 0; index < used_inputs_.size(); ++index) {
    lazy::Footprint typed = Geometry::of(inputs.at(used_inputs_[index])).footprint();
    typed.read = true;
    typed.written = tensors[index].written;
    if (typed.window.is_contiguous()) tensors[index] = std::move(typed);
  }
  const lazy::Trace& body = *spec_->subtrace;
  lazy::record(lazy::loop_spec(body, std::move(tensors)), locate_arguments(inputs), body.scalars,
               /*can_fail=*/true);
}

std::optional<CapturedFunction::Tensors> CapturedFunction::replay(const Tensors& inputs) const {
  const Charge charge(Activity::Recording);
  std::vector<lazy::Location> locations = locate_arguments(inputs);
  if (index_check_->finds_bad_index(locations)) return std::nullopt;

  Tensors outputs;
  outputs.reserve(outputs_.size());
  for (const Output& output : outputs_) {
    outputs.push_back(make(output, inputs, outputs));
    if (output.is_written) locations.push_back({&storage_of(outputs.back()), 0});
  }
  if (spec_->subtrace->calls.empty()) return outputs;

  std::vector<int64_t> scalars = spec_->subtrace->scalars;
  for (const int32_t index : keys_) scalars[index] = draw_key({});
  lazy::record(spec_, locations, scalars);
  return outputs;
}

}  // namespace quickmatch::bridge
