// Matching the arrays of a data file to a model's inputs.
#pragma once

#include "data/arrays.h"
#include "data/dataset.h"
#include "model/roles.h"

namespace onnxfit {

/// The inputs that some tensors of a model depend on, and where their examples lie.
struct ModelInputs {
  /// Rejects a model that needs operators that we lack for these tensors, naming them all.
  ModelInputs(const onnx::Model& model, const onnx::Names& tensors);

  /// Finds each input's axis of examples, given that of the primary input. It goes by the declared shapes, and where
  /// those leave a choice, by the sizes of the file's arrays. Unless `mayShare`, every array that can has examples.
  void findExampleAxes(const ArrayFile& file, int64_t primaryAxis = 0, bool mayShare = true);
  /// Whether that has found an array without examples that the other reading would not.
  bool sharesArrays() const;

  /// An array for each input, in the dtype that it is computed in. Rejects one that is missing and cannot be implied,
  /// or whose shape differs from the declared one on an axis other than the examples'.
  NamedTensors arraysOf(const ArrayFile& file) const;
  /// `more` has the axes of arrays that are not the model's.
  Dataset datasetOf(const std::string& path, NamedTensors arrays, ExampleAxes more = {}) const;

  InputRecords records;
  InputRoles roles;  ///< Of all the model's inputs.
  RaggedGroups ragged;
  std::optional<int64_t> fixedBatch;  ///< The number of examples that the model insists on, if any.
};

/// The tensor that `--model-output` names, or else the first output. A first output that is a decision, such as an
/// ArgMax, leads to the scores that it is made from.
std::string chooseOutput(const onnx::Model& model, const std::string& requested);

/// The whole numbers by which a classifier names its classes, in the order of its scores. Empty if they count from 0,
/// or if it gives none.
Ints findClassNumbers(const onnx::Model& model);

/// The same for a classifier that names them by strings.
onnx::Names findClassNames(const onnx::Model& model);

/// On every axis but the one that runs over the examples.
bool fitsDeclaredShape(const onnx::ValueRecord& input, const Shape& shape, int64_t exampleAxis = 0);

/// Applies the graph's index checks to the whole arrays that feed them, so that a bad example is found before training
/// starts, and named. `arrayName` gives the file's name for an Input.
void checkIndicesAhead(const Graph& graph, const std::string& path, const NamedTensors& arrays,
                       const std::function<std::string(const std::string&)>& arrayName);

}  // namespace onnxfit
