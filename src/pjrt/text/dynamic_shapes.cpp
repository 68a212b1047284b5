#include "pjrt/text/dynamic_shapes.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <numeric>
#include <optional>

#include "pjrt/text/writers.h"
#include "support/errors.h"

namespace quickmatch::pjrt {
namespace {

using Series = std::vector<int64_t>;  // one number, in each of the samples
using Wide = __int128;

constexpr int64_t kMaxFactor = int64_t{1} << 32;
constexpr int64_t kMaxProduct = int64_t{1} << 60;

bool varies(const Series& series) {
  return std::ranges::count(series, series[0]) < std::ssize(series);
}

// Writes numbers as expressions of the sizes that have been seen so far.
class Arithmetic {
 public:
  explicit Arithmetic(Function& function) : function_(function) {}

  void learn_size(const Series& series, Term value, int64_t dim) {
    if (terms_.contains(series)) return;
    const Term size =
        function_.add(form::Generic{"get_dimension_size", join_text("dimension = ", dim, " : i64")},
                      {DType::I32, {}}, {value});
    terms_[series] = converted(size, DType::I64);
    known_.push_back(series);
  }

  // An i64[].
  Term number(const Series& series) {
    if (!varies(series)) return integer(function_, series[0]);
    if (const auto found = terms_.find(series); found != terms_.end()) return found->second;
    const std::optional<Term> term = fit(series);
    require(term.has_value(), "a size or a constant that was ", listed(series, std::identity()),
            " is no sum or product of the dynamic sizes");
    return terms_[series] = *term;
  }

 private:
  // A product of up to three known sizes.
  struct Monomial {
    std::vector<size_t> factors;
    std::vector<Wide> values;

    Wide at(size_t index) const { return values[index]; }
    Wide rise(size_t index) const { return at(index) - at(0); }
  };

  Term term_of(const Monomial& monomial, Wide factor) {
    Term term = integer(function_, static_cast<int64_t>(factor));
    for (const size_t each : monomial.factors) term = apply(Op::Mul, term, terms_.at(known_[each]));
    return term;
  }

  // The lowest degrees come first.
  std::vector<Monomial> monomials() const {
    std::vector<Monomial> all{{{}, std::vector<Wide>(known_.empty() ? 0 : known_[0].size(), 1)}};
    for (size_t next = 0; next < all.size() && all[next].factors.size() < 3; ++next) {
      const size_t first = next == 0 ? 0 : all[next].factors.back();
      for (size_t factor = first; factor < known_.size(); ++factor) {
        Monomial longer = all[next];
        longer.factors.push_back(factor);
        std::ranges::transform(longer.values, known_[factor], longer.values.begin(),
                               std::multiplies());
        if (std::ranges::max(longer.values) < kMaxProduct) all.push_back(std::move(longer));
      }
    }
    all.erase(all.begin());
    return all;
  }

  // series = (a * x + b * y + c) / divisor. With no `y`, the divisor need not be one.
  std::optional<Term> fit(const Series& series, const Monomial& x, const Monomial* y) {
    const auto rise = [&](size_t index) { return Wide{series[index]} - series[0]; };
    Wide a = 0;
    Wide b = 0;
    Wide divisor = 0;
    for (size_t i = 1; i < series.size() && divisor == 0; ++i) {
      if (y == nullptr) std::tie(a, divisor) = std::pair(rise(i), x.rise(i));
      for (size_t j = 1; y != nullptr && j < i && divisor == 0; ++j) {
        divisor = x.rise(i) * y->rise(j) - x.rise(j) * y->rise(i);
        a = rise(i) * y->rise(j) - rise(j) * y->rise(i);
        b = x.rise(i) * rise(j) - x.rise(j) * rise(i);
      }
    }
    if (divisor == 0 || a == 0) return std::nullopt;
    if (a % divisor == 0 && b % divisor == 0) {
      std::tie(a, b, divisor) = std::tuple(a / divisor, b / divisor, 1);
    } else if (y == nullptr && divisor % a == 0) {
      std::tie(a, divisor) = std::pair(1, divisor / a);
    } else {
      return std::nullopt;
    }
    if (std::max({a, -a, b, -b, divisor, -divisor}) > kMaxFactor) return std::nullopt;
    const auto rest = [&](size_t index) {
      return series[index] * divisor - a * x.at(index) - (y != nullptr ? b * y->at(index) : 0);
    };
    for (size_t index = 1; index < series.size(); ++index) {
      if (rest(index) != rest(0)) return std::nullopt;
    }
    Term sum = apply(Op::Add, term_of(x, a), integer(function_, static_cast<int64_t>(rest(0))));
    if (y != nullptr) sum = apply(Op::Add, sum, term_of(*y, b));
    return apply(Op::Div, sum, integer(function_, static_cast<int64_t>(divisor)));
  }

