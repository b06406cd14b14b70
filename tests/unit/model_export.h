#pragma once

#include "model_grower.h"
#include "onnx/model.h"

namespace onnxfit::test {

/// The graph as an ONNX model whose floats are `floats`. Its shapes follow the batch, as an exporter's do.
onnx::Model exportModel(const GrownModel& grown, DType floats, std::optional<int64_t> fixedBatch = {});

}  // namespace onnxfit::test
