#include "engine/tuned_model.h"

#include "base/error.h"
#include "onnx/editor.h"
#include "onnx/writer.h"

namespace onnxfit {
namespace {

void tryToSpill(onnx::Model& model, onnx::TensorRecord& record, const std::string& beside) {
  try {
    onnx::moveToDisk(model, record, beside);
  } catch (const Error&) {
    // It stays in memory, from where it can still be written to another disk.
  }
}

}  // namespace

TunedModel::TunedModel(Engine& engine, const std::string& spillBeside)
    : module_(engine.plan().module),
      model_(module_->model),
      metadata_(engine.metadataOf(*module_)),
      observer_(engine.observer()) {
  using enum StoredTensor::Role;
  for (const StoredTensor& tensor : module_->tensors) {
    if (tensor.role == Constant || (tensor.role == Frozen && !engine.hasChanged(tensor))) continue;
    const Tensor value = engine.read(tensor);
    if (rank() != 0) continue;
    onnx::TensorRecord& record = *model_.graph.storedTensor(tensor.name);
    record.value = value.converted(tensor.value.dtype());
    record.edited = true;
    if (!record.value.allFinite()) {
      reject("training made \"{}\" infinite or NaN as {}, so nothing was written. Try a lower --lr, or --clip-norm.",
             tensor.name, nameOf(tensor.value.dtype()));
    }
    if (!spillBeside.empty()) tryToSpill(model_, record, spillBeside);
  }
}

void TunedModel::write(const TrainOptions& paths) const {
  const std::optional<Adaptation>& adaptation = module_->adaptation;
  // The adapter goes first, so that a failure to merge does not lose the run.
  if (adaptation && !paths.adapter_out.empty())
    adaptation->writeAdapter(model_, module_->tensors, metadata_, paths.adapter_out);
  if (paths.out.empty()) return;
  onnx::Model tuned = model_;
  if (adaptation) adaptation->mergeInto(tuned, observer_);
  onnx::switchToInference(tuned);
  onnx::writeModel(tuned, paths.out, metadata_);
}

}  // namespace onnxfit