  // The simplest expression that fits.
  std::optional<Term> fit(const Series& series) {
    const std::vector<Monomial> monomials = this->monomials();
    for (const Monomial& x : monomials) {
      if (const std::optional<Term> term = fit(series, x, nullptr)) return term;
    }
    for (const Monomial& x : monomials) {
      for (const Monomial& y : Span<Monomial>(monomials).take_front(known_.size())) {
        if (const std::optional<Term> term = fit(series, x, &y)) return term;
      }
    }
    return std::nullopt;
  }

  Function& function_;
  std::vector<Series> known_;
  std::map<Series, Term> terms_;
};

// Attributes that cannot vary are copied from the sample `base`.
class Generalizer {
 public:
  Generalizer(Span<Function> samples, const Function& base) : samples_(samples), base_(base) {}

  Function run() && {
    for (id_ = 0; id_ < base_.parameter_count; ++id_) terms_.push_back(unchanged());
    function_.parameter_count = base_.parameter_count;
    for (id_ = 0; id_ < std::ssize(base_.instructions); ++id_) {
      if (id_ >= base_.parameter_count)
        terms_.push_back(std::visit([&](const auto& form) { return generalize(form); }, at().form));
      for (int64_t dim = 0; dim < at().type.rank(); ++dim) {
        if (varies(size(id_, dim))) arithmetic_.learn_size(size(id_, dim), terms_[id_], dim);
      }
    }
    Terms results;
    for (const int id : base_.results) results.push_back(terms_[id]);
    function_.finish(results);
    return std::move(function_);
  }

 private:
  const Instruction& at() const { return base_.instructions[id_]; }

  template <typename Read>
  Series series(Read read) const {
    Series numbers;
    for (const Function& sample : samples_) numbers.push_back(read(sample));
    return numbers;
  }
  Series size(int id, int64_t dim) const {
    return series([&](const Function& sample) { return sample.type_of(id).shape[dim]; });
  }
  std::vector<Series> sizes(int id) const {
    std::vector<Series> all;
    for (int64_t dim = 0; dim < base_.type_of(id).rank(); ++dim) all.push_back(size(id, dim));
    return all;
  }
  template <typename Kind>
  std::vector<Series> attribute(Dims Kind::* member) const {
    std::vector<Series> all;
    for (int64_t dim = 0; dim < at().type.rank(); ++dim) {
      all.push_back(series([&](const Function& sample) {
        return (std::get<Kind>(sample.instructions[id_].form).*member)[dim];
      }));
    }
    return all;
  }

  Type type() const {
    Type type = at().type;
    for (int64_t dim = 0; dim < type.rank(); ++dim) {
      if (varies(size(id_, dim))) type.shape[dim] = kDynamicSize;
    }
    return type;
  }
  Terms operands() const {
    Terms terms;
    for (const int id : at().operands) terms.push_back(terms_[id]);
    return terms;
  }
  Term unchanged() { return function_.add(at().form, type(), operands()); }

  // If any of these lists of numbers varies, they become further operands of `dynamic`.
  Term with_lists(Form dynamic, const std::vector<std::vector<Series>>& lists) {
    const auto any_varies = [](const auto& list) { return std::ranges::any_of(list, varies); };
    if (std::ranges::none_of(lists, any_varies)) return unchanged();
    Terms all = operands();
    for (const std::vector<Series>& list : lists) {
      Terms numbers;
      for (const Series& each : list) numbers.push_back(reshaped(arithmetic_.number(each), {1}));
      all.push_back(joined(numbers, 0));
    }
    return function_.add(std::move(dynamic), type(), all);
  }

