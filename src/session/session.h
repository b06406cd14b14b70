#pragma once

#include <list>

#include "onnx/importer.h"
#include "onnxfit/options.h"
#include "runtime/executable.h"
#include "train/weights.h"

namespace onnxfit {

/// A way to make a graph of the model for any batch.
struct Recipe {
  std::string name;  ///< Tells the executables of different recipes apart.
  onnx::ImportSettings settings;
  onnx::Names tensors;  ///< What to compute.
  /// Given those tensors, sets the graph's outputs. Optional.
  std::function<void(Graph&, const Values&, const NamedTensors& batch)> addOutputs;
  /// Runs once the composites have been recognised. Optional.
  std::function<void(Graph&)> addBackward;
};

/// A model on a device: its weights, and an executable for each recipe and batch shape, all sharing those weights.
class Session {
 public:
  /// The model must outlive the session.
  Session(const onnx::Model& model, StoredTensors tensors, const CommonOptions& options);

  const StoredTensors& tensors() const { return tensors_; }
  const Backend& backend() const { return *backend_; }

  /// Compiles on first use.
  Executable& executable(const Recipe& recipe, const NamedTensors& batch, int64_t examples);
  std::vector<const Executable*> executables() const;

  /// Copies trained weights and statistics into `model`, in the file's own dtypes. The executables and their arena
  /// are dropped first, to make room.
  void finishInto(onnx::Model& model);

 private:
  struct Compiled {
    std::string recipe;
    std::map<std::string, TensorType> types;
    NamedTensors values;  ///< Of the inputs that had to be known in order to compile.
    std::unique_ptr<Executable> executable;
  };

  const onnx::Model& model_;
  StoredTensors tensors_;
  std::unique_ptr<Backend> backend_;
  Workspace workspace_;
  std::list<Compiled> compiled_;  // Most recently used first.
};

/// Imports a recipe's tensors for one batch, and adds its outputs. The inputs whose values were needed, and not just
/// their shapes, are added to `knownInputs`.
Graph importGraph(const onnx::Model& model, const StoredTensors& tensors, const Recipe& recipe,
                  const NamedTensors& batch, int64_t examples, NamedTensors& knownInputs);

/// Rejects a model that needs operators that we lack for these tensors, naming them all.
void requireSupported(const onnx::Model& model, const onnx::Names& tensors);

}  // namespace onnxfit
