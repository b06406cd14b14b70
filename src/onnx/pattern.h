// Finding a known arrangement of nodes in a file, also inside its subgraphs.
#pragma once

#include "onnx/model.h"

namespace onnxfit::onnx {

/// The expression that computes a tensor. Identity nodes are looked through, and every `axis` must be 0.
struct Pattern {
  enum class Kind {
    Operator,  ///< An `axes` attribute counts as a last input, and so do the results of an If's branches.
    Number,    ///< A stored tensor that holds one value throughout.
    Capture,   ///< Any tensor of the outermost graph, but the same wherever this name occurs.
  };

  static Pattern op(std::string type, std::vector<Pattern> inputs) {
    return {.kind = Kind::Operator, .name = std::move(type), .inputs = std::move(inputs)};
  }
  static Pattern number(int64_t value) { return {.kind = Kind::Number, .value = value}; }
  static Pattern capture(std::string name) { return {.kind = Kind::Capture, .name = std::move(name)}; }

  Kind kind;
  std::string name;
  std::vector<Pattern> inputs;
  int64_t value = 0;
  bool keepsAxes = true;  ///< Of a reduction.
};

/// The tensor that each Capture stands for.
using Captures = std::map<std::string, std::string>;
/// A graph, then a subgraph of it, and so on.
using Scopes = std::vector<const GraphRecord*>;

/// Whether `tensor`, as the last of `scopes` sees it, fits. `captures` may grow even if it does not.
bool matches(const Pattern& pattern, const std::string& tensor, const Scopes& scopes, Captures& captures);

}  // namespace onnxfit::onnx
