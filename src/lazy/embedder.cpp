#include "lazy/embedder.h"

namespace quickmatch::lazy {
namespace {

Embedder* current = nullptr;

}  // namespace

void set_embedder(Embedder* instance) { current = instance; }

Embedder& embedder() {
  invariant(current != nullptr, "the lazy engine has no embedder");
  return *current;
}

}  // namespace quickmatch::lazy
