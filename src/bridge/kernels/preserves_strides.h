// Shared by the kernels of empty_like and _to_copy.
#pragma once

#include <c10/core/Layout.h>
#include <c10/core/MemoryFormat.h>

#include <optional>

namespace quickmatch::bridge {

// Whether these arguments ask for a result with the strides of the input.
inline bool preserves_strides(std::optional<c10::Layout> layout,
                              std::optional<c10::MemoryFormat> format) {
  return layout.value_or(c10::kStrided) == c10::kStrided &&
         format.value_or(c10::MemoryFormat::Preserve) == c10::MemoryFormat::Preserve;
}

}  // namespace quickmatch::bridge
