#include "cpu/runtime/launch.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

constexpr int kMaxThreads = 256;
constexpr double kCyclesPerPart = 3e8;  // of each thread

}  // namespace

Launch::Worker::Worker(const Launch& launch, const RunState& run, int thread)
    : launch_(launch),
      scratch_(run.workspace + thread * run.workspace_bytes),
      frames_(reinterpret_cast<int64_t*>(scratch_ + launch.scratch_bytes_)),
      position_(launch.counts_.size(), 0),
      stage_seconds_(thread == 0 ? run.stage_seconds : nullptr) {
  if (stage_seconds_ != nullptr) stage_seconds_->resize(launch.stages_.size());
  std::ranges::copy(launch.frames_, frames_);
  if (const Prefetch& ahead = launch.prefetch_; ahead.array != kNone) {
    prefetch_ = reinterpret_cast<intptr_t>(run.addresses[ahead.array]) + ahead.first_byte;
  }
  for (const auto& [word, array] : launch.bindings_) {
    frames_[word] += reinterpret_cast<intptr_t>(array == kNone ? scratch_ : run.addresses[array]);
  }
}

void Launch::Worker::run_task(int64_t task) {
  for (int64_t range = 0; range < launch_.ranges_per_task_; ++range) run_tile(task, range);
}

// The points that a stage needs for this tile, some of which may lie outside its axis.
std::pair<int64_t, int64_t> Launch::Worker::wanted(const Range& range) const {
  const auto& [word, axis, extent, halo] = range;
  const int64_t last = std::min(position_[axis] + launch_.tile_[axis], launch_.extents_[axis]) - 1;
  return {halo.scale * position_[axis] - halo.before, halo.scale * last + halo.after + 1};
}

// An image's side borders stay zero, so only a tile that reaches its top or bottom needs more.
bool Launch::Worker::needs_zeros() const {
  if (!has_started_ || !launch_.halo_range_) return true;
  const auto [begin, end] = wanted(*launch_.halo_range_);
  return begin < 0 || end > launch_.halo_range_->extent;
}

void Launch::Worker::run_tile(int64_t task, int64_t ordinal) {
  const bool is_last_range = ordinal + 1 == launch_.ranges_per_task_;
  int64_t index = task * launch_.ranges_per_task_ + ordinal;
  const int64_t distance = index * launch_.prefetch_.bytes_per_tile;
  const int64_t step = distance < launch_.prefetch_bytes_ ? launch_.prefetch_.bytes_per_step : 0;
  const Dims previous = position_;
  AxisSet moved = 0;
  for (size_t axis = position_.size(); axis-- > 0;) {
    position_[axis] = index % launch_.counts_[axis] * launch_.tile_[axis];
    index /= launch_.counts_[axis];
    moved |= position_[axis] != previous[axis] ? only(static_cast<int>(axis)) : 0;
  }
  if (ordinal == 0 && needs_zeros()) {
    for (const auto& [offset, bytes] : launch_.zeroed_) std::memset(scratch_ + offset, 0, bytes);
  }
  for (const Stage& stage : launch_.stages_) {
    if (has_started_ && !(stage.grid_axes & moved)) continue;
    bool is_empty = false;
    for (const Range& range : stage.ranges) {
      const auto [begin, end] = wanted(range);
      frames_[range.word] = std::clamp<int64_t>(begin, 0, range.extent);
      frames_[range.word + 1] = std::min(end, range.extent);
      is_empty |= frames_[range.word] >= frames_[range.word + 1];
    }
    for (const auto& [word, axis, stride] : stage.rebases) {
      frames_[word] -= (position_[axis] - previous[axis]) * stride;
    }
    frames_[stage.frame + FrameLayout::is_last_range()] = is_last_range;
    frames_[stage.frame + FrameLayout::prefetch_address()] = prefetch_ + distance;
    frames_[stage.frame + FrameLayout::prefetch_step()] = step;
    if (!is_empty) run_stage(stage);
  }
  has_started_ = true;
}

