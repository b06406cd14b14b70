#pragma once

#include <unordered_map>

#include "onnx/model.h"

namespace onnxfit::onnx {

class NameIndex;

/// Where a name comes from. An input has neither a node nor a stored tensor.
struct Definition {
  const NameIndex* scope = nullptr;  ///< Null if nothing defines it.
  std::string_view name;
  const NodeRecord* node = nullptr;
  const TensorRecord* stored = nullptr;  ///< An initializer, or a Constant node's value.

  /// Whether it is the result of a node of one of these types.
  bool is(std::initializer_list<std::string_view> types) const;
  /// The definition of one of the node's inputs. It lies earlier or further out, so every walk along operands ends.
  Definition operand(size_t position) const;
};

/// Finds the names of a graph, and of the graphs around it, in constant time. The graphs must not change meanwhile.
class NameIndex {
 public:
  explicit NameIndex(const GraphRecord& graph, const NameIndex* outer = nullptr);
  NameIndex(const NameIndex&) = delete;
  NameIndex& operator=(const NameIndex&) = delete;

  const GraphRecord& graph() const { return graph_; }
  bool isOutermost() const { return outer_ == nullptr; }
  Definition find(std::string_view name) const;

 private:
  const GraphRecord& graph_;
  const NameIndex* outer_;
  std::unordered_map<std::string_view, Definition> definitions_;
};

}  // namespace onnxfit::onnx
