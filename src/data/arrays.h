#pragma once

#include "base/tensor.h"

namespace onnxfit {

/// The arrays of an .npz or .safetensors file, whatever its name. One that has a dtype that we lack is a fault only
/// if it is asked for.
class ArrayFile {
 public:
  static ArrayFile read(const std::string& path);

  bool contains(const std::string& name) const { return arrays.contains(name) || unreadable.contains(name); }
  /// `purpose` says in the error who wanted it.
  const Tensor& get(const std::string& name, const std::string& purpose) const;
  /// The codes of an array of strings. Prepared data has them in its place.
  const Tensor& getCodes(const std::string& name, const std::string& purpose) const;

  std::string path;
  NamedTensors arrays;                            ///< One of strings is unreadable, but has its codes here.
  std::map<std::string, std::string> unreadable;  ///< The reason for each.
  /// The arrays of strings in an .npz file, or each entry of a safetensors file's metadata as a list of one.
  std::map<std::string, std::vector<std::string>> texts;
  std::string advice;  ///< For a large file that cannot be streamed, a notice that says how it could.
};

/// Converts an array, and rejects it if that would change a value by more than the rounding of a float. What was
/// streamed is still streamed.
Tensor convertLosslessly(const Tensor& array, DType dtype);

/// `train.npz: array "labels"`
std::string describeArray(const std::string& path, const std::string& name);
/// "example 12" for the element at this flat position.
std::string describePosition(const Tensor& array, int64_t position);

}  // namespace onnxfit
