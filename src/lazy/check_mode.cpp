#include "lazy/check_mode.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "lazy/executable_cache.h"

namespace quickmatch::lazy {
namespace {

template <typename T>
long double load(const std::byte* data) {
  T value;
  std::memcpy(&value, data, sizeof(T));
  return value;
}

long double load_bf16(const std::byte* data) {
  return std::bit_cast<float>(static_cast<uint32_t>(load<uint16_t>(data)) << 16);
}

long double load_f16(const std::byte* data) {
  const auto bits = static_cast<int>(load<uint16_t>(data));
  const int exponent = bits >> 10 & 0x1f;
  const int fraction = bits & 0x3ff;
  const double sign = bits >> 15 != 0 ? -1 : 1;
  if (exponent == 0x1f) return fraction == 0 ? sign * INFINITY : NAN;
  return sign * std::ldexp(exponent == 0 ? fraction : fraction + 0x400, std::max(exponent, 1) - 25);
}

// A long double holds every 64-bit integer.
std::vector<long double> elements(const Buffer& buffer, const Footprint& footprint,
                                  int64_t offset) {
  constexpr long double (*kLoad[kDTypeCount])(const std::byte*) = {
      load<uint8_t>, load<uint8_t>, load<uint16_t>, load<uint32_t>, load<uint64_t>,
      load<int8_t>,  load<int16_t>, load<int32_t>,  load<int64_t>,  load_f16,
      load_bf16,     load<float>,   load<double>};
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

// The tolerance is relative to the tensor's largest finite magnitude, because sums cancel. That
// scale is at least kMinScale, because a whole tensor may be nothing but rounding error.
constexpr long double kMinScale = 1e-2;
double tolerance(DType dtype) {
  if (!is_float(dtype)) return 0;
  if (is_half(dtype)) return dtype == DType::F16 ? 1e-2 : 5e-2;
  return dtype == DType::F32 ? 1e-3 : 1e-7;
}

std::optional<std::string> difference(const Buffer& compiled, const Buffer& reference,
                                      const Footprint& footprint, int64_t offset) {
  const std::vector<long double> actual = elements(compiled, footprint, offset);
  const std::vector<long double> expected = elements(reference, footprint, offset);
  long double scale = kMinScale;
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

// Compares the tensors that `call` writes, between the two sets of slots.
std::optional<std::string> difference(const Trace& trace, const TracedCall& call,
                                      const std::vector<Slot>& compiled,
                                      const std::vector<Slot>& reference) {
  std::optional<std::string> found;
  trace.for_each_tensor(call, [&](const Footprint& footprint, const TensorRef& ref) {
    const BufferRef& buffer = compiled[ref.slot].buffer;
    if (found || !footprint.written || footprint.opaque || !buffer) return;
    found = difference(*buffer, *reference[ref.slot].buffer, footprint, ref.offset);
  });
  return found;
}

// Returns the slots after running `calls`. The trace's own slots are unchanged, and not donated.
std::vector<Slot> slots_after(Trace& trace, Calls calls, Route route) {
  std::vector<Slot> before = trace.slots;
  execute(trace, calls, route);
  return std::exchange(trace.slots, std::move(before));
}

std::string describe(const Trace& trace, const TracedCall& call) {
  return join_text(call.spec->name, " (call ", &call - trace.calls.data() + 1, " of ",
                   trace.calls.size(), ") disagrees with the reference");
}

// Runs each call alone on the reference's inputs, so that it inherits no earlier difference.
std::optional<std::string> first_wrong_call(Trace trace) {
  for (Slot& slot : trace.slots) slot.needed = true;
  for (const TracedCall& call : trace.calls) {
    const std::vector<Slot> compiled = slots_after(trace, {&call, 1}, Route::Lowered);
    trace.slots = slots_after(trace, {&call, 1}, Route::Fallback);
    if (const auto found = difference(trace, call, compiled, trace.slots)) {
      return join_text(describe(trace, call), ": ", *found);
    }
  }
  return std::nullopt;
}

}  // namespace

std::exception_ptr execute_checked(Trace& trace) {
  const std::vector<Slot> compiled = slots_after(trace, trace.calls, Route::Lowered);
  std::vector<Slot> reference = slots_after(trace, trace.calls, Route::Fallback);
  std::exception_ptr error;
  for (const TracedCall& call : trace.calls) {
    const auto found = difference(trace, call, compiled, reference);
    if (!found) continue;
    error = std::make_exception_ptr(Error(first_wrong_call(trace).value_or(
        join_text(describe(trace, call), ", though each operation agrees by itself: ", *found))));
    break;
  }
  trace.slots = std::move(reference);
  return error;
}

}  // namespace quickmatch::lazy
