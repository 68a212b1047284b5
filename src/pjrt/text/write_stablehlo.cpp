// StableHLO text: MLIR, in the short forms where StableHLO has them.
#include <algorithm>
#include <bit>
#include <cmath>

#include "pjrt/text/cudnn.h"
#include "pjrt/text/writers.h"
#include "support/errors.h"

namespace quickmatch::pjrt {
namespace {

std::string tensor(const Type& type) {
  std::string text = "tensor<";
  for (const int64_t size : type.shape)
    text += (size == kDynamicSize ? "?" : std::to_string(size)) + 'x';
  if (type.dtype == DType::Bool) return text + "i1>";
  if (is_signed(type.dtype)) return text.append(name_of(type.dtype)) + '>';
  return text + "ui" + std::to_string(8 * size_of(type.dtype)) + '>';
}

std::string bracketed(DimsRef numbers) { return join_text('[', listed(numbers), ']'); }

std::string pairs(DimsRef first, DimsRef second) {
  const auto pair = [&](int64_t index) { return bracketed({first[index], second[index]}); };
  return join_text('[', listed(counting(0, std::ssize(first)), pair), ']');
}

// MLIR writes infinities and NaNs as their bits in hexadecimal.
std::string number(DType dtype, int64_t word) {
  const auto value = std::bit_cast<double>(word);
  if (!is_float(dtype) || std::isfinite(value)) return literal(dtype, word);
  constexpr int kFractionBits[] = {10, 7, 23, 52};
  const int fraction = kFractionBits[static_cast<int>(dtype) - static_cast<int>(DType::F16)];
  const uint64_t sign = uint64_t{1} << (8 * size_of(dtype) - 1);
  const uint64_t infinity = sign - (uint64_t{1} << fraction);
  const uint64_t rest = std::isnan(value) ? uint64_t{1} << (fraction - 1) : value < 0 ? sign : 0;
  return join_text("0x", std::hex, std::uppercase, infinity | rest);
}

std::string sharding_attribute(const Sharding& sharding) {
  return join_text("mhlo.sharding = \"", sharding_text(sharding), '"');
}

class Block {
 public:
  // A name may not be used again in a nested region, so each block has a prefix of its own.
  Block(const Function& function, std::string prefix, int depth)
      : function_(function), prefix_(std::move(prefix)), indent_(2 * depth, ' '), depth_(depth) {}

  // With shardings, the compiler pairs the donated parameters with results whose shards fit.
  std::string parameters(Span<Sharding> shardings = {}) const {
    return listed(counting(0, function_.parameter_count), [&](int64_t id) {
      const int64_t alias =
          std::get<form::Parameter>(function_.instructions[id].form).aliased_result;
      std::string attributes;
      if (!shardings.empty()) {
        attributes = join_text(" {", alias < 0 ? "" : "jax.buffer_donor = true, ",
                               sharding_attribute(shardings[id]), '}');
      } else if (alias >= 0) {
        attributes = join_text(" {tf.aliasing_output = ", alias, " : i32}");
      }
      return join_text(name(id), ": ", tensor(function_.type_of(id)), attributes);
    });
  }

  std::string write(std::string_view terminator) {
    std::string text;
    for (id_ = function_.parameter_count; id_ < std::ssize(function_.instructions); ++id_) {
      const std::string line = std::visit([&](const auto& form) { return spell(form); }, at().form);
      if (!line.empty()) text.append(indent_).append(line) += '\n';
    }
    const std::vector<int>& results = function_.results;
    return join_text(text, indent_, terminator,
                     results.empty() ? "" : join_text(' ', names(results), " : ", types(results)),
                     '\n');
  }

 private:
  const Instruction& at() const { return function_.instructions[id_]; }
  const Type& operand(int index) const { return function_.type_of(at().operands[index]); }

  std::string name(int64_t id) const {
    const Instruction& instruction = function_.instructions[id];
    if (const auto* result = std::get_if<form::Result>(&instruction.form)) {
      return join_text(name(instruction.operands[0]), '#', result->index);
    }
    const int64_t count = function_.parameter_count;
    return '%' + prefix_ + (id < count ? "arg" + std::to_string(id) : std::to_string(id - count));
  }
  std::string names(const std::vector<int>& ids) const {
    return listed(ids, [&](int id) { return name(id); });
  }
  std::string types(const std::vector<int>& ids) const {
    return listed(function_.types_of(ids), tensor);
  }

