#include "bridge/sparse/sparse_parts.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include "bridge/device/tensors.h"
#include "bridge/dispatch/plain_dispatch.h"

namespace quickmatch::bridge {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

// PyTorch constructs compressed tensors only on a fixed list of devices. This one begins on the
// CPU.
class CompressedOnDevice final : public at::SparseCsrTensorImpl {
 public:
  CompressedOnDevice(at::Layout layout, caffe2::TypeMeta type)
      : SparseCsrTensorImpl(DispatchKeySet(DispatchKey::SparseCsrCPU), at::kCPU, layout, type) {
    _change_backend_component_keys(bridge::device());
    device_opt_ = bridge::device();
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool is_changeable) const override {
    auto copy = c10::make_intrusive<CompressedOnDevice>(layout_, dtype());
    TensorImpl::copy_tensor_metadata(this, copy.get(), version, is_changeable);
    copy->crow_indices_ = crow_indices_;
    copy->col_indices_ = col_indices_;
    copy->values_ = values_;
    copy->refresh_numel();
    return copy;
  }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool is_changeable) const override {
    return shallow_copy_and_detach(std::as_const(version), is_changeable);
  }
};

at::SparseTensorImpl& coordinates_of(const at::Tensor& sparse) {
  return static_cast<at::SparseTensorImpl&>(*sparse.unsafeGetTensorImpl());
}

at::SparseCsrTensorImpl& compressed_of(const at::Tensor& sparse) {
  return static_cast<at::SparseCsrTensorImpl&>(*sparse.unsafeGetTensorImpl());
}

}  // namespace

SparseParts SparseParts::of(const at::Tensor& sparse) {
  if (sparse.is_sparse()) {
    const at::SparseTensorImpl& impl = coordinates_of(sparse);
    return {at::kSparse, sparse.sizes().vec(), {impl.indices(), impl.values()}, impl.coalesced()};
  }
  const at::SparseCsrTensorImpl& impl = compressed_of(sparse);
  return {sparse.layout(),
          sparse.sizes().vec(),
          {impl.compressed_indices(), impl.plain_indices(), impl.values()}};
}

at::Tensor SparseParts::assemble() const {
  const PlainDispatch plain;
  const bool is_ours = values().is_xla();
  const caffe2::TypeMeta type = values().dtype();
  const at::Tensor sparse =
      layout == at::kSparse
          ? at::detail::make_tensor<at::SparseTensorImpl>(
                DispatchKeySet(is_ours ? DispatchKey::SparseXLA : DispatchKey::SparseCPU), type)
      : is_ours ? at::detail::make_tensor<CompressedOnDevice>(layout, type)
                : at::detail::make_tensor<at::SparseCsrTensorImpl>(
                      DispatchKeySet(DispatchKey::SparseCsrCPU), at::kCPU, layout, type);
  assign_to(sparse);
  return sparse;
}

void SparseParts::assign_to(const at::Tensor& sparse) const {
  const PlainDispatch plain;
  const auto part = [&](size_t index) { return tensors[index].tensor_data(); };
  if (layout != at::kSparse) {
    return compressed_of(sparse).set_member_tensors(part(0), part(1), part(2),
                                                    at::IntArrayRef(sizes));
  }
  at::SparseTensorImpl& impl = coordinates_of(sparse);
  impl.raw_resize_(tensors[0].size(0), values().dim() - 1, sizes);
  impl.set_indices_and_values_unsafe(part(0), part(1));
  impl.set_coalesced(is_coalesced);
}

}  // namespace quickmatch::bridge
