#include "lazy/distributed/collective.h"

#include <bit>
#include <cstdlib>

namespace quickmatch::lazy {
namespace {

std::atomic<int> peer_scopes = 0;

// A collective's scalars are the address of its progress, and its timeout.
CollectiveProgress& progress_of(std::span<const int64_t> scalars) {
  invariant(scalars[0] != 0, "a collective was run outside the trace that recorded it");
  return *reinterpret_cast<CollectiveProgress*>(scalars[0]);
}

double timeout_of(std::span<const int64_t> scalars) { return std::bit_cast<double>(scalars[1]); }

}  // namespace

PeerScope::PeerScope() { ++peer_scopes; }
PeerScope::~PeerScope() { --peer_scopes; }

bool has_peers() { return peer_scopes > 0; }

bool expects_peers() {
  const char* const size = std::getenv("WORLD_SIZE");
  return has_peers() || (size != nullptr && std::strtol(size, nullptr, 10) > 1);
}

CallSpec collective_spec(std::shared_ptr<const Collective> collective, Footprint operand,
                         Footprint result) {
  Footprint token = Footprint::contiguous({DType::U8, {1}});
  operand.read = result.written = token.written = true;
  CallSpec spec{.id = new_spec_id(),
                .tensors = {std::move(operand), std::move(result), std::move(token)},
                .arguments = 1};
  spec.fallback = [collective](std::span<const HostMemory> operands,
                               std::span<const int64_t> scalars, std::span<HostMemory> results) {
    results.back() = allocate(1);
    *static_cast<char*>(results.back().get()) = 0;
    HostMemory value = collective->run(operands.empty() ? nullptr : operands[0].get(),
                                       timeout_of(scalars), progress_of(scalars));
    if (results.size() > 1) results.front() = std::move(value);
  };
  spec.collective = std::move(collective);
  spec.can_fail = true;
  return spec;
}

std::array<int64_t, 2> collective_scalars(double timeout) {
  return {0, std::bit_cast<int64_t>(timeout)};
}

void track_collectives(Trace& trace, const RunOptions& options) {
  if (!has_peers()) return;
  size_t count = 0;
  for (const TracedCall& call : trace.calls) {
    const std::shared_ptr<const Collective>& collective = call.spec->collective;
    if (!collective) continue;
    if (count == trace.progress.size()) trace.progress.push_back(collective->new_progress());
    CollectiveProgress& progress = *trace.progress[count++];
    progress.poll = options.poll;
    trace.scalars[call.first_scalar] = reinterpret_cast<int64_t>(&progress);
  }
}

void abort_collective(const Trace& trace, const TracedCall& call, const std::exception_ptr& cause) {
  const std::span scalars = std::span(trace.scalars).subspan(call.first_scalar);
  call.spec->collective->abort(cause, timeout_of(scalars), progress_of(scalars));
}

}  // namespace quickmatch::lazy
