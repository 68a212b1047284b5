#include "bridge/dispatch/arguments.h"

#include <ATen/ops/_local_scalar_dense_native.h>

#include <bit>

#include "lazy/mode.h"

namespace quickmatch::bridge {
namespace {

// Each value starts with a word that says what it is, so that no two calls share a key.
enum Tag : uint8_t { kNone, kTensor, kScalar, kConstant, kInteger, kList, kText, kGenerator };

int64_t tagged(Tag tag, int64_t detail = 0) { return detail << 8 | tag; }

bool fits_a_word(const at::Scalar& number) {
  return !number.isComplex() && number.type() != at::kUInt64;
}

}  // namespace

Arguments::Arguments(const Operator& op, c10::ArrayRef<c10::IValue> values)
    : op(op), values(values), allows_tf32(op.multiplies_matrices && bridge::allows_tf32()) {
  key_.push_back(op.id << 24 | state.bits() << 8 | (allows_tf32 ? 128 : 0) |
                 static_cast<int64_t>(lazy::mode().load()));
  for (int index = 0; index < std::ssize(values); ++index) add(values[index], {index});
}

void Arguments::add(const c10::IValue& value, Place place) {
  const Operator::Parameter& parameter = op.parameters[place.argument];
  if (value.isTensor()) {
    add_tensor(value.toTensor(), place);
  } else if (parameter.is_generator) {
    key_.push_back(tagged(kGenerator));
  } else if (value.isNone() || value.isDevice()) {
    key_.push_back(tagged(kNone, value.isNone() ? 0 : 1));
  } else if (parameter.is_number && value.isScalar()) {
    add_number(value.toScalar(), {place});
  } else if (value.isInt() || value.isBool()) {
    key_.append({tagged(kInteger), value.isInt() ? value.toInt() : int64_t{value.toBool()}});
    if (parameter.is_dtype && !to_dtype(value.toScalarType())) fits_ir = false;
  } else if (value.isList() && place.element < 0) {
    const c10::ArrayRef<c10::IValue> elements = value.toListRef();
    key_.push_back(tagged(kList, std::ssize(elements)));
    for (const c10::IValue& element : elements) add(element, {place.argument, ++place.element});
  } else if (value.isString()) {
    const std::string& text = value.toStringRef();
    key_.push_back(tagged(kText, std::ssize(text)));
    key_.append(text.begin(), text.end());
  } else {
    has_key = fits_ir = false;
  }
}

void Arguments::add_tensor(const at::Tensor& tensor, Place place) {
  if (!tensor.defined()) return key_.push_back(tagged(kNone, 2));
  if (!tensor.is_xla()) return add_host_tensor(tensor, place);
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  const int64_t lazy_bits = (tensor.is_conj() ? 1 : 0) | (tensor.is_neg() ? 2 : 0);
  key_.push_back(tagged(kTensor, std::ssize(sizes) << 16 |
                                     static_cast<int64_t>(tensor.scalar_type()) << 8 | lazy_bits));
  key_.append(sizes.begin(), sizes.end());
  key_.append(strides.begin(), strides.end());
  tensors.push_back({&tensor, place});
}

void Arguments::add_host_tensor(const at::Tensor& tensor, Place place) {
  const Operator::Parameter& parameter = op.parameters[place.argument];
  if (!tensor.is_cpu() || parameter.is_written ||
      (tensor.dim() > 0 && !parameter.takes_host_tensors)) {
    require_on_device(tensor, op.name);
  }
  const at::ScalarType type = tensor.scalar_type();
  const bool is_wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
  const bool is_plain = tensor.dim() == 0 && tensor.layout() == at::kStrided && !tensor.is_neg() &&
                        !tensor._is_zerotensor() && to_dtype(type) && type != at::kUInt64;
  if (is_wrapped || is_plain) {
    add_number(at::native::_local_scalar_dense_cpu(tensor), {place, {}, type, is_wrapped});
  } else {
    host_tensors.push_back(place);
  }
}

void Arguments::add_number(const at::Scalar& number, ScalarSite site) {
  const int64_t detail = static_cast<int64_t>(site.tensor) << 8 | (site.is_wrapped ? 1 : 0) << 4;
  if (!fits_a_word(number)) {
    fits_ir = false;
    key_.push_back(tagged(kConstant, detail | (number.isComplex() ? 1 : 0)));
    if (!number.isComplex()) return key_.push_back(static_cast<int64_t>(number.toUInt64()));
    const c10::complex<double> value = number.toComplexDouble();
    return key_.append(
        {std::bit_cast<int64_t>(value.real()), std::bit_cast<int64_t>(value.imag())});
  }
  site.kind = number.isFloatingPoint() ? DType::F64 : number.isBoolean() ? DType::Bool : DType::I64;
  key_.push_back(tagged(kScalar, detail | static_cast<int64_t>(site.kind)));
  scalar_sites.push_back(site);
  scalars.push_back(number.isFloatingPoint() ? std::bit_cast<int64_t>(number.toDouble())
                                             : number.toLong());
}

int64_t Arguments::answer(const lowering::Question& question) const {
  using Kind = lowering::Question::Kind;
  if (question.kind == Kind::Value || question.kind == Kind::ValueIfSteady) {
    return scalars[question.scalar];
  }
  // A long double holds every 64-bit integer.
  const auto number = [&](int index) -> long double {
    if (scalar_sites[index].kind == DType::F64) return std::bit_cast<double>(scalars[index]);
    return scalars[index];
  };
  const long double first = number(question.scalar);
  const long double second = question.other >= 0 ? number(question.other) : question.number;
  if (question.kind == Kind::Difference) {
    return std::bit_cast<int64_t>(static_cast<double>(first - second));
  }
  if (question.kind == Kind::Equal) return first == second ? 1 : 0;
  return (question.kind == Kind::Less ? first < second : first > second) ? 1 : 0;
}

const c10::IValue& value_at(c10::ArrayRef<c10::IValue> values, Place place) {
  const c10::IValue& value = values[place.argument];
  return place.element < 0 ? value : value.toListRef()[place.element];
}

void set_value_at(std::span<c10::IValue> values, Place place, c10::IValue value) {
  c10::IValue& argument = values[place.argument];
  if (place.element < 0) {
    argument = std::move(value);
    return;
  }
  if (argument.use_count() > 1) argument = argument.toList().copy();
  argument.toList().set(place.element, std::move(value));
}

}  // namespace quickmatch::bridge
