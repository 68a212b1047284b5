// Sums, products, max and min, variances, norms, cumulative sums and softmax.
#include "lowerings/arithmetic.h"
#include "lowerings/promotion.h"
#include "lowerings/shapes.h"

namespace quickmatch::lowering {
namespace {

using enum Domain;
using OptionalDims = std::optional<Dims>;
using OptionalType = std::optional<DType>;

// A sum or a product. x is converted to the result's type first, as in eager, and then to the type
// that arithmetic on that is done in.
struct Accumulation {
  Accumulation(Call& call, Value x, OptionalType requested) {
    const DType natural = is_float(x.dtype()) ? x.dtype() : DType::I64;
    dtype = call.out_dtype().value_or(requested.value_or(natural));
    decline_unless(dtype == requested.value_or(dtype));
    const Value converted = convert(x, dtype);
    terms = Math(Any, {converted})(converted);
  }

  Value reduced(Combiner combiner, const OptionalDims& dims, bool keep_dims) const {
    return convert(
        reduce(terms, combiner_for(combiner, dtype), reduced_dims(terms, dims), keep_dims), dtype);
  }

  Value scanned(Combiner combiner, int64_t dim) const {
    decline_unless(dtype != DType::Bool, "its lowering does not take bool");
    if (terms.rank() == 0) return convert(terms, dtype);
    const Value wide = dtype == DType::F32 ? convert(terms, DType::F64) : terms;
    return convert(scan(wide, combiner, wrap_dim(dim, terms.rank())), dtype);
  }

