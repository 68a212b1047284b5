// What some ATen operators do that their schemas and tags do not tell.
#pragma once

#include <cstdint>
#include <string>

namespace quickmatch::bridge {

enum class Quirk : uint8_t {
  Pointwise,           // it is elementwise, but lacks the tag
  NotRandom,           // it has the tag of a random operator, but draws nothing
  OverwritesSelf,      // its in-place form does not read `self`
  DynamicOnlyByMask,   // its result's shape depends on data only if an index is a mask
  WrongMetaFunction,   // its meta function does not give its result's shape
  TakesPivots,         // they count from one, and some releases do not check them
  BypassComposite,     // its composite kernel fails on device tensors, or follows their addresses
  MultipliesMatrices,  // PyTorch's flag for TF32 applies to it
  GrowsInPlace,        // it grows a cache in each layer, so it is not worth a graph break
                       // These are quirks of one parameter.
  UndeclaredWrite,     // the operator writes it, and the schema does not say so
  TakesCpuTensors,     // it may be a CPU tensor of any size, as on CUDA
};

// `name` is such as "aten::add_.Tensor", and `base_name` such as "add".
bool has_quirk(Quirk quirk, const std::string& name, const std::string& base_name,
               const std::string& parameter = {});

}  // namespace quickmatch::bridge