void Launch::Worker::run_stage(const Stage& stage) {
  if (stage_seconds_ == nullptr) return stage.code(frames_ + stage.frame);
  const auto start = std::chrono::steady_clock::now();
  stage.code(frames_ + stage.frame);
  (*stage_seconds_)[&stage - launch_.stages_.data()] +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

Launch::Launch(const Kernel& kernel, const Program& program, std::span<const MachineCodeRef> code,
               const Tuning& tuning)
    : prefetch_(kernel.prefetch),
      extents_(kernel.extents),
      tile_(kernel.tile),
      tasks_(kernel.tasks()),
      scratch_bytes_(kernel.scratch_bytes),
      cycles_(kernel.cycles),
      max_threads_(tuning.threads.for_tasks(kernel.cycles, tasks_, kMaxThreads)),
      first_thread_(kernel.first_thread),
      joins_previous_(kernel.joins_previous) {
  for (size_t axis = 0; axis < tile_.size(); ++axis) {
    counts_.push_back(divide_up(extents_[axis], tile_[axis]));
    if (axis + kernel.sequential_axes >= tile_.size()) ranges_per_task_ *= counts_.back();
  }
  if (prefetch_.array != kNone) {
    prefetch_bytes_ = program.arrays[prefetch_.array].bytes - prefetch_.first_byte;
  }
  for (const ArrayId carry : kernel.zeroed) {
    zeroed_.emplace_back(program.arrays[carry].offset, program.arrays[carry].bytes);
  }
  frames_.reserve(64 * kernel.stages.size());
  bindings_.reserve(6 * kernel.stages.size());
  stages_.reserve(kernel.stages.size());
  Halo halo = kernel.halo;
  const auto halo_of = [&](const Axis& axis) {
    return axis.tile == halo.grid_axis
               ? halo
               : Halo{.scale = axis.tile_scale, .after = axis.tile_scale - 1};
  };
  for (const Nest& nest : kernel.stages) {
    const FrameLayout layout(nest);
    Stage& stage =
        stages_.emplace_back(code[stages_.size()]->run, static_cast<int>(frames_.size()));
    append_frame(nest, frames_);
    for (int axis = 0; axis < nest.rank(); ++axis) {
      if (nest.axes[axis].tile == kNone) continue;
      stage.grid_axes |= only(nest.axes[axis].tile);
      stage.ranges.push_back({stage.frame + FrameLayout::begin(axis), nest.axes[axis].tile,
                              nest.axes[axis].extent, halo_of(nest.axes[axis])});
      if (nest.axes[axis].tile == halo.grid_axis) halo_range_ = stage.ranges.back();
    }
    for (int index = 0; index < std::ssize(nest.accesses); ++index) {
      const Access& access = nest.accesses[index];
      if (access.array == kNone) continue;
      const int word = stage.frame + layout.address(index);
      const Array& array = program.arrays[access.array];
      const bool is_scratch = array.kind == Array::Kind::Scratch;
      bindings_.push_back({word, is_scratch ? kNone : access.array});
      if (!is_scratch) continue;
      frames_[word] += array.offset;
      for (int axis = 0; axis < nest.rank(); ++axis) {
        if (nest.axes[axis].tile == kNone || access.strides[axis] == 0) continue;
        stage.rebases.push_back(
            {word, nest.axes[axis].tile,
             frames_[stage.frame + layout.stride(index, axis)] * halo_of(nest.axes[axis]).scale});
      }
    }
    if (!stage.ranges.empty()) halo = {};
  }
}

Launch::Part Launch::part_from(int64_t first, int threads) const {
  threads = static_cast<int>(std::min<int64_t>({threads, max_threads_, tasks_ - first}));
  const double fitting =
      static_cast<double>(tasks_) * kCyclesPerPart / std::max(cycles_, kCyclesPerPart);
  const auto share = std::clamp<int64_t>(static_cast<int64_t>(fitting), 1, kMaxTasksPerShare);
  return {this, first, std::min(tasks_, first + share * threads), threads};
}

int64_t Launch::workspace_bytes() const {
  return scratch_bytes_ + std::ssize(frames_) * int64_t{sizeof(int64_t)};
}

int64_t Launch::footprint() const {
  return static_cast<int64_t>(sizeof(Launch) + frames_.capacity() * sizeof(int64_t) +
                              bindings_.capacity() * sizeof(Binding) +
                              stages_.size() * sizeof(Stage));
}

}  // namespace quickmatch::cpu
