// The text form of programs, for dumps and tests.
#include "cpu/ir/program.h"

#include <algorithm>
#include <bit>
#include <ostream>

#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

void print(std::ostream& out, const Access& access, ExprId indirect) {
  if (access.array != kNone) out << 'a' << access.array;
  out << '[' << access.offset;
  for (size_t axis = 0; axis < access.strides.size(); ++axis) {
    if (access.strides[axis] == 0) continue;
    const bool is_panel = static_cast<int>(axis) == access.panel_axis;
    out << " + " << access.strides[axis] << (is_panel ? "*panel(i" : "*i") << axis
        << (is_panel ? ")" : "");
  }
  if (indirect != kNone) out << " + e" << indirect;
  out << ']';
  if (access.fields > 1) out << " in " << access.bits() << " bits";
}

void print(std::ostream& out, const Nest& nest, const Expr& expr) {
  out << expr.dtype << ' ';
  if (expr.has_access()) {
    print(out, nest.accesses[expr.value], expr.args[0]);
  } else if (expr.kind == Expr::Kind::Constant) {
    is_float(expr.dtype) ? out << std::bit_cast<double>(expr.value) : out << expr.value;
  } else {
    out << (expr.kind == Expr::Kind::Reduce ? "reduce " : "") << info(expr.op).name;
    for (const ExprId arg : expr.args) {
      if (arg != kNone) out << " e" << arg;
    }
  }
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Nest& nest) {
  constexpr const char* kRoles[] = {"", " serial", " reduce"};
  constexpr const char* kLoops[] = {"", " row", " vector", " block", " unrolled", " word"};
  out << "  nest";
  for (int index = 0; index < nest.rank(); ++index) {
    const Axis& axis = nest.axes[index];
    out << " (i" << index << '<' << axis.extent << kRoles[static_cast<int>(axis.role)]
        << kLoops[static_cast<int>(axis.loop)];
    if (axis.tile != kNone) out << " tile" << static_cast<int>(axis.tile);
    if (axis.tile_scale != 1) out << '*' << axis.tile_scale;
    out << ')';
  }
  const Schedule& schedule = nest.schedule;
  out << ' ' << schedule.rows << 'x' << schedule.vectors << 'x' << schedule.lanes;
  if (schedule.dot) out << ' ' << schedule.dot->name;
  if (schedule.taps > 0) out << " sliding";
  if (schedule.rows_inside) out << " rows-inside";
  if (schedule.panels_per_run > 1) out << " by " << schedule.panels_per_run;
  if (schedule.interleaves_rows) out << " interleaved";
  if (schedule.prefetches) out << " prefetch";
  if (std::ranges::any_of(nest.accesses, &Access::is_transposed)) out << " transposed";
  out << '\n';
  for (size_t id = 0; id < nest.exprs.size(); ++id) {
    out << "    e" << id << " = ";
    print(out, nest, nest.exprs[id]);
    out << '\n';
  }
  for (const Store& store : nest.stores) {
    out << (store.is_partial ? "    partial " : "    ");
    print(out, nest.accesses[store.access], store.indirect);
    out << " = e" << store.value << '\n';
  }
  return out;
}

int64_t Kernel::tasks() const {
  int64_t count = 1;
  for (size_t axis = 0; axis + sequential_axes < tile.size(); ++axis)
    count *= divide_up(extents[axis], tile[axis]);
  return count;
}

std::ostream& operator<<(std::ostream& out, const Step& step) {
  if (const auto* kernel = std::get_if<Kernel>(&step)) {
    out << "kernel";
    for (size_t axis = 0; axis < kernel->tile.size(); ++axis) {
      out << ' ' << kernel->extents[axis] << '/' << kernel->tile[axis];
    }
    if (kernel->scratch_bytes > 0) out << " scratch=" << kernel->scratch_bytes;
    if (kernel->prefetch.array != kNone) out << " prefetch=a" << kernel->prefetch.array;
    if (kernel->joins_previous) out << " joins";
    out << '\n';
    for (const Nest& nest : kernel->stages) out << nest;
    return out;
  }
  const auto& host = std::get<HostStep>(step);
  if (host.routine) {
    out << (std::holds_alternative<RowSort>(*host.routine) ? "sort" : "scan");
  } else {
    out << (host.call ? "call " + host.call->name : "check");
  }
  for (const Slice& operand : host.operands) out << " a" << operand.array;
  for (const ArrayId result : host.results) out << " -> a" << result;
  return out << '\n';
}

std::ostream& operator<<(std::ostream& out, const Program& program) {
  for (const Step& step : program.steps)
    out << (program.is_prepack_step(step) ? "prepack " : "") << step;
  out << "return";
  for (const ArrayId output : program.outputs) out << " a" << output;
  return out << "\narena " << program.arena_bytes << '\n';
}

}  // namespace quickmatch::cpu
