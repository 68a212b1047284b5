#include "bridge/device/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

#include "bridge/device/tensors.h"

namespace quickmatch::bridge {
namespace {

// The finalizer of SplitMix64: one-to-one, and each bit of `x` reaches every bit.
uint64_t scrambled(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  DeviceGenerator() : GeneratorImpl(bridge::device(), c10::DispatchKeySet(c10::DispatchKey::XLA)) {}

  uint64_t next_key() { return scrambled(scrambled(state_.seed) + ++state_.draws); }

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.draws = offset; }
  uint64_t get_offset() const override { return state_.draws; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(State), "an xla generator's state has ", sizeof(State),
                " bytes, not ", state.numel());
    std::memcpy(&state_, state.data(), sizeof(State));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof(State));
    return state.getIntrusivePtr();
  }

 private:
  struct State {
    uint64_t seed;
    uint64_t draws;
  };

  GeneratorImpl* clone_impl() const override {
    auto* const copy = new DeviceGenerator;
    copy->state_ = state_;
    return copy;
  }

  State state_{c10::default_rng_seed_val, 0};
};

}  // namespace

at::Generator new_generator() { return at::make_generator<DeviceGenerator>(); }

int64_t draw_key(c10::ArrayRef<c10::IValue> arguments) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  for (const c10::IValue& value : arguments) {
    if (value.isGenerator() && value.toGenerator().defined()) generator = value.toGenerator();
  }
  const std::scoped_lock lock(generator.mutex());
  if (generator.device().is_xla()) {
    return static_cast<int64_t>(generator.get<DeviceGenerator>()->next_key());
  }
  TORCH_CHECK(generator.device().is_cpu(), "Expected a 'xla' device type for generator but found '",
              generator.device().type(), "'");
  return static_cast<int64_t>(generator.get<at::CPUGeneratorImpl>()->random64());
}

}  // namespace quickmatch::bridge
