#include "pjrt/runtime/protobuf.h"

#include <llvm/Support/LEB128.h>
#include <llvm/Support/raw_ostream.h>

#include "support/errors.h"

namespace quickmatch::pjrt::protobuf {
namespace {

constexpr int kVarint = 0, kFixed64 = 1, kDelimited = 2;  // the other kind has 32 bits

std::string varint(uint64_t value) {
  std::string bytes;
  llvm::raw_string_ostream stream(bytes);
  llvm::encodeULEB128(value, stream);
  return bytes;
}

std::string_view take(std::string_view& rest, size_t size) {
  require(size <= rest.size(), "the plugin gave a malformed message");
  return std::exchange(rest, rest.substr(size)).substr(0, size);
}

uint64_t take_varint(std::string_view& rest) {
  const auto* const first = reinterpret_cast<const uint8_t*>(rest.data());
  unsigned size = 0;
  const char* error = nullptr;
  const uint64_t value = llvm::decodeULEB128(first, &size, first + rest.size(), &error);
  take(rest, error == nullptr ? size : SIZE_MAX);
  return value;
}

}  // namespace

std::string integer(int field, int64_t value) { return varint(field << 3) + varint(value); }

std::string bytes(int field, const std::string& value) {
  return varint(field << 3 | kDelimited) + varint(value.size()) + value;
}

std::vector<std::string_view> messages(std::string_view message, int field) {
  std::vector<std::string_view> found;
  while (!message.empty()) {
    const auto tag = static_cast<int>(take_varint(message));
    const int kind = tag & 7;
    std::string_view value = message;
    if (kind == kVarint) {
      take_varint(message);
      value.remove_suffix(message.size());
    } else {
      value = take(message, kind == kDelimited ? take_varint(message) : kind == kFixed64 ? 8 : 4);
    }
    if (tag >> 3 == field) found.push_back(value);
  }
  return found;
}

Dims integers(std::string_view message, int field) {
  Dims found;
  for (std::string_view run : messages(message, field)) {
    while (!run.empty()) found.push_back(static_cast<int64_t>(take_varint(run)));
  }
  return found;
}

}  // namespace quickmatch::pjrt::protobuf
