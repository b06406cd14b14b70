// Deciding what a head reads.
#pragma once

#include "model/head.h"
#include "model/signature.h"
#include "onnxfit/onnxfit.h"

namespace onnxfit {

/// Fits a new head, whose `head`, `pool`, `source` and `labelShape` are set, to a model: onto features, and never onto
/// old logits. Returns the Signature that the model will have with it.
Signature placeHead(const onnx::Model& model, SavedHead& head, bool mayReplaceLayer, const ArrayFile& sample,
                    int64_t replicas, const Observer& observer);

/// The site of a head that release 0.1.0 saved. Its weights only fit the one that that release chose.
HeadSite recoverSite(const onnx::Model& model, const SavedHead& head);

/// Rejects `--pool first` where the first position cannot speak for the others.
void checkPooling(Pooling pooling, const std::string& tensor, const TensorFacts& facts);

}  // namespace onnxfit
