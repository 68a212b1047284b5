// Cumulative sums, products, max and min along rows. Each element waits for the one before it, so
// this runs several rows side by side, which a nest's vectors could do only by gathering.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/runtime/thread_pool.h"

namespace quickmatch::cpu {

// The result does not depend on the number of threads.
// The results may take the place of the terms.
void scan_rows(const RowScan& scan, const void* terms, void* results, const ThreadPool& pool);

}  // namespace quickmatch::cpu
