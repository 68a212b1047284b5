#include "harness/sample_graphs.h"

#include "ir/builder.h"

namespace quickmatch::testing {
namespace {

using enum DType;
using Outputs = std::vector<Value>;

// Makes a graph's parameters, in the order of the calls.
class Parameters {
 public:
  Value operator()(Dims shape, DType dtype = F32) { return add({dtype, std::move(shape)}, false); }
  Value donated(Dims shape) { return add({F32, std::move(shape)}, true); }

  Graph graph;

 private:
  Value add(Type type, bool is_donated) {
    return parameter(graph, count_++, std::move(type), is_donated);
  }

  int count_ = 0;
};

using P = Parameters&;

Value transposed(Value x) { return transpose(x, 0, 1); }

Outputs linear(P p, int64_t rows, int64_t columns, int64_t depth, DType dtype = F32) {
  const Value x = p({rows, depth}, dtype);
  const Value y = dot(x, transposed(p({columns, depth}, dtype)));
  return {convert(maximum(y + convert(p({columns}, dtype), F32), 0), dtype)};
}

Value convolve(P p, Value x, int64_t outputs, int64_t size, int64_t stride, int64_t groups = 1) {
  const ConvSpec spec{{stride, stride}, {size / 2, size / 2}, {1, 1}, groups};
  return maximum(conv(x, p({outputs, x.size(1) / groups, size, size}), spec), 0);
}

Value image(P p, int64_t batch, int64_t channels, int64_t side) {
  return move_dim(p({batch, side, side, channels}), 3, 1);
}

Outputs channels_last(Value x) { return {move_dim(x, 1, 3)}; }

AttentionInputs heads(P p, Dims query, const Dims& key, bool causal) {
  return {p(std::move(query)), p(key), p(key), {}, {}, 0.125, 0, causal};
}

constexpr std::pair<const char*, Outputs (*)(P)> kSamples[] = {
    {"pointwise chain",
     [](P p) -> Outputs {
       const Value x = p({512, 1536});
       return {x * 0.5 * (1 + erf(x * 0.7071)) + 1};
     }},
    {"transpose", [](P p) -> Outputs { return {transposed(p({1000, 700}))}; }},
    {"sum of everything", [](P p) -> Outputs { return {sum(p({1 << 22}), {0})}; }},
    {"sum of columns", [](P p) -> Outputs { return {sum(p({4096, 768}), {0})}; }},
    {"softmax",
     [](P p) -> Outputs {
       const Value x = p({4096, 1000});
       const Value weights = exp(x - reduce(x, Combiner::Max, {1}, true));
       return {weights / sum(weights, {1}, true)};
     }},
    {"layer norm",
     [](P p) -> Outputs {
       const Value x = p({512, 768});
       const Value centered = x - sum(x, {1}, true) / 768;
       const Value normal = centered / sqrt(sum(centered * centered, {1}, true) / 768 + 1e-5);
       return {normal * p({768})};
     }},
    {"optimizer update",
     [](P p) -> Outputs {
       const Value grad = p({512, 784});
       const Value mean = grad * 0.1 + p.donated({512, 784}) * 0.9;
       return {mean, p.donated({512, 784}) - mean * 0.001};
     }},
    {"embedding",
     [](P p) -> Outputs {
       const Value table = p({30000, 384});
       return {gather(table, {p({512}, I64)})};
     }},
    {"linear", [](P p) { return linear(p, 512, 1536, 384); }},
    {"linear, few rows", [](P p) { return linear(p, 16, 2048, 2048); }},
    {"linear, one row", [](P p) { return linear(p, 1, 5632, 2048); }},
    {"linear, deep", [](P p) { return linear(p, 512, 768, 3072); }},
    {"linear, bfloat16", [](P p) { return linear(p, 512, 1536, 384, BF16); }},
    {"weight gradient",
     [](P p) -> Outputs {
       const Value grad = transposed(p({2048, 1024}));
       const Value step = dot(grad, p({2048, 256}));
       return {p.donated({1024, 256}) - step * 0.01};
     }},
    {"two small layers",
     [](P p) -> Outputs {
       const Value hidden = linear(p, 256, 128, 64)[0];
       return {dot(hidden, transposed(p({64, 128})))};
     }},
    {"attention",
     [](P p) -> Outputs {
       return {attention(heads(p, {4, 12, 128, 64}, {4, 12, 128, 64}, false)).output};
     }},
    {"attention, one query",
     [](P p) -> Outputs {
       return {attention(heads(p, {1, 32, 1, 64}, {1, 4, 1024, 64}, false)).output};
     }},
    {"attention, causal with gradients",
     [](P p) -> Outputs {
       const AttentionInputs inputs = heads(p, {4, 4, 128, 64}, {4, 4, 128, 64}, true);
       const AttentionResult forward = attention(inputs);
       const auto [query, key, value] = attention_grad(p({4, 4, 128, 64}), inputs, forward);
       return {query, key, value};
     }},
    {"convolution, 7x7 stem",
     [](P p) { return channels_last(convolve(p, p({2, 3, 224, 224}), 64, 7, 2)); }},
    {"convolution, 1x1",
     [](P p) { return channels_last(convolve(p, image(p, 2, 256, 14), 1024, 1, 1)); }},
    {"convolution, 3x3",
     [](P p) { return channels_last(convolve(p, image(p, 2, 64, 56), 64, 3, 1)); }},
    {"convolution, expand and depthwise",
     [](P p) {
       const Value wide = convolve(p, image(p, 2, 16, 112), 64, 1, 1);
       return channels_last(convolve(p, wide, 64, 3, 2, 64));
     }},
};

}  // namespace

std::vector<NamedGraph> sample_graphs() {
  std::vector<NamedGraph> graphs;
  for (const auto& [name, build] : kSamples) {
    Parameters parameters;
    for (const Value output : build(parameters)) parameters.graph.outputs.push_back(output.id());
    graphs.push_back({name, std::move(parameters.graph)});
  }
  return graphs;
}

}  // namespace quickmatch::testing
