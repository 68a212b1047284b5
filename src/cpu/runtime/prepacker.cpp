#include "cpu/runtime/prepacker.h"

#include <algorithm>

#include "support/allocator.h"

namespace quickmatch::cpu {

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
          if (program.arrays[id].kind != Array::Kind::Prepacked) return words.push_back(kNone);
          const auto* known = std::ranges::find(form.arrays, id, &Sized::id);
          words.push_back(known - form.arrays.begin());
          if (known == form.arrays.end()) form.arrays.push_back({id, program.arrays[id].bytes});
        });
      }
    }
  }
  form.key.append(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
  std::ranges::sort(form.launches);
  return form;
}

void Prepacker::bind(RunState& run) const {
  for (const PackedForm& form : forms_) {
    const Argument& argument = run.arguments[form.argument];
    auto& source = static_cast<HostBuffer&>(*argument.buffer);
    const std::string placed =
        argument.offset == 0 ? "" : form.key + std::to_string(argument.offset);
    const std::string& key = argument.offset == 0 ? form.key : placed;
    const auto [kept, bytes] = form.arrays.front();
    if (HostMemory found = source.find_packed(key)) {
      run.own(kept, std::move(found));
      continue;
    }
    // An intermediate may itself be a cached array of this run, so it is restored afterwards.
    std::vector<HostMemory> displaced;
    for (const auto [id, size] : form.arrays) {
      displaced.push_back(run.owners[id]);
      run.own(id, allocate(size));
    }
    for (const int position : form.launches) launches_[position].run(run);
    for (size_t index = 1; index < form.arrays.size(); ++index) {
      run.own(form.arrays[index].id, std::move(displaced[index]));
    }
    source.keep_packed(key, run.owners[kept], bytes);
  }
}

}  // namespace quickmatch::cpu
