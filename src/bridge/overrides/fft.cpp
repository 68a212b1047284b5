// FFTs. On a plugin they are composed of transforms of rows, on real tensors, which XLA compiles.
// Our own backend calls PyTorch's CPU kernels.
#include <ATen/ops/_fft_c2c.h>
#include <ATen/ops/_fft_c2r.h>
#include <ATen/ops/_fft_r2c.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <cmath>

#include "bridge/device/backend_selection.h"
#include "bridge/device/kernel_library.h"
#include "bridge/dispatch/record_call.h"
#include "bridge/registration.h"
#include "ir/op.h"
#include "ir/type.h"

namespace quickmatch::bridge {
namespace {

using at::IntArrayRef;
using at::Tensor;

// PyTorch's `normalization`.
constexpr int64_t kUnscaled = 0;
constexpr int64_t kByLength = 2;

const Operator& find(const char* name) {
  return operator_for(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""));
}

Tensor transform_rows_on_cpu(const Tensor& rows, int64_t kind, int64_t n) {
  const auto which = static_cast<FftKind>(kind);
  if (which == FftKind::FromReal)
    return at::view_as_real(at::_fft_r2c(rows, {1}, kUnscaled, true)).contiguous();
  const Tensor complex = at::view_as_complex(rows.contiguous());
  if (which == FftKind::ToReal) return at::_fft_c2r(complex, {1}, kByLength, n).contiguous();
  const bool is_forward = which == FftKind::Forward;
  return at::view_as_real(
             at::_fft_c2c(complex, {1}, is_forward ? kUnscaled : kByLength, is_forward))
      .contiguous();
}

bool is_compiled(const Tensor& x, IntArrayRef dims) {
  const at::ScalarType real = c10::toRealValueType(x.scalar_type());
  return runs_on_plugin() && (real == at::kFloat || real == at::kDouble) && x.numel() > 0 &&
         !dims.empty();
}

// A tensor whose dimensions are being transformed one by one. It has a last dimension for the real
// and imaginary parts, or of one element if it is real.
class Signal {
 public:
  Signal(const Tensor& x, IntArrayRef dims)
      : parts_(x.is_complex() ? at::view_as_real(x.resolve_conj()) : x.unsqueeze(-1)) {
    // Eager's result has the transformed dimensions innermost.
    for (int64_t dim = 0; dim < x.dim(); ++dim) order_.push_back(dim);
    std::ranges::stable_sort(order_, {}, [&](int64_t dim) {
      return std::pair(std::ranges::count(dims, dim), -x.stride(dim));
    });
    order_.push_back(x.dim());
  }

  void transform(int64_t dim, FftKind kind, int64_t n) {
    static const Operator& op = find("quickmatch::_fft");
    if (kind == FftKind::ToReal) parts_ = parts_.narrow(dim, 0, n / 2 + 1);
    const Tensor moved = parts_.movedim(dim, -2);
    const Tensor rows = moved.reshape({-1, moved.size(-2), moved.size(-1)}).squeeze(2);
    const Tensor result =
        record_unboxed(op, rows, static_cast<int64_t>(kind), n).front().toTensor();
    std::vector<int64_t> shape = moved.sizes().vec();
    shape.end()[-2] = result.size(1);
    shape.back() = kind == FftKind::ToReal ? 1 : 2;
    parts_ = result.view(shape).movedim(-2, dim);
    length_ *= static_cast<double>(n);
    is_divided_ = kind == FftKind::Inverse || kind == FftKind::ToReal;
  }
  void transform(IntArrayRef dims, FftKind kind) {
    for (const int64_t dim : dims) transform(dim, kind, parts_.size(dim));
  }

  Tensor finish(int64_t normalization) && {
    const double power = (is_divided_ ? 1 : 0) - static_cast<double>(normalization) / kByLength;
    if (power != 0) parts_ = parts_.mul(std::pow(length_, power));
    const Dims inverse = inverse_permutation(order_);
    const Tensor parts = parts_.permute(order_).contiguous().permute(at::IntArrayRef(inverse));
    return parts.size(-1) == 2 ? at::view_as_complex(parts) : parts.squeeze(-1);
  }

 private:
  Tensor parts_;
  std::vector<int64_t> order_;
  double length_ = 1;
  bool is_divided_ = false;
};

Tensor complex_to_complex(const Tensor& self, IntArrayRef dims, int64_t normalization,
                          bool is_forward) {
  static const Operator& op = find("aten::_fft_c2c");
  if (!self.is_complex() || !is_compiled(self, dims))
    return record_unboxed(op, self, dims, normalization, is_forward).front().toTensor();
  Signal signal(self, dims);
  signal.transform(dims, is_forward ? FftKind::Forward : FftKind::Inverse);
  return std::move(signal).finish(normalization);
}

Tensor real_to_complex(const Tensor& self, IntArrayRef dims, int64_t normalization,
                       bool is_onesided) {
  static const Operator& op = find("aten::_fft_r2c");
  if (self.is_complex() || !is_compiled(self, dims))
    return record_unboxed(op, self, dims, normalization, is_onesided).front().toTensor();
  if (!is_onesided) {
    const Tensor parts = at::stack({self, self.new_zeros(self.sizes())}, -1);
    return complex_to_complex(at::view_as_complex(parts), dims, normalization, true);
  }
  Signal signal(self, dims);
  signal.transform(dims.back(), FftKind::FromReal, self.size(dims.back()));
  signal.transform(dims.slice(0, dims.size() - 1), FftKind::Forward);
  return std::move(signal).finish(normalization);
}

Tensor complex_to_real(const Tensor& self, IntArrayRef dims, int64_t normalization, int64_t n) {
  static const Operator& op = find("aten::_fft_c2r");
  if (!self.is_complex() || !is_compiled(self, dims) || n < 1 || self.size(dims.back()) <= n / 2)
    return record_unboxed(op, self, dims, normalization, n).front().toTensor();
  Signal signal(self, dims);
  signal.transform(dims.slice(0, dims.size() - 1), FftKind::Inverse);
  signal.transform(dims.back(), FftKind::ToReal, n);
  return std::move(signal).finish(normalization);
}

}  // namespace

void register_fft() {
  kernels_for(c10::DispatchKey::CPU, "quickmatch").impl("_fft", TORCH_FN(transform_rows_on_cpu));
  torch::Library& library = kernels_for(c10::DispatchKey::XLA);
  library.impl("_fft_c2c", TORCH_FN(complex_to_complex));
  library.impl("_fft_r2c", TORCH_FN(real_to_complex));
  library.impl("_fft_c2r", TORCH_FN(complex_to_real));
}

}  // namespace quickmatch::bridge
