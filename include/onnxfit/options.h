// The options of the commands. Each field is a row of option_table.h, and the flag of the same name in docs/flags.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "onnxfit/option_table.h"

namespace onnxfit {

#define ONNXFIT_FIELD(type, name, initial, ...) type name = initial;

/// What every command that runs a model needs.
struct CommonOptions {
  std::string model;
  ONNXFIT_FILE_OPTIONS(ONNXFIT_FIELD)
  ONNXFIT_PLUGIN_OPTIONS(ONNXFIT_FIELD)
  ONNXFIT_MACHINE_OPTIONS(ONNXFIT_FIELD)
};

struct RunOptions : CommonOptions {
  ONNXFIT_RUN_OPTIONS(ONNXFIT_FIELD)
};

struct MergeOptions {
  std::string model;
  ONNXFIT_MERGE_OPTIONS(ONNXFIT_FIELD)
  ONNXFIT_PLUGIN_OPTIONS(ONNXFIT_FIELD)
};

struct EvalOptions : CommonOptions {
  ONNXFIT_LOSS_OPTIONS(ONNXFIT_FIELD)
  ONNXFIT_BATCH_OPTIONS(ONNXFIT_FIELD)
};

struct WeightOptions {
  ONNXFIT_WEIGHT_OPTIONS(ONNXFIT_FIELD)
};

struct InspectOptions : WeightOptions {
  std::string model;
  ONNXFIT_PLUGIN_OPTIONS(ONNXFIT_FIELD)
};

struct OptimizerOptions {
  ONNXFIT_OPTIMIZER_OPTIONS(ONNXFIT_FIELD)
};

struct ShardOptions {
  ONNXFIT_SHARD_OPTIONS(ONNXFIT_FIELD)
};

struct TrainOptions : EvalOptions, WeightOptions, OptimizerOptions, ShardOptions {
  ONNXFIT_OUTPUT_OPTIONS(ONNXFIT_FIELD)
  ONNXFIT_LAYER_OPTIONS(ONNXFIT_FIELD)
  ONNXFIT_LORA_OPTIONS(ONNXFIT_FIELD)
  ONNXFIT_EPOCH_OPTIONS(ONNXFIT_FIELD)
  ONNXFIT_MEMORY_OPTIONS(ONNXFIT_FIELD)
  ONNXFIT_CHECKPOINT_OPTIONS(ONNXFIT_FIELD)
  ONNXFIT_REPORT_OPTIONS(ONNXFIT_FIELD)
};

#undef ONNXFIT_FIELD

}  // namespace onnxfit
