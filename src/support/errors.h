// The exceptions that the engine throws. Nothing below the bridge aborts the process.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace quickmatch {

// The request was wrong: shapes that do not fit, text that does not parse, a limit exceeded.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class OutOfMemory : public Error {
 public:
  using Error::Error;
};

// One of our own invariants is broken. Never the user's fault.
class InternalError : public std::logic_error {
 public:
  explicit InternalError(const std::string& what)
      : std::logic_error("internal error in Quickmatch, please report it: " + what) {}
};

template <typename... Parts>
std::string join_text(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) [[unlikely]] {
    throw Error(join_text(message...));
  }
}

template <typename... Parts>
void invariant(bool condition, const Parts&... message) {
  if (!condition) [[unlikely]] {
    throw InternalError(join_text(message...));
  }
}

}  // namespace quickmatch
