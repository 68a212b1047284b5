#include "bridge/sparse/sparse_arithmetic.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_convert_indices_from_csr_to_coo.h>
#include <ATen/ops/zeros.h>

#include <map>

#include "bridge/device/kernel_library.h"
#include "bridge/sparse/sparse_parts.h"

namespace quickmatch::bridge {
namespace {

using at::Tensor;
using Values = c10::ArrayRef<c10::IValue>;

bool is_dense(const Tensor& x) { return x.layout() == at::kStrided; }

bool are_alike(const Tensor& a, const Tensor& b) {
  return a.is_xla() && b.is_xla() && a.dtype() == b.dtype() && a.is_floating_point() &&
         a.numel() > 0 && b.numel() > 0;
}

Tensor csr_matmul(const Tensor& row_starts, const Tensor& columns, const Tensor& values,
                  const Tensor& dense) {
  const std::vector sizes{row_starts.size(0) - 1, dense.size(0)};
  if (dense.is_meta()) return dense.new_empty({sizes[0], dense.size(1)});
  return SparseParts{at::kSparseCsr, sizes, {row_starts, columns, values}}.assemble().mm(dense);
}

Tensor sparse_by_dense(const Tensor& sparse, const Tensor& dense) {
  const SparseParts parts = SparseParts::of(sparse);
  const auto& [layout, sizes, tensors, is_coalesced] = parts;
  const bool is_half = dense.element_size() < 4;  // eager rounds each partial sum of those
  if (parts.values().dim() != 1 || parts.values().numel() == 0 || is_half) return {};
  // PyTorch's kernel shares the rows of a CSR matrix among threads, which a scatter cannot.
  if (layout == at::kSparseCsr) {
    static const auto op = c10::Dispatcher::singleton()
                               .findSchemaOrThrow("quickmatch::_csr_matmul", "")
                               .typed<decltype(csr_matmul)>();
    return op.call(tensors[0], tensors[1], tensors[2], dense);
  }
  const Tensor places = layout == at::kSparse ? tensors[0]
                                              : at::_convert_indices_from_csr_to_coo(
                                                    tensors[0], tensors[1], false, true);
  const Tensor terms = dense.index_select(0, places[1]).mul(parts.values().unsqueeze(1));
  return at::zeros({sizes[0], dense.size(1)}, dense.options()).index_add_(0, places[0], terms);
}

Tensor mixed_product(const Tensor& a, const Tensor& b) {
  if (!are_alike(a, b) || a.dim() != 2 || b.dim() != 2 || a.size(1) != b.size(0) ||
      is_dense(a) == is_dense(b)) {
    return {};
  }
  if (is_dense(b)) return sparse_by_dense(a, b);
  const Tensor turned = sparse_by_dense(b.t(), a.t());
  return turned.defined() ? turned.t().contiguous() : turned;
}

Tensor addmm(Values values) {
  const Tensor& bias = values[0].toTensor();
  const at::Scalar beta = values[3].toScalar();
  const at::Scalar alpha = values[4].toScalar();
  if (!is_dense(bias) || !are_alike(bias, values[1].toTensor())) return {};
  Tensor product = mixed_product(values[1].toTensor(), values[2].toTensor());
  if (!product.defined() || !at::is_expandable_to(bias.sizes(), product.sizes())) return {};
  if (!alpha.equal(1)) product = product.mul(alpha);
  return beta.equal(0) ? product : product.add(bias, beta);
}

Tensor mv(Values values) {
  const Tensor& vector = values[1].toTensor();
  if (vector.dim() != 1 || !is_dense(vector)) return {};
  const Tensor product = mixed_product(values[0].toTensor(), vector.unsqueeze(1));
  return product.defined() ? product.squeeze(1) : product;
}

// The subscript that picks from `dense` the elements that a COO tensor of its shape holds.
std::optional<c10::List<std::optional<Tensor>>> subscript(const Tensor& dense,
                                                          const Tensor& sparse) {
  if (!is_dense(dense) || !sparse.is_sparse() || !are_alike(dense, sparse) ||
      dense.sizes() != sparse.sizes() || sparse.sparse_dim() == 0) {
    return std::nullopt;
  }
  c10::List<std::optional<Tensor>> indices;
  for (Tensor& each : SparseParts::of(sparse).tensors[0].unbind())
    indices.push_back(std::move(each));
  return indices;
}

template <bool kIsInPlace>
Tensor add(Values values) {
  const Tensor& dense = values[0].toTensor();
  const Tensor& sparse = values[1].toTensor();
  const auto indices = subscript(dense, sparse);
  if (!indices || dense.element_size() < 4) return {};
  const Tensor terms = SparseParts::of(sparse).values().mul(values[2].toScalar());
  return (kIsInPlace ? dense : dense.clone()).index_put_(*indices, terms, /*accumulate=*/true);
}

Tensor sparse_mask(Values values) {
  const Tensor& dense = values[0].toTensor();
  const auto indices = subscript(dense, values[1].toTensor());
  if (!indices) return {};
  SparseParts parts = SparseParts::of(values[1].toTensor());
  parts.tensors = {parts.tensors[0].clone(), dense.index(*indices)};
  return parts.assemble();
}

}  // namespace

SparseRule sparse_rule_for(const std::string& name) {
  static const std::map<std::string, SparseRule> kRules = {
      {"aten::mm", [](Values all) { return mixed_product(all[0].toTensor(), all[1].toTensor()); }},
      {"aten::addmm", addmm},
      {"aten::mv", mv},
      {"aten::add.Tensor", add<false>},
      {"aten::add_.Tensor", add<true>},
      {"aten::sparse_mask", sparse_mask},
  };
  const auto found = kRules.find(name);
  return found != kRules.end() ? found->second : nullptr;
}

void register_csr_matmul() {
  for (const c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::Meta})
    kernels_for(key, "quickmatch").impl("_csr_matmul", TORCH_FN(csr_matmul));
}

}  // namespace quickmatch::bridge
