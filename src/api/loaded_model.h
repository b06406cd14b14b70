#pragma once

#include "api/data_stream.h"
#include "session/commands.h"

namespace onnxfit {

/// A model as one set of options makes it, with its weights on the device. A `Model` moves from one to the next.
class LoadedModel {
 public:
  /// One that only predicts, and needs no labels. It gets its head if there is a `sample` to show the shapes.
  LoadedModel(const onnx::Model& source, TrainOptions options, const ArrayFile* sample, const Observer& observer);
  /// One that trains.
  LoadedModel(const TrainOptions& options, const RunSources& sources, const Observer& observer);

  bool trains() const { return setup_ != nullptr; }
  bool lacksHead() const { return lacksHead_; }
  TrainingSetup& setup() { return *setup_; }
  const onnx::Model& model() const { return trains() ? setup_->model() : model_; }
  const StoredTensors& tensors() const { return trains() ? setup_->tensors() : tensors_; }
  Tuning tuning() const;
  /// Null unless a State holds this tensor, or its original.
  const StoredTensor* findWeight(const std::string& name) const;
  std::set<std::string> trainedNames() const;

  /// Puts the file's weights on the device. All that follows needs this first.
  void start(Communicator& communicator);
  Session& session() { return *session_; }

  Tensor read(const StoredTensor& tensor);
  void write(const StoredTensor& tensor, const Tensor& value);
  /// Takes over the optimizer's state if it is the same optimizer, of the same weights, and says whether it is.
  bool continueOptimizer(LoadedModel& earlier);

  /// Checks the arrays, so that a step cannot fail half-way.
  Dataset load(const ArrayFile& file) { return setup_->task().load(file, tensors(), &probes_); }
  Evaluation evaluate(DataStream& data);

 private:
  Totals addUp(const Dataset& data, const Padding& padding);

  TrainOptions options_;
  std::unique_ptr<TrainingSetup> setup_;
  onnx::Model model_;  // This and the next two, if there is no setup.
  StoredTensors tensors_;
  std::optional<Adaptation> adaptation_;
  bool lacksHead_ = false;
  std::optional<Session> session_;
  ProbeCache probes_;
};

}  // namespace onnxfit
