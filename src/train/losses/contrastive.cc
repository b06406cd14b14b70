// The contrastive loss. An example is a pair, whose first member must pick its second among all those of the batch.
#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/composites.h"
#include "model/head_site.h"
#include "onnx/collectives.h"
#include "options/table.h"
#include "train/objective.h"

namespace onnxfit {
namespace {

/// The array that holds the second member of each pair, for this input.
std::string pairedName(const std::string& input) { return input + "_pair"; }

/// The members of each pair as neighbouring examples, so that the model runs once and replicas keep pairs together.
Value interleave(Value first, Value second) {
  return reshape(concat({unsqueeze(first, 1), unsqueeze(second, 1)}, 1), replaced(first.shape(), 0, 2 * first.dim(0)));
}

Value poolTokens(Value tokens, Value mask, Pooling pooling) {
  if (pooling == Pooling::First) return sliceAxis(tokens, 1, 0, 1);
  if (!mask) return mean(tokens, {1});
  const Value counts = unsqueeze(cast(mask, tokens.dtype()), 2);
  return sum(tokens * (counts / maximum(sum(counts, {1}), 1.0)), {1});
}

Value pool(Value output, Value mask, Pooling pooling, std::optional<int64_t> channelAxis) {
  if (output.rank() < 3) return output;
  const int64_t channels = channelAxis.value_or(output.rank() == 3 ? 2 : 1);
  if (output.rank() == 3) return poolTokens(moveAxis(output, channels, 2), mask, pooling);
  if (pooling == Pooling::First) reject("--pool first needs features of shape [batch, tokens, features]");
  return mean(moveAxis(output, channels, 1), range(2, output.rank()));
}

class Contrastive : public Objective {
 public:
  explicit Contrastive(const ObjectiveContext& context)
      : Objective(context, {chooseOutput(context.model, context.options.model_output)}),
        pooling_(Pooling(choiceIndex("pool", context.options.pool))),
        temperature_(context.options.temperature) {
    if (facts().tokenAxis) checkPooling(pooling_, tensors()[0], facts());
    if (facts().exampleAxis > 0)
      reject("{}: --loss contrastive needs a model that has its examples on the first axis", context.model.path);
    if (inputs().fixedBatch) {
      reject("{}: --loss contrastive needs a dynamic batch size, but the model's is {}. Export it with a dynamic one.",
             context.model.path, *inputs().fixedBatch);
    }
    if (!inputs().ragged.empty() || onnx::usesCollectives(context.model)) {
      reject("{}: --loss contrastive does not support a model with {}", context.model.path,
             inputs().ragged.empty() ? "collectives" : "embedding bags that take offsets");
    }
  }

  Coupling coupling() const override { return Coupling::Features; }
  bool hasAccuracy() const override { return true; }

  void addInputs(NamedTensors& arrays, const ArrayFile& file) const override {
    Objective::addInputs(arrays, file);
    onnx::Names names;
    for (const onnx::ValueRecord& record : inputs().records) {
      if (inputs().roles.at(record.name).exampleAxis) names.push_back(record.name);
    }
    if (std::ranges::count(names, mask()) == 0) names.push_back(mask());
    for (const std::string& name : names) {
      if (!arrays.contains(name)) continue;
      const Tensor& first = arrays.at(name);
      if (first.rank() == 0) continue;
      const Tensor& second =
          file.get(pairedName(name), formatMessage("the second member of each pair, with --loss contrastive"));
      within(describeArray(file.path, pairedName(name)), [&] {
        if (second.shape() != first.shape()) {
          reject("its shape is {}, but that of \"{}\" is {}. Pad both to the same length.", toString(second.shape()),
                 name, toString(first.shape()));
        }
        arrays[pairedName(name)] = convertLosslessly(second, first.dtype());
      });
    }
  }

  void editInputs(InputValues& values) const override {
    for (auto& [name, value] : values) {
      if (values.contains(pairedName(name))) value = interleave(value, values.at(pairedName(name)));
    }
  }

  /// Vectors of length 1, in the shape [pairs, 2, features].
  Value features(const Values& values, const Batch& batch) const override {
    const Value output = values[0];
    const int64_t pairs = batch.examples;
    if (!isFloat(output.dtype()) || output.rank() < 2 || output.dim(0) != 2 * pairs) {
      reject(
          "the contrastive loss needs float features for each example, but for {} examples the model's output is {}. "
          "Choose another with --model-output.",
          2 * pairs, toString(output.type()));
    }
    output.graph().setOrigin("the loss");
    Value isReal = batch.inputOf(output.graph(), mask());
    if (isReal)
      isReal = realPositions(interleave(isReal, batch.inputOf(output.graph(), pairedName(mask()))),
                             output.dim(facts().tokenAxis.value()));
    const Value features = flatten(pool(output, isReal, pooling_, facts().classAxis), 1);
    if (features.dim(1) == 1) {
      reject(
          "--loss contrastive cannot learn on one number for each example, since its cosine is constant. A model that "
          "scores a pair, as a reranker does, needs labels and --loss bce.");
    }
    // As in PyTorch, a length below 1e-12 counts as that.
    const Value length = sqrt(maximum(sum(square(features), {1}), 1e-24));
    return reshape(features / length, {pairs, 2, features.dim(1)});
  }

  Comparison compare(Value embeddings) const override {
    const auto member = [&](int64_t which) { return squeeze(sliceAxis(embeddings, 1, which, 1), 1); };
    const Value logits = matmul(member(0) / temperature_, transposeMatrix(member(1)));
    const Value own = iota(logits.graph(), {logits.dim(0)}, 0);
    const Value losses = crossEntropy(logits, own);
    const Value isCorrect = equal(squeeze(argMax(logits, 1), 1), own);
    const Value sum = total(losses);
    const Value count = full(logits.graph(), {logits.dtype(), {}}, static_cast<double>(logits.dim(0)));
    return {losses, {sum, count, total(cast(isCorrect, logits.dtype()))}};
  }

  LossTerms loss(const Values& values, const Batch& batch, const onnx::ImportSettings&) const override {
    return compare(features(values, batch)).terms;
  }

 private:
  Pooling pooling_;
  double temperature_;
};

}  // namespace

std::unique_ptr<Objective> makeContrastive(const ObjectiveContext& context) {
  return std::make_unique<Contrastive>(context);
}

}  // namespace onnxfit
