// Random numbers, from counter-based bits that fuse into whatever uses them.
#include <cmath>
#include <numbers>

#include "lowerings/arithmetic.h"
#include "lowerings/promotion.h"
#include "lowerings/shapes.h"

namespace quickmatch::lowering {
namespace {

using enum Domain;

// Independent draws of one shape, all from the call's one key.
class RandomStream {
 public:
  RandomStream(Call& call, Dims shape) : key_(call.random_key()), shape_(std::move(shape)) {}

  Value bits32() {
    const Value counters = iota(key_.graph(), {product(shape_)}, 0) + product(shape_) * drawn_++;
    return pointwise(Op::RandomBits, {key_, reshape(counters, shape_)});
  }

  Value bits64() {
    const Value high = convert(bits32(), DType::U64);
    return shift_left(high, 32) | convert(bits32(), DType::U64);
  }

  // In [0, 1), with as many bits as `dtype` holds.
  Value uniform(DType dtype) {
    if (dtype == DType::F64) return convert(shift_right(bits64(), 11), dtype) * 0x1p-53;
    return convert(convert(shift_right(bits32(), 8), DType::I32), dtype) * 0x1p-24;
  }

  // Never zero or infinite. Small uniform numbers keep more bits, which lengthens the tail.
  Value exponential(DType dtype) {
    const bool wide = dtype == DType::F64;
    const Value open = convert(wide ? bits64() : bits32(), dtype) + 0.5;
    return -log(minimum(open * (wide ? 0x1p-64 : 0x1p-32), 1 - (wide ? 0x1p-53 : 0x1p-24)));
  }

  // By the Box-Muller transform.
  Value normal(DType dtype) {
    const Value radius = sqrt(2 * exponential(dtype));
    return radius * cos(uniform(dtype) * (2 * std::numbers::pi));
  }

  // Uniform integers below `count`, where zero stands for 2^64.
  Value below(uint64_t count) {
    if (count == 0) return bits64();
    if (count > std::numeric_limits<uint32_t>::max()) return bits64() % count;
    // The top word of count * (64 bits), which needs no division.
    const Value carry = shift_right(convert(bits32(), DType::U64) * count, 32);
    return shift_right(convert(bits32(), DType::U64) * count + carry, 32);
  }

  Value bernoulli(Value chance) { return uniform(chance.dtype()) < chance; }

