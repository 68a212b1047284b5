#include "lazy/check_mode.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "lazy/executable_cache.h"

namespace quickmatch::bridge {
namespace {

template <typename T>
long double load(const std::byte* data) {
  T value;
  std::memcpy(&value, data, sizeof(T));
  if constexpr (std::is_arithmetic_v<T>) {
    return value;
  } else {
    return static_cast<float>(value);
  }
}

// A long double holds every 64-bit integer.
std::vector<long double> elements(const Buffer& buffer, const Footprint& footprint,
                                  int64_t offset) {
  constexpr long double (*kLoad[kDTypeCount])(const std::byte*) = {
      load<uint8_t>,       load<uint8_t>, load<uint16_t>, load<uint32_t>, load<uint64_t>,
      load<int8_t>,        load<int16_t>, load<int32_t>,  load<int64_t>,  load<c10::Half>,
      load<c10::BFloat16>, load<float>,   load<double>};
  std::vector<std::byte> bytes(footprint.bytes);
  buffer.download(offset, footprint.bytes, bytes.data());
  const Window& window = footprint.window;
  std::vector<long double> values(product(window.shape));
  for (int64_t index = 0; index < std::ssize(values); ++index) {
    int64_t position = 0;
    int64_t rest = index;
    for (int axis = window.rank(); axis-- > 0; rest /= window.shape[axis]) {
      position += rest % window.shape[axis] * window.strides[axis];
    }
    values[index] =
        kLoad[static_cast<int>(footprint.dtype)](&bytes[position * size_of(footprint.dtype)]);
  }
  return values;
}

// As a share of the tensor's largest finite magnitude, since sums cancel; or of kLeastScale, since
// a whole tensor may be nothing but their rounding.
constexpr long double kLeastScale = 1e-2;
double tolerance(DType dtype) {
  if (!is_float(dtype)) return 0;
  if (is_half(dtype)) return dtype == DType::F16 ? 1e-2 : 5e-2;
  return dtype == DType::F32 ? 1e-3 : 1e-7;
}

std::optional<std::string> difference(const Buffer& compiled, const Buffer& reference,
                                      const Footprint& footprint, int64_t offset) {
  const std::vector<long double> actual = elements(compiled, footprint, offset);
  const std::vector<long double> expected = elements(reference, footprint, offset);
  long double scale = kLeastScale;
  for (const long double value : expected) {
    if (std::isfinite(value)) scale = std::max(scale, std::abs(value));
  }
  for (size_t index = 0; index < actual.size(); ++index) {
    const long double a = actual[index];
    const long double b = expected[index];
    if (a == b || (std::isnan(a) && std::isnan(b))) continue;
    if (std::abs(a - b) <= tolerance(footprint.dtype) * scale) continue;
    return join_text("element ", index, " of its ", Type{footprint.dtype, footprint.window.shape},
                     " result is ", a, ", where PyTorch's kernel gives ", b);
  }
  return std::nullopt;
}

// Compares the tensors that `step` writes, as the two sets of slots hold them.
std::optional<std::string> difference(const Trace& trace, const Step& step,
                                      const std::vector<Slot>& compiled,
                                      const std::vector<Slot>& reference) {
  std::optional<std::string> found;
  trace.for_each_access(step, [&](const Footprint& footprint, const Access& access) {
    const BufferRef& buffer = compiled[access.slot].buffer;
    if (found || !footprint.written || footprint.opaque || !buffer) return;
    found = difference(*buffer, *reference[access.slot].buffer, footprint, access.offset);
  });
  return found;
}

// The slots after `steps`. The trace's own stay as they are, and so are not consumed.
std::vector<Slot> slots_after(Trace& trace, Steps steps, Route route) {
  std::vector<Slot> before = trace.slots;
  execute(trace, steps, route);
  return std::exchange(trace.slots, std::move(before));
}

std::string describe(const Trace& trace, const Step& step) {
  return join_text(step.recipe->name, " (call ", &step - trace.steps.data() + 1, " of ",
                   trace.steps.size(), ") disagrees with the reference");
}

// Gives each operation alone the reference's inputs, so that no difference is inherited.
std::optional<std::string> first_wrong_step(Trace trace) {
  for (Slot& slot : trace.slots) slot.needed = true;
  for (const Step& step : trace.steps) {
    const std::vector<Slot> compiled = slots_after(trace, {&step, 1}, Route::Lowered);
    trace.slots = slots_after(trace, {&step, 1}, Route::Library);
    if (const auto found = difference(trace, step, compiled, trace.slots)) {
      return join_text(describe(trace, step), ": ", *found);
    }
  }
  return std::nullopt;
}

}  // namespace

std::exception_ptr execute_checked(Trace& trace) {
  const std::vector<Slot> compiled = slots_after(trace, trace.steps, Route::Lowered);
  std::vector<Slot> reference = slots_after(trace, trace.steps, Route::Library);
  std::exception_ptr error;
  for (const Step& step : trace.steps) {
    const auto found = difference(trace, step, compiled, reference);
    if (!found) continue;
    error = std::make_exception_ptr(Error(first_wrong_step(trace).value_or(
        join_text(describe(trace, step), ", though each operation agrees by itself: ", *found))));
    break;
  }
  trace.slots = std::move(reference);
  return error;
}

}  // namespace quickmatch::bridge
