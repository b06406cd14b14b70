#include "engine/evaluation.h"

#include <cmath>

#include "base/error.h"
#include "engine/gradient_cache.h"
#include "engine/prediction.h"

namespace onnxfit {
namespace {

int64_t partSizeFor(const StepPlan& plan) {
  const BatchRules& rules = plan.batching;
  return rules.capacity().value_or(ceilDiv(plan.options.batch_size, rules.isPipelined ? 1 : rules.microBatches));
}

int64_t batchSizeFor(const StepPlan& plan) {
  const bool comparesFeatures = plan.module->objective->coupling() == Objective::Coupling::Features;
  return comparesFeatures ? plan.options.batch_size : partSizeFor(plan);
}

/// A batch that is larger than a part is one whose features are compared.
NamedTensors lossOf(Rank& rank, const Selection& batch) {
  const int64_t partSize = partSizeFor(rank.plan());
  const std::string& path = batch.data->path();
  if (batch.size() <= partSize) {
    return rank.run({GraphSpec::Kind::Loss, onnx::Mode::Inference}, rank.batcher().batch(batch, {0, batch.size()}),
                    path);
  }
  GradientCache cache(rank, onnx::Mode::Inference);
  for (int64_t first = 0; first < batch.size(); first += partSize) {
    cache.add(rank.batcher().batch(batch, {first, std::min(partSize, batch.size() - first)}), path);
  }
  return cache.compare();
}

void addLoss(Engine& engine, const Selection& batch, Totals& totals) {
  if (engine.observer().batch) engine.observer().batch();
  totals.add(engine.fromFirstRank([&](Rank& rank) { return lossOf(rank, batch); }));
  if (std::isfinite(totals.lossSum)) return;
  reject("{}: the loss is {} on examples {} to {}. Check them, and the model's weights, for infinities and NaN.",
         batch.data->path(), totals.lossSum, batch.examples.front(), batch.examples.back());
}

}  // namespace

void checkAgainst(const Engine& engine, const std::shared_ptr<const Module>& module, Loader& data) {
  data.checkWith([&engine, module](const ArrayFile& file) { return module->check(file, engine.observer()); });
}

void checkForEvaluation(const Engine& engine, const std::shared_ptr<const Module>& module, Loader& data) {
  Provenance::of(module->model, engine.metadataOf(*module))
      .requireSameMeaning(Provenance::of(data.peek(), engine.options()));
  checkAgainst(engine, module, data);
}

Evaluation evaluate(Engine& engine, Loader& data) {
  Totals totals;
  int64_t examples = 0;
  data.forEachBatch(batchSizeFor(engine.plan()), [&](const Selection& batch) {
    addLoss(engine, batch, totals);
    examples += batch.size();
  });
  return totals.evaluation(data.name(), examples);
}

Evaluation evaluate(Engine& engine, const Selection& examples) {
  const int64_t size = batchSizeFor(engine.plan());
  Totals totals;
  for (int64_t first = 0; first < examples.size(); first += size)
    addLoss(engine, {examples.data, sublist(examples.examples, first, std::min(first + size, examples.size()))},
            totals);
  return totals.evaluation(examples.data->path(), examples.size());
}

NamedTensors evaluateEach(Engine& engine, Loader& data) {
  requireOneResult(engine.plan());
  std::map<std::string, std::vector<Tensor>> parts;
  data.forEachBatch(partSizeFor(engine.plan()), [&](const Selection& batch) {
    if (engine.observer().batch) engine.observer().batch();
    const NamedTensors outputs = engine.fromFirstRank([&](Rank& rank) {
      return rank.run({GraphSpec::Kind::Examples, onnx::Mode::Inference},
                      rank.batcher().batch(batch, {0, batch.size()}), batch.data->path());
    });
    // A model of a fixed batch size is given more examples than there are.
    for (const auto& [name, terms] : outputs) parts[name].push_back(chunkOf(terms, {0, batch.size()}));
  });
  NamedTensors terms;
  for (const auto& [name, own] : parts) terms[name] = joinRows(own);
  return terms;
}

}  // namespace onnxfit
