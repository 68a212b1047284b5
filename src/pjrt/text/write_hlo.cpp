// HLO text, as XLA prints and parses it.
#include <algorithm>
#include <set>

#include "pjrt/text/writers.h"
#include "support/errors.h"

namespace quickmatch::pjrt {
namespace {

std::string_view element(DType dtype) {
  constexpr std::string_view kNames[kDTypeCount] = {
      "pred", "u8", "u16", "u32", "u64", "s8", "s16", "s32", "s64", "f16", "bf16", "f32", "f64"};
  return kNames[static_cast<int>(dtype)];
}

std::string braced(DimsRef numbers) { return join_text('{', listed(numbers, ","), '}'); }
std::string bare_shape(const Type& type) {
  return join_text(element(type.dtype), Listed{type.shape});
}

std::string shape(const Type& type) {
  Dims minor_to_major = counting(0, type.rank());
  std::ranges::reverse(minor_to_major);
  return bare_shape(type) + (type.rank() > 0 ? braced(minor_to_major) : "");
}

std::string tuple(const std::vector<Type>& types) {
  return join_text('(', listed(types, shape), ')');
}

// Such as 1_1x0_2: for each dimension, its number from each list.
std::string by_dimension(std::initializer_list<DimsRef> lists) {
  const auto numbers = [&](int64_t dim) {
    return listed(lists, [&](DimsRef list) { return list[dim]; }, "_");
  };
  return listed(counting(0, std::ssize(*lists.begin())), numbers, "x");
}

class Module {
 public:
  std::string write(const Function& main) &&;

  // These write a computation, and give its name.
  std::string combiner(Combiner combiner, DType dtype);
  std::string comparator(const Function& function);
  std::string loop_part(std::string_view role, const Function& function, bool gives_tuple);

  std::string new_name(std::string_view stem) { return join_text('%', stem, '.', ++names_); }

 private:
  std::ostringstream computations_;
  std::set<std::string> combiners_;
  int names_ = 0;
};

// The parts of an instruction's line that depend on its form.
struct Spelling {
  std::string_view opcode;
  std::string attributes;
  std::string inside;  // stands for the operands, if there are none
  std::string type;    // if it is a tuple
};

class Body {
 public:
  Body(Module& module, const Function& function) : module_(module), function_(function) {}

  // The parameters are the elements of `state`, if that names a tuple.
  std::string write(std::string_view state, bool gives_tuple) {
    state_ = state;
    for (const Instruction& instruction : function_.instructions) {
      at_ = &instruction;
      const Spelling line =
          std::visit([&](const auto& form) { return spell(form); }, instruction.form);
      names_.push_back(module_.new_name(line.opcode == "parameter" ? join_text('p', names_.size())
                                                                   : line.opcode));
      const bool is_root = !gives_tuple && std::ssize(names_) - 1 == function_.results[0];
      text_ += join_text(is_root ? "  ROOT " : "  ", names_.back(), " = ",
                         line.type.empty() ? shape(instruction.type) : line.type, ' ', line.opcode,
                         '(', line.inside.empty() ? operands(instruction.operands) : line.inside,
                         ')', line.attributes, '\n');
    }
    if (!gives_tuple) return text_;
    return text_ + "  ROOT " + tuple_line(module_.new_name("tuple"), function_.results);
  }

  std::string signature() const {
    const auto parameter = [&](int64_t id) {
      return join_text(names_[id].substr(1), ": ", bare_shape(function_.type_of(id)));
    };
    return join_text('(', listed(counting(0, function_.parameter_count), parameter), ") -> (",
                     listed(function_.types_of(function_.results), bare_shape), ')');
  }

 private:
  const Type& operand(int index) const { return function_.type_of(at_->operands[index]); }
  std::string operands(const std::vector<int>& ids) const {
    return listed(ids, [&](int id) { return names_[id]; });
  }
  std::string tuple_line(std::string_view name, const std::vector<int>& ids) const {
    return join_text(name, " = ", tuple(function_.types_of(ids)), " tuple(", operands(ids), ")\n");
  }
  std::string applying(Combiner combiner) const {
    return ", to_apply=" + module_.combiner(combiner, at_->type.dtype);
  }
  static std::string dimensions(DimsRef dims) { return ", dimensions=" + braced(dims); }
  std::string precision(bool allows_tf32 = false) const {
    if (allows_tf32 && operand(0).dtype == DType::F32) return ", operand_precision={high,high}";
    return is_half(operand(0).dtype) ? "" : ", operand_precision={highest,highest}";
  }

