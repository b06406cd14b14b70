// A turn of the backward loop reads the products and gates that the forward one saved, and computes the rest again. A
// weight's gradient is not summed turn by turn: its factors are stacked, and multiplied once.
#include "autodiff/loop.h"

#include <algorithm>

#include "autodiff/gradients.h"
#include "base/error.h"
#include "ir/builder.h"
#include "ir/loop.h"
#include "ir/rewrite.h"

namespace onnxfit {
namespace {

class ScanGradient {
 public:
  ScanGradient(const Node& node, const Values& dResults, const std::vector<bool>& wanted)
      : node_(node), scan_(node), dResults_(dResults), wanted_(wanted), step_(copyOf(scan_.body)) {
    own_.resize(node.operands.size());
    for (const Node* inner : step_.nodes()) {
      if (inner->op == Op::Input) own_[Scan::positionOf(*inner)] = inner->result();
    }
    differentiateStep();
  }

  Values run() {
    Graph& graph = *node_.graph;
    ScanValues inputs;
    for (const auto& [placeholder, initial] : carried_) inputs.carried.push_back(initial);
    for (const auto& [value, stacked] : scanned_) inputs.scanned.push_back(stacked);
    const std::optional<ScanValues> results =
        traceScan(graph, inputs, {scan_.turns, !scan_.isReversed, /*savesForGradient=*/false},
                  std::bind_front(&ScanGradient::turn, this));
    if (!results) fail("{}: its gradient is no loop", node_.origin);
    graph.setOrigin(node_.origin);
    Values shares(node_.operands.size());
    for (size_t i = 0; i < carriedFor_.size(); ++i) shares[carriedFor_[i]] = results->carried[i];
    for (const auto& [operand, place, isProduct] : stackedFor_) {
      Value share = results->scanned[place];
      if (isProduct) share = matmul(transposeMatrix(flatten(results->scanned[place + 1], 2)), flatten(share, 2));
      shares[operand] = shares[operand] ? shares[operand] + share : share;
    }
    for (size_t i = 0; i < shares.size(); ++i) shares[i] = wanted_[i] ? shares[i] : Value();
    return shares;
  }

 private:
  /// Where an operand's gradient is among the stacked results. A product's left factor follows its gradient there.
  struct Stacked {
    size_t operand;
    size_t place;
    bool isProduct;
  };

  Value newInput(const TensorType& type) { return input(step_, "d" + std::to_string(step_.nodes().size()), type); }

  /// The products in which an invariant is the right factor, if it is nothing else.
  Values productsOf(size_t operand, const std::vector<const Node*>& users) const {
    Values products;
    for (const Node* user : users) {
      if (user == nullptr || user->op != Op::MatMul || user->operands[0] == own_[operand]) return {};
      products.push_back(user->result());
    }
    return scan_.isInvariant(operand) && own_[operand].rank() == 2 ? products : Values();
  }

  void differentiateStep() {
    const std::vector<std::vector<const Node*>> users = findUsers(step_);
    const Values outputs = step_.roots();
    Values seeds(outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      const bool isCarried = i < scan_.carried;
      const Value x = outputs[i];
      const bool isSaved =
          isSavedByLoops(x.op()) || (x.op() == Op::Input && Scan::positionOf(x.node()) < scan_.carried);
      if (!isCarried && isSaved) scanned_.emplace_back(x, node_.result(i));
      if (!isFloat(x.dtype()) || (!isCarried && !dResults_[i])) continue;
      seeds[i] = newInput(x.type());
      (isCarried ? carried_ : scanned_)
          .emplace_back(seeds[i], dResults_[i] ? dResults_[i] : fullLike(node_.result(i), 0));
      if (isCarried) carriedFor_.push_back(i);
    }
    next_.carried.resize(carried_.size());

    Values wrt;
    std::vector<size_t> operandOf;
    for (size_t i = 0; i < own_.size(); ++i) {
      if (!own_[i]) continue;
      if (scan_.isScanned(i)) scanned_.emplace_back(own_[i], node_.operands[i]);
      if (i < scan_.carried ? !isFloat(own_[i].dtype()) : !wanted_[i]) continue;
      const Values products = productsOf(i, users[own_[i].id()]);
      for (const Value x : products.empty() ? Values{own_[i]} : products) {
        wrt.push_back(x);
        operandOf.push_back(i);
      }
    }
    const Values found = gradients(outputs, seeds, wrt);
    for (size_t i = 0; i < wrt.size(); ++i) {
      if (found[i]) route(operandOf[i], wrt[i], found[i]);
    }
    for (size_t i = 0; i < carried_.size(); ++i) {
      if (!next_.carried[i]) next_.carried[i] = fullLike(carried_[i].first, 0);
    }
  }

  /// Makes one turn's gradient of `x` a result of the backward loop.
  void route(size_t operand, Value x, Value gradient) {
    if (operand < scan_.carried) {
      next_.carried[std::ranges::find(carriedFor_, operand) - carriedFor_.begin()] = gradient;
    } else if (scan_.isScanned(operand) || x != own_[operand]) {
      stackedFor_.push_back({operand, next_.scanned.size(), x != own_[operand]});
      next_.scanned.push_back(gradient);
      if (x != own_[operand]) next_.scanned.push_back(x.operand(0));
    } else {
      carried_.emplace_back(newInput(x.type()), fullLike(node_.operands[operand], 0));
      carriedFor_.push_back(operand);
      next_.carried.push_back(carried_.back().first + gradient);
    }
  }

  ScanValues turn(const ScanValues& given) const {
    GraphCopier copier(step_, *node_.graph);
    for (size_t i = 0; i < carried_.size(); ++i) copier.bind(carried_[i].first, given.carried[i]);
    for (size_t i = 0; i < scanned_.size(); ++i) copier.bind(scanned_[i].first, given.scanned[i]);
    for (size_t i = 0; i < own_.size(); ++i) {
      if (own_[i] && scan_.isInvariant(i)) copier.bind(own_[i], node_.operands[i]);
    }
    for (const Node* inner : step_.nodes()) {
      if (copier[inner->result()]) continue;
      if (inner->op == Op::Input) fail("{}: it has not saved what its gradient needs", node_.origin);
      copier.copy(*inner);
    }
    return {copier[next_.carried], copier[next_.scanned]};
  }

  const Node& node_;
  Scan scan_;
  const Values& dResults_;
  const std::vector<bool>& wanted_;
  Graph step_;  // One turn, forward and backward.
  Values own_;  // Its Inputs, by operand.
  // A value of the step, and what the backward loop gives it.
  std::vector<std::pair<Value, Value>> carried_;
  std::vector<std::pair<Value, Value>> scanned_;
  ScanValues next_;
  std::vector<size_t> carriedFor_;  // The operand whose gradient each carried value ends as.
  std::vector<Stacked> stackedFor_;
};

}  // namespace

Values scanGradients(const Node& node, const Values& dResults, const std::vector<bool>& wanted) {
  return ScanGradient(node, dResults, wanted).run();
}

}  // namespace onnxfit
