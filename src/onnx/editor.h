#pragma once

#include "onnx/model.h"

namespace onnxfit::onnx {

/// Changes a model's main graph, and keeps it a valid ONNX file.
class Editor {
 public:
  explicit Editor(Model& model) : model_(model), graph_(model.graph), taken_(graph_.definedNames()) {}

  /// `wish`, or `wish` with a number if that is taken.
  std::string freshName(const std::string& wish);

  /// Each returns the name of what it added.
  std::string addInitializer(const std::string& wish, const Tensor& value);
  std::string addNode(const std::string& wish, std::string type, Names inputs,
                      std::vector<AttributeRecord> attributes = {});
  /// For operators whose `axes` moved from an attribute to an input in `inputSinceOpset`.
  std::string addNodeWithAxes(const std::string& wish, std::string type, const std::string& input, const Ints& axes,
                              int64_t inputSinceOpset, std::vector<AttributeRecord> attributes = {});

  /// Gives the tensor a fresh name, so that its old one can be used again. Returns the new one.
  std::string renameAside(const std::string& name, const std::string& wish);
  /// Removes the nodes and initializers that only `name` needs, and the outputs computed from it.
  void removeFrom(const std::string& name, const Names& keep);
  /// Replaces an Identity node of a stored tensor with an initializer of the same name and value.
  void materialiseAlias(TensorRecord alias);
  /// Under the record's own name, which must be free.
  void addInitializerRecord(TensorRecord record);

 private:
  Model& model_;
  GraphRecord& graph_;
  std::set<std::string> taken_;
};

/// Gives tensors other names, wherever the graph and its subgraphs mean them.
void rename(GraphRecord& graph, const std::map<std::string, std::string>& newNames);

/// Turns batch norm and dropout nodes that were exported in training mode into their inference forms, also in
/// subgraphs and functions.
void switchToInference(Model& model);

}  // namespace onnxfit::onnx
