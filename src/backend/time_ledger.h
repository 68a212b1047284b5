// Accounts for all of a thread's time, by activity and by the line of the user's code that caused
// it. It is kept only while explain() asks for it.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>

namespace quickmatch {

enum class Activity : uint8_t {
  Python,     // all that is not ours: the interpreter, views, autograd, operations on the CPU
  Recording,  // including the analysis of new signatures
  Planning,   // finding a graph in the cache, or else its lowering, passes, fusion and scheduling
  Compiling,  // to machine code
  Kernels,
  Fallbacks,
  Copies,
  Observing,  // the making of the report itself
};

// Seconds, by site and activity.
using TimeTotals = std::map<std::pair<int32_t, Activity>, double>;

// Between these two calls, which may nest, the time that the calling thread spends outside any
// Charge counts as Python. It goes to the line of the next Charge, which `find_site` names. All
// three functions return the totals of all threads so far.
TimeTotals open_ledger(int32_t (*find_site)());
TimeTotals close_ledger();
TimeTotals read_ledger();

// Charges its lifetime to an activity, except for that of the Charges inside it.
class Charge {
 public:
  explicit Charge(Activity activity);
  ~Charge();
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;

  // Saves the outermost Charge from asking for its site.
  static void note_site(int32_t site);
  // Leaves out time that an observer is told of in more detail.
  static void waive(std::chrono::steady_clock::duration time);

 private:
  bool is_counted_;
  Activity outer_ = Activity::Python;
};

}  // namespace quickmatch