  std::string signature() const {
    return join_text(" : (", types(at().operands), ") -> ", tensor(at().type));
  }
  std::string start(std::string_view op) const {
    return join_text(name(id_), " = stablehlo.", op, ' ');
  }
  std::string usual(std::string_view op, std::string_view attributes = "") const {
    return join_text(start(op), names(at().operands), attributes, signature());
  }
  // MLIR's generic form, for the operations that have no short one.
  std::string generic(std::string_view op, std::string_view attributes,
                      std::string_view region = "") const {
    return join_text(name(id_), " = \"stablehlo.", op, "\"(", names(at().operands), ')',
                     attributes.empty() ? "" : join_text(" <{", attributes, "}>"), region,
                     signature());
  }
  std::string region(const Function& function, std::string_view tag) const {
    Block block(function, join_text(tag, prefix_, id_ - function_.parameter_count, '_'),
                depth_ + 1);
    return join_text("{\n", indent_, "^bb0(", block.parameters(), "):\n",
                     block.write("stablehlo.return"), indent_, '}');
  }
  std::string applying(Combiner combiner) const {
    const Type type{at().type.dtype, {}};
    Function fold;
    const Terms in = fold.add_parameters({type, type});
    const bool replaces = combiner == Combiner::Replace;
    fold.finish({replaces ? in[1] : fold.add(form::Elementwise{op_of(combiner)}, type, in)});
    return join_text(" (", region(fold, "f"), ')');
  }
  std::string_view precision(bool allows_tf32 = false) const {
    if (allows_tf32 && operand(0).dtype == DType::F32) return "HIGH";
    return is_half(operand(0).dtype) ? "DEFAULT" : "HIGHEST";
  }