  Spelling spell(const form::Parameter& form) const {
    if (state_.empty()) return {info(Op::Parameter).hlo, {}, join_text(form.index)};
    return {info(Op::Result).hlo, join_text(", index=", form.index), std::string(state_)};
  }
  Spelling spell(const form::Constant& form) const {
    return {info(Op::Constant).hlo, {}, literal(at_->type.dtype, form.word)};
  }
  static Spelling spell(const form::Iota&) { return {info(Op::Iota).hlo, ", iota_dimension=0"}; }
  Spelling spell(const form::Elementwise& form) const {
    if (form.op == Op::Shr && !is_signed(at_->type.dtype)) return {"shift-right-logical"};
    if (!is_comparison(form.op)) return {info(form.op).hlo};
    return {info(form.op).hlo, join_text(", direction=", direction_of(form.op))};
  }
  static Spelling spell(const form::Reshape&) { return {"reshape"}; }
  static Spelling spell(const form::Broadcast& form) {
    return {"broadcast", dimensions(form.dims)};
  }
  static Spelling spell(const form::Transpose& form) {
    return {"transpose", dimensions(form.order)};
  }
  static Spelling spell(const form::Reverse& form) { return {"reverse", dimensions(form.dims)}; }
  static Spelling spell(const form::Slice& form) {
    const auto range = [&](int64_t dim) {
      return join_text('[', form.start[dim], ':', form.limit[dim],
                       form.step[dim] == 1 ? "" : join_text(':', form.step[dim]), ']');
    };
    return {"slice", join_text(", slice={", listed(counting(0, form.start.size()), range), '}')};
  }
  static Spelling spell(const form::Pad& form) {
    return {"pad", ", padding=" + by_dimension({form.low, form.high, form.interior})};
  }
  Spelling spell(const form::DynamicSlice&) const {
    return {"dynamic-slice", ", dynamic_slice_sizes=" + braced(at_->type.shape)};
  }
  static Spelling spell(const form::DynamicUpdateSlice&) { return {"dynamic-update-slice"}; }
  static Spelling spell(const form::Concat& form) {
    return {info(Op::Concat).hlo, dimensions({form.dim})};
  }
  Spelling spell(const form::Gather&) const {
    const Indexing dims(operand(0), operand(1));
    return {info(Op::Gather).hlo, join_text(", offset_dims=", braced(dims.window),
                                            ", collapsed_slice_dims=", braced(dims.indexed),
                                            ", start_index_map=", braced(dims.indexed),
                                            ", index_vector_dim=", dims.index_dim,
                                            ", slice_sizes=", braced(dims.slice_sizes))};
  }
  Spelling spell(const form::Scatter& form) const {
    const Indexing dims(operand(0), operand(1));
    return {info(Op::Scatter).hlo,
            join_text(", update_window_dims=", braced(dims.window), ", inserted_window_dims=",
                      braced(dims.indexed), ", scatter_dims_to_operand_dims=", braced(dims.indexed),
                      ", index_vector_dim=", dims.index_dim,
                      form.is_unique ? ", unique_indices=true" : "", applying(form.combiner))};
  }
  Spelling spell(const form::Reduce& form) const {
    return {info(Op::Reduce).hlo, dimensions(form.dims) + applying(form.combiner)};
  }
  Spelling spell(const form::ReduceWindow& form) const {
    return {info(Op::Scan).hlo,
            join_text(", window={size=", by_dimension({form.size}),
                      " stride=", by_dimension({form.stride}),
                      " pad=", by_dimension({form.low, Dims(form.low.size(), 0)}),
                      " rhs_dilate=", by_dimension({form.dilation}), '}', applying(form.combiner))};
  }
  Spelling spell(const form::Sort& form) const {
    return {info(Op::Sort).hlo,
            dimensions({1}) + ", is_stable=true, to_apply=" + module_.comparator(*form.comparator),
            {},
            tuple(function_.types_of(at_->operands))};
  }
  // XLA has complex types, which are joined from the last dimension here and split into it again.
  Spelling spell(const form::Fft& form) {
    const Type& from = operand(0);
    const Type& to = at_->type;
    const auto real = [](const Type& type) {
      return shape({type.dtype, {type.shape[0], type.shape[1]}});
    };
    const auto column = [](const Type& type) {
      return shape({type.dtype, {type.shape[0], type.shape[1], 1}});
    };
    const auto complex = [&](const Type& type) {
      return (type.dtype == DType::F32 ? "c64" : "c128") + real(type).substr(3);
    };
    const auto step = [&](const std::string& type, const char* opcode, const std::string& inside,
                          const std::string& attributes = "") {
      std::string result = module_.new_name(opcode);
      text_ +=
          join_text("  ", result, " = ", type, ' ', opcode, '(', inside, ')', attributes, '\n');
      return result;
    };
    std::string x = names_[at_->operands[0]];
    if (from.rank() == 3) {
      const auto half = [&](int64_t index) {
        const form::Slice part{{0, 0, index}, {from.shape[0], from.shape[1], index + 1}, {1, 1, 1}};
        return step(real(from), "reshape", step(column(from), "slice", x, spell(part).attributes));
      };
      const std::string halves[] = {half(0), half(1)};
      x = step(complex(from), "complex", halves[0] + ", " + halves[1]);
    }
    const std::string attributes =
        join_text(", fft_type=", fft_type(form.kind), ", fft_length={",
                  (form.kind == FftKind::FromReal ? from : to).shape[1], '}');
    if (to.rank() == 2) return {"fft", attributes, x};
    x = step(complex(to), "fft", x, attributes);
    const auto half = [&](const char* opcode) {
      return step(column(to), "reshape", step(real(to), opcode, x));
    };
    const std::string halves[] = {half("real"), half("imag")};
    return {info(Op::Concat).hlo, dimensions({2}), halves[0] + ", " + halves[1]};
  }
  Spelling spell(const form::Dot& form) const {
    const int rank = at_->type.rank();
    const std::string batch = braced(counting(0, rank - 2));
    return {
        info(Op::Dot).hlo,
        join_text(rank > 2 ? join_text(", lhs_batch_dims=", batch, ", rhs_batch_dims=", batch) : "",
                  ", lhs_contracting_dims={", rank - 1, "}, rhs_contracting_dims={", rank - 2, '}',
                  precision(form.allows_tf32))};
  }
  Spelling spell(const form::Convolution& form) const {
    const std::string space = listed(counting(0, form.stride.size()), "");
    const std::string window = join_text(
        ", window={size=", by_dimension({DimsRef(operand(1).shape).drop_front(2)}),
        " stride=", by_dimension({form.stride}), " pad=", by_dimension({form.low, form.high}),
        " lhs_dilate=", by_dimension({form.input_dilation}),
        " rhs_dilate=", by_dimension({form.kernel_dilation}), '}');
    return {info(Op::Conv).hlo, join_text(space.empty() ? "" : window, ", dim_labels=", form.input,
                                          space, '_', form.kernel, space, "->", form.output, space,
                                          ", feature_group_count=", form.feature_groups,
                                          ", batch_group_count=", form.batch_groups, precision())};
  }
  static Spelling spell(const form::CudnnAttention&) {
    throw InternalError("calls to cuDNN are written only as StableHLO");
  }
  static Spelling spell(const form::Generic& form) {
    throw InternalError(form.name + " is written only as StableHLO");
  }
  static Spelling spell(const form::Shard& form) {
    return {info(Op::Shard).hlo,
            ", custom_call_target=\"Sharding\", sharding=" + sharding_text(form.sharding)};
  }
  static Spelling spell(const form::Call& form) {
    return {info(Op::Call).hlo,
            ", custom_call_target=" + string_literal(form.name, "\\%03o"),
            {},
            tuple(form.results)};
  }
  Spelling spell(const form::While& form) {
    const std::string state = module_.new_name("tuple");
    text_ += "  " + tuple_line(state, at_->operands);
    const std::string condition = module_.loop_part("condition", *form.condition, false);
    const std::string body = module_.loop_part("body", *form.body, true);
    return {"while", join_text(", condition=", condition, ", body=", body), state,
            tuple(function_.types_of(at_->operands))};
  }
  static Spelling spell(const form::Result& form) {
    return {info(Op::Result).hlo, join_text(", index=", form.index)};
  }

