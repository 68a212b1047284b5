#include "cpu/schedule/waves.h"

#include <llvm/ADT/DenseMap.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/SmallVector.h>

#include <algorithm>

namespace quickmatch::cpu {
namespace {

class WaveFormer {
 public:
  WaveFormer(Program& program, const Machine& machine)
      : program_(program), available_(machine.threads), tuning_(machine.tuning().threads) {}

  void run() {
    for (Step& step : program_.steps) {
      auto* const kernel = std::get_if<Kernel>(&step);
      const bool is_plain = kernel != nullptr && kernel->kind == Kernel::Kind::Plain &&
                            !program_.is_prepack_step(step);
      if (!is_plain || !may_join(*kernel)) close();
      if (is_plain) add(*kernel);
    }
    close();
  }

 private:
  // What the wave does to one array's memory.
  struct Use {
    bool is_read = false;
    bool is_written = false;
    ArrayId assembled = kNone;  // the array of which the writers each fill a part, if they do
  };

  ArrayId memory_of(ArrayId id) const {
    const ArrayId owner = program_.arrays[id].lives_in;
    return owner == kNone ? id : owner;
  }

  bool may_join(const Kernel& kernel) const {
    // Nothing is freed inside a wave, which is a price worth paying only where barriers count.
    if (wave_.size() == tuning_.max_wave_kernels ||
        std::min(kernel.cycles, cycles_) > tuning_.max_joining_cycles * available_) {
      return false;
    }
    bool is_independent = true;
    for (const Nest& nest : kernel.stages) {
      for_each_use(nest, [&](ArrayId id, bool is_write) {
        const Use use = uses_.lookup(memory_of(id));
        const bool is_other_part = is_write && !nest.overwrites && use.assembled == id;
        is_independent &= !(is_write && use.is_read) && (!use.is_written || is_other_part);
      });
    }
    return is_independent;
  }

  void add(Kernel& kernel) {
    wave_.push_back(&kernel);
    cycles_ += kernel.cycles + tuning_.launch_cycles;
    for (const Nest& nest : kernel.stages) {
      for_each_use(nest, [&](ArrayId id, bool is_write) {
        Use& use = uses_[memory_of(id)];
        (is_write ? use.is_written : use.is_read) = true;
        if (is_write) use.assembled = nest.overwrites ? kNone : id;
      });
    }
  }

  void close() {
    if (const int threads = tuning_.for_work(cycles_, available_); threads > 1 && wave_.size() > 1)
      place(threads);
    wave_.clear();
    uses_.clear();
    cycles_ = 0;
  }

  // The widest kernel starts at the first thread, as a lone one does, so it finds its data there.
  void place(int threads) {
    const auto width = [&](const Kernel* kernel) {
      return tuning_.for_tasks(kernel->cycles, kernel->tasks(), threads);
    };
    for (Kernel* const kernel : llvm::drop_begin(wave_)) kernel->joins_previous = true;
    std::ranges::stable_sort(wave_, std::greater(), width);
    int next = 0;
    for (Kernel* const kernel : wave_) {
      kernel->first_thread = width(kernel) == threads ? 0 : next;
      next = (next + width(kernel)) % threads;
    }
  }

  Program& program_;
  int available_;
  const Tuning::Threads& tuning_;
  llvm::SmallVector<Kernel*, 16> wave_;
  llvm::SmallDenseMap<ArrayId, Use, 16> uses_;
  double cycles_ = 0;
};

}  // namespace

void form_waves(Program& program, const Machine& machine) {
  if (machine.threads > 1) WaveFormer(program, machine).run();
}

}  // namespace quickmatch::cpu
