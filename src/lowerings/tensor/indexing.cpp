// Gathers and scatters: advanced indexing, index_select, index_add, embeddings and the like.
#include <llvm/ADT/STLExtras.h>

#include "lowerings/arithmetic.h"
#include "lowerings/promotion.h"
#include "lowerings/shapes.h"

namespace quickmatch::lowering {
namespace {

Value bounds_checked(Value index, int64_t size) {
  decline_unless(is_index(index) && (size > 0 || index.elements() == 0));
  const Value wide = convert(index, DType::I64);
  check((wide >= 0) & (wide < size));
  return index;
}

// The same where negative indices count from the end.
Value wrapped_index(Value index, int64_t size) {
  decline_unless(is_index(index), "it indexes with a mask");
  const Value wide = convert(index, DType::I64);
  return bounds_checked(where(wide < 0, wide + size, wide), size);
}

Value long_only(Value index) {
  decline_unless(index.dtype() == DType::I64);
  return index;
}

// x[indices], where absent indices are whole slices.
struct Subscript {
  Subscript(Value x, const std::vector<Value>& given) {
    decline_unless(std::ssize(given) <= x.rank());
    Dims sliced;
    for (const int64_t each : all_dims(x)) {
      const bool indexed = each < std::ssize(given) && given[each];
      (indexed ? order : sliced).push_back(each);
      if (indexed) indices.push_back(wrapped_index(given[each], x.size(each)));
    }
    decline_unless(!order.empty());
    // Indexed dimensions that are neighbours stay in their place. Otherwise they come first.
    const bool adjacent = order.back() - order.front() + 1 == std::ssize(order);
    dim = adjacent ? order.front() : 0;
    order = adjacent ? all_dims(x) : concat_dims(order, sliced);
  }

