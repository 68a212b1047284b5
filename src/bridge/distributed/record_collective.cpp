#include "bridge/distributed/record_collective.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "backend/metrics.h"
#include "bridge/device/kernel_library.h"
#include "bridge/device/tensors.h"
#include "bridge/distributed/call_specs.h"
#include "lazy/collective_order.h"
#include "lazy/engine_lock.h"
#include "support/hash.h"

namespace quickmatch::bridge {
namespace {

// A smaller collective is over too soon to repay a cut in the graph.
constexpr int64_t kMinOverlappedBytes = int64_t{1} << 20;

enum class Phase : uint8_t { Whole, Start, Wait };

class GlooCollective final : public lazy::Collective {
 public:
  GlooCollective(Communicator& communicator, CollectiveSpec spec, Phase phase)
      : communicator_(communicator), spec_(std::move(spec)), phase_(phase) {}

  std::shared_ptr<lazy::CollectiveProgress> new_progress() const override {
    return std::make_shared<GlooProgress>();
  }

  HostMemory run(const void* operand, double timeout,
                 lazy::CollectiveProgress& progress) const override {
    auto& own = static_cast<GlooProgress&>(progress);
    const auto step = phase_ == Phase::Start  ? &Communicator::start
                      : phase_ == Phase::Wait ? &Communicator::wait
                                              : &Communicator::run;
    (communicator_.*step)(spec_, operand, Seconds(timeout), own);
    return own.result;
  }

  void abort(const std::exception_ptr& cause, double timeout,
             lazy::CollectiveProgress& progress) const override {
    if (phase_ == Phase::Wait) return;  // only its start concerns the other ranks
    communicator_.abort(spec_, cause, Seconds(timeout), static_cast<GlooProgress&>(progress));
  }

 private:
  Communicator& communicator_;
  const CollectiveSpec spec_;
  const Phase phase_;
};

// Null until the first collective, and never destroyed.
std::atomic<lazy::CollectiveOrder*> collective_order = nullptr;

Geometry flat(at::ScalarType type, int64_t count) { return {type, {count}, {1}}; }

template <typename Visit>
void for_each_c10d_operator(Visit visit) {
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (name.name.starts_with("c10d::")) visit(c10::toString(name));
  }
}

void refuse_device_tensors(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(),
                              " cannot take tensors on the xla device in this process group. Use "
                              "the backend \"xla\", which quickmatch.distributed.process_group "
                              "and torch_xla.distributed.xla_backend register");
}

// A rank that blocked in another backend's collective would leave the others waiting for a pending
// one of ours.
void run_pending_first(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  run_pending_collectives();
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & below, stack);
}

void start_collectives() {
  auto order = std::make_unique<lazy::CollectiveOrder>();
  lazy::CollectiveOrder* none = nullptr;
  if (!collective_order.compare_exchange_strong(none, order.get())) return;
  std::ignore = order.release();
  torch::Library& library = kernels_for(c10::DispatchKey::BackendSelect, "c10d");
  for_each_c10d_operator([&](const std::string& name) {
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_pending_first>());
  });
}

// A graph hits the executable cache only if its calls have the same CallSpecs as before.
std::shared_ptr<const lazy::CallSpec> call_spec_for(Communicator& communicator,
                                                    const std::string& name,
                                                    const CollectiveSpec& spec, Phase phase) {
  static auto* const names = new std::set<std::string>;
  const std::string key =
      join_text(&communicator, spec.description, spec.count, at::IntArrayRef(spec.starts),
                at::IntArrayRef(spec.sends), at::IntArrayRef(spec.receives), spec.root, ' ', name,
                spec.channel, static_cast<int>(phase));
  return cached_call_spec(key, [&] {
    const Geometry ticket = flat(at::kLong, 1);
    const Geometry operand = phase == Phase::Wait ? ticket : flat(spec.type, spec.count);
    const Geometry result =
        phase == Phase::Start ? ticket : flat(spec.result_type(), spec.result_count());
    lazy::CallSpec call =
        lazy::collective_spec(std::make_shared<GlooCollective>(communicator, spec, phase),
                              operand.footprint(), result.footprint());
    call.is_wait = phase == Phase::Wait;
    call.name = *names->insert("collective::" + name + (call.is_wait ? "_wait" : "")).first;
    call.hash = hash_bytes(spec.description);
    return call;
  });
}

void check_parts(const CollectiveSpec& spec, int size) {
  for (const std::vector<int64_t>* each : {&spec.starts, &spec.sends, &spec.receives}) {
    TORCH_CHECK_VALUE(std::ssize(*each) == size, spec.description, " has ", each->size(),
                      " parts for ", size, " ranks");
  }
  for (int index = 0; index < size; ++index) {
    const int64_t start = spec.starts[index];
    TORCH_CHECK_VALUE(std::min({start, spec.sends[index], spec.receives[index]}) >= 0 &&
                          spec.sends[index] <= spec.count - start,
                      spec.description, " has parts that do not fit its ", spec.count, " elements");
  }
}

}  // namespace

at::Tensor record_collective(Communicator& communicator, const std::string& name,
                             CollectiveSpec spec, const at::Tensor& operand, Seconds timeout) {
  TORCH_CHECK(operand.is_xla() && operand.is_contiguous(), name, " needs a dense device tensor");
  spec.type = operand.scalar_type();
  spec.count = operand.numel();
  if (spec.kind == CollectiveSpec::Kind::Exchange) check_parts(spec, communicator.size());
  const lazy::Location source = locate(operand, static_cast<int64_t>(operand.nbytes()));
  TORCH_CHECK(
      !lazy::is_capturing() && (source.storage == nullptr || !lazy::is_symbolic(*source.storage)),
      name, " needs values, and its tensor depends on a placeholder");
  if (collective_order == nullptr) start_collectives();

  const Geometry geometry = flat(spec.result_type(), spec.result_count());
  const int64_t bytes = span_bytes(geometry);
  at::Tensor result = blank_tensor(geometry, bytes);
  ++counter("xla::" + name);
  const auto call = [&](Phase phase) { return call_spec_for(communicator, name, spec, phase); };
  lazy::CollectiveOrder& order = *collective_order;
  if (bytes < kMinOverlappedBytes || spec.kind == CollectiveSpec::Kind::Receive) {
    order.record(call(Phase::Whole), source, locate(result, bytes), timeout.count());
    return result;
  }
  const lazy::OwnedStorage ticket = lazy::new_storage(sizeof(int64_t));
  order.record(call(Phase::Start), source, {ticket.get()}, timeout.count());
  lazy::CollectiveOrder::record_wait(call(Phase::Wait), {ticket.get()}, locate(result, bytes),
                                     timeout.count());
  return result;
}

void register_distributed_kernels() {
  torch::Library& library = kernels_for(c10::DispatchKey::XLA, "c10d");
  for_each_c10d_operator([&](const std::string& name) {
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<refuse_device_tensors>());
  });
}

void run_pending_collectives() {
  if (lazy::CollectiveOrder* const order = collective_order) order->run_pending();
}

}  // namespace quickmatch::bridge
