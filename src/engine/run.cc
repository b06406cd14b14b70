#include "engine/run.h"

#include "base/notice.h"
#include "compile/memory_search.h"
#include "engine/evaluation.h"
#include "engine/fingerprint.h"
#include "engine/finite_data.h"

namespace onnxfit {
namespace {

/// Steps can be skipped, but the batches of an evaluation cannot.
void checkFinite(const Run& run, Loader& data, bool canSkip) {
  const std::string flaw = findNonFinite(*run.module, *data.data(), data.peek());
  if (flaw.empty()) return;
  if (!canSkip) reject("{}. Correct or remove it.", flaw);
  if (!run.options.skip_nonfinite)
    reject("{}. Correct or remove it, or add --skip-nonfinite to skip every batch that has one.", flaw);
  warn(run.engine.observer(), "{}. Every batch that has one will be skipped.", flaw);
}

}  // namespace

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

  if (data.isCatalog() && module->carry != Carry::None)
    reject("a state cannot be carried from one file of {} to the next. Give the chunks as arrays.", data.name());

  provenance = Provenance::of(data.peek(), options);
  if (heldOut) heldOutProvenance = Provenance::of(heldOut->peek(), options);
  inheritMetadata(engine.metadataOf(*module));
  // A new head may be for another task, so its data is not held to the model's.
  if (!options.head.empty() && !Provenance::of(engine.source(), {}).hasSameInputs(provenance)) {
    warn(engine.observer(),
         "The inputs in {} are not chosen and scaled like those that {} was trained on. If they mean the same, make it "
         "with `onnxfit prepare --like` that training data.",
         data.name(), module->model.path);
  }
  checkAgainst(engine, module, data);
  checkFinite(*this, data, /*canSkip=*/true);
  if (heldOut) {
    checkAgainst(engine, module, *heldOut);
    checkFinite(*this, *heldOut, /*canSkip=*/false);
  }
  requireSameJob("train", optionsOf(options), module->model, data.contents(),
                 heldOut ? heldOut->contents() : NamedTensors());
}

void Run::inheritMetadata(onnx::Metadata earlier) {
  metadata = tunedMetadata(module->model, std::move(earlier), provenance);
  provenance.requireSameMeaning(heldOutProvenance);
  Provenance::of(module->model, metadata).requireSameMeaning(heldOutProvenance);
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
