#pragma once

#include "checkpoint/adapter.h"
#include "model/lora.h"
#include "model/weights.h"
#include "onnx/metadata.h"
#include "onnxfit/onnxfit.h"

namespace onnxfit {

/// The LoRA of a run: a new one for `--lora`, or that of an `--adapter`.
class Adaptation {
 public:
  /// For a model that has been given its `head` already, if any, whose tensors have these names.
  Adaptation(const onnx::Model& model, const onnx::Names& outputs, const TrainOptions& options,
             std::optional<SavedHead> head, const onnx::Names& headTensors);
  /// For a model that has been given the adapter's head, if it has one. Rejects an adapter of another model.
  Adaptation(const onnx::Model& model, Adapter adapter, const std::string& path);

  /// Adds the branches, and gives the adapter's other tensors their values.
  void applyTo(onnx::Model& model) const;
  onnx::Names tensorNames() const { return keysOf(adapter_.tensors); }
  const LoraTargets& targets() const { return lora_.targets(); }
  std::string describe() const;

  /// Rejects a path whose format could not hold all of these that train.
  void checkFormat(const StoredTensors& tensors, const std::string& path) const;
  /// Both take the model that this was applied to, with the trained values in it.
  void writeAdapter(const onnx::Model& tuned, const StoredTensors& tensors, const onnx::Metadata& metadata,
                    const std::string& path) const;
  void mergeInto(onnx::Model& tuned, const Observer& observer) const;

 private:
  Adapter adapter_;
  Lora lora_;
};

/// Reads an adapter for a model. Its file then counts among the model's, for checksums and against overwriting.
Adapter readAdapterFor(onnx::Model& model, const std::string& path);

}  // namespace onnxfit
