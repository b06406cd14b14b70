#include "train/losses/paired.h"

#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"
#include "model/head_site.h"
#include "onnx/collectives.h"
#include "options/table.h"

namespace onnxfit {
namespace {

Value interleave(Values members) {
  const Shape shape = members[0].shape();
  for (Value& member : members) member = unsqueeze(member, 1);
  return reshape(concat(members, 1), replaced(shape, 0, std::ssize(members) * shape[0]));
}

Value poolTokens(Value tokens, Value isReal, Pooling pooling) {
  if (pooling == Pooling::First) return sliceAxis(tokens, 1, 0, 1);
  if (!isReal) return pooling == Pooling::Last ? sliceAxis(tokens, 1, tokens.dim(1) - 1, 1) : mean(tokens, {1});
  if (pooling == Pooling::Last) {
    const Value ones = cast(isReal, DType::I64);
    isReal = isReal & equal(cumSum(ones, 1), sum(ones, {1}));
  }
  const Value counts = unsqueeze(cast(isReal, tokens.dtype()), 2);
  return sum(tokens * (counts / maximum(sum(counts, {1}), 1.0)), {1});
}

Value pool(Value output, Value isReal, Pooling pooling, std::optional<int64_t> channelAxis) {
  if (output.rank() < 3) return output;
  const int64_t channels = channelAxis.value_or(output.rank() == 3 ? 2 : 1);
  if (output.rank() == 3) return poolTokens(moveAxis(output, channels, 2), isReal, pooling);
  requireMeanOfPixels(pooling);
  return mean(moveAxis(output, channels, 1), range(2, output.rank()));
}

}  // namespace

PairedObjective::PairedObjective(const ObjectiveContext& context, bool takesNegatives)
    : Objective(context, {chooseOutput(context.model, context.options.model_output)}),
      loss_(context.options.loss),
      takesNegatives_(takesNegatives) {
  const std::string& path = context.model.path;
  if (facts().exampleAxis > 0)
    reject("{}: --loss {} needs a model that has its examples on the first axis", path, loss_);
  if (inputs().fixedBatch) {
    reject("{}: --loss {} needs a dynamic batch size, but the model's is {}. Export it with a dynamic one.", path,
           loss_, *inputs().fixedBatch);
  }
  if (!inputs().ragged.empty() || onnx::usesCollectives(context.model)) {
    reject("{}: --loss {} does not support a model with {}", path, loss_,
           inputs().ragged.empty() ? "collectives" : "embedding bags that take offsets");
  }
}

std::string PairedObjective::nameOfMember(const std::string& array, int64_t member) {
  if (member < 2) return member == 0 ? array : array + "_pair";
  return array + "_negative" + (member == 2 ? "" : std::to_string(member - 1));
}

onnx::Names PairedObjective::inputsOfMembers(const NamedTensors& arrays) const {
  onnx::Names names;
  for (const onnx::ValueRecord& record : inputs().records) {
    if (inputs().roles.at(record.name).exampleAxis) names.push_back(record.name);
  }
  if (std::ranges::count(names, mask()) == 0) names.push_back(mask());
  std::erase_if(names, [&](const std::string& name) { return !arrays.contains(name) || arrays.at(name).rank() == 0; });
  return names;
}

void PairedObjective::addMember(NamedTensors& arrays, const std::string& name, const ArrayFile& file,
                                const std::string& nameInFile) const {
  const Tensor& given = file.get(nameInFile, formatMessage("another member of each pair, with --loss {}", loss_));
  within(describeArray(file.path, nameInFile), [&] {
    const TensorType first = arrays.at(name).type();
    if (given.shape() != first.shape) {
      reject("its shape is {}, but the first member's is {}. Pad both to the same length.", toString(given.shape()),
             toString(first.shape));
    }
    int64_t member = 1;
    while (arrays.contains(nameOfMember(name, member))) ++member;
    arrays[nameOfMember(name, member)] = convertLosslessly(given, first.dtype);
  });
}

void PairedObjective::addInputs(NamedTensors& arrays, const ArrayFile& file) const {
  Objective::addInputs(arrays, file);
  const onnx::Names names = inputsOfMembers(arrays);
  const auto isGiven = [&](int64_t member) {
    return std::ranges::any_of(names,
                               [&](const std::string& name) { return file.contains(nameOfMember(name, member)); });
  };
  if (isGiven(2) && !takesNegatives_)
    reject("{}: it has negatives, which --loss {} would not read. Use --loss contrastive.", file.path, loss_);
  for (int64_t member = 1; member == 1 || isGiven(member); ++member) {
    for (const std::string& name : names) addMember(arrays, name, file, nameOfMember(name, member));
  }
}

void PairedObjective::editInputs(InputValues& values) const {
  for (auto& [name, value] : values) {
    Values members;
    while (values.contains(nameOfMember(name, std::ssize(members))))
      members.push_back(values.at(nameOfMember(name, std::ssize(members))));
    if (members.size() > 1) value = interleave(members);
  }
}

Value PairedObjective::inputOfAll(Graph& graph, const Batch& batch, const std::string& array) {
  Values members;
  while (const Value next = batch.inputOf(graph, nameOfMember(array, std::ssize(members)))) members.push_back(next);
  return members.empty() ? Value() : interleave(members);
}

Value PairedObjective::realPositionsOf(Value output, const Batch& batch) const {
  const Value given = inputOfAll(output.graph(), batch, mask());
  return given ? realPositions(given, output.dim(facts().tokenAxis.value())) : Value();
}

EmbeddingObjective::EmbeddingObjective(const ObjectiveContext& context, bool takesNegatives)
    : PairedObjective(context, takesNegatives), pooling_(Pooling(choiceIndex("pool", context.options.pool))) {
  if (facts().tokenAxis) checkPooling(pooling_, tensors()[0], facts());
}

Value EmbeddingObjective::embed(Value output, const Batch& batch) const {
  const int64_t rows = inputOfAll(output.graph(), batch, inputsOfMembers(batch.arrays).at(0)).dim(0);
  if (!isFloat(output.dtype()) || output.rank() < 2 || output.dim(0) != rows) {
    reject(
        "a loss on embeddings needs float features for each example, but for {} examples the model's output is {}. "
        "Choose another with --model-output.",
        rows, toString(output.type()));
  }
  beginLoss(output);
  const Value features = flatten(pool(output, realPositionsOf(output, batch), pooling_, facts().classAxis), 1);
  if (features.dim(1) == 1) {
    reject(
        "a loss on embeddings cannot learn on one number for each example, since its cosine is constant. A model that "
        "scores a pair, as a reranker does, needs labels and --loss bce.");
  }
  // As in PyTorch, a length below 1e-12 counts as that.
  const Value length = sqrt(maximum(sum(square(features), {1}), 1e-24));
  return reshape(features / length, {batch.examples, rows / batch.examples, features.dim(1)});
}

}  // namespace onnxfit
