// Sliding windows: pooling, im2col and their gradients.
#include <llvm/ADT/STLExtras.h>

#include "lowerings/arithmetic.h"
#include "lowerings/promotion.h"
#include "lowerings/shapes.h"

namespace quickmatch::lowering {
namespace {

// How windows slide along one dimension.
struct WindowAxis {
  int64_t size, kernel, stride, padding, dilation;
  int64_t count = 0;  // of windows

  int64_t span() const { return dilation * (kernel - 1) + 1; }
  // A position is quotient * stride + phase. These are how far the windows that cover it may lie
  // before and after window `quotient`.
  int64_t behind() const { return (span() - 1 - padding) / stride; }
  int64_t ahead() const { return (stride - 1 + padding) / stride; }
  int64_t quotients() const { return (size + stride - 1) / stride; }
};

// Windows over the last dimensions of a tensor.
class Windows {
 public:
  Windows(DimsRef shape, size_t rank, DimsRef kernel, DimsRef stride, DimsRef padding,
          DimsRef dilation, bool ceil_mode) {
    decline_unless(shape.size() >= rank);
    leading_ = Dims(shape.drop_back(rank));
    for (size_t dim = 0; dim < rank; ++dim) {
      const auto pick = [&](DimsRef values, int64_t min) {
        const int64_t value = per_dimension(values, rank)[dim];
        decline_unless(value >= min && value <= std::numeric_limits<int32_t>::max());
        return value;
      };
      WindowAxis axis{shape[leading_.size() + dim], pick(kernel, 1),
                      pick(stride.empty() ? kernel : stride, 1), pick(padding, 0),
                      pick(dilation, 1)};
      const int64_t room =
          axis.size + 2 * axis.padding - axis.span() + (ceil_mode ? axis.stride - 1 : 0);
      decline_unless(axis.size > 0 && room >= 0);
      axis.count = room / axis.stride + 1;
      if (ceil_mode && (axis.count - 1) * axis.stride >= axis.size + axis.padding) --axis.count;
      axes_.push_back(axis);
    }
  }

  const std::vector<WindowAxis>& axes() const { return axes_; }
  int64_t rank() const { return std::ssize(axes_); }
  Dims each(int64_t WindowAxis::* field) const {
    Dims values;
    for (const WindowAxis& axis : axes_) values.push_back(axis.*field);
    return values;
  }
  Dims output_shape() const { return concat_dims(leading_, each(&WindowAxis::count)); }
  Dims last_dims(Value x) const { return dims_between(x.rank() - rank(), x.rank()); }

  // [..., sizes...] -> [..., counts..., kernel...]
  Value contents(Value x, Operand fill) const {
    // The padded copy is stored, so halves are widened after it.
    if (x.op() == Op::Convert && x.dtype() == DType::F32 && is_half(x.operand(0).dtype())) {
      return convert(contents(x.operand(0), fill), DType::F32);
    }
    const int64_t first = x.rank() - rank();
    Dims before(first, 0);
    Dims after(first, 0);
    for (const WindowAxis& axis : axes_) {
      before.push_back(axis.padding);
      after.push_back((axis.count - 1) * axis.stride + axis.span() - axis.padding - axis.size);
    }
    x = pad(x, before, after, fill);
    for (const auto [dim, axis] : llvm::zip(last_dims(x), axes_)) {
      x = unfold(x, dim, axis.kernel, axis.stride, axis.dilation);
    }
    return x;
  }

  // Each input position gathers its gradient from the few windows that may cover it, which avoids a
  // scatter: [..., counts...] -> [..., (quotient, 1)..., candidates...]
  Value candidates(Value x, Operand fill) const {
    Dims before(leading_.size(), 0);
    Dims after(leading_.size(), 0);
    for (const WindowAxis& axis : axes_) {
      before.push_back(axis.behind());
      after.push_back(axis.quotients() + axis.ahead() - axis.count);
    }
    x = pad(x, before, after, fill);
    for (const auto [dim, axis] : llvm::zip(last_dims(x), axes_)) {
      x = unfold(x, dim, axis.behind() + 1 + axis.ahead(), 1);
    }
    for (int64_t dim = rank(); dim > 0; --dim) x = unsqueeze(x, std::ssize(leading_) + dim);
    return x;
  }

  // 0 to size - 1 along one of the last 3 * rank dimensions of `candidates`.
  Value candidate_iota(Graph& graph, int64_t dim, int64_t size) const {
    return aligned_at(iota(graph, {size}, 0, DType::I32), dim, 3 * rank());
  }

