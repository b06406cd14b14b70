#include "engine/tuned_model.h"

#include "base/error.h"
#include "base/notice.h"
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
  int64_t levelBytes = 0;
  int64_t movedBytes = 0;
  for (const StoredTensor& tensor : module_->tensors) {
    if (tensor.role == Constant || (tensor.role == Frozen && !engine.hasChanged(tensor))) continue;
    const Tensor value = engine.read(tensor);
    if (rank() != 0) continue;
    onnx::TensorRecord& record = *model_.graph.storedTensor(tensor.name);
    record.value = tensor.asInFile(value);
    for (size_t i = 0; tensor.hasShadow() && i < record.value.bytes().size(); ++i) {
      ++levelBytes;
      movedBytes += record.value.data()[i] != tensor.value.data()[i] ? 1 : 0;
    }
    record.edited = true;
    if (!record.value.allFinite()) {
      reject("training made \"{}\" infinite or NaN as {}, so nothing was written. Try a lower --lr, or --clip-norm.",
             tensor.name, nameOf(tensor.value.dtype()));
    }
    if (!spillBeside.empty()) tryToSpill(model_, record, spillBeside);
  }
  if (levelBytes == 0 || engine.position().step == 0) return;
  notify(
      observer_, "{:.3g}% of the quantised weights' bytes have changed.{}", 100.0 * movedBytes / levelBytes,
      movedBytes > 0 ? "" : formatMessage(" No weight has moved half a level: raise --lr or --epochs, or use --lora."));
}

void TunedModel::write(const TrainOptions& paths) const {
  const std::optional<Adaptation>& adaptation = module_->adaptation;
  // The adapter goes first, so that a failure to merge does not lose the run.
  if (adaptation && !paths.adapter_out.empty())
    adaptation->writeAdapter(model_, module_->tensors, metadata_, paths.adapter_out);
  if (!paths.out.empty()) onnx::writeModel(merged(), paths.out, metadata_);
}

std::vector<std::byte> TunedModel::serialise() const { return onnx::serialiseModel(merged(), metadata_); }

onnx::Model TunedModel::merged() const {
  onnx::Model tuned = model_;
  if (const std::optional<Adaptation>& adaptation = module_->adaptation) adaptation->mergeInto(tuned, observer_);
  onnx::switchToInference(tuned);
  return tuned;
}

}  // namespace onnxfit
