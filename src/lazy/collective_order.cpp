#include "lazy/collective_order.h"

#include "lazy/embedder.h"
#include "lazy/engine_lock.h"
#include "lazy/flush_policy.h"
#include "lazy/scheduler.h"

namespace quickmatch::lazy {

// With contents from the start, the token survives a failed run, as weights do.
CollectiveOrder::CollectiveOrder() : token_(new_storage(1)) {
  const BlockingScope blocking;
  const char zero = 0;
  set_contents(*token_, embedder().backend().upload(&zero, {DType::U8, {1}}));
}

void CollectiveOrder::record(std::shared_ptr<const CallSpec> spec, Location operand,
                             Location result, double timeout) {
  lazy::record(std::move(spec), std::array{operand, result, Location{token_.get()}},
               collective_scalars(timeout));
}

void CollectiveOrder::record_wait(std::shared_ptr<const CallSpec> spec, Location started,
                                  Location result, double timeout) {
  const OwnedStorage own_token = new_storage(1);
  lazy::record(std::move(spec), std::array{started, result, Location{own_token.get()}},
               collective_scalars(timeout));
}

void CollectiveOrder::run_pending() {
  if (!is_pending(*token_)) return;
  const FlushScope flush_scope({"other ranks may be waiting for its collectives"});
  contents(*token_);
}

}  // namespace quickmatch::lazy
