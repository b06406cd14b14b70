#pragma once

#include <functional>
#include <unordered_map>

#include "ir/graph.h"
#include "onnx/model.h"
#include "reference/oracle.h"

namespace onnxfit::onnx {

enum class Mode {
  AsExported,  ///< Exactly what the file says.
  Inference,   ///< No dropout; batch norm uses its stored statistics.
  Training,    ///< Dropout is on; batch norm follows `ImportSettings::batchNorm`.
};

enum class BatchNormMode { AsExported, Frozen, Updated };

/// The Input that Random nodes take their key from.
inline constexpr const char* kRandomKeyInput = "onnxfit::random";

struct ImportSettings {
  Mode mode = Mode::AsExported;
  BatchNormMode batchNorm = BatchNormMode::AsExported;
  int64_t examples = 1;           ///< In the batch that the graph is made for.
  int64_t replicas = 1;           ///< That the file's own collectives work across.
  int64_t mostUnrolledTurns = 1;  ///< Longer loops become Scan nodes, if they can.
  /// Optional bools [examples, tokens]. Dynamic quantisation takes its range only from where they are true.
  Value realTokens;
  /// The value of an Input or a State that an operator needs in order to compile, such as a Reshape's target.
  std::function<Tensor(const Node&)> leafValue;
  /// If set, it is told of each node that may have been misread, and the import goes on instead of refusing it.
  std::function<void(const NodeRecord&, const std::string& doubt)> onDoubt;
};

/// What a name stands for: a tensor, a sequence of a length known at compile time, or nothing. Nothing is an input
/// left out or an empty optional. An optional that holds something is just that thing.
struct Item {
  /// How the tensor stands for strings, if it does. See strings.h.
  enum class Strings { No, AsPlaces, AsCodes };

  /// The floats behind quantised integers, through which their gradient passes. See levels.h.
  struct Twin {
    Value levels;     ///< The same numbers.
    Value unrounded;  ///< Straight from a quantiser: what it was given, and its scale.
    Value scale;
    /// Of a weight that trains: its real values, which are rounded to this range where they are dequantised. The
    /// integers then only show their type.
    Value shadow;
    std::pair<double, double> range;
  };

  Value tensor;
  std::optional<Values> sequence;
  Strings strings = Strings::No;
  Value codes;  ///< Of stored strings.
  Twin twin;

  bool isNothing() const { return !tensor && !sequence; }
  Value asTensor() const;
  const Values& asSequence() const;
};

using Items = std::vector<Item>;

class OnnxNode;

/// Lowers a model's operators to primitives, for one set of input shapes. Shape arithmetic is evaluated as it goes.
class Importer {
 public:
  /// The names visible in one graph, subgraph or function call.
  struct Scope {
    const GraphRecord& record;
    const Opsets& opsets;
    Scope* parent;
    std::string path;  ///< Differs between the calls of a function, and between the turns of a loop.
    int depth = 0;
    /// No item for an output that its operator did not compute.
    std::unordered_map<std::string, std::optional<Item>> values;
  };

  Importer(const Model& model, Graph& graph, ImportSettings settings);

  /// Gives a graph input its value, or replaces a stored tensor.
  void bind(const std::string& name, Value value, const Item::Twin& twin = {});
  /// Lowers what the named tensors need, and nothing else.
  Values lower(const Names& names);
  /// The main graph's tensors that have been lowered, by name.
  std::map<std::string, Value> tensors() const;
  /// New values of the States that hold batch-norm statistics.
  const std::map<std::string, Value>& statistics() const { return statistics_; }

 private:
  friend class OnnxNode;

  Items lowerIn(Scope& scope, const Names& names);
  void lowerNode(Scope& scope, const NodeRecord& record);
  std::vector<std::optional<Item>> lowerOperator(const OnnxNode& node);
  Items lowerBody(Scope& scope, const Items& arguments, const Names& results);
  Items call(const Scope& caller, const NodeRecord& record, const FunctionRecord& function, Items arguments);
  Item lookUp(Scope& scope, const std::string& name);
  bool isConstant(Value value);

  const Model& model_;
  Graph& graph_;
  ImportSettings settings_;
  Scope main_;
  reference::Evaluator evaluator_;
  std::map<std::string, Value> statistics_;
  std::vector<bool> isConstant_;  ///< By node id.
  int64_t work_ = 0;              ///< The nodes and bodies lowered so far.
  int64_t draws_ = 0;             ///< Of random numbers.
};

/// The dtype that values of `dtype` are computed in: 16-bit floats widen to float32.
DType computeType(DType dtype);

/// The operators that `outputs` need and that we lack, each with the number of its nodes.
std::map<std::string, int> unsupportedOperators(const Model& model, const Names& outputs);

}  // namespace onnxfit::onnx
