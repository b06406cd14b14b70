#include "model/masks.h"

#include <algorithm>

#include "base/error.h"
#include "data/streaming.h"
#include "ir/builder.h"
#include "reference/oracle.h"

namespace onnxfit {
namespace {

/// Whether all its elements but the zeros are equal.
bool isTwoValued(const Tensor& tensor) {
  std::vector<double> values = tensor.reals();
  std::erase(values, 0.0);
  return std::ranges::adjacent_find(values, std::not_equal_to()) == values.end();
}

/// One Input, and the values that are computed from it and from constants alone.
class Candidate {
 public:
  Candidate(const Graph& graph, const Node& input)
      : graph_(graph), input_(input), isPure_(graph.nodes().size()), isDerived_(graph.nodes().size()) {
    for (const Node* node : graph.nodes()) {
      isPure_[node->id] =
          isLeaf(node->op)
              ? node == &input || node->op == Op::Constant
              : !isCollective(node->op) && std::ranges::all_of(node->operands, [&](Value x) { return isPure(x); });
      isDerived_[node->id] =
          node == &input ||
          (isPure_[node->id] && std::ranges::any_of(node->operands, [&](Value x) { return isDerived(x); }));
    }
  }

  /// Whether it is itself the index of a lookup in other data.
  bool isLookedUp() const {
    return std::ranges::any_of(graph_.nodes(), [&](const Node* node) {
      return node->op == Op::Gather && !isPure(node->result()) && isItself(node->operands[1]);
    });
  }

  /// The first node at which it hides something, and how.
  std::optional<std::pair<const Node*, InputFacts>> findHiding() const {
    for (const Node* node : graph_.nodes()) {
      if (isPure(node->result()) || (node->op == Op::Mul && isFloat(input_.types[0].dtype))) continue;
      for (size_t position = 0; position < node->operands.size(); ++position) {
        if (!isDerived(node->operands[position]) || node->operands[position].size() == 0) continue;
        if (const std::optional<InputFacts> facts = test(*node, position)) return std::pair(node, *facts);
      }
    }
    return std::nullopt;
  }

 private:
  bool isPure(Value x) const { return isPure_[x.node().id]; }
  bool isDerived(Value x) const { return isDerived_[x.node().id]; }

  /// Through casts, checks, and the wrapping of negative indices.
  bool isItself(Value x) const {
    if (&x.node() == &input_) return true;
    const bool keepsValues = isView(x.op()) || x.op() == Op::Cast || x.op() == Op::CheckIndex || x.op() == Op::Select;
    return isDerived(x) && keepsValues && isItself(x.node().operands.back());
  }

  /// An operand's value if the Input is `usual` everywhere but at one position of each row.
  Tensor evaluate(Value operand, double usual, std::optional<int64_t> exception) const {
    Tensor mask(input_.types[0]);
    for (int64_t i = 0; i < mask.size(); ++i) mask.setReal(i, i % mask.shape()[1] == exception ? 1 - usual : usual);
    while (operand.op() == Op::Broadcast) operand = operand.operand(0);
    return reference::Evaluator([&](const Node&) { return mask; })(operand);
  }

  std::optional<InputFacts> test(const Node& node, size_t position) const {
    std::function<bool(double)> hides;
    if (node.op == Op::Mul || node.op == Op::MatMul) hides = [](double x) { return x == 0; };
    if (node.op == Op::Add || node.op == Op::Sub || node.op == Op::Attention)
      hides = [](double x) { return std::abs(x) >= 1000; };
    if (node.op == Op::Select && position == 0)
      hides = [hidesWhereTrue = isPure(node.operands[1])](double x) { return (x != 0) == hidesWhereTrue; };
    if (!hides || (node.op == Op::Select && !isPure(node.operands[1]) && !isPure(node.operands[2])))
      return std::nullopt;
    const Value operand = node.operands[position];
    const int64_t last = input_.types[0].shape[1] - 1;
    const auto hidden = [&](double usual, std::optional<int64_t> exception) {
      return std::ranges::count_if(evaluate(operand, usual, exception).reals(), hides);
    };
    try {
      const bool hidesZeros = hidden(1, last) > hidden(1, {});
      if (!hidesZeros && hidden(0, last) <= hidden(0, {})) return std::nullopt;
      // A factor may also be 0 by chance, as is the sine of a position that was counted from the mask.
      const bool isFactor = node.op == Op::Mul || node.op == Op::MatMul;
      if (isFactor && !isTwoValued(evaluate(operand, hidesZeros ? 1 : 0, {}))) return std::nullopt;
      return InputFacts{
          .role = InputRole::Mask,
          .reason = fmt::format("where it is {}, {} hides a position", hidesZeros ? 0 : 1, node.origin),
          .marksPadding = !hidesZeros,
          .isOnlyCounted = hidesZeros && last > 0 && evaluate(operand, 1, 0) == evaluate(operand, 1, last)};
    } catch (const UserError&) {
      return std::nullopt;
    }
  }

