#include "cpu/runtime/prepacker.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/SmallVector.h>

#include <algorithm>

#include "backend/metrics.h"
#include "cpu/runtime/parallel_region.h"
#include "cpu/runtime/unpack.h"
#include "support/allocator.h"
#include "support/hash.h"
#include "support/lru_cache.h"

namespace quickmatch::cpu {
namespace {

constexpr int64_t kMinReplacedBytes = int64_t{64} << 10;

// Whether a form with this key has had to be unpacked. Its next source is then likely to be needed
// again too, as a weight is by its optimizer, and keeps its plain bytes. Keys may collide.
std::atomic<bool>& was_unpacked(const std::string& key) {
  static std::array<std::atomic<bool>, 1 << 14> flags;
  return flags[hash_bytes(key) % flags.size()];
}

}  // namespace

Prepacker::Prepacker(const Program& program, std::vector<Launch> launches)
    : launches_(std::move(launches)) {
  if (launches_.empty()) return;
  std::vector<llvm::SmallVector<int, 1>> writers(program.arrays.size());
  std::vector<bool> is_kept(program.arrays.size(), false);
  for (int position = 0; position < std::ssize(program.steps); ++position) {
    if (position < std::ssize(launches_)) {
      writers[std::get<Kernel>(program.steps[position]).stages.back().output().array].push_back(
          position);
      continue;
    }
    for_each_use(program.steps[position], [&](ArrayId id, bool /*is_write*/) {
      if (program.arrays[id].kind != Array::Kind::Prepacked || is_kept[id]) return;
      is_kept[id] = true;
      forms_.push_back(form_of(id, program, writers));
    });
  }
  // Whatever else is derived from a weight is made while the plain bytes are still there.
  std::ranges::stable_partition(
      forms_, [](const PackedForm& form) { return !form.replaces_source && !form.reversible; });
}

Prepacker::PackedForm Prepacker::form_of(ArrayId kept, const Program& program,
                                         const std::vector<llvm::SmallVector<int, 1>>& writers) {
  PackedForm form{.argument = program.arrays[kept].index,
                  .arrays = {{kept, program.arrays[kept].bytes}}};
  std::vector<int64_t> words;
  words.reserve(32);
  for (size_t next = 0; next < form.arrays.size(); ++next) {
    for (const int position : writers[form.arrays[next].id]) {
      form.launches.push_back(position);
      for (const Nest& nest : std::get<Kernel>(program.steps[position]).stages) {
        form.key += code_key(nest);
        append_frame(nest, words);
        for_each_use(nest, [&](ArrayId id, bool /*is_write*/) {
          const Array& array = program.arrays[id];
          if (array.kind == Array::Kind::Scratch) return words.push_back(kNone);
          const bool is_source = array.kind == Array::Kind::Argument;
          auto& list = is_source ? form.sources : form.arrays;
          const auto* known = std::ranges::find(list, id, &Sized::id);
          words.push_back(2 * (known - list.begin()) + (is_source ? 1 : 0));
          if (known == list.end()) list.push_back({id, array.bytes, array.index});
        });
      }
    }
  }
  form.key.append(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
  std::ranges::sort(form.launches);
  form.replaces_source = program.arrays[kept].replaces_source;
  if (form.launches.size() == 1 && form.sources.size() == 1) {
    const Nest& copy = std::get<Kernel>(program.steps[form.launches[0]]).stages.back();
    const bool is_worth_it = form.replaces_source || form.sources[0].bytes >= kMinReplacedBytes;
    if (is_worth_it && is_reversible(copy, form.sources[0].bytes))
      form.reversible = std::make_shared<Nest>(copy);
  }
  return form;
}

HostMemory Prepacker::pack(const PackedForm& form, RunState& run) const {
  static std::atomic<int64_t>& packed = counter("WeightsPrepacked");
  ++packed;
  // The rest of the run may use some of these arrays itself, so they are restored afterwards.
  llvm::SmallVector<std::tuple<ArrayId, HostMemory, char*>, 4> displaced;
  for (const auto& [id, bytes, argument] : llvm::concat<const Sized>(form.arrays, form.sources)) {
    displaced.emplace_back(id, run.owners[id], run.addresses[id]);
  }
  for (const Sized& array : form.arrays) run.own(array.id, allocate(array.bytes));
  for (const auto& [id, bytes, argument] : form.sources) {
    run.own(id, buffer_of(run.arguments, argument, bytes).host_memory(),
            run.arguments[argument].offset);
  }
  for (const int position : form.launches) run_whole(launches_[position], run);
  HostMemory result = run.owners[form.arrays[0].id];
  for (auto& [id, owner, address] : displaced)
    std::tie(run.owners[id], run.addresses[id]) = std::pair(std::move(owner), address);
  return result;
}

void Prepacker::keep(const PackedForm& form, HostBuffer& owner, const std::string& key,
                     HostMemory memory) {
  std::atomic<bool>& is_regretted = was_unpacked(form.key);
  HostBuffer::Unpack reverse;
  if (form.reversible && form.sources[0].bytes == owner.size()) {
    reverse = [copy = form.reversible, &is_regretted](const void* packed, void* plain) {
      is_regretted = true;
      unpack(*copy, packed, plain);
    };
  }
  const int64_t bytes = form.arrays.front().bytes;
  if (form.replaces_source || (reverse && !is_regretted && owner.could_free_plain_bytes())) {
    owner.replace_with_packed(key, std::move(memory), bytes, std::move(reverse),
                              !form.replaces_source);
  } else {
    owner.keep_packed(key, std::move(memory), bytes);
  }
}

void Prepacker::bind(RunState& run, const std::function<void()>& poll) const {
  bool has_replaced = false;
  for (const PackedForm& form : forms_) {
    HostBuffer& owner = buffer_of(run.arguments, form.argument, 0);
    std::string placed;  // stays empty in the usual case of one whole buffer
    for (const auto& [id, bytes, argument] : form.sources) {
      const int64_t offset = run.arguments[argument].offset;
      const int64_t serial =
          argument == form.argument ? 0 : buffer_of(run.arguments, argument, bytes).serial();
      if (form.sources.size() > 1 || offset != 0) placed += bytes_of(std::array{serial, offset});
    }
    const std::string& key = placed.empty() ? form.key : placed.insert(0, form.key);
    const Sized& kept = form.arrays.front();
    HostMemory memory = owner.find_packed(key);
    if (!memory) {
      if (poll) poll();
      memory = pack(form, run);
      keep(form, owner, key, memory);
      has_replaced |= form.replaces_source;
    }
    run.own(kept.id, std::move(memory));
  }
  if (has_replaced) release_cached_memory();
}

}  // namespace quickmatch::cpu
