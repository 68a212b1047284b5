#include "cpu/runtime/prepacker.h"

#include <algorithm>

#include "support/allocator.h"

namespace quickmatch::cpu {

Freezer::Freezer(const Program& program, std::vector<Launch> launches)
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
      if (program.arrays[id].kind != Array::Kind::Frozen || is_kept[id]) return;
      is_kept[id] = true;
      recipes_.push_back(recipe_of(id, program, writers));
    });
  }
}

Freezer::Recipe Freezer::recipe_of(ArrayId kept, const Program& program,
                                   const std::vector<llvm::SmallVector<int, 1>>& writers) {
  Recipe recipe{.argument = program.arrays[kept].index,
                .arrays = {{kept, program.arrays[kept].bytes}}};
  std::vector<int64_t> words;
  words.reserve(32);
  for (size_t next = 0; next < recipe.arrays.size(); ++next) {
    for (const int position : writers[recipe.arrays[next].id]) {
      recipe.launches.push_back(position);
      for (const Nest& nest : std::get<Kernel>(program.steps[position]).stages) {
        recipe.key += code_key(nest);
        append_frame(nest, words);
        for_each_use(nest, [&](ArrayId id, bool /*is_write*/) {
          if (program.arrays[id].kind != Array::Kind::Frozen) return words.push_back(kNone);
          const auto* known = std::ranges::find(recipe.arrays, id, &Sized::id);
          words.push_back(known - recipe.arrays.begin());
          if (known == recipe.arrays.end()) recipe.arrays.push_back({id, program.arrays[id].bytes});
        });
      }
    }
  }
  recipe.key.append(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
  std::ranges::sort(recipe.launches);
  return recipe;
}

void Freezer::thaw(RunState& run) const {
  for (const Recipe& recipe : recipes_) {
    const Argument& argument = run.arguments[recipe.argument];
    auto& source = static_cast<HostBuffer&>(*argument.buffer);
    const std::string placed =
        argument.offset == 0 ? "" : recipe.key + std::to_string(argument.offset);
    const std::string& key = argument.offset == 0 ? recipe.key : placed;
    const auto [kept, bytes] = recipe.arrays.front();
    if (HostMemory found = source.find_frozen(key)) {
      run.own(kept, std::move(found));
      continue;
    }
    // An array that leads up to this one may be kept in its own right, and so is put back after.
    std::vector<HostMemory> displaced;
    for (const auto [id, size] : recipe.arrays) {
      displaced.push_back(run.owners[id]);
      run.own(id, allocate(size));
    }
    for (const int position : recipe.launches) launches_[position].run(run);
    for (size_t index = 1; index < recipe.arrays.size(); ++index) {
      run.own(recipe.arrays[index].id, std::move(displaced[index]));
    }
    source.keep_frozen(key, run.owners[kept], bytes);
  }
}

}  // namespace quickmatch::cpu
