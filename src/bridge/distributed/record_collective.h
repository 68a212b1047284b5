// Records collectives as pending calls.
#pragma once

#include "bridge/distributed/communicator.h"

namespace quickmatch::bridge {

// `operand` is a contiguous device tensor. The result is flat, and pending. `name` appears in
// metrics and messages.
at::Tensor record_collective(Communicator& communicator, const std::string& name,
                             CollectiveSpec spec, const at::Tensor& operand, Seconds timeout);

// Flushes whichever thread has collectives pending.
void run_pending_collectives();

// Makes torch.distributed's other backends refuse device tensors, whose memory they cannot reach.
void register_distributed_kernels();

}  // namespace quickmatch::bridge
