#include "engine/run.h"

#include "base/error.h"
#include "compile/memory_search.h"
#include "engine/evaluation.h"
#include "engine/fingerprint.h"

namespace onnxfit {

Run::Run(Engine& trained, Source examples, std::optional<Source> heldOutExamples)
    : engine(trained), data(std::move(examples)), options(engine.options()) {
  if (heldOutExamples) heldOut.emplace(*std::move(heldOutExamples));
  options.data = data.name();
  options.eval_data = heldOut ? heldOut->name() : "";
  checkNeeds(optionsOf(options), Scope::Run);
  module = engine.moduleFor(Use::Train, &data.peek());
  options = module->withImplied(options);
  if (options.monitor == "accuracy" && !module->objective->hasAccuracy()) {
    reject("--loss {} has no accuracy to monitor. Use --monitor loss.", options.loss);
  }

  const Provenance provenance = Provenance::of(data.peek(), options);
  metadata = tunedMetadata(module->model, engine.metadataOf(*module), provenance);
  checkAgainst(engine, module, data);
  if (heldOut) {
    provenance.requireSameMeaning(Provenance::of(heldOut->peek(), options));
    checkAgainst(engine, module, *heldOut);
  }
  requireSameJob("train", optionsOf(options), module->model, data.data()->arrays(),
                 heldOut ? heldOut->data()->arrays() : NamedTensors());
}

StepPlan Run::plan() const {
  const Dataset& examples = *data.data();
  return fitInMemory(
      planTraining(module, options, examples, data.isStream(), engine.planToInherit(), engine.observer()), examples,
      engine.observer());
}

int64_t Run::findLastStep() const {
  if (options.steps) return origin.step + std::min(*options.steps, kUnknownSteps - origin.step);
  const int64_t epochs = options.epochs.value_or(1) - (position.epoch - origin.epoch);
  if (epochs <= 0) return position.step;
  if (const auto rest = data.stepsAfter(position.example))
    return position.step + *rest + (epochs - 1) * data.stepsAfter(0).value();
  if (options.schedule == "constant") return kUnknownSteps;
  reject("--schedule {} needs the number of steps, but the batches have no length. Give --steps.", options.schedule);
}

void Run::tryToWrite(const std::function<void()>& write) {
  try {
    write();
  } catch (const Error& error) {
    if (end.failure.empty()) end.failure = error.what();
  }
}

}  // namespace onnxfit
