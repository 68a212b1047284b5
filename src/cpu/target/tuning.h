// The numbers that fit the scheduler's heuristics to a processor. A target supplies one value of
// it, and the plan snapshots in tests/cpp/cpu/plans/ show what a change does to each kind of
// processor.
#pragma once

#include <algorithm>
#include <cstdint>

namespace quickmatch::cpu {

struct Tuning {
  // The cost model that picks the vector axis. Costs are in instructions.
  struct Costs {
    double instructions_per_cycle = 2.5;  // sustained by loops that mix loads and arithmetic
    double bytes_per_cycle = 4;           // that one core streams from memory
    double loop_entry = 6;                // setting up addresses and mispredicting the exit
    double chain_step = 8;                // a scalar reduction waits for each of its additions
    int64_t long_chain = 64;              // terms, from which that shows
    double horizontal_reduction = 12;     // shuffles and adds from several vectors to one scalar
    double partial_store = 16;            // a masked or lane-by-lane store of a row's last vector
    double transposed_load = 4;           // a vector's share of an in-register transpose
    double shuffled_load = 2;             // each vector that a reversal or a short stride spans
    double cold_pack = 12;                // a vector of weights, packed while waiting for memory
    double scalar_lane = 2;               // loading and inserting one lane
    double far_lane_factor = 3;           // when each lane also misses in a cache line of its own
    double gather_factor = 1.5;           // each lane's index must be extracted first
    double strided_store_factor = 1.5;    // the vector is spilled, and stored by a scalar loop
    double tile_saving = 2;               // a register tile reuses both loads of a multiply-add
    double thin_tile_saving = 1.5;        // a tile of one vector reuses its broadcasts only once
    double strided_result = 1;            // a matmul whose lanes cross its result's rows
  } costs;

  // How many registers hold accumulators, and what shape they form.
  struct RegisterTile {
    double light_body = 4;         // additions; up to this, a reduction's term needs few registers
    double light_share = 0.75;     // of the registers, for accumulators; the rest hold operands
    double heavy_share = 0.375;    // the same where each term has temporaries of its own
    int max_rows = 8;              // each row's address takes a general-purpose register
    int vectors = 2;               // with 12 accumulators, 6x2 has the fewest loads for each FMA
    int wide_vectors = 4;          // and with 24, 6x4; also where there are no rows to reuse a load
    int wide_accumulators = 24;    // from this many on, the tile is wide
    double odd_width_cost = 1.04;  // of one vector more or fewer, which may divide the columns
    int odd_vectors = 3;           // for an odd count of vectors, which two would not divide
    int odd_accumulators = 12;     // fewer would leave a tile of three vectors too few rows
    int odd_vectors_below = 12;    // over more vectors than this, one half-empty tile costs little

    // Where the lanes run along the sum, as in a matrix-vector product.
    int dot_rows = 4;                 // sums that share a load; each is a stream from memory
    int dot_vectors = 4;              // independent chains, to cover the latency of an addition
    int64_t min_tiled_dot_rows = 64;  // a shorter axis of the grid is needed to keep threads busy
    int64_t long_dot = 256;           // terms; rows this long are worth reading as far streams
  } register_tile;

  // Reusing a sliding window's inputs in registers.
  struct Window {
    int min_registers = 32;  // with fewer, the taps leave room for too few sums
    int64_t max_taps = 7;    // in a line; each takes a register
    int min_rows = 4;        // fewer neighbours share too little
  } window;

  // Nests with no reduction.
  struct Pointwise {
    int vectors = 2;              // unrolling that hides the loop's overhead
    int chain_vectors = 4;        // a chain of dependent operations needs more work in flight
    double min_chain_cost = 16;   // additions; below this, out-of-order execution overlaps enough
    double max_chain_cost = 64;   // above this, four copies spill and compile slowly
    int64_t max_short_loop = 4;   // iterations; such a scalar loop is better not innermost
    int64_t split_multiple = 64;  // elements, so that threads do not share cache lines
    int64_t serial_split_multiple = 32;  // a pair of lines, which are fetched together
  } pointwise;

