// Sliding windows: pooling, im2col and their gradients.
#include "lowerings/common.h"

namespace quickmatch::lowering {
namespace {

// How windows slide along one dimension.
struct Slide {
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
      const auto pick = [&](DimsRef values, int64_t least) {
        const int64_t value = one_each(values, rank)[dim];
        decline_unless(value >= least && value <= std::numeric_limits<int32_t>::max());
        return value;
      };
      Slide slide{shape[leading_.size() + dim], pick(kernel, 1),
                  pick(stride.empty() ? kernel : stride, 1), pick(padding, 0), pick(dilation, 1)};
      const int64_t room =
          slide.size + 2 * slide.padding - slide.span() + (ceil_mode ? slide.stride - 1 : 0);
      decline_unless(slide.size > 0 && room >= 0);
      slide.count = room / slide.stride + 1;
      if (ceil_mode && (slide.count - 1) * slide.stride >= slide.size + slide.padding)
        --slide.count;
      slides_.push_back(slide);
    }
  }

  const std::vector<Slide>& slides() const { return slides_; }
  int64_t rank() const { return std::ssize(slides_); }
  Dims each(int64_t Slide::* field) const {
    return Dims(llvm::map_range(slides_, [&](const Slide& slide) { return slide.*field; }));
  }
  Dims output_shape() const { return joined(leading_, each(&Slide::count)); }
  Dims last_dims(Value x) const { return dims_between(x.rank() - rank(), x.rank()); }

  // [..., sizes...] -> [..., counts..., kernel...]
  Value contents(Value x, Operand fill) const {
    const int64_t first = x.rank() - rank();
    Dims before(first, 0);
    Dims after(first, 0);
    for (const Slide& slide : slides_) {
      before.push_back(slide.padding);
      after.push_back((slide.count - 1) * slide.stride + slide.span() - slide.padding - slide.size);
    }
    x = pad(x, before, after, fill);
    for (const auto [dim, slide] : llvm::zip(last_dims(x), slides_)) {
      x = unfold(x, dim, slide.kernel, slide.stride, slide.dilation);
    }
    return x;
  }

  // A gradient is gathered by each position from the few windows that may cover it, which needs no
  // scatter: [..., counts...] -> [..., (quotient, 1)..., candidates...]
  Value candidates(Value x, Operand fill) const {
    Dims before(leading_.size(), 0);
    Dims after(leading_.size(), 0);
    for (const Slide& slide : slides_) {
      before.push_back(slide.behind());
      after.push_back(slide.quotients() + slide.ahead() - slide.count);
    }
    x = pad(x, before, after, fill);
    for (const auto [dim, slide] : llvm::zip(last_dims(x), slides_)) {
      x = unfold(x, dim, slide.behind() + 1 + slide.ahead(), 1);
    }
    for (int64_t dim = rank(); dim > 0; --dim) x = unsqueeze(x, std::ssize(leading_) + dim);
    return x;
  }

  // 0 to size - 1 along one of the last 3 * rank dimensions of `candidates`.
  Value counter(Graph& graph, int64_t dim, int64_t size) const {
    return aligned_at(iota(graph, {size}, 0, DType::I32), dim, 3 * rank());
  }

  // [..., (quotient, phase)..., candidates...] -> [..., sizes...]
  Value total_of_candidates(Value x) const {
    Dims split = leading_;
    Dims merged = leading_;
    for (const Slide& slide : slides_) {
      split.append({slide.quotients(), slide.stride});
      merged.push_back(slide.quotients() * slide.stride);
    }
    x = reshape(broadcast_to(sum(x, last_dims(x)), split), merged);
    for (const auto [dim, slide] : llvm::zip(last_dims(x), slides_))
      x = slice(x, dim, 0, slide.size);
    return x;
  }

 private:
  Dims leading_;
  std::vector<Slide> slides_;
};

Windows pooling_windows(Value x, int rank, DimsRef kernel, DimsRef stride, DimsRef padding,
                        DimsRef dilation, bool ceil_mode) {
  decline_unless((x.rank() == rank + 1 || x.rank() == rank + 2) && x.size(x.rank() - rank - 1) > 0);
  Windows windows(x.shape(), rank, kernel, stride, padding, dilation, ceil_mode);
  for (const Slide& slide : windows.slides()) decline_unless(slide.padding <= slide.kernel / 2);
  decline_unless(product(windows.each(&Slide::size)) < std::numeric_limits<int32_t>::max() / 2);
  return windows;
}

