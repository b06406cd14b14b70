#pragma once

#include "engine/engine.h"

namespace onnxfit {

/// A module with the values that an engine has learned. It can outlive the engine.
class TunedModel {
 public:
  /// Only rank 0 gets the values, in the file's own dtypes. With `spillBeside`, they wait on the disk beside that path.
  explicit TunedModel(Engine& engine, const std::string& spillBeside = "");

  /// Writes `--out` and `--adapter-out`.
  void write(const TrainOptions& paths) const;
  /// What `--out` would hold.
  std::vector<std::byte> serialise() const;

 private:
  onnx::Model merged() const;

  std::shared_ptr<const Module> module_;
  onnx::Model model_;
  onnx::Metadata metadata_;
  Observer observer_;
};

}  // namespace onnxfit
