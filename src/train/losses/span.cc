// The mean of two cross-entropies over a text's tokens: that of an answer's first token, and that of its last.
#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/composites.h"
#include "model/head.h"
#include "train/losses/cross_entropy.h"

namespace onnxfit {
namespace {

onnx::Names findEnds(const ObjectiveContext& context) {
  if (!context.options.model_output.empty()) reject("--model-output has no use: --loss span reads two outputs");
  const onnx::Names outputs = context.model.graph.outputNames();
  const auto isOutput = [&](const char* name) { return std::ranges::count(outputs, name) > 0; };
  if (std::ranges::all_of(kSpanOutputs, isOutput)) return {kSpanOutputs.begin(), kSpanOutputs.end()};
  return {outputs.begin(), outputs.begin() + std::min<int64_t>(std::ssize(outputs), 2)};
}

class Span : public Objective {
 public:
  explicit Span(const ObjectiveContext& context) : Objective(context, findEnds(context)), options_(context.options) {
    const auto scoresTokens = [&](const std::string& name) {
      const TensorFacts& own = signature().tensors.at(name);
      return own.type.rank() == 2 && own.tokenAxis == 1;
    };
    if (!signature().failure.empty()) throw UserError(signature().failure);
    if (tensors().size() == 2 && std::ranges::all_of(tensors(), scoresTokens)) return;
    reject("{}: --loss span needs two outputs with a score for each token. Add them with --head span.",
           context.model.path);
  }

  bool hasAccuracy() const override { return true; }

  void addTargets(NamedTensors& arrays, const ArrayFile& file, const TensorType&) const override {
    const std::string name = chooseLabels(options_, file);
    const Tensor& labels = file.get(name, formatMessage("the answers' places (--labels names another)"));
    within(describeArray(file.path, name), [&] {
      if (labels.rank() != 2 || labels.shape()[1] != 2) reject("it needs a first and a last token for each example");
      arrays[kLabelsInput] = convertLosslessly(labels, DType::I64);
    });
  }

  std::string nameInFile(const std::string& array, const ArrayFile& file) const override {
    return array == kLabelsInput ? chooseLabels(options_, file) : array;
  }

  LossTerms loss(const Values& values, const Batch& batch, const onnx::ImportSettings&) const override {
    Graph& graph = values[0].graph();
    beginLoss(values[0]);
    const int64_t tokens = values[0].dim(1);
    const Value labels = checkedLabels(batch.inputOf(graph, kLabelsInput), tokens);
    const Value isReal = realPositions(batch.inputOf(graph, mask()), tokens);
    Values losses;
    Values hits;
    Values counts;
    for (const int64_t end : {0, 1}) {
      Value logits = logitsOf(values[end], signature().tensors.at(tensors()[end]).meaning);
      if (isReal) logits = withoutMaskedPositions(logits, isReal);
      const Value own = flat(sliceAxis(labels, 1, end, 1));
      losses.push_back(crossEntropy(logits, own));
      hits.push_back(equal(flat(argMax(logits, 1)), own));
      counts.push_back(lessEqual(0.0, own));
    }
    return LossTerms::addUp((losses[0] + losses[1]) / 2.0, counts[0] & counts[1], hits[0] & hits[1],
                            batch.inputOf(graph, kIsRealInput));
  }

 private:
  EvalOptions options_;
};

}  // namespace

std::unique_ptr<Objective> makeSpan(const ObjectiveContext& context) { return std::make_unique<Span>(context); }

}  // namespace onnxfit
