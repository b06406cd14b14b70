// NumPy's format for one array: a header that is a Python literal, then the elements.
#pragma once

#include <variant>

#include "base/tensor.h"

namespace onnxfit {

/// An array of objects, text, dates or records. Nothing is ever unpickled.
struct UnsupportedArray {
  std::string reason;
  std::vector<std::string> texts;  ///< In UTF-8, if it is a short list of Unicode strings.
  Shape shape;                     ///< Of those, if they are in row-major order.
};

/// `file` is a vector of uint8. The result shares its memory unless the elements have to be rearranged.
std::variant<Tensor, UnsupportedArray> parseNpy(const Tensor& file);

/// What precedes the elements of such an array.
std::string npyHeader(const TensorType& type);

}  // namespace onnxfit
