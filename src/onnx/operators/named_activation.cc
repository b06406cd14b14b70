#include "onnx/operators/named_activation.h"

#include <algorithm>
#include <cctype>

#include "onnx/operators/formulas.h"

namespace onnxfit::onnx {
namespace {

double takeFirst(std::vector<double>& values, double fallback) {
  if (values.empty()) return fallback;
  const double first = values.front();
  values.erase(values.begin());
  return first;
}

}  // namespace

ActivationReader::ActivationReader(const OnnxNode& node) {
  if (node.has("activation_alpha")) alphas_ = node.attribute("activation_alpha").reals;
  if (node.has("activation_beta")) betas_ = node.attribute("activation_beta").reals;
  if (!node.has("activation_params")) return;
  const std::vector<double>& both = node.attribute("activation_params").reals;
  if (!both.empty()) alphas_ = {both[0]};
  if (both.size() > 1) betas_ = {both[1]};
}

Activation ActivationReader::next(const std::string& name) {
  std::string kind = name;
  std::ranges::transform(kind, kind.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  const auto alpha = [&](double fallback) { return takeFirst(alphas_, fallback); };
  const auto beta = [&](double fallback) { return takeFirst(betas_, fallback); };
  if (kind == "sigmoid") return [](Value x) { return sigmoid(x); };
  if (kind == "tanh") return [](Value x) { return tanh(x); };
  if (kind == "relu") return [](Value x) { return maximum(x, 0.0); };
  if (kind == "softsign") return [](Value x) { return x / (1.0 + abs(x)); };
  if (kind == "softplus") return [](Value x) { return softplus(x); };
  if (kind == "elu") return [a = alpha(1)](Value x) { return exponentialUnit(x, a, 1); };
  if (kind == "leakyrelu") return [a = alpha(0.01F)](Value x) { return select(less(0.0, x), x, a * x); };
  if (kind == "thresholdedrelu") return [a = alpha(1)](Value x) { return select(less(a, x), x, 0.0); };
  if (kind == "affine") return [a = alpha(1), b = beta(0)](Value x) { return a * x + b; };
  if (kind == "scaledtanh") return [a = alpha(1), b = beta(1)](Value x) { return a * tanh(b * x); };
  if (kind == "hardsigmoid") {
    return [a = alpha(0.2F), b = beta(0.5)](Value x) { return clamp(a * x + b, 0, 1); };
  }
  if (kind == "clip" && !betas_.empty()) return [a = alpha(0), b = beta(0)](Value x) { return clamp(x, a, b); };
  reject("activation \"{}\" is not supported", name);
}

}  // namespace onnxfit::onnx