std::array<Value, 2> max_pool(Value input, const Windows& windows) {
  const Math math(Domain::Numbers, {input});
  const Value values = windows.contents(math(input), -kInfinity);
  const Dims taps = windows.last_dims(values);
  const Value greatest = reduce(values, Combiner::Max, taps, true);

  // The first place that holds the greatest value, unless there are NaNs: then the last of those.
  const Dims sizes = windows.each(&Slide::size);
  const Value in_order = reshape(iota(input.graph(), {product(sizes)}, 0, DType::I32), sizes);
  const Value places = windows.contents(in_order, kInfinity);
  Value ranks = where(equal(values, greatest), places, kInfinity);
  if (is_float(values.dtype())) ranks = where(is_nan(values), ~places, ranks);
  const Value best = reduce(ranks, Combiner::Min, taps);
  return {math.result(reshape(greatest, best.shape())), convert(maximum(best, ~best), DType::I64)};
}

Value max_pool_backward(Value grad, Value indices, const Windows& windows) {
  const Math math(Domain::Floats, {grad});
  decline_unless(grad.shape() == windows.output_shape() && indices.shape() == grad.shape());
  Value place = constant(grad.graph(), DType::I32, 0);
  for (int64_t dim = 0; dim < windows.rank(); ++dim) {
    const Slide& slide = windows.slides()[dim];
    place = place * slide.size +
            windows.counter(grad.graph(), 2 * dim, slide.quotients()) * slide.stride +
            windows.counter(grad.graph(), 2 * dim + 1, slide.stride);
  }
  const Value won = equal(windows.candidates(convert(indices, DType::I32), -1), place);
  return math.result(windows.total_of_candidates(where(won, windows.candidates(math(grad), 0), 0)));
}

// What the sum of each window is divided by.
Value divisors(Value x, const Windows& windows, bool count_padding, std::optional<int64_t> given) {
  decline_unless(given != 0);
  if (given) return like(x, *given);
  Value total = like(x, 1);
  for (int64_t dim = 0; dim < windows.rank(); ++dim) {
    const Slide& slide = windows.slides()[dim];
    const int64_t margin = count_padding ? slide.padding : 0;
    const int64_t last_end = (slide.count - 1) * slide.stride - slide.padding + slide.kernel;
    if (margin == slide.padding && last_end <= slide.size + margin) {
      total = total * slide.kernel;
      continue;
    }
    const Value start = iota(x.graph(), {slide.count}, 0) * slide.stride - slide.padding;
    const Value length =
        minimum(start + slide.kernel, slide.size + margin) - maximum(start, -margin);
    total = total * aligned_at(convert(length, x.dtype()), dim, windows.rank());
  }
  return total;
}

Value average_pool_backward(Value shares, const Windows& windows) {
  Value terms = windows.candidates(shares, 0);
  for (int64_t dim = 0; dim < windows.rank(); ++dim) {
    const Slide& slide = windows.slides()[dim];
    if (slide.kernel % slide.stride == 0 && slide.padding % slide.stride == 0)
      continue;  // all cover
    const Value candidate = windows.counter(shares.graph(), 2 * windows.rank() + dim,
                                            slide.behind() + 1 + slide.ahead());
    const Value tap = windows.counter(shares.graph(), 2 * dim + 1, slide.stride) + slide.padding -
                      (candidate - slide.behind()) * slide.stride;
    terms = where((tap >= 0) & (tap < slide.kernel), terms, 0);
  }
  return windows.total_of_candidates(terms);
}

