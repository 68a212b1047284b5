// Estimates how many instructions a nest takes with each choice of its vector axis.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/target.h"

namespace quickmatch::cpu {

// The cycles that one core takes to stream all that the nest reads and writes.
double memory_cycles(const Nest& nest, const Tuning& tuning);

class CostModel {
 public:
  CostModel(const Nest& nest, const Program& program, const Tuning& tuning, int lanes);

  // With `axis` along the lanes, or with no vectors if it is kNone. It assumes that an operand
  // which is reused can be packed first.
  double cost(int axis) const;

  // In additions, for one point: inside the reduction's loops, and outside them.
  double inner_arithmetic = 0;
  double outer_arithmetic = 0;
  int reductions = 0;

 private:
  bool varies_along(ExprId indirect, int axis) const;
  double lane_by_lane(const Access& access, int axis) const;
  double load(const Expr& expr, int axis) const;
  double store(const Store& store, int axis) const;

  const Nest& nest_;
  const Program& program_;
  const Tuning& tuning_;
  const Tuning::Costs& costs_;
  int lanes_;
  std::vector<AxisSet> varies_;
  std::vector<bool> inside_;
};

}  // namespace quickmatch::cpu
