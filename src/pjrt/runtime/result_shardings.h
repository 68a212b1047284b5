// Reads how the partitioner has sharded a module's results.
#pragma once

#include <string_view>
#include <vector>

#include "ir/sharding.h"

namespace quickmatch::pjrt {

// Takes a compiled program in either of PJRT's formats, "hlo" and "hlo_with_config". A result that
// each device holds whole gets a Sharding that is not set.
std::vector<Sharding> result_shardings(std::string_view program, std::string_view format);

}  // namespace quickmatch::pjrt
