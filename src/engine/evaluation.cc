#include "engine/evaluation.h"

#include <cmath>

#include "base/error.h"
#include "engine/gradient_cache.h"

namespace onnxfit {
namespace {

/// A batch that is larger than `partSize` is one whose features are compared.
NamedTensors lossOf(Rank& rank, const Selection& batch, int64_t partSize) {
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
  const BatchRules& rules = engine.plan().batching;
  const int64_t batchSize = engine.plan().options.batch_size;
  const int64_t partSize = rules.capacity().value_or(ceilDiv(batchSize, rules.isPipelined ? 1 : rules.microBatches));
  const bool comparesFeatures = engine.module().objective->coupling() == Objective::Coupling::Features;
  Totals totals;
  int64_t examples = 0;
  data.forEachBatch(comparesFeatures ? batchSize : partSize, [&](const Selection& batch) {
    if (engine.observer().batch) engine.observer().batch();
    totals.add(engine.fromFirstRank([&](Rank& rank) { return lossOf(rank, batch, partSize); }));
    examples += batch.size();
    if (std::isfinite(totals.lossSum)) return;
    reject("{}: the loss is {} on examples {} to {}. Check them, and the model's weights, for infinities and NaN.",
           batch.data->path(), totals.lossSum, batch.examples.front(), batch.examples.back());
  });
  return totals.evaluation(data.name(), examples);
}

}  // namespace onnxfit
