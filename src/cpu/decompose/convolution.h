// Convolutions as contractions over overlapping windows. Nothing is unfolded in memory. Most
// results have their channels last, behind a view that puts the dimensions back in the IR's order.
#pragma once

#include "cpu/decompose/winograd.h"
#include "cpu/target/machine.h"

namespace quickmatch::cpu {

Value expand_conv(Value x, Value weight, const ConvSpec& spec, const Machine& machine,
                  WinogradGuard& guard);
Value expand_conv_input_grad(Value grad, Value weight, DimsRef input_shape, const ConvSpec& spec,
                             const Machine& machine, WinogradGuard& guard);
Value expand_conv_weight_grad(Value grad, Value x, DimsRef weight_shape, const ConvSpec& spec,
                              const Machine& machine, WinogradGuard& guard);

}  // namespace quickmatch::cpu