  Dims order;
  int64_t dim;
  std::vector<Value> indices;
};

// Applies `write(x, updates, combiner)` in the type that the combiner computes in.
template <typename Write>
Value combining(Value x, Value updates, Combiner combiner, const Write& write) {
  decline_unless(updates.dtype() == x.dtype(), "its operands have different element types");
  if (combiner == Combiner::Replace) return write(x, updates, combiner);
  const Math math(Domain::Any, {x});
  return math.result(write(math(x), math(updates), combiner_for(combiner, x.dtype())));
}

Value put_along(Value x, int64_t dim, Values indices, Value updates, Combiner combiner) {
  return combining(x, updates, combiner, [&](Value into, Value values, Combiner how) {
    return put(into, dim, indices, values, how);
  });
}

// x[mask] = value, which needs no list of positions if the value is the same for all of them.
std::optional<Value> put_under_mask(Value x, const std::vector<Value>& indices, Value value,
                                    bool accumulate) {
  const auto is_given = [](Value index) { return bool(index); };
  const auto mask = llvm::find_if(indices, is_given);
  if (llvm::count_if(indices, is_given) != 1 || mask->dtype() != DType::Bool) return std::nullopt;
  const int64_t dim = mask - indices.begin();
  decline_unless(value.elements() == 1 && value.rank() <= 1, "it indexes with a mask");
  decline_unless(dim + mask->rank() <= x.rank() &&
                 DimsRef(x.shape()).slice(dim, mask->rank()) == mask->shape());
  const Value changed =
      combining(x, reshape(value, {}), accumulate ? Combiner::Add : Combiner::Replace,
                [](Value old, Value update, Combiner how) {
                  return how == Combiner::Replace ? update : pointwise(op_of(how), {old, update});
                });
  return where(aligned_at(*mask, dim, x.rank()), changed, x);
}

const Registrar subscripts([] {
  lower("index.Tensor", [](Value x, const std::vector<Value>& indices) {
    const Subscript subscript(x, indices);
    return take(permute(x, subscript.order), subscript.dim, subscript.indices);
  });

  lower("_index_put_impl_", [](Value x, const std::vector<Value>& indices, Value values,
                               bool accumulate) {
    if (const std::optional<Value> masked = put_under_mask(x, indices, values, accumulate))
      return *masked;
    const Subscript subscript(x, indices);
    const Value written = put_along(permute(x, subscript.order), subscript.dim, subscript.indices,
                                    values, accumulate ? Combiner::Add : Combiner::Replace);
    return permute(written, inverse_permutation(subscript.order));
  });

  lower("take", [](Call& call, Value x, Value index) {
    decline_unless_out_is(call, x.dtype());
    return gather(flattened(x), {wrapped_index(long_only(index), x.elements())});
  });
  lower("put_", [](Value x, Value index, Value source, bool accumulate) {
    decline_unless(index.elements() == source.elements());
    return reshape(
        put_along(flattened(x), 0, {wrapped_index(flattened(long_only(index)), x.elements())},
                  flattened(source), accumulate ? Combiner::Add : Combiner::Replace),
        x.shape());
  });

  lower("masked_scatter_", [](Value x, Value mask, Value source) {
    decline_unless(mask.dtype() == DType::Bool);
    decline_if_empty(source.shape());
    const Value chosen = broadcast_to(mask, x.shape());
    const Value counts = scan(convert(flattened(chosen), DType::I64), Combiner::Add, 0);
    check(counts <= source.elements());
    return where(chosen, gather(flattened(source), {reshape(counts - 1, x.shape())}), x);
  });
});

Combiner combiner_named(std::string_view name) {
  if (name == "sum" || name == "add" || name == "mean") return Combiner::Add;
  if (name == "prod" || name == "multiply") return Combiner::Mul;
  decline_unless(name == "amax" || name == "amin");
  return name == "amax" ? Combiner::Max : Combiner::Min;
}

// The indices of torch.gather and torch.scatter: `index` along `dim`, and an iota along the others.
std::vector<Value> element_indices(Value x, int64_t dim, Value index) {
  dim = wrap_dim(dim, x.rank());
  std::vector<Value> all;
  for (const int64_t each : all_dims(index)) {
    all.push_back(each == dim ? bounds_checked(index, x.size(dim))
                              : iota(x.graph(), index.shape(), each));
  }
  return all;
}

// A scatter whose indices are fixed, for use on several tensors of the same shape.
using Writer = std::function<Value(Value into, Value updates, Combiner)>;

Value reduce_into(Value input, Value source, std::string_view name, bool include_self,
                  const Writer& write) {
  const Math math(Domain::Any, {input, source});
  const Combiner combiner = combiner_for(combiner_named(name), input.dtype());
  Value x = math(input);
  if (!include_self) x = write(x, identity_of(x.graph(), combiner, x.dtype()), Combiner::Replace);
  x = write(x, math(source), combiner);
  if (name != "mean") return math.result(x);
  decline_unless(is_float(x.dtype()), "it takes a mean of integers");
  const Value counts = write(full_like(x, include_self), constant_like(x, 1), Combiner::Add);
  return math.result(x / maximum(counts, 1));
}

Writer element_writer(Value x, int64_t dim, Value given) {
  if (given.elements() == 0) return [](Value into, Value, Combiner) { return into; };
  const Value index = at_least_1d(given);
  return [index, all = element_indices(at_least_1d(x), dim, index)](Value into, Value updates,
                                                                    Combiner how) {
    for (const int64_t each : all_dims(updates))
      updates = slice(updates, each, 0, index.size(each));
    return reshape(put_along(at_least_1d(into), 0, all, updates, how), into.shape());
  };
}

Writer slice_writer(Value x, int64_t dim, Value index) {
  dim = wrap_dim(dim, x.rank());
  return [dim, rows = bounds_checked(flattened(index), at_least_1d(x).size(dim))](
             Value into, Value updates, Combiner how) {
    return reshape(put_along(at_least_1d(into), dim, {rows}, updates, how), into.shape());
  };
}

Value source_for(Value x, const Tensor& source) {
  return source.is_number && source.scalar ? checked_scalar(*source.scalar, x.dtype())
                                           : Value(source);
}

const Registrar elements([] {
  lower("gather", [](Value x, int64_t dim, Value index) {
    if (index.elements() == 0) return full(x.graph(), {x.dtype(), index.shape()}, 0);
    x = at_least_1d(x);
    return reshape(gather(x, element_indices(x, dim, at_least_1d(index))), index.shape());
  });
  lower("scatter.src scatter.value", [](Value x, int64_t dim, Value index, const Tensor& source) {
    return element_writer(x, dim, index)(x, source_for(x, source), Combiner::Replace);
  });
  lower("scatter.reduce scatter.value_reduce",
        [](Value x, int64_t dim, Value index, const Tensor& source, std::string_view name) {
          return element_writer(x, dim, index)(x, source_for(x, source), combiner_named(name));
        });
  lower("scatter_add", [](Value x, int64_t dim, Value index, Value source) {
    return element_writer(x, dim, index)(x, source, Combiner::Add);
  });
  lower("scatter_reduce.two", [](Value x, int64_t dim, Value index, Value source,
                                 std::string_view name, bool include_self) {
    return reduce_into(x, source, name, include_self, element_writer(x, dim, index));
  });
});

const Registrar slices([] {
  lower("index_select", [](Call& call, Value x, int64_t dim, Value index) {
    decline_unless(index.rank() <= 1);
    decline_unless_out_is(call, x.dtype());
    dim = wrap_dim(dim, x.rank());
    if (x.rank() == 0) return gather(flattened(x), {bounds_checked(reshape(index, {}), 1)});
    return take(x, dim, {bounds_checked(flattened(index), x.size(dim))});
  });
  lower("index_copy", [](Value x, int64_t dim, Value index, Value source) {
    return slice_writer(x, dim, index)(x, source, Combiner::Replace);
  });
  lower("index_add", [](Value x, int64_t dim, Value index, Value source, Scalar alpha) {
    const Math math(Domain::Any, {x, source});
    decline_unless(alpha == 1 || x.dtype() != DType::Bool, "it scales bools");
    const Value scaled = alpha == 1 ? source : math.result(math(source) * math(alpha));
    return slice_writer(x, dim, index)(x, scaled, Combiner::Add);
  });
  lower("index_reduce", [](Value x, int64_t dim, Value index, Value source, std::string_view name,
                           bool include_self) {
    decline_unless(x.dtype() != DType::Bool, "its lowering does not take bool");
    return reduce_into(x, source, name, include_self, slice_writer(x, dim, index));
  });
  lower("index_fill_.int_Scalar index_fill_.int_Tensor",
        [](Value x, int64_t dim, Value index, const Tensor& fill) {
          decline_unless(index.rank() <= 1 && fill.rank() == 0);
          dim = wrap_dim(dim, x.rank());
          const Value rows = wrapped_index(flattened(long_only(index)), at_least_1d(x).size(dim));
          const Value value = convert(source_for(x, fill), x.dtype());
          return reshape(put(at_least_1d(x), dim, {rows}, value, Combiner::Replace), x.shape());
        });
});

Value max_unpool(Call& call, const Tensor& x, Value index, DimsRef sizes, int rank) {
  decline_unless(std::ssize(sizes) == rank && (x.rank() == rank + 1 || x.rank() == rank + 2));
  decline_unless(is_float(x.dtype()) && index.type() == Type{DType::I64, x.shape()});
  decline_unless(std::ranges::min(sizes) > 0, "a tensor is empty");
  decline_if_empty(x.shape());
  decline_unless_out_is(call, x.dtype());
  // A scatter follows its updates' layout, so the larger result would have to be transposed.
  call.prefer_cpu_kernel_if(x.size(0) > 1 && x.strides[0] == 1);
  const Dims leading(DimsRef(x.shape()).drop_back(rank));
  const Dims flat = {x.rank() == rank + 1 ? 1 : x.size(0), leading.back(),
                     x.elements() / product(leading)};
  // The result is assembled in the layout that it will have.
  const int64_t plane_dim = rank == 2 && suggests_channels_last(x) ? 1 : 2;
  const auto laid_out = [&](Value each) { return move_dim(reshape(each, flat), 2, plane_dim); };
  const Value places = bounds_checked(laid_out(index), product(sizes));
  std::vector<Value> indices;
  for (int64_t dim = 0; dim < 3; ++dim)
    indices.push_back(dim == plane_dim ? places : iota(x.graph(), places.shape(), dim));
  const Value zeros =
      full(x.graph(), {x.dtype(), with_size(places.shape(), plane_dim, product(sizes))}, 0);
  const Value planes = scatter(zeros, indices, laid_out(x), Combiner::Replace);
  return reshape(move_dim(planes, plane_dim, 2), concat_dims(leading, sizes));
}

const Registrar unpooling([] {
  lower("max_unpool2d", Strides::MemoryFormat,
        [](Call& call, const Tensor& x, Value index, DimsRef sizes) {
          return max_unpool(call, x, index, sizes, 2);
        });
  lower("max_unpool3d", [](Call& call, const Tensor& x, Value index, DimsRef sizes, DimsRef stride,
                           DimsRef padding) {
    decline_unless(stride.size() == 3 && padding.size() == 3 && std::ranges::min(stride) > 0);
    return max_unpool(call, x, index, sizes, 3);
  });
});

const Registrar embeddings([] {
  lower("embedding", [](Value table, Value index) {
    decline_unless(table.rank() == 2);
    return gather(table, {bounds_checked(index, table.size(0))});
  });
  lower("embedding_dense_backward",
        [](Value grad, Value index, int64_t rows, int64_t padding, bool scale_by_frequency) {
          const Math math(Domain::Floats, {grad});
          decline_unless(is_index(index) && grad.rank() == index.rank() + 1);
          Value updates = math(grad);
          const auto total_by_row = [&](Value each, int64_t columns) {
            return scatter(full(grad.graph(), {each.dtype(), {rows, columns}}, 0), {index}, each,
                           Combiner::Add);
          };
          if (scale_by_frequency)
            updates = updates / gather(total_by_row(constant_like(updates, 1), 1), {index});
          if (padding >= 0)
            updates = where(unsqueeze(equal(index, padding), index.rank()), 0, updates);
          return math.result(total_by_row(updates, grad.shape().back()));
        });
  lower("_embedding_bag_backward", [](Value grad, Value index, Value offsets, Unused /*offset2bag*/,
                                      Value bag_sizes, Unused /*argmax*/, int64_t rows,
                                      bool scale_by_frequency, int64_t mode, bool is_sparse,
                                      Value sample_weights, int64_t padding) {
    constexpr int64_t kMean = 1;
    const Math math(Domain::Floats, {grad, sample_weights});
    decline_unless(mode <= kMean && !scale_by_frequency, "it takes maxima, or scales by frequency");
    decline_if_empty(grad.shape());
    decline_if_empty(index.shape());
    decline_unless(!is_sparse && grad.rank() == 2 && index.rank() == 1 && is_index(index) &&
                   offsets.rank() == 1 && offsets.size(0) >= grad.size(0) && is_index(offsets));
    const int64_t count = index.size(0);
    const Value starts = scatter(full(grad.graph(), {DType::I64, {count + 1}}, 0), {offsets},
                                 constant(grad.graph(), DType::I64, 1), Combiner::Add);
    const Value bag = scan(slice(starts, 0, 0, count), Combiner::Add, 0) - 1;
    Value shares = math(grad);
    if (mode == kMean) {
      const Value sizes = maximum(slice(bag_sizes, 0, 0, grad.size(0)), 1);
      shares = shares / unsqueeze(convert(sizes, shares.dtype()), 1);
    }
    Value updates = gather(shares, {bag});
    if (sample_weights) updates = updates * unsqueeze(math(sample_weights), 1);
    updates = where(unsqueeze(equal(index, padding) | (bag >= grad.size(0)), 1), 0, updates);
    return math.result(scatter(full(grad.graph(), {updates.dtype(), {rows, grad.size(1)}}, 0),
                               {index}, updates, Combiner::Add));
  });
});

}  // namespace
}  // namespace quickmatch::lowering
