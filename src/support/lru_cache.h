// The one bounded cache: a hash map that evicts its least recently used entries.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <list>
#include <string>
#include <string_view>
#include <type_traits>
#include <unordered_map>
#include <utility>

#include "support/hash.h"

namespace quickmatch {

struct CacheLimits {
  size_t entries = std::numeric_limits<size_t>::max();
  int64_t weight = std::numeric_limits<int64_t>::max();  // in the unit that `insert` is given
};

// It takes no lock. A pointer to a value stays valid until that entry is evicted or replaced.
template <typename Key, typename Value>
class LruCache {
 public:
  // Strings are looked up without being copied.
  using KeyView = std::conditional_t<std::is_same_v<Key, std::string>, std::string_view, Key>;
  // Called just before an entry is evicted. It returns false to keep the entry, past the limits.
  using OnEvict = std::function<bool(Value&)>;

  explicit LruCache(CacheLimits limits, OnEvict on_evict = {})
      : limits_(limits), on_evict_(std::move(on_evict)) {}
  ~LruCache() = default;
  LruCache(const LruCache&) = delete;
  LruCache& operator=(const LruCache&) = delete;

  size_t size() const { return entries_.size(); }
  int64_t weight() const { return weight_; }

  // Null on a miss. A hit becomes the most recently used entry.
  Value* find(KeyView key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->value;
  }

  // Adds or replaces an entry, and evicts others until the limits hold. The new entry stays even if
  // it alone is over them.
  Value& insert(KeyView key, Value value, int64_t weight = 0) {
    Entry entry{Key(key), std::move(value), weight};
    erase(key);
    entries_.push_front(std::move(entry));
    index_.emplace(entries_.front().key, entries_.begin());
    weight_ += weight;
    evict();
    return entries_.front().value;
  }

  void erase(KeyView key) {
    if (const auto found = index_.find(key); found != index_.end()) erase(found->second);
  }

  // For a value that grows in place. `key` must be in the cache, and becomes its most recent entry.
  void add_weight(KeyView key, int64_t weight) {
    find(key);
    entries_.front().weight += weight;
    weight_ += weight;
    evict();
  }

 private:
  struct Entry {
    Key key;
    Value value;
    int64_t weight;
  };
  struct Hash {
    size_t operator()(KeyView key) const {
      if constexpr (std::is_same_v<KeyView, std::string_view>) {
        return hash_bytes(key);
      } else {
        return std::hash<KeyView>()(key);
      }
    }
  };
  using Position = typename std::list<Entry>::iterator;

  Position erase(Position entry) {
    weight_ -= entry->weight;
    index_.erase(entry->key);
    return entries_.erase(entry);
  }

  void evict() {
    for (auto entry = entries_.end(); size() > limits_.entries || weight_ > limits_.weight;) {
      if (--entry == entries_.begin()) return;
      if (!on_evict_ || on_evict_(entry->value)) entry = erase(entry);
    }
  }

  CacheLimits limits_;
  OnEvict on_evict_;
  std::list<Entry> entries_;  // the most recently used first
  std::unordered_map<KeyView, Position, Hash> index_;
  int64_t weight_ = 0;
};

// A key made of the bytes of some plain values, such as a vector of words.
template <typename Range>
std::string_view bytes_of(const Range& values) {
  return {reinterpret_cast<const char*>(std::data(values)),
          std::size(values) * sizeof(*std::data(values))};
}

}  // namespace quickmatch
