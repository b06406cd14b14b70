#pragma once

#include <filesystem>

#include "api/loaded_model.h"

namespace onnxfit {

/// What a `Model` has learned, and the way in which that passes from one `LoadedModel` to the next. Each load makes
/// the model anew from the file, as a command would, and keeps the current one if it fails.
class ModelState {
 public:
  ModelState(const std::string& path, const Observer& observer);

  const onnx::Model& source() const { return source_; }
  /// Rejects a file that was overwritten in place, since the model lies in its mapping.
  void requireSameFile() const;

  /// Null before the first load.
  LoadedModel* loaded() const { return loaded_.get(); }
  Communicator& communicator() { return communicator_; }
  void loadForPredicting(const TrainOptions& options, const ArrayFile* sample);
  /// `prepare` runs before the weights take up memory.
  void loadForTraining(const TrainOptions& options, RunSources sources,
                       const std::function<void(TrainingSetup&)>& prepare = {});

  /// Of the optimizer, counted over all calls.
  const RunPosition& position() const { return position_; }
  void advanceTo(const RunPosition& position);

  NamedTensors weights(const onnx::Names& names);
  void setWeights(const ArrayFile& weights);
  /// The model as it is to be written.
  onnx::Model tuned();

 private:
  using Loader = std::function<std::unique_ptr<LoadedModel>()>;

  std::unique_ptr<LoadedModel> loadKeepingChanges(const Loader& load);
  void moveTo(std::unique_ptr<LoadedModel> next);
  std::vector<const StoredTensor*> changedTensors() const;
  const StoredTensor& weightNamed(const std::string& name) const;

  onnx::Model source_;
  std::map<std::filesystem::path, Ints> stamps_;  // Of the source's files.
  Observer observer_;
  Communicator communicator_;
  std::unique_ptr<LoadedModel> loaded_;
  std::set<std::string> changed_;  // The weights that may differ from the file's.
  RunPosition position_;
  bool hasNotedTraining_ = false;  // All that `loaded_` trains is among those.
};

}  // namespace onnxfit