 private:
  Value key_;
  Dims shape_;
  int64_t drawn_ = 0;
};

bool is_probability(Scalar p) { return p >= 0 && p <= 1; }

Value normal(Call& call, const Math& math, Value location, Value deviation, DimsRef shape) {
  const Value standard = RandomStream(call, Dims(shape)).normal(math_type(math.dtype()));
  return math.result(mul_add(standard, math(deviation), math(location)));
}

// All integers from zero to this are values of `dtype`.
int64_t max_exact_integer(DType dtype) {
  switch (dtype) {
    case DType::Bool:
      return 1;
    case DType::BF16:
      return 1 << 8;
    case DType::F16:
      return 1 << 11;
    case DType::F32:
      return 1 << 24;
    case DType::F64:
      return int64_t{1} << 53;
    default:
      return std::numeric_limits<int64_t>::max() >> (64 - 8 * size_of(dtype) - !is_signed(dtype));
  }
}

// Uniform from `low` up to but not including `end`, or else to the greatest exact integer.
Value integers(Call& call, Value x, int64_t low, std::optional<int64_t> end) {
  const DType dtype = Math(Any, {x}).dtype();
  const int64_t limit = max_exact_integer(dtype);
  decline_unless(!end || low < *end);
  const int64_t high = end ? *end - 1 : limit;
  decline_unless(
      low <= high && high <= limit && low >= (is_signed(dtype) ? -limit - !is_float(dtype) : 0),
      "its range is too wide for the element type");
  const uint64_t count = static_cast<uint64_t>(high) - static_cast<uint64_t>(low) + 1;
  return convert(convert(RandomStream(call, x.shape()).below(count), DType::I64) + low, dtype);
}

const Registrar continuous([] {
  lower("uniform_", [](Call& call, Value x, Scalar from, Scalar to) {
    const Math math(Floats, {x});
    const double limit = max_finite(x.dtype()) / 2;
    decline_unless(from <= to);
    decline_unless(from >= -limit && to <= limit, "its range is too wide for the element type");
    const Value unit = RandomStream(call, x.shape()).uniform(math_type(x.dtype()));
    const Value drawn = math(mul_add(unit, math(to) - math(from), math(from)));
    // Rounding can reach the upper bound, which is excluded.
    return math.result(where(drawn < math(math(to)), drawn, math(from)));
  });

  lower("normal_", [](Call& call, Value x, Scalar location, Scalar deviation) {
    const Math math(Floats, {x});
    decline_unless(deviation >= 0);
    return normal(call, math, math(location), math(deviation), x.shape());
  });
  lower("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor",
        [](Call& call, const Tensor& location, const Tensor& deviation) {
          const Math math(Floats, {location.is_number ? deviation : location});
          if (deviation.scalar) {
            decline_unless(*deviation.scalar >= 0);
          } else {
            check(widen(deviation) >= 0);
          }
          return normal(call, math, location, deviation,
                        broadcast_shapes(location.shape(), deviation.shape()));
        });
  lower("log_normal_", [](Call& call, Value x, Scalar location, Scalar deviation) {
    const Math math(Floats, {x});
    decline_unless(deviation > 0);
    const Value standard = RandomStream(call, x.shape()).normal(math_type(x.dtype()));
    return math.result(exp(mul_add(standard, math(deviation), math(location))));
  });

  lower("exponential_", [](Call& call, Value x, Scalar rate) {
    const Math math(Floats, {x});
    decline_unless(rate > 0);
    return math.result(RandomStream(call, x.shape()).exponential(math_type(x.dtype())) /
                       math(rate));
  });
  lower("cauchy_", [](Call& call, Value x, Scalar median, Scalar scale) {
    const Math math(Floats, {x});
    decline_unless(scale > 0);
    const Value unit = RandomStream(call, x.shape()).uniform(math_type(x.dtype()));
    return math.result(mul_add(tan((unit - 0.5) * std::numbers::pi), math(scale), math(median)));
  });
});

const Registrar discrete([] {
  lower("bernoulli_.float", [](Call& call, Value x, Scalar p) {
    decline_unless(is_probability(p));
    const Value drawn = RandomStream(call, x.shape()).bernoulli(p.as(DType::F32));
    return convert(drawn, Math(Any, {x}).dtype());
  });
  lower("bernoulli_.Tensor", [](Call& call, Value x, Value chances) {
    const Value p = Math(Floats, {chances})(chances);
    check((p >= 0) & (p <= 1));
    return convert(RandomStream(call, x.shape()).bernoulli(broadcast_to(p, x.shape())), x.dtype());
  });
  lower("geometric_", [](Call& call, Value x, Scalar p) {
    decline_unless(p > 0 && p < 1);
    const Value waiting_time = RandomStream(call, x.shape()).exponential(DType::F64);
    return convert(ceil(waiting_time / -log1p(-p.as(DType::F64))), Math(Numbers, {x}).dtype());
  });

  // The first to arrive in a race of exponential times, whose rates are the weights.
  lower("multinomial", [](Call& call, Value x, int64_t count, bool replaces) {
    const Math math(Floats, {x});
    decline_unless((x.rank() == 1 || x.rank() == 2) && count > 0);
    decline_if_empty(x.shape());
    const int64_t choices = x.shape().back();
    decline_unless(choices <= 1 << 24 && (replaces || count <= choices));
    decline_unless(count == 1 || !replaces, "it draws several samples with replacement");
    decline_unless_out_is(call, DType::I64);
    const Value weights = reshape(math(x), {x.elements() / choices, choices});
    const Value largest = reduce(weights, Combiner::Max, {1}, true);
    check(weights >= 0);
    check((largest > 0) & (largest < kInfinity));
    const Value times =
        RandomStream(call, weights.shape()).exponential(weights.dtype()) / (weights / largest);
    // Without its sign, which a weight of -0.0 would set, a float's bits are in its own order.
    const DType word = weights.dtype() == DType::F64 ? DType::U64 : DType::U32;
    const Value firsts =
        argsort(bitcast(abs(times), {word, times.shape()}), count, SortOrder::TopSorted);
    return reshape(firsts, with_size(x.shape(), x.rank() - 1, count));
  });

  lower("random_", [](Call& call, Value x) { return integers(call, x, 0, {}); });
  lower("random_.to", [](Call& call, Value x, int64_t end) { return integers(call, x, 0, end); });
  lower("random_.from", integers);
});

const Registrar dropout([] {
  lower("native_dropout", Strides::Preserve,
        [](Call& call, Value x, Scalar p, std::optional<bool> train) {
          if (train == false) return std::array{x, full_like(to_bool(x), 1)};
          const Math math(Floats, {x});
          decline_unless(is_probability(p));
          const Value keep = 1 - p.as(DType::F64);
          const Value kept = RandomStream(call, x.shape()).bernoulli(convert(keep, DType::F32));
          const Value scale = convert(where(keep > 0, 1 / keep, 0), math_type(x.dtype()));
          return std::array{math.result(math(x) * where(kept, scale, 0)), kept};
        });
  lower("native_dropout_backward", [](Value grad, Value kept, Scalar scale) {
    const Math math(Floats, {grad});
    return math.result(math(grad) * math(kept) * math(scale));
  });
});

}  // namespace
}  // namespace quickmatch::lowering