  const Graph& graph_;
  const Node& input_;
  std::vector<bool> isPure_;
  std::vector<bool> isDerived_;
};

/// The padded positions at the start of a row, unless that has no others.
int64_t leftPaddingOf(const Tensor& mask, int64_t row, bool marksPadding) {
  const int64_t width = mask.shape()[1];
  int64_t count = 0;
  while (count < width && (mask.real(row * width + count) != 0) == marksPadding) ++count;
  return count % width;
}

}  // namespace

std::map<std::string, const Node*> findMasks(const Graph& graph, const Batch& batch, InputRoles& roles) {
  std::map<std::string, const Node*> found;
  for (const Node* node : graph.nodes()) {
    const std::string name = node->op == Op::Input ? node->attributes.text("name") : "";
    if (!roles.contains(name) || node->types[0].rank() != 2 || node->types[0].size() == 0) continue;
    InputFacts& facts = roles.at(name);
    // A mask says something of another input's positions.
    const bool hasPartner = std::ranges::any_of(batch.arrays, [&](const auto& other) {
      return other.first != name && other.second.rank() >= 2 &&
             (other.second.shape()[1] == node->types[0].shape[1] || facts.role == InputRole::Mask);
    });
    if (!facts.exampleAxis || facts.role == InputRole::Positions || facts.role == InputRole::State || !hasPartner)
      continue;
    const Candidate candidate(graph, *node);
    if (candidate.isLookedUp()) {
      if (facts.role == InputRole::Ids) facts.reason = "a table is looked up by it";
    } else if (auto hiding = candidate.findHiding()) {
      hiding->second.exampleAxis = facts.exampleAxis;
      hiding->second.lengthAxis = facts.exampleAxis == 0 ? 1 : 0;
      std::tie(found[name], facts) = *hiding;
    }
  }
  return found;
}

Tensor withoutPadding(const TensorType& type, const InputFacts& mask) {
  return Tensor::ofReals(type, std::vector<double>(type.size(), mask.marksPadding ? 0 : 1));
}

std::optional<int64_t> findLeftPadding(const Tensor& mask, bool marksPadding) {
  Sweep sweep(mask);
  for (int64_t row = 0; mask.rank() == 2 && mask.size() > 0 && row < mask.shape()[0]; ++row) {
    sweep.reach(row * mask.shape()[1]);
    if (leftPaddingOf(mask, row, marksPadding) > 0) return row;
  }
  return std::nullopt;
}

void moveLeftPaddingRight(NamedTensors& arrays, const std::string& name) {
  const Tensor mask = arrays.at(name);
  if (!findLeftPadding(mask)) return;
  for (auto& [ignored, array] : arrays) {
    if (array.rank() < 2 || sublist(array.shape(), 0, 2) != mask.shape()) continue;
    Tensor moved(array.type());
    const int64_t rowBytes = array.type().bytes() / mask.shape()[0];
    for (int64_t row = 0; row < mask.shape()[0]; ++row) {
      const std::byte* first = array.bytes().data() + row * rowBytes;
      std::rotate_copy(first, first + leftPaddingOf(mask, row, false) * (rowBytes / mask.shape()[1]), first + rowBytes,
                       moved.data() + row * rowBytes);
    }
    array = moved;
  }
}

}  // namespace onnxfit
