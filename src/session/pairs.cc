#include "session/pairs.h"

#include <algorithm>

#include "autodiff/gradients.h"
#include "base/error.h"
#include "ir/builder.h"
#include "session/feeds.h"
#include "train/contrastive.h"
#include "train/step.h"

namespace onnxfit {
namespace {

// Each has a row for each pair.
constexpr const char* kEmbeddings = "onnxfit::embeddings";
constexpr const char* kSlopes = "onnxfit::embedding_slopes";
constexpr const char* kLosses = "onnxfit::pair_losses";

Value fed(Graph& graph, const Batch& batch, const std::string& name) { return input(graph, name, batch.typeOf(name)); }

void interleaveInputs(std::map<std::string, Value>& values) {
  for (auto& [name, value] : values) {
    if (values.contains(pairedName(name))) value = interleave(value, values.at(pairedName(name)));
  }
}

Tensor joinRows(const std::vector<Tensor>& parts) {
  int64_t rows = 0;
  for (const Tensor& part : parts) rows += part.shape()[0];
  Tensor whole({parts.at(0).dtype(), replaced(parts[0].shape(), 0, rows)});
  std::byte* next = whole.data();
  for (const Tensor& part : parts) next = std::ranges::copy(part.bytes(), next).out;
  return whole;
}

}  // namespace

NamedTensors secondMembers(const NamedTensors& firsts, const std::vector<onnx::ValueRecord>& inputs,
                           const ArrayFile& file) {
  NamedTensors seconds = firsts;
  for (const onnx::ValueRecord& record : inputs) {
    if (!firsts.contains(record.name) || firsts.at(record.name).rank() == 0) continue;
    const Tensor& first = firsts.at(record.name);
    const Tensor& second = file.get(pairedName(record.name), "the second member of each pair, with --loss contrastive");
    within(describeArray(file.path, pairedName(record.name)), [&] {
      if (second.shape() != first.shape()) {
        reject("its shape is {}, but that of \"{}\" is {}. Pad both to the same length.", toString(second.shape()),
               record.name, toString(first.shape()));
      }
      seconds[record.name] = convertLosslessly(second, first.dtype());
    });
  }
  return seconds;
}

Padding findPaddingOfPairs(const Dataset& data, const std::vector<onnx::ValueRecord>& inputs) {
  Padding padding = Padding::find(data, inputs, "");
  if (padding.isEmpty()) return {};
  NamedTensors seconds;
  for (const std::string& name : padding.arrays) seconds[name] = data.arrays().at(pairedName(name));
  const Padding ofSeconds = Padding::find({data.path(), seconds}, inputs, "");
  if (ofSeconds.isEmpty()) return {};
  for (const std::string& name : ofSeconds.arrays) padding.arrays.insert(pairedName(name));
  std::ranges::transform(padding.lengths, ofSeconds.lengths, padding.lengths.begin(), std::ranges::max);
  return padding;
}

Recipe embeddingRecipe(const LossSpec& loss, const std::string& tensor, const onnx::ImportSettings& settings) {
  const auto addEmbeddings = [pooling = loss.pooling](Graph& graph, const Values& values, const Batch& batch) {
    const Value mask = batch.arrays.contains(kMaskInput)
                           ? interleave(fed(graph, batch, kMaskInput), fed(graph, batch, pairedName(kMaskInput)))
                           : Value();
    graph.outputs = {{kEmbeddings, embedPairs(values[0], mask, batch.examples, pooling)}};
  };
  return {.name = fmt::format("embed {}", static_cast<int>(settings.mode)),
          .settings = settings,
          .tensors = {tensor},
          .addOutputs = addEmbeddings,
          .editInputs = interleaveInputs};
}

Objective lossOfPairs(const LossSpec& loss, Value embeddings, const Batch& batch) {
  if (!batch.arrays.contains(kSlopes)) return contrastiveLoss(embeddings, loss.temperature);
  const auto annotation = [&](const char* name) { return fed(embeddings.graph(), batch, name); };
  return shareOfContrastiveLoss(embeddings, annotation(kEmbeddings), annotation(kSlopes), annotation(kLosses));
}

PairComparison::PairComparison(Session& session, Recipe embedding, double temperature)
    : session_(session), embedding_(std::move(embedding)), temperature_(temperature) {
  // Batch norm's statistics move when the part is trained on.
  embedding_.complete = [](Graph& graph) { graph.updates.clear(); };
}

void PairComparison::embed(const Batch& part, const NamedTensors& inputs) {
  parts_.push_back(session_.executable(embedding_, part)(inputs).at(kEmbeddings));
}

// This is small beside the model, so each replica does all of it.
NamedTensors PairComparison::compare() {
  const auto addOutputs = [&](Graph& graph, const Values& /*values*/, const Batch& batch) {
    const Value embeddings = fed(graph, batch, kEmbeddings);
    const Objective objective = contrastiveLoss(embeddings, temperature_);
    graph.outputs = {{kLossSumOutput, objective.sum},
                     {kCountOutput, objective.count},
                     {kCorrectOutput, objective.correct},
                     {kLosses, comparePairs(embeddings, temperature_).losses},
                     {kSlopes, gradients(objective.sum, {embeddings})[0]}};
  };
  const Tensor embeddings = joinRows(parts_);
  const Batch whole{.arrays = {{kEmbeddings, embeddings}}, .examples = embeddings.shape()[0]};
  NamedTensors outputs = session_.executable({.name = "compare pairs", .addOutputs = addOutputs}, whole)(whole.arrays);
  annotations_ = {{kEmbeddings, embeddings}, {kSlopes, outputs.at(kSlopes)}, {kLosses, outputs.at(kLosses)}};
  return outputs;
}

void PairComparison::annotate(Batch& part, int64_t first) const {
  for (const auto& [name, rows] : annotations_) {
    const int64_t width = elementCount(rows.shape(), 1, rows.rank());
    part.arrays[name] =
        chunkOf(rows, {first * width, part.examples * width}).reshaped(replaced(rows.shape(), 0, part.examples));
  }
}

}  // namespace onnxfit
