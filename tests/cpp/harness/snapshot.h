// Golden files: text that a test compares with a file in the repository.
#pragma once

#include <string>

namespace quickmatch::testing {

// The contents of the file at this path from the repository's root.
std::string read_source_file(const std::string& path);

// Fails the current test, with a diff, unless that file holds `text`. With UPDATE_SNAPSHOTS set, it
// writes the file instead.
void expect_snapshot(const std::string& path, const std::string& text);

}  // namespace quickmatch::testing
