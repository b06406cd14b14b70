// The table of losses. A row is
//
//   X(the function of src/train/losses that makes it, its value of --loss, its labels, the options that only it reads)
//
// Its labels are the first of these arrays that the data has, unless --labels names another.
#pragma once

// clang-format off
#define ONNXFIT_LOSSES(X) \
  X(makeCrossEntropy, "cross-entropy", "labels", "label_smoothing class_weights") \
  X(makeNextToken, "next-token", "labels input_ids", "label_smoothing class_weights assume_causal") \
  X(makeMeanSquared, "mse", "labels", "") \
  X(makeMeanAbsolute, "l1", "labels", "") \
  X(makeHuber, "huber", "labels", "huber_delta") \
  X(makeBinaryCrossEntropy, "bce", "labels", "class_weights") \
  X(makeDice, "dice", "labels", "") \
  X(makeCtc, "ctc", "labels", "ctc_blank", /*readsEveryPosition=*/true) \
  X(makeContrastive, "contrastive", "", "pool temperature") \
  X(makeCosine, "cosine", "labels", "pool") \
  X(makeDirectPreference, "dpo", "labels", "dpo_beta assume_causal") \
  X(makeSpan, "span", "labels", "") \
  X(makeOutputLoss, "output:NAME", "", "") \
  X(makeGraphLoss, "graph:FILE", "labels", "")
// clang-format on
