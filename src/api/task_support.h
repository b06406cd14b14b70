// What the Python package's tasks need of the library, besides its public API.
#pragma once

#include "data/loader.h"
#include "onnxfit/array.h"
#include "onnxfit/onnxfit.h"

namespace onnxfit {

/// The commands of these names, on data that need not be a file of arrays.
TrainResult trainOn(const Opener& open, const TrainOptions& options, const Observer& observer);
Evaluation evaluateOn(const Opener& open, const EvalOptions& given, const Observer& observer);
Plan planOn(const Opener& open, const TrainOptions& options, const Observer& observer);

/// As `evaluate`, but with each example's "loss_sum", "count" and, if the loss has an accuracy, "correct".
Arrays evaluateEach(const EvalOptions& options, const Observer& observer);

/// Of what a loss would read, for a few of these examples. Unlike a Model, this works under a launcher.
Shape scoresShape(const TrainOptions& options, const Arrays& examples);

/// The weights of two or more axes that would train.
Arrays readLayers(const std::string& path);

/// Writes an encoder and its decoder as the one model that trains.
void joinFiles(const std::string& encoder, const std::string& decoder, const std::string& out);

/// Writes `file` with the weights and the metadata that `tuned` has made of `original`'s. Without `out`, it only
/// rejects a file for which that cannot be done.
void transferWeights(const std::string& file, const std::string& original, const std::string& tuned,
                     const std::string& out);

/// Whether this process is one of those that mpirun or srun has started.
bool isLaunched();

}  // namespace onnxfit