  static std::string spell(const form::Parameter&) { return {}; }
  static std::string spell(const form::Result&) { return {}; }
  std::string spell(const form::Constant& form) const {
    return join_text(start(info(Op::Constant).stablehlo), "dense<",
                     number(at().type.dtype, form.word), "> : ", tensor(at().type));
  }
  std::string spell(const form::Iota&) const {
    return join_text(start(info(Op::Iota).stablehlo), "dim = 0 : ", tensor(at().type));
  }
  std::string spell(const form::Elementwise& form) const {
    const bool is_logical = form.op == Op::Shr && !is_signed(at().type.dtype);
    const std::string_view op = is_logical ? "shift_right_logical" : info(form.op).stablehlo;
    if (is_comparison(form.op)) {
      return join_text(start(op), direction_of(form.op), ", ", names(at().operands), signature());
    }
    if (form.op == Op::Select || form.op == Op::Convert || form.op == Op::Bitcast) return usual(op);
    return join_text(start(op), names(at().operands), " : ", tensor(at().type));
  }
  std::string spell(const form::Reshape&) const { return usual("reshape"); }
  std::string spell(const form::Broadcast& form) const {
    return usual("broadcast_in_dim", ", dims = " + bracketed(form.dims));
  }
  std::string spell(const form::Transpose& form) const {
    return usual("transpose", ", dims = " + bracketed(form.order));
  }
  std::string spell(const form::Reverse& form) const {
    return usual("reverse", ", dims = " + bracketed(form.dims));
  }
  std::string spell(const form::Slice& form) const {
    const auto range = [&](int64_t dim) {
      return join_text(form.start[dim], ':', form.limit[dim],
                       form.step[dim] == 1 ? "" : join_text(':', form.step[dim]));
    };
    return usual("slice", join_text(" [", listed(counting(0, form.start.size()), range), ']'));
  }
  std::string spell(const form::Pad& form) const {
    return usual("pad", join_text(", low = ", bracketed(form.low), ", high = ",
                                  bracketed(form.high), ", interior = ", bracketed(form.interior)));
  }
  std::string spell(const form::DynamicSlice&) const {
    return usual("dynamic_slice", ", sizes = " + bracketed(at().type.shape));
  }
  std::string spell(const form::DynamicUpdateSlice&) const { return usual("dynamic_update_slice"); }
  std::string spell(const form::Concat& form) const {
    return usual(info(Op::Concat).stablehlo, join_text(", dim = ", form.dim));
  }
  std::string spell(const form::Gather&) const {
    const Indexing dims(operand(0), operand(1));
    const bool is_dynamic = at().operands.size() > 2;
    return generic(
        is_dynamic ? "dynamic_gather" : info(Op::Gather).stablehlo,
        join_text("dimension_numbers = #stablehlo.gather<offset_dims = ", bracketed(dims.window),
                  ", collapsed_slice_dims = ", bracketed(dims.indexed), ", start_index_map = ",
                  bracketed(dims.indexed), ", index_vector_dim = ", dims.index_dim,
                  is_dynamic ? ">" : ">, slice_sizes = " + integer_array(dims.slice_sizes)));
  }
  std::string spell(const form::Scatter& form) const {
    const Indexing dims(operand(0), operand(1));
    return generic(
        info(Op::Scatter).stablehlo,
        join_text("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = ",
                  bracketed(dims.window), ", inserted_window_dims = ", bracketed(dims.indexed),
                  ", scatter_dims_to_operand_dims = ", bracketed(dims.indexed),
                  ", index_vector_dim = ", dims.index_dim,
                  ">, unique_indices = ", form.is_unique ? "true" : "false"),
        applying(form.combiner));
  }
  std::string spell(const form::Reduce& form) const {
    return join_text(name(id_), " = stablehlo.", info(Op::Reduce).stablehlo, '(',
                     name(at().operands[0]), " init: ", name(at().operands[1]),
                     ") applies stablehlo.", info(op_of(form.combiner)).stablehlo,
                     " across dimensions = ", bracketed(form.dims), signature());
  }
  std::string spell(const form::ReduceWindow& form) const {
    return generic(info(Op::Scan).stablehlo,
                   join_text("window_dimensions = ", integer_array(form.size),
                             ", window_strides = ", integer_array(form.stride),
                             ", window_dilations = ", integer_array(form.dilation),
                             ", padding = dense<", pairs(form.low, Dims(form.low.size(), 0)),
                             "> : tensor<", form.low.size(), "x2xi64>"),
                   applying(form.combiner));
  }
  std::string spell(const form::Sort& form) const {
    const std::vector<int>& both = at().operands;
    return join_text(name(id_), ":2 = \"stablehlo.", info(Op::Sort).stablehlo, "\"(", names(both),
                     ") <{dimension = 1 : i64, is_stable = true}> (", region(*form.comparator, "s"),
                     ") : (", types(both), ") -> (", types(both), ')');
  }
  // XLA has complex types, which are joined from the last dimension here and split into it again.
  std::string spell(const form::Fft& form) const {
    const Type& from = operand(0);
    const Type& to = at().type;
    const auto real = [](const Type& type) {
      return tensor({type.dtype, {type.shape[0], type.shape[1]}});
    };
    const auto column = [](const Type& type) {
      return tensor({type.dtype, {type.shape[0], type.shape[1], 1}});
    };
    const auto rows = [&](const Type& type) {
      if (type.rank() == 2) return real(type);
      return join_text("tensor<", type.shape[0], 'x', type.shape[1], "xcomplex<", type.dtype, ">>");
    };
    std::string text;
    int steps = 0;
    const auto step = [&](const auto&... parts) {
      std::string result = join_text("%t", prefix_, id_, '_', steps++);
      text += join_text(result, " = stablehlo.", parts..., '\n', indent_);
      return result;
    };
    std::string x = name(at().operands[0]);
    if (from.rank() == 3) {
      const auto half = [&](int index) {
        const std::string part =
            step("slice ", x, " [0:", from.shape[0], ", 0:", from.shape[1], ", ", index, ':',
                 index + 1, "] : (", tensor(from), ") -> ", column(from));
        return step("reshape ", part, " : (", column(from), ") -> ", real(from));
      };
      const std::string halves[] = {half(0), half(1)};
      x = step("complex ", halves[0], ", ", halves[1], " : ", rows(from));
    }
    const std::string call = join_text(x, ", type = ", fft_type(form.kind), ", length = [",
                                       (form.kind == FftKind::FromReal ? from : to).shape[1],
                                       "] : (", rows(from), ") -> ", rows(to));
    if (to.rank() == 2) return text + start("fft") + call;
    x = step("fft ", call);
    const auto half = [&](const char* op) {
      return step("reshape ", step(op, x, " : (", rows(to), ") -> ", real(to)), " : (", real(to),
                  ") -> ", column(to));
    };
    const std::string halves[] = {half("real "), half("imag ")};
    return join_text(text, start("concatenate"), halves[0], ", ", halves[1], ", dim = 2 : (",
                     column(to), ", ", column(to), ") -> ", tensor(to));
  }
  std::string spell(const form::Dot& form) const {
    const int rank = at().type.rank();
    const std::string batch = bracketed(counting(0, rank - 2));
    return usual(
        info(Op::Dot).stablehlo,
        join_text(rank > 2 ? join_text(", batching_dims = ", batch, " x ", batch) : "",
                  ", contracting_dims = [", rank - 1, "] x [", rank - 2, "], precision = [",
                  precision(form.allows_tf32), ", ", precision(form.allows_tf32), ']'));
  }
  std::string spell(const form::Convolution& form) const {
    const auto labels = [&](std::string_view leading) {
      return join_text('[', leading[0], ", ", leading[1], form.stride.empty() ? "" : ", ",
                       listed(counting(0, form.stride.size())), ']');
    };
    const std::string window =
        join_text("stride = ", bracketed(form.stride), ", pad = ", pairs(form.low, form.high),
                  ", lhs_dilate = ", bracketed(form.input_dilation),
                  ", rhs_dilate = ", bracketed(form.kernel_dilation));
    const std::string each = join_text("#stablehlo<precision ", precision(), '>');
    return join_text(name(id_), " = stablehlo.", info(Op::Conv).stablehlo, '(',
                     names(at().operands), ") dim_numbers = ", labels(form.input), 'x',
                     labels(form.kernel), "->", labels(form.output), ", window = {",
                     form.stride.empty() ? "" : window,
                     "} {batch_group_count = ", form.batch_groups,
                     " : i64, feature_group_count = ", form.feature_groups,
                     " : i64, precision_config = [", each, ", ", each, "]}", signature());
  }
  std::string spell(const form::CudnnAttention& form) const {
    const Type& query = operand(0);
    std::vector<Type> results{query, {DType::F32, Dims(DimsRef(query.shape).drop_back())}};
    if (form.is_gradient) results = {query, operand(1), operand(2)};
    results.push_back({DType::U8, {0}});  // a workspace, which XLA sizes
    const auto row_major = [](const Type& type) {
      Dims order = counting(0, type.rank());
      std::ranges::reverse(order);
      return join_text("dense<", bracketed(order), "> : tensor<", type.rank(), "xindex>");
    };
    return join_text(name(id_), ':', results.size(),
                     " = stablehlo.custom_call @\"__cudnn$fmhaSoftmax",
                     form.is_gradient ? "Backward" : "", "\"(", names(at().operands),
                     ") {api_version = 2 : i32, backend_config = ",
                     string_literal(cudnn_config(form, query, operand(1)), "\\%02X"),
                     ", operand_layouts = [", listed(function_.types_of(at().operands), row_major),
                     "], result_layouts = [", listed(results, row_major), "]} : (",
                     types(at().operands), ") -> (", listed(results, tensor), ')');
  }
  std::string spell(const form::Call& form) const {
    return join_text(
        form.results.empty() ? "" : join_text(name(id_), ':', form.results.size(), " = "),
        "stablehlo.", info(Op::Call).stablehlo, " @", string_literal(form.name, "\\%02X"), '(',
        names(at().operands), ") : (", types(at().operands), ") -> (", listed(form.results, tensor),
        ')');
  }
  std::string spell(const form::Shard& form) const {
    return join_text(start(info(Op::Shard).stablehlo), "@Sharding(", names(at().operands), ") {",
                     sharding_attribute(form.sharding), '}', signature());
  }
  std::string spell(const form::Generic& form) const { return generic(form.name, form.attributes); }
  std::string spell(const form::While& form) const {
    const std::vector<int>& state = at().operands;
    return join_text(name(id_), ':', state.size(), " = \"stablehlo.while\"(", names(state), ") (",
                     region(*form.condition, "c"), ", ", region(*form.body, "b"), ") : (",
                     types(state), ") -> (", types(state), ')');
  }

  const Function& function_;
  std::string prefix_;
  std::string indent_;
  int depth_;
  int64_t id_ = 0;
};

}  // namespace

std::string write_stablehlo(const Function& main) {
  return write_stablehlo(main, {.results = std::vector<Sharding>(main.results.size())});
}

std::string write_stablehlo(const Function& main, const Partitioning& partitioning) {
  const auto result = [&](int64_t index) {
    const Sharding& sharding = partitioning.results[index];
    return tensor(main.type_of(main.results[index])) +
           (sharding.is_set() ? join_text(" {", sharding_attribute(sharding), '}') : "");
  };
  const std::string attributes =
      join_text("attributes {mhlo.num_partitions = ", partitioning.devices, " : i32} ");
  Block block(main, "", 2);
  return join_text("module @quickmatch ", partitioning.devices > 1 ? attributes : "",
                   "{\n  func.func public @main(", block.parameters(partitioning.parameters),
                   ") -> (", listed(counting(0, std::ssize(main.results)), result), ") {\n",
                   block.write("return"), "  }\n}\n");
}

}  // namespace quickmatch::pjrt
