#include "bridge/dispatch/quirks.h"

#include <fnmatch.h>

#include <algorithm>
#include <string_view>

namespace quickmatch::bridge {
namespace {

using enum Quirk;

// Both names are shell patterns. One that starts with "aten::" names a single overload, and any
// other is a base name, which stands for all overloads and forms.
struct Row {
  Quirk quirk;
  const char* op;
  const char* parameter = "";
};

constexpr Row kQuirks[] = {
    {Pointwise, "copy"},
    {NotRandom, "*attention_for_cpu"},  // flash attention refuses dropout
    {OverwritesSelf, "copy"},
    {OverwritesSelf, "fill"},
    {OverwritesSelf, "zero"},
    {DynamicOnlyByMask, "index"},
    {WrongMetaFunction, "mse_loss"},  // these two give the shape before the reduction
    {WrongMetaFunction, "smooth_l1_loss"},
    {TakesPivots, "linalg_l*_solve"},
    {TakesPivots, "lu_unpack"},
    {BypassComposite, "aten::convolution"},
    {BypassComposite, "aten::_convolution"},
    {BypassComposite, "aten::convolution_backward"},
    {BypassComposite, "aten::mkldnn_convolution"},
    {BypassComposite, "aten::_nnpack_spatial_convolution"},
    {BypassComposite, "aten::mode.values"},
    {BypassComposite, "aten::conj_physical_"},
    {BypassComposite, "aten::_grid_sampler_2d_cpu_fallback"},
    {BypassComposite, "aten::_grid_sampler_2d_cpu_fallback_backward"},
    {MultipliesMatrices, "*mm"},
    {MultipliesMatrices, "linear"},
    {MultipliesMatrices, "_scaled_dot_product*"},
    {GrowsInPlace, "cat"},
    {UndeclaredWrite, "native_batch_norm", "running_*"},
    {UndeclaredWrite, "batch_norm_update_stats", "running_*"},
    {TakesCpuTensors, "*index*", "indices"},
    {TakesCpuTensors, "*", "*lengths"},
    {TakesCpuTensors, "bernoulli", "p"},
};

constexpr std::string_view kAten = "aten::";

bool matches(const char* pattern, const std::string& text) {
  return fnmatch(pattern, text.c_str(), 0) == 0;
}

}  // namespace

bool has_quirk(Quirk quirk, const std::string& name, const std::string& base_name,
               const std::string& parameter) {
  return name.starts_with(kAten) && std::ranges::any_of(kQuirks, [&](const Row& row) {
           if (row.quirk != quirk) return false;
           const bool is_overload = std::string_view(row.op).starts_with(kAten);
           return matches(row.op, is_overload ? name : base_name) &&
                  matches(row.parameter, parameter);
         });
}

}  // namespace quickmatch::bridge