  DType dtype;
  Value terms;
};

// The max or the min, which is not defined over no elements.
Value extreme(Call& call, Value x, Combiner combiner, const OptionalDims& given_dims,
              bool keep_dims) {
  const Math math(Any, {x});
  const Dims dims = reduced_dims(x, given_dims);
  decline_unless(elements_along(x, dims) > 0);
  decline_unless_out_is(call, x.dtype());
  return math.result(reduce(math(x), combiner, dims, keep_dims));
}

// The first index along `dim` that holds the max or the min, or a NaN.
Value arg_extreme(Value input, Combiner combiner, int64_t dim, bool keep_dims) {
  const Value x = Math(Any, {input})(input);
  if (x.rank() == 0) return constant(x.graph(), DType::I64, 0);
  dim = wrap_dim(dim, x.rank());
  decline_unless(x.size(dim) > 0);
  Value found = equal(x, reduce(x, combiner, {dim}, true));
  if (is_float(x.dtype())) found = found | is_nan(x);
  const DType index_dtype =
      x.size(dim) < std::numeric_limits<int32_t>::max() ? DType::I32 : DType::I64;
  const Value positions =
      where(found, iota(x.graph(), x.shape(), dim, index_dtype), x.size(dim) - 1);
  return convert(reduce(positions, Combiner::Min, {dim}, keep_dims), DType::I64);
}

// The max or the min so far, and the last index that holds it or a NaN.
std::array<Value, 2> running_extreme(Value input, Combiner combiner, int64_t dim) {
  dim = wrap_dim(dim, input.rank());
  const Value widened = Math(Any, {input})(input);
  if (input.rank() == 0) return {input, constant(input.graph(), DType::I64, 0)};
  const Value x = is_float(input.dtype()) ? widened : convert(widened, DType::I64);
  const Value extremes = scan(x, combiner, dim);
  Value found = equal(x, extremes);
  if (is_float(x.dtype())) found = found | is_nan(x);
  return {convert(extremes, input.dtype()),
          scan(where(found, iota(x.graph(), x.shape(), dim), 0), Combiner::Max, dim)};
}

void lower_extremes(const std::string& name, Combiner combiner) {
  lower(name, [=](Call& call, Value x) { return extreme(call, x, combiner, {}, false); });
  lower("a" + name, [=](Call& call, Value x, const Dims& dims, bool keep_dims) {
    return extreme(call, x, combiner, dims, keep_dims);
  });
  lower(name + ".dim", [=](Call& call, Value x, int64_t dim, bool keep_dims) {
    return std::array{extreme(call, x, combiner, Dims{dim}, keep_dims),
                      arg_extreme(x, combiner, dim, keep_dims)};
  });
  lower("cum" + name, [=](Call& call, Value x, int64_t dim) {
    decline_unless_out_is(call, x.dtype());
    return running_extreme(x, combiner, dim);
  });
  lower("arg" + name, [=](Value x, std::optional<int64_t> dim, bool keep_dims) {
    decline_unless(x.dtype() != DType::Bool);
    if (dim) return arg_extreme(x, combiner, *dim, keep_dims);
    return reshape(arg_extreme(flattened(x), combiner, 0, false),
                   Dims(keep_dims ? x.rank() : 0, 1));
  });
}

void lower_any_or_all(const std::string& name, Combiner combiner) {
  const auto reduce_bools = [=](Value x, const OptionalDims& given_dims, bool keep_dims) {
    const Dims dims = given_dims && given_dims->empty() ? Dims{} : reduced_dims(x, given_dims);
    const Value result = reduce(to_bool(x), combiner, dims, keep_dims);
    return x.dtype() == DType::U8 ? convert(result, DType::U8) : result;
  };
  lower(name, [=](Value x) { return reduce_bools(x, {}, false); });
  lower(name + ".dim",
        [=](Value x, int64_t dim, bool keep) { return reduce_bools(x, Dims{dim}, keep); });
  lower(name + ".dims", reduce_bools);
}

// The variance or standard deviation, and the mean.
std::array<Value, 2> moments(Value input, const OptionalDims& given_dims,
                             std::optional<double> correction, bool keep_dims, bool is_std) {
  const Math math(Floats, {input});
  // As in eager, the squares of large floats do not overflow. Those of f16 cannot.
  const Value x = convert(input, input.dtype() == DType::F16 ? DType::F32 : DType::F64);
  const Dims dims = reduced_dims(x, given_dims);
  const auto count = static_cast<double>(elements_along(x, dims));
  const double degrees_of_freedom = count - correction.value_or(1);
  decline_unless(degrees_of_freedom > 0, "it has no degrees of freedom, of which eager warns");
  const auto [center, variance] = Moments(x, dims);
  const Value corrected = variance * (count / degrees_of_freedom);
  const auto result = [&](Value y) {
    return math.result(keep_dims ? y : reshape(y, sum(x, dims).shape()));
  };
  return {result(is_std ? sqrt(corrected) : corrected), result(center)};
}

Value norm(Value x, double p, const OptionalDims& dims, bool keep_dims, OptionalType dtype) {
  const Value converted = convert(x, dtype.value_or(x.dtype()));
  const Math math(Floats, {converted});
  return math.result(vector_norm(math(converted), p, reduced_dims(x, dims), keep_dims));
}

Value minus_max(Value x, DimsRef dims) { return x - reduce(x, Combiner::Max, dims, true); }

Value softmax(Value x, DimsRef dims) {
  const Value weights = exp(minus_max(x, dims));
  return weights * (1 / sum(weights, dims, true));
}

const Registrar sums_and_products([] {
  lower("sum.dim_IntList",
        [](Call& call, Value x, const OptionalDims& dims, bool keep_dims, OptionalType dtype) {
          return Accumulation(call, x, dtype).reduced(Combiner::Add, dims, keep_dims);
        });
  lower("nansum",
        [](Call& call, Value x, const OptionalDims& dims, bool keep_dims, OptionalType dtype) {
          const Value without_nans = where(is_nan(widen(x)), 0, x);
          return Accumulation(call, without_nans, dtype).reduced(Combiner::Add, dims, keep_dims);
        });
  lower("prod", [](Call& call, Value x, OptionalType dtype) {
    return Accumulation(call, x, dtype).reduced(Combiner::Mul, {}, false);
  });
  lower("prod.dim_int", [](Call& call, Value x, int64_t dim, bool keep_dims, OptionalType dtype) {
    return Accumulation(call, x, dtype).reduced(Combiner::Mul, Dims{dim}, keep_dims);
  });
  lower("mean.dim", [](Call& call, Value x, const OptionalDims& dims, bool keep_dims,
                       OptionalType requested) {
    const DType dtype = Accumulation(call, x, requested).dtype;
    decline_unless(is_float(dtype));
    return convert(mean(convert(x, math_type(dtype)), reduced_dims(x, dims), keep_dims), dtype);
  });
  lower("count_nonzero.dim_IntList", [](Value x, const Dims& dims) {
    return sum(convert(to_bool(x), DType::I64), reduced_dims(x, dims));
  });
  lower("trace", [](Call& call, Value x) {
    decline_unless(x.rank() == 2 && x.dtype() != DType::Bool);
    decline_unless(!is_half(x.dtype()), "its lowering does not take 16-bit floats");
    const Value diagonal = view(x, {{std::min(x.size(0), x.size(1))}, {x.size(1) + 1}});
    return Accumulation(call, diagonal, {}).reduced(Combiner::Add, {}, false);
  });

  lower("cumsum", [](Call& call, Value x, int64_t dim, OptionalType dtype) {
    return Accumulation(call, x, dtype).scanned(Combiner::Add, dim);
  });
  lower("cumprod", [](Call& call, Value x, int64_t dim, OptionalType dtype) {
    return Accumulation(call, x, dtype).scanned(Combiner::Mul, dim);
  });
});

const Registrar extremes([] {
  lower_extremes("max", Combiner::Max);
  lower_extremes("min", Combiner::Min);
  lower("aminmax", [](Call& call, Value x, std::optional<int64_t> dim, bool keep_dims) {
    const Dims dims = dim ? Dims{*dim} : Dims{};
    return std::array{extreme(call, x, Combiner::Min, dims, keep_dims),
                      extreme(call, x, Combiner::Max, dims, keep_dims)};
  });
  lower_any_or_all("any", Combiner::Max);
  lower_any_or_all("all", Combiner::Min);
});

const Registrar moments_and_norms([] {
  for (const bool is_std : {false, true}) {
    const std::string name = is_std ? "std" : "var";
    lower(name + ".correction", [=](Call& call, Value x, const OptionalDims& dims,
                                    std::optional<double> correction, bool keep_dims) {
      decline_unless_out_is(call, x.dtype());
      return moments(x, dims, correction, keep_dims, is_std)[0];
    });
    lower(name + "_mean.correction",
          [=](Value x, const OptionalDims& dims, std::optional<double> correction, bool keep_dims) {
            return moments(x, dims, correction, keep_dims, is_std);
          });
  }

  lower("linalg_vector_norm", norm);
  lower("norm.ScalarOpt_dim",
        [](Value x, std::optional<double> p, const Dims& dims, bool keep_dims) {
          return norm(x, p.value_or(2), dims, keep_dims, {});
        });
  lower("norm.ScalarOpt_dim_dtype",
        [](Value x, std::optional<double> p, const Dims& dims, bool keep_dims, DType dtype) {
          return norm(x, p.value_or(2), dims, keep_dims, dtype);
        });
});

const Registrar softmaxes([] {
  lower("_softmax", [](Value x, int64_t dim, bool half_to_float) {
    decline_unless(!half_to_float);
    const Math math(Floats, {x});
    return math.result(softmax(math(x), reduced_dims(x, Dims{dim})));
  });
  lower("_log_softmax", [](Value x, int64_t dim, bool half_to_float) {
    decline_unless(!half_to_float);
    const Math math(Floats, {x});
    const Dims dims = reduced_dims(x, Dims{dim});
    const Value shifted = minus_max(math(x), dims);
    return math.result(shifted - log(sum(exp(shifted), dims, true)));
  });
  lower("_softmax_backward_data", [](Value grad, Value y, int64_t dim) {
    const Math math(Floats, {grad, y});
    const Value expected = sum(math(grad) * math(y), reduced_dims(y, Dims{dim}), true);
    return math.result(math(y) * (math(grad) - expected));
  });
  lower("_log_softmax_backward_data", [](Value grad, Value y, int64_t dim) {
    const Math math(Floats, {grad, y});
    const Value total = sum(math(grad), reduced_dims(y, Dims{dim}), true);
    return math.result(math(grad) - exp(math(y)) * total);
  });
});

}  // namespace
}  // namespace quickmatch::lowering