  template <typename Kind>
  Term generalize(const Kind& /*form*/) {
    if constexpr (std::same_as<Kind, form::Fft> || std::same_as<Kind, form::DynamicSlice>)
      require(type() == at().type, "an FFT or a moving slice has a dynamic size");
    return unchanged();
  }
  Term generalize(const form::Iota& /*form*/) {
    return with_lists(form::Generic{"dynamic_iota", "iota_dimension = 0 : i64"}, {sizes(id_)});
  }
  Term generalize(const form::Reshape& /*form*/) {
    return with_lists(form::Generic{"dynamic_reshape"}, {sizes(id_)});
  }
  Term generalize(const form::Broadcast& form) {
    const std::string dims = "broadcast_dimensions = " + integer_array(form.dims);
    return with_lists(form::Generic{"dynamic_broadcast_in_dim", dims}, {sizes(id_)});
  }
  Term generalize(const form::Slice& /*form*/) {
    using form::Slice;
    return with_lists(
        form::Generic{"real_dynamic_slice"},
        {attribute(&Slice::start), attribute(&Slice::limit), attribute(&Slice::step)});
  }
  Term generalize(const form::Pad& /*form*/) {
    using form::Pad;
    return with_lists(form::Generic{"dynamic_pad"},
                      {attribute(&Pad::low), attribute(&Pad::high), attribute(&Pad::interior)});
  }
  Term generalize(const form::Gather& form) {
    std::vector<Series> slice = sizes(at().operands[0]);
    std::fill_n(slice.begin(), base_.type_of(at().operands[1]).shape.back(),
                Series(samples_.size(), 1));
    return with_lists(form, {slice});
  }
  // A running sum is still right with a window that is longer than its operand.
  Term generalize(form::ReduceWindow form) {
    const std::vector<Series> windows = attribute(&form::ReduceWindow::size);
    for (size_t dim = 0; dim < windows.size(); ++dim) {
      if (windows[dim] != size(id_, dim) || form.low[dim] != form.size[dim] - 1) continue;
      form.size[dim] = std::ranges::max(windows[dim]);
      form.low[dim] = form.size[dim] - 1;
    }
    return function_.add(form, type(), operands());
  }
  Term generalize(const form::Constant& /*form*/) {
    const Series words = series([&](const Function& sample) {
      return std::get<form::Constant>(sample.instructions[id_].form).word;
    });
    if (!varies(words)) return unchanged();
    const DType dtype = at().type.dtype;
    return converted(is_float(dtype) ? real_number(words) : arithmetic_.number(words), dtype);
  }

  // A size, its square root, or the reciprocal of either, as in a mean or a scale.
  Term real_number(const Series& words) {
    constexpr double kRounding = 3e-7;
    const auto real = [&](double value) {
      return function_.add(form::Constant{std::bit_cast<int64_t>(value)}, {DType::F64, {}});
    };
    for (const double power : {1, -1, 2, -2}) {
      Series whole;
      for (const int64_t word : words) {
        const double value = std::pow(std::bit_cast<double>(word), power);
        if (std::abs(value - std::round(value)) < kRounding * std::abs(value))
          whole.push_back(std::llround(value));
      }
      if (whole.size() < words.size()) continue;
      const Term base = converted(arithmetic_.number(whole), DType::F64);
      return power == 1 ? base : apply(Op::Pow, base, real(1 / power));
    }
    throw Error("a float constant depends on a dynamic size in an unknown way");
  }

  Span<Function> samples_;
  const Function& base_;
  Function function_;
  Arithmetic arithmetic_{function_};
  Terms terms_;
  int id_ = 0;
};

bool are_alike(const Instruction& a, const Instruction& b) {
  return a.form.index() == b.form.index() && a.type.rank() == b.type.rank() &&
         a.operands == b.operands;
}

}  // namespace

std::string write_dynamic_stablehlo(Span<Function> samples) {
  constexpr std::string_view kDiffers = "the program's operations depend on the dynamic sizes";
  for (const Function& sample : samples)
    require(std::ranges::equal(sample.instructions, samples[0].instructions, are_alike), kDiffers);
  std::string text = write_stablehlo(Generalizer(samples, samples[0]).run());
  for (const Function& base : samples.drop_front())
    require(write_stablehlo(Generalizer(samples, base).run()) == text, kDiffers);
  return text;
}

}  // namespace quickmatch::pjrt
