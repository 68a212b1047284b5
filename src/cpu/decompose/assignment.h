// The linear assignment problem. Its loops depend on the data, so it is a host call, not a nest.
#pragma once

#include "ir/builder.h"

namespace quickmatch::cpu {

// What Op::Assign gives for one row-major matrix. Returns false where that is -1 throughout.
bool solve_assignment(const double* costs, int64_t rows, int64_t columns, int64_t* column_of_row);

Value expand_assign(Value costs);

}  // namespace quickmatch::cpu
