// Where a program will run: the processor, and how much of it the program may use.
#pragma once

#include <cmath>

#include "cpu/target/target.h"

namespace quickmatch::cpu {

struct Machine {
  Target target;
  int threads = 1;
  int64_t prepack_bytes = 0;  // how much memory one program may spend on prepacked weights

  const Tuning& tuning() const { return target.tuning; }
  double barrier_cycles() const { return tuning().threads.barrier_cycles * std::log2(threads); }

  // Whether the rows that share each of a few small streams, as queries share a head of keys, are
  // better taken by threads of their own.
  bool splits_streams(int64_t streams, int64_t rows, int64_t stream_bytes) const {
    const Tuning::Streaming& streaming = tuning().streaming;
    return rows > 1 && streams * streaming.spare_threads <= threads &&
           stream_bytes <= share_of(target.l2_bytes, streaming.split_l2);
  }
};

}  // namespace quickmatch::cpu
