// Sorting and top-k. Their loops depend on the data, so they are library code and not nests.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/runtime/thread_pool.h"

namespace quickmatch::cpu {

// Computes Op::Sort. Where its order leaves a choice, the result is that of PyTorch's CPU kernel.
void sort_rows(const RowSort& sort, const void* keys, int64_t* positions, const ThreadPool& pool);

}  // namespace quickmatch::cpu
