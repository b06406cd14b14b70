// The oracle's primitives, by family. Only oracle.cc calls these.
#pragma once

#include "ir/factors.h"
#include "reference/oracle.h"

namespace onnxfit::reference {

double applyToReals(Op op, double a, double b);
int64_t applyToIntegers(Op op, int64_t a, int64_t b, bool isUnsigned);

Tensor evaluateElementwise(const Node& node, const Tensors& operands);
Tensor evaluateMovement(const Node& node, const Tensors& operands);
Tensor evaluateAlongAxes(const Node& node, const Tensor& x);
/// The values that a product multiplies in place of a factor's own.
std::vector<double> roundedFactor(const Tensor& factor, int64_t depthAxis, Factors form);
Tensor evaluateMatMul(const Node& node, const Tensor& a, const Tensor& b);
Tensor evaluateConvolution(const Node& node, const Tensors& operands);
Tensors evaluatePool(const Node& node, const Tensors& operands);
Tensors evaluateCtc(const Node& node, const Tensors& operands);

/// Running results, held in double or int64 until they are all done.
class Accumulators {
 public:
  Accumulators(const TensorType& type, Op combine);

  /// Combines `source[from]` into result `to`.
  void add(int64_t to, const Tensor& source, int64_t from);
  Tensor result() const { return values_.converted(dtype_); }

 private:
  DType dtype_;
  Op combine_;
  Tensor values_;
};

}  // namespace onnxfit::reference