  // Loads whose contiguous axis is not the vector axis.
  struct Transpose {
    int vectors = 2;          // squares at a time, so that each store fills a cache line
    double min_fill = 0.5;    // of a square; an emptier one loses to loading lane by lane
    int64_t run_vectors = 4;  // short axes are flattened until a run has this many vectors
    int64_t max_run = 5000;   // elements; a flattened loop's table of offsets is on the stack
    int64_t block = 256;      // elements on each side of a tile, which then fits in L2
    int64_t min_block = 64;   // rows; fewer would leave the source's cache lines half used
  } transpose;

  // Copying an operand into the order in which a matmul reads it.
  struct Packing {
    int64_t min_reuse = 4;              // reads of each element that repay a transposing copy
    int64_t min_reuse_if_strided = 24;  // the same for a copy that only shortens the strides
    int64_t long_stride_bytes = 256;    // such steps skip lines, and collide in the cache's sets
    int64_t min_row_strips = 2;         // rows are packed only if they fill this many strips
    int min_kernels_to_share = 6;       // readers, as in a recurrence, that repay one shared copy
    int64_t max_prepacked_forms = 2;    // of an array: for its matmul, and for that one's gradient
  } packing;

  // Sharing a kernel among threads.
  struct Threads {
    double min_thread_cycles = 6000;  // less work is over before another thread could help
    double task_cycles = 48000;       // the least that repays fetching another task
    int64_t max_tasks = 8;            // for each thread, so that one that lags can be helped
    int64_t tasks_to_balance = 4;     // for each thread; with this many, any count shares evenly
    int min_for_two_way_split = 4;    // fewer threads share a matmul's rows or its columns
    double barrier_cycles = 1400;  // for each doubling of the threads, with the wait for the last
    double launch_cycles = 1000;   // to set up a kernel's frames, and to fetch its cold code
    double max_joining_cycles = 2e5;  // for each thread; beside more, a barrier costs nothing
    size_t max_wave_kernels = 32;     // a thread that steals looks through them all

    // How many of the `available` threads are worth using.
    int for_work(double cycles, int available) const {
      return static_cast<int>(std::clamp<double>(cycles / min_thread_cycles, 1, available));
    }
    // The same, but enough more that none is left a last task after the others have ended.
    int for_tasks(double cycles, int64_t tasks, int available) const {
      const int64_t rounds = std::max<int64_t>(1, tasks / for_work(cycles, available));
      return static_cast<int>(std::min<int64_t>((tasks + rounds - 1) / rounds, available));
    }
  } threads;

  // Splitting a long sum into ranges, for the cache's sake and for accuracy's.
  struct Sums {
    int64_t max_terms = 1024;         // in one chain of additions, to stay as accurate as eager
    int64_t max_matmul_terms = 2048;  // where rows are read in place, carrying sums costs more
    int64_t two_level_terms = 4096;   // beyond this, two chains of equal length err least
    double range_fill = 0.75;         // of the limit, so that a sum just over it splits evenly
    int64_t far_stride_bytes = 1024;  // a sum with such steps reads a new page every few terms
    int64_t max_streams = 22;         // runs of cache lines that the hardware prefetches at once
    double partial_sums_l1 = 0.125;   // partial sums for each byte of L1: half of it, in float32
  } sums;

  // Cache blocking of a matmul.
  struct Matmul {
    int64_t few_rows = 256;           // up to this many, it waits for its weights to arrive
    int64_t min_strips = 2;           // with fewer strips of rows, nothing is reused from cache
    double block_l2 = 0.5;            // of L2, for a block of weights; rows stream through the rest
    double streamed_block_l2 = 0.25;  // with few rows, the next block arrives while one is in use
    double unit_run_l2 = 0.05;        // for the panels that a matrix unit takes with each strip
    int64_t packed_rows_width = 4;    // blocks; rows are packed again for each block of columns
    int64_t packed_rows_height = 2;   // blocks' worth of packed rows, each read once per panel
    int64_t min_task_strips = 8;      // of rows in a task, to repay bringing in a block of weights
    int64_t max_result_depths = 4;    // a wider result leaves the cache, whichever thread wrote it
    int64_t fetch_cost = 12;          // multiply-adds, to bring an element into a core and pack it
    int64_t task_cost = 8000;         // multiply-adds, to take a task and to start its loops
    double lag = 0.2;                 // of a task, by which the slowest of many threads is late
    int64_t weight_dominance = 2;     // weights this much larger than the rows are what is shared
  } matmul;

