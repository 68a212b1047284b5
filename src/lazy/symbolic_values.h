// Values told by how they come about. Calls that depend on a placeholder never run, so they are not
// kept on a tape but with the storages that they write, and go when those do.
#pragma once

#include "lazy/trace.h"

namespace quickmatch::bridge {

struct SymbolicCall;
using CallRef = std::shared_ptr<const SymbolicCall>;

// What a storage holds at one time.
struct Version {
  // What it held before any symbolic call wrote to it. This is also its identity.
  std::shared_ptr<const Slot> seed;
  CallRef writer;  // the last one that did

  explicit operator bool() const { return seed != nullptr; }
};

// The buffer of a placeholder's seed. It has a size, and no bytes.
class Placeholder final : public Buffer {
 public:
  explicit Placeholder(Footprint footprint) : footprint(std::move(footprint)) {}

  int64_t size() const override { return footprint.bytes; }
  const void* host_data() const override { return nullptr; }
  void download(int64_t offset, int64_t bytes, void* destination) const override;

  Footprint footprint;
};

// What reading a value that depends on a placeholder throws.
[[noreturn]] void refuse_to_read_placeholder();

// A storage that holds `buffer`, or that is blank if that is null.
Version first_version(BufferRef buffer, int64_t bytes);

struct SymbolicAccess {
  Version* version = nullptr;  // none for an empty tensor
  int64_t offset = 0;
};

// Makes a call with one access for each of the recipe's tensors, and moves on the versions that it
// writes.
CallRef derive(std::shared_ptr<const Recipe> recipe, std::span<const SymbolicAccess> accesses,
               std::span<const int64_t> scalars, int32_t site);

// `calls` and all that they depend on, in program order. Slot i stands for the seed of `first[i]`;
// no two of those may be the same.
Trace gather(std::span<const CallRef> calls, std::span<const Version> first);

// Whether a call needs what a storage held before it.
bool uses_contents(const Footprint& footprint, int64_t storage_bytes);

// Whether the two are versions of one storage.
bool same_seed(const Version& a, const Version& b);

}  // namespace quickmatch::bridge
