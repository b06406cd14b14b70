// What an exporter's names and metadata say about the model's source.
#pragma once

#include <unordered_map>

#include "onnx/model.h"

namespace onnxfit {

/// Whether an exporter made the name up, as opposed to taking it from the model's source.
bool isAnonymous(const std::string& name);
/// Whether a name has a form that PyTorch, Paddle or TensorFlow gives to parameters and not to constants.
bool namesParameter(const std::string& name);
bool isFromPyTorch(const onnx::Model& model);

/// The call that a node came from, as PyTorch's newer exporter records it:
/// "%linear : ... [target=torch.ops.aten.linear.default](args = (%x, %p_fc_weight, %b_shift), kwargs = {})".
class RecordedCall {
 public:
  explicit RecordedCall(const onnx::NodeRecord& node);

  bool exists() const { return !text_.empty(); }
  bool calls(std::string_view functionPart) const;
  onnx::Names tensors() const { return argumentsWith(""); }
  onnx::Names parameters() const { return argumentsWith("p_"); }
  onnx::Names buffers() const { return argumentsWith("b_"); }
  bool operator==(const RecordedCall&) const = default;

 private:
  onnx::Names argumentsWith(const std::string& prefix) const;

  std::string text_;
};

/// What a stored tensor was in the source. A buffer is any tensor of a module that is not a parameter.
enum class SourceKind { Unknown, Parameter, Buffer };

/// The parameters and buffers that PyTorch's newer exporter lists, and the tensors that it folded from them.
class SourceKinds {
 public:
  explicit SourceKinds(const onnx::GraphRecord& graph);

  /// What the tensor that `reader` reads as `name` was. `dataInputs` of the reader's inputs depend on the data.
  SourceKind of(const std::string& name, const Tensor& value, const onnx::NodeRecord& reader, size_t dataInputs) const;

 private:
  struct Entry {
    SourceKind kind = SourceKind::Unknown;
    bool isFolded = false;
  };

  void readSignature(const std::string& signature);
  void addFolded(const std::string& name, const std::string& sources);
  Entry find(const std::string& name) const { return entries_.contains(name) ? entries_.at(name) : Entry(); }

  std::unordered_map<std::string, Entry> entries_;
};

}  // namespace onnxfit
