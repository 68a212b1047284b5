// As much of protobuf's wire format as the few messages that we share with a plugin need.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/type.h"

namespace quickmatch::pjrt::protobuf {

std::string integer(int field, int64_t value);
std::string bytes(int field, const std::string& value);

// Each value that a field has in `message`. These throw Error if that is malformed.
Dims integers(std::string_view message, int field);  // packed or not
std::vector<std::string_view> messages(std::string_view message, int field);

}  // namespace quickmatch::pjrt::protobuf