// Adaptive windows slide evenly only where the sizes divide.
Windows adaptive_windows(Value x, DimsRef counts) {
  Dims kernel(DimsRef(x.shape()).take_back(counts.size()));
  for (auto [size, count] : llvm::zip(kernel, counts)) {
    decline_unless(count > 0 && size % count == 0);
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
        [=](Value x, DimsRef kernel, DimsRef stride, DimsRef padding, DimsRef dilation,
            bool ceil_mode) {
          return max_pool(x,
                          pooling_windows(x, rank, kernel, stride, padding, dilation, ceil_mode));
        });
  lower(max_name + "_backward", [=](Call& call, Value grad, const Tensor& x, DimsRef kernel,
                                    DimsRef stride, DimsRef padding, DimsRef dilation,
                                    bool ceil_mode, Value indices) {
    call.lay_out(0, Strides::MemoryFormat, x);
    return max_pool_backward(
        grad, indices, pooling_windows(x, rank, kernel, stride, padding, dilation, ceil_mode));
  });

  const std::string average_name = join_text("avg_pool", rank, "d");
  lower(average_name, [=](Value x, DimsRef kernel, DimsRef stride, DimsRef padding, bool ceil_mode,
                          bool count_padding, std::optional<int64_t> divisor) {
    const Math math(x.dtype() == DType::I64 ? Domain::Integers : Domain::Floats, {x});
    const Windows windows = pooling_windows(x, rank, kernel, stride, padding, {1}, ceil_mode);
    const Value values = windows.contents(math(x), 0);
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
  constexpr int64_t kMostTaps = 64;  // each is a pass of its own
  const int64_t first = patches.rank() - 2 * windows.rank();
  const Dims leading(DimsRef(patches.shape()).take_front(first));
  Dims padded = leading;
  for (const Slide& slide : windows.slides()) padded.push_back(slide.size + 2 * slide.padding);
  Window reached{patches.shape(), row_major_strides(padded)};
  for (const auto [dim, slide] : llvm::enumerate(windows.slides())) {
    reached.strides.push_back(reached.strides[first + dim] * slide.stride);
    reached.strides[first + dim] *= slide.dilation;
  }

  Value total = broadcast_to(like(patches, 0), padded);
  if (reached.is_injective()) {
    total = update(total, patches, reached);
  } else {
    const int64_t taps = product(windows.each(&Slide::kernel));
    decline_unless(taps <= kMostTaps);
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
  for (const auto [dim, slide] : llvm::zip(windows.last_dims(total), windows.slides())) {
    total = slice(total, dim, slide.padding, slide.size);
  }
  return total;
}

const Registrar pools([] {
  lower_pooling(2);
  lower_pooling(3);
});

const Registrar patches([] {
  lower("im2col", [](Value x, DimsRef kernel, DimsRef dilation, DimsRef padding, DimsRef stride) {
    decline_unless((x.rank() == 3 || x.rank() == 4) && x.elements() > 0 && !is_integer(x.dtype()));
    for (const DimsRef pair : {kernel, dilation, padding, stride}) decline_unless(pair.size() == 2);
    const Windows windows(x.shape(), 2, kernel, stride, padding, dilation, false);
    const int64_t rows = x.rank() - 2;
    const Value columns =
        transpose(transpose(windows.contents(x, 0), rows, rows + 2), rows + 1, rows + 3);
    return reshape(columns,
                   joined(DimsRef(x.shape()).drop_back(3), {x.size(rows - 1) * product(kernel),
                                                            product(windows.each(&Slide::count))}));
  });

  lower("col2im", [](Value x, DimsRef size, DimsRef kernel, DimsRef dilation, DimsRef padding,
                     DimsRef stride) {
    const Math math(Domain::Floats, {x});
    decline_unless((x.rank() == 2 || x.rank() == 3) && x.elements() > 0);
    for (const DimsRef pair : {size, kernel, dilation, padding, stride})
      decline_unless(pair.size() == 2);
    const Windows windows(size, 2, kernel, stride, padding, dilation, false);
    const Dims counts = windows.each(&Slide::count);
    decline_unless(x.shape().back() == product(counts));
    const Dims planes =
        joined(DimsRef(x.shape()).drop_back(2), {x.size(x.rank() - 2) / product(kernel)});
    return math.result(
        overlap_add(reshape(math(x), joined(planes, joined(kernel, counts))), windows));
  });

  lower("unfold_backward", [](Value grad, DimsRef shape, int64_t dim, int64_t size, int64_t step) {
    const Math math(Domain::Floats, {grad});
    decline_unless(!shape.empty() && grad.rank() == std::ssize(shape) + 1);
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