  // [..., (quotient, phase)..., candidates...] -> [..., sizes...]
  Value total_of_candidates(Value x) const {
    Dims split = leading_;
    Dims merged = leading_;
    for (const WindowAxis& axis : axes_) {
      split.append({axis.quotients(), axis.stride});
      merged.push_back(axis.quotients() * axis.stride);
    }
    x = reshape(broadcast_to(sum(x, last_dims(x)), split), merged);
    for (const auto [dim, axis] : llvm::zip(last_dims(x), axes_)) x = slice(x, dim, 0, axis.size);
    return x;
  }

 private:
  Dims leading_;
  std::vector<WindowAxis> axes_;
};

Windows pooling_windows(Value x, int rank, DimsRef kernel, DimsRef stride, DimsRef padding,
                        DimsRef dilation, bool ceil_mode) {
  decline_unless((x.rank() == rank + 1 || x.rank() == rank + 2) && x.size(x.rank() - rank - 1) > 0);
  Windows windows(x.shape(), rank, kernel, stride, padding, dilation, ceil_mode);
  for (const WindowAxis& axis : windows.axes()) decline_unless(axis.padding <= axis.kernel / 2);
  decline_unless(product(windows.each(&WindowAxis::size)) < std::numeric_limits<int32_t>::max() / 2,
                 "a plane is too large for 32-bit indices");
  return windows;
}

std::array<Value, 2> max_pool(Value input, const Windows& windows) {
  const Math math(Domain::Numbers, {input});
  const Value values = windows.contents(math(input), -kInfinity);
  const Dims taps = windows.last_dims(values);
  const Value max = reduce(values, Combiner::Max, taps, true);

  // Eager's index is that of the first maximum, or of the last NaN if there is one.
  const Dims sizes = windows.each(&WindowAxis::size);
  const Value in_order = reshape(iota(input.graph(), {product(sizes)}, 0, DType::I32), sizes);
  const Value places = windows.contents(in_order, kInfinity);
  Value ranks = where(equal(values, max), places, kInfinity);
  if (is_float(values.dtype())) ranks = where(is_nan(values), ~places, ranks);
  const Value best = reduce(ranks, Combiner::Min, taps);
  return {math.result(reshape(max, best.shape())), convert(maximum(best, ~best), DType::I64)};
}

Value max_pool_backward(Value grad, Value indices, const Windows& windows) {
  const Math math(Domain::Floats, {grad});
  decline_unless(grad.shape() == windows.output_shape() && indices.shape() == grad.shape());
  Value place = constant(grad.graph(), DType::I32, 0);
  for (int64_t dim = 0; dim < windows.rank(); ++dim) {
    const WindowAxis& axis = windows.axes()[dim];
    place = place * axis.size +
            windows.candidate_iota(grad.graph(), 2 * dim, axis.quotients()) * axis.stride +
            windows.candidate_iota(grad.graph(), 2 * dim + 1, axis.stride);
  }
  const Value is_argmax = equal(windows.candidates(convert(indices, DType::I32), -1), place);
  return math.result(
      windows.total_of_candidates(where(is_argmax, windows.candidates(math(grad), 0), 0)));
}

// One volume with no batch keeps its channels last, if they are.
void lay_out_like_pooled(Call& call, int result, const Tensor& x, int64_t rank) {
  if (rank != 3 || x.rank() != 4) return call.lay_out(result, Strides::MemoryFormat, x);
  const Window as_stored{x.shape(), x.strides};
  Window rotated = as_stored;
  std::ranges::rotate(rotated.shape, rotated.shape.begin() + 1);
  std::ranges::rotate(rotated.strides, rotated.strides.begin() + 1);
  const bool is_last = rotated.is_contiguous() && !as_stored.is_contiguous();
  call.lay_out(result, is_last ? Dims{1, 2, 3, 0} : Dims{0, 1, 2, 3});
}

// What the sum of each window is divided by.
Value divisors(Value x, const Windows& windows, bool count_padding, std::optional<int64_t> given) {
  decline_unless(given != 0);
  if (given) return constant_like(x, *given);
  Value total = constant_like(x, 1);
  for (int64_t dim = 0; dim < windows.rank(); ++dim) {
    const WindowAxis& axis = windows.axes()[dim];
    const int64_t margin = count_padding ? axis.padding : 0;
    const int64_t last_end = (axis.count - 1) * axis.stride - axis.padding + axis.kernel;
    if (margin == axis.padding && last_end <= axis.size + margin) {
      total = total * axis.kernel;
      continue;
    }
    const Value start = iota(x.graph(), {axis.count}, 0) * axis.stride - axis.padding;
    const Value length = minimum(start + axis.kernel, axis.size + margin) - maximum(start, -margin);
    total = total * aligned_at(convert(length, x.dtype()), dim, windows.rank());
  }
  return total;
}

Value average_pool_backward(Value shares, const Windows& windows) {
  Value terms = windows.candidates(shares, 0);
  for (int64_t dim = 0; dim < windows.rank(); ++dim) {
    const WindowAxis& axis = windows.axes()[dim];
    if (axis.kernel % axis.stride == 0 && axis.padding % axis.stride == 0)
      continue;  // every candidate window covers the position
    const Value candidate = windows.candidate_iota(shares.graph(), 2 * windows.rank() + dim,
                                                   axis.behind() + 1 + axis.ahead());
    const Value tap = windows.candidate_iota(shares.graph(), 2 * dim + 1, axis.stride) +
                      axis.padding - (candidate - axis.behind()) * axis.stride;
    terms = where((tap >= 0) & (tap < axis.kernel), terms, 0);
  }
  return windows.total_of_candidates(terms);
}

// Adaptive pooling has a fixed kernel and stride only if the output size divides the input size.
Windows adaptive_windows(Value x, DimsRef counts) {
  Dims kernel(DimsRef(x.shape()).take_back(counts.size()));
  for (auto [size, count] : llvm::zip(kernel, counts)) {
    decline_unless(count > 0 && size % count == 0,
                   "the output size does not divide the input size");
    size /= count;
  }
  return pooling_windows(x, static_cast<int>(counts.size()), kernel, {}, {0}, {1}, false);
}

void lower_pooling(int rank) {
  const std::string adaptive_name = join_text("adaptive_max_pool", rank, "d");
  lower(adaptive_name, [](Value x, DimsRef counts) {
    decline_unless(is_float(x.dtype()));
    return max_pool(x, adaptive_windows(x, counts));
  });
  lower(adaptive_name + "_backward", [=](Value grad, Value x, Value indices) {
    return max_pool_backward(grad, indices,
                             adaptive_windows(x, DimsRef(grad.shape()).take_back(rank)));
  });

  const std::string max_name = join_text("max_pool", rank, "d_with_indices");
  lower(max_name, Strides::MemoryFormat,
        [=](Call& call, const Tensor& x, DimsRef kernel, DimsRef stride, DimsRef padding,
            DimsRef dilation, bool ceil_mode) {
          for (const int result : {0, 1}) lay_out_like_pooled(call, result, x, rank);
          return max_pool(x,
                          pooling_windows(x, rank, kernel, stride, padding, dilation, ceil_mode));
        });
  lower(max_name + "_backward", [=](Call& call, Value grad, const Tensor& x, DimsRef kernel,
                                    DimsRef stride, DimsRef padding, DimsRef dilation,
                                    bool ceil_mode, Value indices) {
    lay_out_like_pooled(call, 0, x, rank);
    // Most of a dilated window's candidates do not cover the position.
    call.prefer_cpu_kernel_if(product(dilation) > 1);
    return max_pool_backward(
        grad, indices, pooling_windows(x, rank, kernel, stride, padding, dilation, ceil_mode));
  });

  const std::string average_name = join_text("avg_pool", rank, "d");
  lower(average_name, [=](Call& call, Value x, DimsRef kernel, DimsRef stride, DimsRef padding,
                          bool ceil_mode, bool count_padding, std::optional<int64_t> divisor) {
    const Math math(x.dtype() == DType::I64 ? Domain::Integers : Domain::Floats, {x});
    const Windows windows = pooling_windows(x, rank, kernel, stride, padding, {1}, ceil_mode);
    const Value values = windows.contents(math(x), 0);
    call.prefer_cpu_kernel_if(x.dtype() == DType::I64);  // no vector instruction divides those
    return math.result(sum(values, windows.last_dims(values)) /
                       divisors(values, windows, count_padding, divisor));
  });
  lower(average_name + "_backward",
        [=](Value grad, Value x, DimsRef kernel, DimsRef stride, DimsRef padding, bool ceil_mode,
            bool count_padding, std::optional<int64_t> divisor) {
          const Math math(Domain::Floats, {grad, x});
          const Windows windows = pooling_windows(x, rank, kernel, stride, padding, {1}, ceil_mode);
          const Value shares = math(grad) / divisors(math(grad), windows, count_padding, divisor);
          return math.result(average_pool_backward(shares, windows));
        });
}

// Adds up patches [leading..., kernel..., counts...] where they overlap: the transpose of
// Windows::contents.
Value overlap_add(Value patches, const Windows& windows) {
  constexpr int64_t kMaxTaps = 64;  // each tap is a separate pass over the output
  const int64_t first = patches.rank() - 2 * windows.rank();
  const Dims leading(DimsRef(patches.shape()).take_front(first));
  Dims padded = leading;
  for (const WindowAxis& axis : windows.axes()) padded.push_back(axis.size + 2 * axis.padding);
  Window reached{patches.shape(), row_major_strides(padded)};
  for (const auto [dim, axis] : llvm::enumerate(windows.axes())) {
    reached.strides.push_back(reached.strides[first + dim] * axis.stride);
    reached.strides[first + dim] *= axis.dilation;
  }

  Value total = broadcast_to(constant_like(patches, 0), padded);
  if (reached.is_injective()) {
    total = update(total, patches, reached);
  } else {
    const int64_t taps = product(windows.each(&WindowAxis::kernel));
    decline_unless(taps <= kMaxTaps, "its windows overlap and have over 64 elements");
    for (int64_t tap = 0; tap < taps; ++tap) {
      Window window = reached;
      Value part = patches;
      for (int64_t dim = first, rest = tap; dim < first + windows.rank(); ++dim) {
        const int64_t index = rest % reached.shape[dim];
        rest /= reached.shape[dim];
        part = slice(part, dim, index, 1);
        window.shape[dim] = 1;
        window.offset += index * window.strides[dim];
      }
      total = update(total, view(total, window) + part, window);
    }
  }
  for (const auto [dim, axis] : llvm::zip(windows.last_dims(total), windows.axes())) {
    total = slice(total, dim, axis.padding, axis.size);
  }
  return total;
}

const Registrar pools([] {
  lower_pooling(2);
  lower_pooling(3);
});

const Registrar patches([] {
  lower("im2col", [](Value x, DimsRef kernel, DimsRef dilation, DimsRef padding, DimsRef stride) {
    decline_if_empty(x.shape());
    decline_unless((x.rank() == 3 || x.rank() == 4) && !is_integer(x.dtype()));
    for (const DimsRef pair : {kernel, dilation, padding, stride}) decline_unless(pair.size() == 2);
    const Windows windows(x.shape(), 2, kernel, stride, padding, dilation, false);
    const int64_t rows = x.rank() - 2;
    const Value columns =
        transpose(transpose(windows.contents(x, 0), rows, rows + 2), rows + 1, rows + 3);
    return reshape(columns, concat_dims(DimsRef(x.shape()).drop_back(3),
                                        {x.size(rows - 1) * product(kernel),
                                         product(windows.each(&WindowAxis::count))}));
  });

  lower("col2im", [](Call& call, Value x, DimsRef size, DimsRef kernel, DimsRef dilation,
                     DimsRef padding, DimsRef stride) {
    const Math math(Domain::Floats, {x});
    decline_if_empty(x.shape());
    decline_unless(x.rank() == 2 || x.rank() == 3);
    for (const DimsRef pair : {size, kernel, dilation, padding, stride})
      decline_unless(pair.size() == 2);
    const Windows windows(size, 2, kernel, stride, padding, dilation, false);
    const Dims counts = windows.each(&WindowAxis::count);
    decline_unless(x.shape().back() == product(counts));
    // It adds each patch in place, and has no borders to copy.
    call.prefer_cpu_kernel_if(kernel[0] > stride[0] && kernel[1] > stride[1] &&
                              !is_half(x.dtype()));
    const Dims planes =
        concat_dims(DimsRef(x.shape()).drop_back(2), {x.size(x.rank() - 2) / product(kernel)});
    return math.result(
        overlap_add(reshape(math(x), concat_dims(planes, concat_dims(kernel, counts))), windows));
  });

  lower("unfold_backward", [](Value grad, DimsRef shape, int64_t dim, int64_t size, int64_t step) {
    const Math math(Domain::Floats, {grad});
    decline_unless(!shape.empty(), "the input is 0-dim");
    decline_if_empty(grad.shape());
    decline_unless(grad.rank() == std::ssize(shape) + 1);
    dim = wrap_dim(dim, std::ssize(shape));
    const Windows windows({shape[dim]}, 1, {size}, {step}, {0}, {1}, false);
    // The unfolded dimension goes last, and back to its place afterwards.
    const int64_t last = std::ssize(shape) - 1;
    const Value patches = transpose(transpose(math(grad), dim, last), last, last + 1);
    return math.result(transpose(overlap_add(patches, windows), dim, last));
  });
});

}  // namespace
}  // namespace quickmatch::lowering
