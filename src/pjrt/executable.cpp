#include "pjrt/executable.h"

#include <algorithm>

#include "backend/metrics.h"
#include "pjrt/runtime/buffer.h"

namespace quickmatch::pjrt {
namespace {

constexpr int64_t kSpareBytes = int64_t{256} << 20;

// A guess at what a plugin keeps of a program, from the length of its text.
int64_t program_bytes(const std::string& stablehlo) {
  return (64 << 10) + 16 * std::ssize(stablehlo);
}

// The values of one run, by slot.
class Values {
 public:
  Values(std::span<const Argument> arguments, const Plan& plan) : slots_(plan.slot_count) {
    require(std::ssize(arguments) >= plan.argument_count, "argument ", arguments.size(),
            " is missing");
    std::copy_n(arguments.begin(), plan.argument_count, slots_.begin());
  }

  void set(int slot, BufferRef buffer) { slots_[slot] = {std::move(buffer), 0}; }
  Array on_device(const Place& place) const {
    return buffer(place).on_device(start(place), place.type);
  }
  HostMemory on_host(const Place& place) const {
    return buffer(place).on_host(start(place), place.type.bytes());
  }
  BufferRef own_buffer(const Place& place) const {
    return buffer(place).part(start(place), place.type);
  }
  void download(const Place& place, void* destination) const {
    buffer(place).download(start(place), place.type.bytes(), destination);
  }
  bool has(const Place& place) const { return slots_[place.slot].buffer != nullptr; }

 private:
  DeviceBuffer& buffer(const Place& place) const {
    require(has(place), "argument ", place.slot, " is missing");
    return static_cast<DeviceBuffer&>(*slots_[place.slot].buffer);
  }
  int64_t start(const Place& place) const { return slots_[place.slot].offset + place.offset; }

  std::vector<Argument> slots_;
};

class PluginExecutable final : public Executable {
 public:
  PluginExecutable(Plan plan, std::shared_ptr<Retyper> device)
      : plan_(std::move(plan)), device_(std::move(device)), programs_(plan_.steps.size()) {
    for (size_t index = 0; index < programs_.size(); ++index) {
      auto* const stage = std::get_if<Stage>(&plan_.steps[index].work);
      if (stage == nullptr) continue;
      footprint_ += program_bytes(stage->stablehlo);
      programs_[index] =
          device_->client().compile(std::move(stage->stablehlo), std::move(stage->result_types));
    }
  }

  std::vector<BufferRef> run(std::span<const Argument> arguments, std::span<const int64_t> scalars,
                             const RunOptions& options) const override {
    Values values(arguments, plan_);
    std::vector<BufferRef> outputs(plan_.outputs.size());
    const auto collect_outputs = [&] {
      for (size_t index = 0; index < outputs.size(); ++index) {
        const Place& place = plan_.outputs[index];
        if (!outputs[index] && values.has(place)) outputs[index] = values.own_buffer(place);
      }
    };
    for (size_t index = 0; index < plan_.steps.size(); ++index) {
      if (options.poll) options.poll();
      const Step& step = plan_.steps[index];
      if (const auto* stage = std::get_if<Stage>(&step.work)) {
        // Whatever reads a donated argument, or can fail, must come before that is consumed.
        if (!stage->donated.empty()) collect_outputs();
        start(*stage, programs_[index], scalars, values);
      } else if (const auto* check = std::get_if<HostCheck>(&step.work)) {
        if (*static_cast<const char*>(values.on_host(check->ok).get()) == 0) {
          throw CheckFailed(check->origin);
        }
      } else {
        call_host(std::get<HostStep>(step.work), scalars, values);
      }
      for (const int slot : step.releases) values.set(slot, nullptr);
    }
    collect_outputs();
    has_run_ = true;
    return outputs;
  }

  int64_t footprint() const override { return footprint_; }

 private:
  void start(const Stage& stage, const Program& program, std::span<const int64_t> scalars,
             Values& values) const {
    Client& client = device_->client();
    std::vector<Array> arguments;
    for (const Place& input : stage.inputs) arguments.push_back(values.on_device(input));
    for (const auto& [dtype, indices] : stage.scalars) {
      std::vector<int64_t> words;
      for (const int64_t index : indices) words.push_back(scalars[index]);
      arguments.push_back(client.upload(words.data(), {dtype, {std::ssize(words)}}));
    }
    // Copies of a buffer share its array. Only its own buffer and this list may hold a donated one.
    std::vector<int64_t> kept;
    int64_t donated_bytes = 0;
    for (const int64_t index : stage.donated) {
      donated_bytes += arguments[index].type.bytes();
      if (arguments[index].handle.use_count() > 2) kept.push_back(index);
    }
    // So that it can fail, the first run consumes nothing unless that would take much memory.
    if (!has_run_ && donated_bytes <= kSpareBytes) kept = stage.donated;
    int slot = stage.first_result;
    for (Array& result : client.start(program, arguments, kept, !has_run_)) {
      values.set(slot++, std::make_shared<DeviceBuffer>(device_, std::move(result)));
    }
  }

  void call_host(const HostStep& step, std::span<const int64_t> scalars, Values& values) const {
    static std::atomic<int64_t>& calls = counter("PluginHostCall");
    ++calls;
    const HostCall& callee = *step.call;
    std::vector<HostMemory> operands(step.operands.size());
    for (const auto& [type, updated] : callee.results) {
      if (updated < 0) continue;
      operands[updated] = allocate_on_host(type.bytes());
      values.download(step.operands[updated], operands[updated].get());
    }
    std::vector<void*> addresses;
    for (size_t index = 0; index < operands.size(); ++index) {
      if (!operands[index]) operands[index] = values.on_host(step.operands[index]);
      addresses.push_back(operands[index].get());
    }
    std::vector<HostMemory> results(callee.results.size());
    callee.run(addresses, scalars, results);
    for (int index = 0; index < std::ssize(results); ++index) {
      const auto& [type, updated] = callee.results[index];
      HostMemory memory = updated >= 0 ? operands[updated] : std::move(results[index]);
      if (type.bytes() == 0) memory = allocate_on_host(0);
      invariant(memory != nullptr, callee.name, " gave no result ", index);
      values.set(step.first_result + index,
                 std::make_shared<DeviceBuffer>(device_, std::move(memory), type.bytes()));
    }
  }

  Plan plan_;
  std::shared_ptr<Retyper> device_;
  std::vector<Program> programs_;  // by step
  int64_t footprint_ = 0;
  // The first run is waited for, so that a program too large for the device fails at its own flush.
  mutable std::atomic<bool> has_run_ = false;
};

}  // namespace

std::shared_ptr<const Executable> make_executable(Plan plan, std::shared_ptr<Retyper> device) {
  return std::make_shared<PluginExecutable>(std::move(plan), std::move(device));
}

}  // namespace quickmatch::pjrt
