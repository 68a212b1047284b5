#include "cpu/memory/plan_memory.h"

#include <llvm/ADT/SmallVector.h>

#include <algorithm>
#include <map>
#include <set>

#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

constexpr int64_t kAlignment = 64;

struct Lifetime {
  int first = kNone;  // positions in Program::steps
  int last = kNone;
};

std::vector<Lifetime> find_lifetimes(const Program& program) {
  std::vector<Lifetime> lives(program.arrays.size());
  for (int position = 0; position < std::ssize(program.steps); ++position) {
    const bool undoes = kind_of(program.steps[position]) == Kernel::Kind::Undo;
    for_each_use(program.steps[position], [&](ArrayId array, bool is_write) {
      if (undoes && is_write) return;  // it needs the argument's memory, and not its contents
      if (lives[array].first == kNone) lives[array].first = position;
      lives[array].last = position;
    });
  }
  return lives;
}

// Whether one stage alone touches the arrays, and reads each element just where it writes it.
bool updates_pointwise(const Kernel& kernel, ArrayId from, ArrayId to) {
  const Nest* only_user = nullptr;
  const Access* place = nullptr;
  bool is_written = false;
  for (const Nest& nest : kernel.stages) {
    for (const Access& access : nest.accesses) {
      if (access.array != from && !(access.array == to && access.is_write)) continue;
      if (only_user == nullptr) std::tie(only_user, place) = std::pair(&nest, &access);
      if (only_user != &nest || !access.same_place(*place) ||
          size_of(access.dtype) != size_of(place->dtype)) {
        return false;
      }
      is_written |= access.is_write;
    }
  }
  const auto is_indirect = [&](const Expr& expr) {
    return expr.is_load() && expr.args[0] != kNone && only_user->accesses[expr.value].array == from;
  };
  return is_written && only_user->axes_with(Role::Serial) == 0 && !only_user->overwrites &&
         std::ranges::none_of(only_user->exprs, is_indirect);
}

bool is_row_scan(const Step& step) {
  const auto* const host = std::get_if<HostStep>(&step);
  return host != nullptr && host->routine && std::holds_alternative<RowScan>(*host->routine);
}

class Aliaser {
 public:
  explicit Aliaser(Program& program)
      : program_(program),
        lives_(find_lifetimes(program)),
        is_taken_(program.arrays.size(), false) {}

  void run() {
    for (int position = 0; position < std::ssize(program_.steps); ++position) {
      const Step& step = program_.steps[position];
      if (std::holds_alternative<HostStep>(step) && !is_row_scan(step)) continue;
      llvm::SmallVector<ArrayId, 4> born;
      llvm::SmallVector<ArrayId, 8> read;
      for_each_use(program_.steps[position], [&](ArrayId id, bool is_write) {
        const bool is_temporary = program_.arrays[id].kind == Array::Kind::Temporary;
        if (is_write && is_temporary && lives_[id].first == position) born.push_back(id);
        if (!is_write) read.push_back(id);
      });
      // An output is better off in a donated argument, and a temporary in another temporary.
      for (const bool wants_match : {true, false}) {
        for (const ArrayId to : born) {
          for (const ArrayId from : read) {
            const bool matches = program_.arrays[to].is_output == root(from).is_donated;
            if (matches == wants_match && program_.arrays[to].lives_in == kNone) alias(from, to);
          }
        }
      }
    }
    reuse_dead_arguments();
  }

 private:
  // Weights that are replaced by unrelated values, as after a gather from other ranks, would
  // otherwise be held twice.
  void reuse_dead_arguments() {
    constexpr int64_t kWorthReusing = 1 << 16;
    std::multimap<std::pair<int64_t, int>, ArrayId> spare;  // by size and last use
    for (ArrayId id = 0; id < std::ssize(lives_); ++id) {
      const Array& array = program_.arrays[id];
      if (array.is_donated && !is_taken_[id] && array.bytes >= kWorthReusing) {
        spare.emplace(std::pair(array.bytes, lives_[id].last), id);
      }
    }
    for (const ArrayId id : program_.outputs) {
      Array& array = program_.arrays[id];
      auto found = spare.lower_bound({array.bytes, lives_[id].first});
      if (array.kind != Array::Kind::Temporary || array.lives_in != kNone ||
          lives_[id].first < static_cast<int>(program_.commit_point) || found == spare.begin() ||
          (--found)->first.first != array.bytes) {
        continue;
      }
      array.lives_in = found->second;
      spare.erase(found);
    }
  }
  const Array& root(ArrayId id) const {
    return program_
        .arrays[program_.arrays[id].lives_in == kNone ? id : program_.arrays[id].lives_in];
  }

