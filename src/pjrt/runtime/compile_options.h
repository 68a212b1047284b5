// The options that are passed to a plugin's compiler.
#pragma once

#include <string>
#include <string_view>

#include "ir/sharding.h"

namespace quickmatch::pjrt {

// A serialized CompileOptionsProto, with no fast math or excess precision. On several devices the
// module is partitioned, and the compiler shards those of its `results` that have no sharding.
std::string compile_options(std::string_view platform, DimsRef device_ids,
                            Span<Sharding> results = {});

}  // namespace quickmatch::pjrt
