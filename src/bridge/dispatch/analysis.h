// Works out the signature of a call that was not seen before.
#pragma once

#include "bridge/dispatch/result_metadata.h"

namespace quickmatch::bridge {

class Analysis {
 public:
  // `guards` are those that the failed search of the memo passed.
  Analysis(const Arguments& arguments, std::vector<Guard> guards);

  // Memoizes and returns the signature. Null if only running the call can determine it.
  std::shared_ptr<const Signature> without_running();
  // The same after the call has run.
  std::shared_ptr<const Signature> after_running(ResultMetadata metadata);
  // Call this once eager has accepted the arguments. If the lowering threw on them, and did not
  // decline, that is our bug: this counts it, warns, and makes it the reason that strict mode
  // raises.
  void report_failed_lowering();
  // Why the call is not lowered.
  const std::string& reason() const { return reason_; }

 private:
  std::shared_ptr<Signature> start(Handling handling) const;
  std::shared_ptr<Signature> lower(const std::optional<ResultMetadata>& meta);
  std::shared_ptr<const Signature> as_fallback(ResultMetadata metadata);
  std::shared_ptr<const Signature> finish(std::shared_ptr<Signature> signature);
  std::optional<int64_t> ask(const lowering::Question& question);
  bool has_static_results() const;

  const Arguments& arguments_;
  const Operator& op_;
  std::vector<Guard> guards_;
  size_t asked_ = 0;
  std::string reason_ = "it has no lowering";
  bool lowering_failed_ = false;
};

// A structured operator's composite kernel runs its meta function and then its out= form. While
// this is true, record_call returns at once from such a form, and records nothing.
bool is_running_meta_function();

}  // namespace quickmatch::bridge
