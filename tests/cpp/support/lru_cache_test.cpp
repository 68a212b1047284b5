#include "support/lru_cache.h"

#include <gtest/gtest.h>

#include <vector>

namespace quickmatch {
namespace {

using Cache = LruCache<std::string, int>;

TEST(LruCache, EvictsTheLeastRecentlyUsedEntry) {
  Cache cache({.entries = 2});
  cache.insert("a", 1);
  cache.insert("b", 2);
  EXPECT_EQ(*cache.find("a"), 1);
  cache.insert("c", 3);
  EXPECT_EQ(cache.find("b"), nullptr);
  EXPECT_EQ(*cache.find("a"), 1);
  EXPECT_EQ(*cache.find("c"), 3);
}

TEST(LruCache, BoundsTheWeightButKeepsTheNewestEntry) {
  Cache cache({.weight = 10});
  cache.insert("a", 1, 4);
  cache.insert("b", 2, 4);
  cache.add_weight("a", 3);
  EXPECT_EQ(cache.find("b"), nullptr);
  EXPECT_EQ(cache.weight(), 7);
  cache.insert("huge", 3, 100);
  EXPECT_EQ(cache.size(), 1U);
  EXPECT_EQ(*cache.find("huge"), 3);
}

TEST(LruCache, ReplacesAnEntryAndItsWeight) {
  Cache cache({});
  cache.insert("a", 1, 4);
  cache.insert("a", 2, 1);
  EXPECT_EQ(cache.size(), 1U);
  EXPECT_EQ(cache.weight(), 1);
  EXPECT_EQ(*cache.find("a"), 2);
}

TEST(LruCache, PassesOverEntriesThatAreInUse) {
  std::vector<int> asked;
  LruCache<int, int> cache({.entries = 2}, [&](int value) {
    asked.push_back(value);
    return value != 0;
  });
  for (int key = 0; key < 3; ++key) cache.insert(key, key);
  EXPECT_EQ(asked, (std::vector{0, 1}));
  EXPECT_NE(cache.find(0), nullptr);
  EXPECT_EQ(cache.find(1), nullptr);
}

}  // namespace
}  // namespace quickmatch
