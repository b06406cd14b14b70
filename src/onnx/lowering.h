// What an operator's lowering sees, and how it is registered. A new operator touches one file in operators/.
#pragma once

#include <optional>
#include <span>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/loop.h"
#include "onnx/importer.h"

namespace onnxfit::onnx {

/// An ONNX node whose inputs have been lowered. A missing input or attribute is a UserError, and the importer puts
/// the node's name in front of every error.
///
/// It remembers which inputs and attributes the lowering reads, and the importer refuses a node that has any other.
/// Asking whether one is there, with `has` or `hasInput`, does not read it.
class OnnxNode {
 public:
  OnnxNode(Importer& importer, Importer::Scope& scope, const NodeRecord& record, Items inputs)
      : importer_(importer),
        scope_(scope),
        record_(record),
        inputs_(std::move(inputs)),
        isInputRead_(inputs_.size()),
        isAttributeRead_(record.attributes.size()) {}

  Graph& graph() const { return importer_.graph_; }
  const ImportSettings& settings() const { return importer_.settings_; }
  const NodeRecord& record() const { return record_; }
  /// The version of the node's own domain.
  int64_t opset() const;

  /// Counts attributes as read, for hints and for settings that have no effect on this node. They need not be there.
  void ignore(std::initializer_list<std::string_view> names) const;
  void ignoreInputs(std::initializer_list<size_t> positions) const;
  /// Why the lowering may have misread the node: a message for each input or attribute that it neither read nor
  /// ignored, and for an opset that is newer than the lowerings.
  std::vector<std::string> doubts() const;

  /// The first result of another operator, with this node's attributes, on these inputs.
  Value lowerAs(std::string_view operatorName, const Values& inputs) const;

  bool hasInput(size_t position) const { return position < inputs_.size() && !inputs_[position].isNothing(); }
  Value input(size_t position) const;
  /// A scalar of the first input's dtype stands in for an absent input.
  Value inputOr(size_t position, double fallback) const;
  /// All inputs. There must be at least one, and none may be left out.
  Values inputs() const;
  /// An input that need not be a tensor, or be there at all.
  Item item(size_t position) const;
  size_t inputCount() const { return inputs_.size(); }
  size_t outputCount() const { return record_.outputs.size(); }
  bool hasOutput(size_t position) const { return position < outputCount() && !record_.outputs[position].empty(); }

  /// Evaluates a value now. If it comes from a graph input, that input joins the executable's signature.
  Tensor known(Value value) const { return importer_.evaluator_(value); }
  Ints knownInts(size_t position) const { return known(input(position)).integers(); }
  /// An input of exactly one element.
  Tensor knownScalar(size_t position) const;

  /// Whether a value depends on no Input and no State, so that `known` adds nothing to the signature.
  bool isConstant(Value value) const { return importer_.isConstant(value); }

  /// An attribute that holds a graph.
  const GraphRecord& subgraph(std::string_view name) const;
  /// The results of a subgraph. Each `turn` of a loop draws other random numbers.
  Items lowerSubgraph(std::string_view name, const Items& arguments = {}, int64_t turn = 0) const;
  /// Like `lowerSubgraph`, for a branch that may never run: nothing if it is refused, or if it updates a statistic.
  std::optional<Items> trySubgraph(std::string_view name, const Items& arguments = {}, int64_t turn = 0) const;
  /// A loop as a Scan. Nothing if it is short or draws random numbers, since each turn must draw its own.
  std::optional<ScanValues> tryScan(const ScanValues& inputs, const ScanSpec& spec, const Turn& turn) const;
  /// The node's inputs, and what its subgraphs take from outside.
  Items usedItems() const;

  bool has(std::string_view name) const { return record_.attribute(name) != nullptr; }
  const AttributeRecord& attribute(std::string_view name) const;
  int64_t integer(std::string_view name) const { return record_.integer(attribute(name).name, 0); }
  int64_t integer(std::string_view name, int64_t fallback) const { return has(name) ? integer(name) : fallback; }
  bool flag(std::string_view name, bool fallback = false) const { return integer(name, fallback ? 1 : 0) != 0; }
  double real(std::string_view name, double fallback) const;
  std::string text(std::string_view name, std::string_view fallback) const;
  Ints ints(std::string_view name, const Ints& fallback) const { return has(name) ? attribute(name).ints : fallback; }
  Tensor tensor(std::string_view name) const;
  /// An attribute that holds a TensorProto.DataType.
  DType dtype(std::string_view name) const;
  /// The attribute "axis" of the first input, made non-negative.
  int64_t axis(int64_t fallback) const;
  /// A list that older opsets keep in an attribute and newer ones in an input.
  std::optional<Ints> intsOrInput(std::string_view name, size_t position) const;

  /// float32 numbers in [0, 1) that are new at every step, and the same however the batch is split.
  Value random(const Shape& shape) const;
  /// Moves a stored statistic towards `sample`, if it is a State: new = momentum * old + (1 - momentum) * sample.
  void updateStatistic(Value statistic, Value sample, double momentum) const;

 private:
  Importer& importer_;
  Importer::Scope& scope_;
  const NodeRecord& record_;
  Items inputs_;
  mutable std::vector<bool> isInputRead_;
  mutable std::vector<bool> isAttributeRead_;
};

/// Whether an attribute is an exporter's note, such as `__ipu_number`. No operator of ONNX has a name of that form.
inline bool isAnnotation(std::string_view attribute) { return attribute.starts_with('_'); }

/// A function from a node to its one result, or to all of them.
class Lowering {
 public:
  constexpr Lowering(Value (*single)(const OnnxNode&)) : single_(single) {}      // NOLINT(google-explicit-constructor)
  constexpr Lowering(Values (*several)(const OnnxNode&)) : several_(several) {}  // NOLINT(google-explicit-constructor)
  constexpr Lowering(Items (*general)(const OnnxNode&)) : general_(general) {}   // NOLINT(google-explicit-constructor)

  /// No item for a result that is not computed.
  std::vector<std::optional<Item>> operator()(const OnnxNode& node) const;

 private:
  Value (*single_)(const OnnxNode&) = nullptr;
  Values (*several_)(const OnnxNode&) = nullptr;
  Items (*general_)(const OnnxNode&) = nullptr;
};

/// What a float tensor stored in the file is taken to be when it feeds an input. One letter for each input; the last
/// also holds for any that follow.
enum class OperandRole : char {
  Data = 'd',       ///< Its values and uses decide: a bias or a scale trains, a mask or an epsilon does not.
  Weight = 'w',     ///< A layer's parameter.
  Passed = 'p',     ///< Only moved or converted: what reads the result decides.
  Statistic = 's',  ///< Kept up to date by batch norm.
  Setting = '-',    ///< Configures the operator, and never trains.
};

struct Operator {
  std::string_view name;  ///< With its domain in front, unless that is the standard one.
  Lowering lower;
  std::string_view roles = "d";

  OperandRole role(size_t position) const {
    return static_cast<OperandRole>(roles[std::min(position, roles.size() - 1)]);
  }
};

using Operators = std::vector<Operator>;

const Operator* findOperator(std::string_view name);
const Operators& allOperators();

/// An axis in [-rank, rank) as one in [0, rank).
int64_t wrapAxis(int64_t axis, int64_t rank);
Ints wrapAxes(Ints axes, int64_t rank);

}  // namespace onnxfit::onnx