  // Contractions on dot instructions, and with quantized weights.
  struct Narrow {
    int64_t few_rows = 4;     // up to this many, weights are unpacked in registers, at each use
    int64_t min_columns = 4;  // with fewer, the lanes are better spent along the sum
    int64_t min_group = 16;   // terms that share a scale; fewer do not repay a partial sum
    int64_t max_terms_per_byte = 4;   // that a program unpacks by itself: weights of two bits
    double multiplies_per_cycle = 2;  // float32 vectors on one core, which the rates multiply
    int panel_vectors = 2;    // the same for any number of rows, so one packed form serves all
    int one_row_vectors = 4;  // independent sums, to cover the latency of a multiply-add
    int matrix_rows = 8;      // a tile of 2x2 instructions zips each vector for all its rows
    int64_t min_unit_side =
        8;  // rows, columns and words; a matrix unit wastes the rest of its tiles
    int min_dividing_side = 12;           // of its tiles, where a shorter side leaves no remainder
    int64_t max_unaligned_columns = 128;  // more repay an aligned copy of the rows
    int64_t min_side_to_pad = 48;         // a smaller matmul does not repay copying both operands
  } narrow;

  // Kernels of several stages.
  struct Stages {
    double tile_l2 = 0.125;            // of L2, for what a tile writes; operands need the rest
    int64_t min_strips = 4;            // of rows in a tile, to repay reading a panel again
    size_t max_stages = 12;            // more would not keep a useful tile in cache
    int64_t min_rows_per_thread = 16;  // of a staged matmul, as each thread reads all its weights
    // The same on a matrix unit. With fewer, it outruns the weights unless it takes all its rows at
    // once, and so has time to prefetch them.
    int64_t min_unit_rows_per_thread = 1024;
    double unit_weights_l2 = 0.5;  // of L2, for all the weights of a kernel that has such a matmul
    int64_t small_points = 1 << 15;  // a kernel this small need not share evenly among threads
    int64_t min_rows_to_share = 8;   // with no matmul, this many may be one or two for each thread,
    double min_balance = 0.8;        // if the threads are then this busy
    int64_t max_lone_points = 1 << 17;  // a tile this small may leave some of many threads idle
    int64_t tiny_points = 1 << 12;      // a producer this small must not force its tiling on others
    int64_t min_tile_width = 16;        // elements; narrower tiles use only part of a cache line
    int64_t max_tile_l2 = 8;            // times L2; such a tile still beats a trip to memory
    int64_t max_halo_terms = 48;        // a deeper producer is not held up by memory
    int64_t min_lines_per_halo_line = 4;  // which bounds the recomputation at a quarter
    double halo_l2 = 0.625;               // of L2, for the lines under a sliding window
  } stages;

  // Batched matmuls of a few rows, whose other operand streams from memory, as a key-value cache
  // does.
  struct Streaming {
    int64_t max_rows = 16;            // with more, packing that operand repays itself
    int64_t range_bytes = 16384;      // of values, that a register tile makes several passes over
    int64_t spare_threads = 4;        // for each stream; with so many, its rows are shared out
    double split_l2 = 0.25;           // if it is this short, since each row then reads all of it
    int16_t sequential_bytes = 2048;  // ahead, in an operand that is read front to back
    int16_t strided_bytes = 512;      // ahead in each of many short streams
  } streaming;

  // Software prefetch of weights.
  struct Prefetch {
    int64_t min_terms = 64;       // a shorter sum has small weights, and no time to spare
    int16_t stream_bytes = 1024;  // ahead in a streamed panel: its share of what is in flight
    int64_t max_strips = 96;      // of rows; beyond this, the wait is small beside the work
  } prefetch;
};

// A fraction of a size, rounded down.
constexpr int64_t share_of(int64_t size, double fraction) {
  return static_cast<int64_t>(static_cast<double>(size) * fraction);
}

}  // namespace quickmatch::cpu
