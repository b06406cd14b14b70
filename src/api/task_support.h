// What the Python package's tasks need of the library, besides its public API.
#pragma once

#include "onnxfit/array.h"
#include "onnxfit/onnxfit.h"

namespace onnxfit {

/// As `evaluate`, but with each example's "loss_sum", "count" and, if the loss has an accuracy, "correct".
Arrays evaluateEach(const EvalOptions& options, const Observer& observer);

/// Writes an encoder and its decoder as the one model that trains.
void joinFiles(const std::string& encoder, const std::string& decoder, const std::string& out);

/// Writes `file` with the weights and the metadata that `tuned` has made of `original`'s. Without `out`, it only
/// rejects a file for which that cannot be done.
void transferWeights(const std::string& file, const std::string& original, const std::string& tuned,
                     const std::string& out);

/// Whether this process is one of those that mpirun or srun has started.
bool isLaunched();

}  // namespace onnxfit
