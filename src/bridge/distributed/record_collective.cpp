#include "bridge/distributed/collective.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <llvm/ADT/StringMap.h>
#include <llvm/ADT/StringSet.h>
#include <llvm/Support/xxhash.h>

#include "backend/metrics.h"
#include "bridge/device/kernel_library.h"
#include "bridge/device/process.h"
#include "bridge/device/tensors.h"
#include "bridge/distributed/record_collective.h"
#include "lazy/flush_policy.h"
#include "support/allocator.h"

namespace quickmatch::bridge {

// A collective's step has two scalars: the address of its Progress, and its timeout.
class Collective {
 public:
  Collective(Communicator& communicator, Plan plan)
      : communicator_(communicator), plan_(std::move(plan)) {}

  void run(std::span<void* const> operands, std::span<const int64_t> scalars,
           std::span<HostMemory> results) const {
    results.back() = allocate(1);  // the baton
    *static_cast<char*>(results.back().get()) = 0;
    Progress& own = progress(scalars);
    communicator_.run(plan_, operands.empty() ? nullptr : operands[0], timeout(scalars), own);
    if (results.size() > 1) results.front() = own.result;
  }

  void abstain(std::span<const int64_t> scalars, const std::exception_ptr& cause) const {
    communicator_.abstain(plan_, cause, timeout(scalars), progress(scalars));
  }

 private:
  static Progress& progress(std::span<const int64_t> scalars) {
    invariant(scalars[0] != 0, "a collective was run outside its tape");
    return *reinterpret_cast<Progress*>(scalars[0]);
  }
  static Seconds timeout(std::span<const int64_t> scalars) {
    return Seconds(std::bit_cast<double>(scalars[1]));
  }

  Communicator& communicator_;
  const Plan plan_;
};

namespace {

constexpr size_t kMostRecipes = 4096;

// A storage that every collective writes. Like any pending write, that ties it to one tape at a
// time, so collectives keep their order across threads, and reading it runs just those pending.
std::atomic<Storage*> baton = nullptr;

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

// A rank that waits in another backend's call would keep the others waiting in a pending one.
void run_pending_first(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  run_pending_collectives();
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & below, stack);
}

void start_collectives() {
  // With contents from the start, it survives a failure as weights do.
  Storage* const storage = new_storage(1);
  char zero = 0;
  upload(host_tensor(&zero, flat(at::kByte, 1)), *storage);
  if (Storage* none = nullptr; !baton.compare_exchange_strong(none, storage)) {
    return delete_storage(storage);
  }
  torch::Library& library = kernels_for(c10::DispatchKey::BackendSelect, "c10d");
  for_each_c10d_operator([&](const std::string& name) {
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_pending_first>());
  });
}

std::shared_ptr<const Recipe> make_recipe(Communicator& communicator, std::string_view name,
                                          const Plan& plan) {
  auto recipe = std::make_shared<Recipe>();
  recipe->id = new_recipe_id();
  recipe->hash = llvm::xxh3_64bits(plan.description);
  recipe->name = name;
  recipe->arguments = 1;
  recipe->tensors.emplace_back(flat(plan.type, plan.count).footprint()).read = true;
  for (const Geometry& result :
       {flat(plan.result_type(), plan.result_count()), flat(at::kByte, 1)}) {
    recipe->tensors.emplace_back(result.footprint()).written = true;
  }
  recipe->collective = std::make_shared<Collective>(communicator, plan);
  recipe->library = std::bind_front(&Collective::run, recipe->collective);
  return recipe;
}

// A step hits the cache of executables only if it has the same recipe as before.
std::shared_ptr<const Recipe> recipe_for(Communicator& communicator, const std::string& name,
                                         const Plan& plan) {
  static auto* const names = new llvm::StringSet<>;
  static auto* const recipes = new llvm::StringMap<std::shared_ptr<const Recipe>>;
  const std::string key =
      join_text(&communicator, plan.description, plan.count, at::IntArrayRef(plan.starts),
                at::IntArrayRef(plan.sends), at::IntArrayRef(plan.receives), plan.root);
  const std::scoped_lock lock(device_mutex());
  if (recipes->size() == kMostRecipes) recipes->clear();
  std::shared_ptr<const Recipe>& recipe = (*recipes)[key];
  if (!recipe) {
    recipe = make_recipe(communicator, names->insert("collective::" + name).first->first(), plan);
  }
  return recipe;
}

void check_runs(const Plan& plan, int size) {
  for (const std::vector<int64_t>* each : {&plan.starts, &plan.sends, &plan.receives}) {
    TORCH_CHECK_VALUE(std::ssize(*each) == size, plan.description, " has ", each->size(),
                      " parts for ", size, " ranks");
  }
  for (int index = 0; index < size; ++index) {
    const int64_t start = plan.starts[index];
    TORCH_CHECK_VALUE(std::min({start, plan.sends[index], plan.receives[index]}) >= 0 &&
                          plan.sends[index] <= plan.count - start,
                      plan.description, " has parts that do not fit its ", plan.count, " elements");
  }
}

}  // namespace

at::Tensor record_collective(Communicator& communicator, const std::string& name, Plan plan,
                             const at::Tensor& operand, Seconds timeout) {
  TORCH_CHECK(operand.is_xla() && operand.is_contiguous(), name, " needs a dense device tensor");
  plan.type = operand.scalar_type();
  plan.count = operand.numel();
  if (plan.kind == Plan::Kind::Exchange) check_runs(plan, communicator.size());
  const std::shared_ptr<const Recipe> recipe = recipe_for(communicator, name, plan);
  const Location source = locate(operand, recipe->tensors[0].bytes);
  TORCH_CHECK(!is_capturing() && (source.storage == nullptr || !is_symbolic(*source.storage)), name,
              " needs values, and its tensor depends on a placeholder");
  if (baton == nullptr) start_collectives();

  const int64_t bytes = recipe->tensors[1].bytes;
  at::Tensor result = blank_tensor(flat(plan.result_type(), plan.result_count()), bytes);
  ++counter("xla::" + name);
  record(recipe, std::array{source, locate(result, bytes), Location{baton}},
         std::array{int64_t{0}, std::bit_cast<int64_t>(timeout.count())});
  return result;
}

void register_distributed_kernels() {
  torch::Library& library = kernels_for(c10::DispatchKey::XLA, "c10d");
  for_each_c10d_operator([&](const std::string& name) {
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<refuse_device_tensors>());
  });
}

bool has_peers() { return baton != nullptr; }

void track_collectives(Trace& trace, const RunOptions& options) {
  if (!has_peers()) return;
  size_t count = 0;
  for (const Step& step : trace.steps) {
    if (!step.recipe->collective) continue;
    if (count == trace.progress.size()) trace.progress.push_back(std::make_shared<Progress>());
    Progress& progress = *trace.progress[count++];
    progress.poll = options.poll;
    trace.scalars[step.first_scalar] = reinterpret_cast<int64_t>(&progress);
  }
}

void abstain(const Trace& trace, const Step& step, const std::exception_ptr& cause) {
  step.recipe->collective->abstain(std::span(trace.scalars).subspan(step.first_scalar), cause);
}

void run_pending_collectives() {
  if (!has_peers() || !is_pending(*baton)) return;
  const Because because({"other ranks may be waiting for its collectives"});
  contents(*baton);
}

}  // namespace quickmatch::bridge
