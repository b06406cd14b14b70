// Models that come as several files, as Optimum writes an encoder, a decoder and a decoder for generating with a cache.
// One graph trains, and each file then takes its weights from that.
#pragma once

#include "onnx/model.h"

namespace onnxfit {

/// The decoder with the encoder in front, and with one copy of each weight that both have. It takes the encoder's
/// inputs and the decoder's own, whose names get "decoder_" in front where they would clash.
onnx::Model joinEncoderAndDecoder(onnx::Model encoder, onnx::Model decoder);

/// Gives each weight of `file` the value that its equal in `original` has in `tuned`. Exporters number and transpose
/// weights anew for each file, so they are known by their values. Rejects a weight that has no one equal.
void takeTunedWeights(onnx::Model& file, onnx::Model original, const onnx::Model& tuned);

}  // namespace onnxfit
