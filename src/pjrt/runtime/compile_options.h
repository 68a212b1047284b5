// The options that are passed to a plugin's compiler.
#pragma once

#include <string>
#include <string_view>

namespace quickmatch::pjrt {

// A serialized CompileOptionsProto: one device, and no fast math or excess precision.
std::string compile_options(std::string_view platform, int device_id);

}  // namespace quickmatch::pjrt