  void alias(ArrayId from, ArrayId to) {
    constexpr int kMaxOverlapSteps = 32;  // steps
    const Array& source = program_.arrays[from];
    const int first = lives_[to].first;
    const bool is_available =
        root(from).is_donated
            ? first >= static_cast<int>(program_.commit_point) || program_.arrays[to].is_undoable
            : source.kind == Array::Kind::Temporary && lives_[from].first < first;
    if (!is_available || is_taken_[from] || source.is_output ||
        source.bytes != program_.arrays[to].bytes || lives_[from].last - first > kMaxOverlapSteps) {
      return;
    }
    // While both live, `to` may be given copies of `from`, and one pointwise update, after which
    // only those copies may read `from`: they are of other parts.
    llvm::SmallVector<Kernel*, 8> copies;
    bool is_updated = false;
    for (int position = first; position <= lives_[from].last; ++position) {
      bool writes = false;
      bool reads = false;
      for_each_use(program_.steps[position], [&](ArrayId id, bool is_write) {
        writes |= is_write && id == to;
        reads |= id == from;
      });
      auto* kernel = std::get_if<Kernel>(&program_.steps[position]);
      if (writes && kernel != nullptr && kernel->copied_array() == from) {
        copies.push_back(kernel);
      } else if (is_updated && (reads || writes)) {
        return;
      } else if (writes) {
        const bool is_pointwise = kernel != nullptr
                                      ? updates_pointwise(*kernel, from, to)
                                      : reads && is_row_scan(program_.steps[position]);
        if (!is_pointwise) return;
        is_updated = true;
      }
    }
    // A run cannot be interrupted once an argument is overwritten, so that must gain something.
    if (source.is_donated && copies.empty() && !program_.arrays[to].is_output) return;
    for (Kernel* copy : copies) copy->stages.clear();
    is_taken_[from] = true;
    program_.arrays[to].lives_in = source.lives_in == kNone ? from : source.lives_in;
  }

  Program& program_;
  std::vector<Lifetime> lives_;
  std::vector<bool> is_taken_;
};

// Best fit, with neighbouring holes merged.
class Arena {
 public:
  int64_t take(int64_t bytes) {
    const auto best = by_size_.lower_bound({bytes, 0});
    if (best == by_size_.end()) {
      int64_t offset = size_;
      if (!holes_.empty() && holes_.rbegin()->first + holes_.rbegin()->second == size_) {
        offset = holes_.rbegin()->first;
        close(offset);
      }
      size_ = offset + bytes;
      return offset;
    }
    const auto [size, offset] = *best;
    close(offset);
    if (size > bytes) open(offset + bytes, size - bytes);
    return offset;
  }

  void give_back(int64_t offset, int64_t bytes) {
    if (holes_.contains(offset + bytes)) bytes += close(offset + bytes);
    if (auto before = holes_.lower_bound(offset);
        before != holes_.begin() &&
        std::prev(before)->first + std::prev(before)->second == offset) {
      offset = std::prev(before)->first;
      bytes += close(offset);
    }
    open(offset, bytes);
  }

  int64_t size() const { return size_; }

 private:
  void open(int64_t offset, int64_t bytes) {
    holes_[offset] = bytes;
    by_size_.emplace(bytes, offset);
  }
  int64_t close(int64_t offset) {
    const int64_t bytes = holes_.extract(offset).mapped();
    by_size_.erase({bytes, offset});
    return bytes;
  }

  std::map<int64_t, int64_t> holes_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
  int64_t size_ = 0;
};

// Makes every use name the array that owns the memory.
void resolve_aliases(Program& program) {
  const auto resolve = [&](ArrayId& id) {
    if (id != kNone && program.arrays[id].lives_in != kNone) id = program.arrays[id].lives_in;
  };
  for (Step& step : program.steps) {
    if (auto* kernel = std::get_if<Kernel>(&step)) {
      for (Nest& nest : kernel->stages) {
        for (Access& access : nest.accesses) resolve(access.array);
      }
      continue;
    }
    for (Slice& operand : std::get<HostStep>(step).operands) resolve(operand.array);
    std::ranges::for_each(std::get<HostStep>(step).results, resolve);
  }
  for (ArrayId& output : program.outputs) {
    resolve(output);
    Array& array = program.arrays[output];
    array.is_output = true;
    if (array.kind == Array::Kind::Temporary) array.kind = Array::Kind::Output;
  }
}

void assign_offsets(Program& program) {
  std::vector<Lifetime> lives = find_lifetimes(program);
  Arena arena;
  const auto joins_previous = [&](int position) {
    const auto* kernel = std::get_if<Kernel>(&program.steps[position]);
    return kernel != nullptr && kernel->joins_previous;
  };
  const auto visit = [&](int position, bool is_birth) {
    for_each_use(program.steps[position], [&](ArrayId id, bool /*is_write*/) {
      Array& array = program.arrays[id];
      int& event = is_birth ? lives[id].first : lives[id].last;
      if (array.kind != Array::Kind::Temporary || event != position) return;
      event = kNone;
      const int64_t bytes = round_up(std::max<int64_t>(array.bytes, 1), kAlignment);
      if (is_birth) {
        array.offset = arena.take(bytes);
      } else {
        arena.give_back(array.offset, bytes);
      }
    });
  };
  // The kernels of a wave run at once, so none can have the memory that another frees.
  for (int end = 1, begin = 0; end <= std::ssize(program.steps); ++end) {
    visit(end - 1, true);
    if (end < std::ssize(program.steps) && joins_previous(end)) continue;
    for (; begin < end; ++begin) visit(begin, false);
  }
  program.arena_bytes = arena.size();
}

size_t first_write_to_an_argument(const Program& program) {
  return std::ranges::find_if(program.steps,
                              [&](const Step& step) {
                                bool found = false;
                                for_each_use(step, [&](ArrayId id, bool is_write) {
                                  found |= is_write && program.arrays[id].is_donated;
                                });
                                return found && kind_of(step) == Kernel::Kind::Plain;
                              }) -
         program.steps.begin();
}

}  // namespace

void update_in_place(Program& program) {
  program.commit_point = program.after_last_host_step();
  Aliaser(program).run();
  program.drop_empty_kernels();
}

void plan_memory(Program& program) {
  resolve_aliases(program);
  program.commit_point = first_write_to_an_argument(program);
  assign_offsets(program);
}

}  // namespace quickmatch::cpu