  Module& module_;
  const Function& function_;
  std::string_view state_;
  const Instruction* at_ = nullptr;
  std::vector<std::string> names_;
  std::string text_;
};

std::string Module::combiner(Combiner combiner, DType dtype) {
  const bool replaces = combiner == Combiner::Replace;
  const std::string_view opcode = replaces ? "replace" : info(op_of(combiner)).hlo;
  std::string name = join_text('%', opcode, '_', element(dtype));
  if (!combiners_.insert(name).second) return name;
  const std::string type = shape({dtype, {}});
  computations_ << name << " {\n  %x = " << type << " parameter(0)\n  " << (replaces ? "ROOT " : "")
                << "%y = " << type << " parameter(1)\n";
  if (!replaces) computations_ << "  ROOT %z = " << type << ' ' << opcode << "(%x, %y)\n";
  computations_ << "}\n\n";
  return name;
}

std::string Module::comparator(const Function& function) {
  std::string name = new_name("comparator");
  computations_ << name << " {\n" << Body(*this, function).write({}, false) << "}\n\n";
  return name;
}

std::string Module::loop_part(std::string_view role, const Function& function, bool gives_tuple) {
  std::string name = new_name(role);
  const std::string state = new_name("state");
  const std::string body = Body(*this, function).write(state, gives_tuple);
  computations_ << name << " {\n  " << state << " = " << tuple(function.parameter_types())
                << " parameter(0)\n"
                << body << "}\n\n";
  return name;
}

std::string Module::write(const Function& main) && {
  Body entry(*this, main);
  const std::string body = entry.write({}, true);
  return join_text("HloModule quickmatch, entry_computation_layout={",
                   tuple(main.parameter_types()), "->", tuple(main.types_of(main.results)), "}\n\n",
                   computations_.str(), "ENTRY %main ", entry.signature(), " {\n", body, "}\n");
}

}  // namespace

std::string write_hlo(const Function& main) { return Module().write(main); }

}  // namespace quickmatch::pjrt
