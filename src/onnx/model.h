// An ONNX file in memory. Each record holds the fields that we read or edit, and the bytes of the message that it
// came from, out of which the writer copies all other fields unchanged.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/file.h"
#include "ir/plugin.h"

namespace onnxfit::onnx {

using Names = std::vector<std::string>;

struct TensorRecord {
  std::string name;
  Tensor value;
  std::string unsupported;  ///< If not empty, why `value` could not be read.
  bool external = false;    ///< Stored in a data file beside the model.
  bool edited = false;      ///< `value` differs from the source's.
  Bytes source;
};

struct GraphRecord;

struct AttributeRecord {
  /// AttributeProto.AttributeType
  enum Kind { kFloat = 1, kInt = 2, kText = 3, kTensor = 4, kGraph = 5, kFloats = 6, kInts = 7, kTexts = 8 };

  std::string name;
  int kind = 0;
  Ints ints;  ///< A single number or text is a list of one.
  std::vector<double> reals;
  Names texts;
  std::optional<TensorRecord> tensor;
  std::shared_ptr<const GraphRecord> graph;
  std::string reference;  ///< Inside a function: the caller's attribute that this one stands for.
  Bytes source;
};

AttributeRecord intAttribute(std::string name, int64_t value);
AttributeRecord intsAttribute(std::string name, Ints values);
AttributeRecord realsAttribute(std::string name, std::vector<double> values);
AttributeRecord textsAttribute(std::string name, Names values);

struct Expansion;

struct NodeRecord {
  std::string name;
  std::string type;
  std::string domain;  ///< Empty for the standard one.
  Names inputs;        ///< An empty name is an optional input left out.
  Names outputs;
  std::vector<AttributeRecord> attributes;
  std::string overload;
  std::string modulePath;  ///< Where PyTorch's newer exporter says that it came from.
  Bytes source;
  std::shared_ptr<const Expansion> expansion;  ///< If it is a part of one.
  size_t placeInExpansion = 0;

  const AttributeRecord* attribute(std::string_view attributeName) const;
  int64_t integer(std::string_view attributeName, int64_t fallback) const;
  /// Whether it has one of these types, in any domain.
  bool is(std::initializer_list<std::string_view> types) const;
  /// "Relu", or "com.microsoft.FastGelu".
  std::string qualifiedType() const;
  /// `Gather "/embeddings/Gather"`, for messages.
  std::string describe() const;
  /// Its inputs, and the names that its subgraphs take from outside.
  Names usedNames() const;
  /// Replaces each subgraph with an edited copy, since other nodes may share it.
  void editSubgraphs(const std::function<void(GraphRecord&)>& edit);
};

struct Dimension {
  std::optional<int64_t> size;
  std::string name;
};

/// The declared type of an input, output or intermediate.
struct ValueRecord {
  std::string name;
  std::optional<DType> dtype;  ///< Absent for anything but a tensor of a dtype that we have.
  std::optional<std::vector<Dimension>> shape;
  Bytes source;
  bool isString = false;  ///< An input of strings has the dtype of their codes.

  /// "[batch,3,224,224]"
  std::string describeShape() const;
};

struct GraphRecord {
  std::vector<NodeRecord> nodes;
  std::vector<TensorRecord> initializers;
  std::vector<ValueRecord> inputs;
  std::vector<ValueRecord> outputs;
  std::vector<ValueRecord> intermediates;
  Bytes source;

  /// The inputs that have no initializer to stand in for them.
  std::vector<ValueRecord> requiredInputs() const;
  Names outputNames() const;
  /// Every name that the graph defines, outside its subgraphs.
  std::set<std::string> definedNames() const;
  const NodeRecord* producerOf(const std::string& name) const;
  /// For each node, whether one of `names` depends on it.
  std::vector<bool> nodesNeededFor(const Names& names) const;

  /// The initializer or the Constant node's value of this name.
  const TensorRecord* storedTensor(const std::string& name) const;
  TensorRecord* storedTensor(const std::string& name);
};

using Opsets = std::map<std::string, int64_t>;

struct FunctionRecord {
  std::string name;
  std::string domain;
  std::string overload;
  Opsets opsets;
  std::vector<AttributeRecord> defaults;
  GraphRecord body;
  Bytes source;
};

struct Model {
  std::string path;
  int64_t irVersion = 0;
  Opsets opsets;
  bool areOpsetsEdited = false;
  GraphRecord graph;
  std::vector<FunctionRecord> functions;
  /// The model file, then its external data, by path, if they have one. Tensors and sources point into these.
  std::vector<std::pair<std::string, std::shared_ptr<const MappedFile>>> files;

  PluginOperators plugins;  ///< From the options, and never from the file.

  Names paths() const { return keysOf(files); }
  /// Gives back the memory of the files' pages that have been read so far.
  void releasePages() const {
    for (const auto& entry : files) entry.second->releasePages();
  }
  int64_t opset() const { return opsets.contains("") ? opsets.at("") : 0; }
  const FunctionRecord* functionCalledBy(const NodeRecord& node) const;
};

/// TensorProto.DataType, both ways.
std::optional<DType> dtypeOfCode(int64_t code);
int codeOf(DType dtype);
inline constexpr int kCodeOfStrings = 8;

}  // namespace onnxfit::onnx
