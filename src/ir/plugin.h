// Operators from the user's own libraries, as nodes.
#pragma once

#include "ir/graph.h"
#include "onnxfit/c.h"

namespace onnxfit {

/// By "domain.type".
using PluginOperators = std::map<std::string, const onnxfit_operator*>;

/// The libraries are never unloaded.
PluginOperators loadPlugins(const std::vector<std::string>& paths);

/// Adds a Custom node. `settings` has texts, and float64 Tensors.
Values applyPlugin(const onnxfit_operator& definition, const Values& inputs, size_t outputs,
                   const Attributes& settings);

/// Of a Custom node: the gradients of its operands. A null one of its results stands for zeros.
Values pluginGradients(const Node& node, const Values& dResults);

/// The axes along which a Custom or a CustomGrad may be cut.
Ints independentAxesOf(const Node& node);

/// A Custom or a CustomGrad, as its plugin sees it.
class PluginCall {
 public:
  explicit PluginCall(const Node& node);
  PluginCall(const PluginCall&) = delete;
  PluginCall& operator=(const PluginCall&) = delete;

  /// On the row-major operands, and then the results.
  void run(std::byte* const* tensors);

 private:
  const Node& node_;
  std::vector<onnxfit_attribute> attributes_;
  std::vector<onnxfit_array> arrays_;
};

}  // namespace onnxfit
