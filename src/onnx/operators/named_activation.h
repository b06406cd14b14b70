#pragma once

#include <functional>

#include "onnx/lowering.h"

namespace onnxfit::onnx {

using Activation = std::function<Value(Value)>;

/// Makes the activations that a node names in an attribute. Those that have parameters use up the node's
/// "activation_alpha" and "activation_beta" in order, and then take the defaults of the operator of that name.
/// FusedConv keeps one of each in "activation_params".
class ActivationReader {
 public:
  explicit ActivationReader(const OnnxNode& node);

  Activation next(const std::string& name);

 private:
  std::vector<double> alphas_;
  std::vector<double> betas_;
};

}  // namespace onnxfit::onnx
