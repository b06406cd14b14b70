// The table of losses. A row is
//
//   X(the function of src/train/losses that makes it, its value of --loss, its labels, the options that only it reads)
//
// Its labels are the first of these arrays that the data has, unless --labels names another.
#pragma once

// clang-format off
#define ONNXFIT_LOSSES(X) \
  X(makeCrossEntropy, "cross-entropy", "labels", "label_smoothing class_weights teacher temperature") \
  X(makeNextToken, "next-token", "labels input_ids", "label_smoothing class_weights assume_causal teacher temperature") \
  X(makeMeanSquared, "mse", "labels", "teacher") \
  X(makeMeanAbsolute, "l1", "labels", "teacher") \
  X(makeHuber, "huber", "labels", "huber_delta teacher") \
  X(makeBinaryCrossEntropy, "bce", "labels", "class_weights teacher temperature") \
  X(makeDice, "dice", "labels", "") \
  X(makeCtc, "ctc", "labels", "ctc_blank", /*readsEveryPosition=*/true) \
  X(makeContrastive, "contrastive", "", "pool temperature") \
  X(makeCosine, "cosine", "labels", "pool") \
  X(makeDirectPreference, "dpo", "labels", "dpo_beta assume_causal") \
  X(makeDistillation, "distill", "labels", "teacher temperature") \
  X(makeSpan, "span", "labels", "") \
  X(makeOutputLoss, "output:NAME", "", "") \
  X(makeGraphLoss, "graph:FILE", "labels", "")
// clang-format on
