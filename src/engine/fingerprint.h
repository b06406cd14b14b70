#pragma once

#include "comm/job.h"
#include "onnx/model.h"

namespace onnxfit {

/// Checksums of a model's files, and of arrays with their names and types.
std::string fingerprint(const onnx::Model& model);
std::string fingerprint(const NamedTensors& arrays);

/// Rejects a job whose processes differ in their command, its options, the model or the data.
void requireSameJob(const std::string& command, const Options& options, const onnx::Model& model,
                    const NamedTensors& data, const NamedTensors& heldOut = {});

}  // namespace onnxfit
