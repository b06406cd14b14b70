// The options of the commands. Each field is the flag of the same name, and docs/commands.md describes them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace onnxfit {

/// What every command that runs a model needs.
struct CommonOptions {
  std::string model;
  std::string data;
  std::string adapter;
  int threads = 0;  ///< 0: all usable cores.
  std::string device = "cpu";
  std::string precision = "fp32";
  std::optional<int64_t> replicas;  ///< Absent: one, or as many as the ranks of mpirun or srun make up.
  double bucket_mb = 25;
  double timeout = 600;  ///< In seconds. 0: none.
};

struct RunOptions : CommonOptions {
  std::string out;
  std::optional<int64_t> batch_size;  ///< Absent: the arrays are fed whole.
  bool per_replica = false;
};

struct MergeOptions {
  std::string model;
  std::string adapter;
  std::string out;
};

struct EvalOptions : CommonOptions {
  std::string loss;
  std::string labels;        ///< Empty: "labels", or "input_ids" for next-token if there is no such array.
  std::string model_output;  ///< Empty: the first output.
  std::optional<int64_t> class_axis;
  double label_smoothing = 0;
  std::vector<double> class_weights;  ///< Empty: all are 1.
  std::string pool = "mean";
  double temperature = 0.05;
  int64_t batch_size = 32;
  bool keep_padding = false;
};

/// Globs that choose among a model's tensors.
struct WeightOptions {
  std::vector<std::string> train;
  std::vector<std::string> freeze;
};

struct InspectOptions : WeightOptions {
  std::string model;
};

struct OptimizerOptions {
  std::string optimizer = "adamw";
  double lr = 1e-4;
  std::vector<std::string> lr_for;  ///< Each is GLOB:RATE.
  double momentum = 0;
  bool nesterov = false;
  double beta1 = 0.9;
  double beta2 = 0.999;
  std::optional<double> rho;  ///< Absent: 0.99 for RMSprop, 0.9 for Adadelta.
  std::optional<double> eps;  ///< Absent: 1e-8, but 1e-6 for LAMB and Adadelta, and 1e-10 for Adagrad.
  double weight_decay = 0;
  std::vector<std::string> no_decay;
  bool no_bias_correction = false;
  std::optional<double> max_weight_norm;
  std::optional<double> clip_norm;
  bool skip_nonfinite = false;
  bool sparse_updates = false;
  std::string schedule = "constant";
  int64_t warmup = 0;
};

struct ShardOptions {
  std::string shard = "none";
  int64_t shard_min_elements = 8192;
  std::optional<int64_t> shard_group;  ///< Absent: all replicas.
  int64_t tensor_parallel = 1;
  int64_t pipeline = 1;
};

struct TrainOptions : EvalOptions, WeightOptions, OptimizerOptions, ShardOptions {
  std::string out;
  std::string head;
  std::optional<int64_t> lora;           ///< The rank.
  std::optional<double> lora_alpha;      ///< Absent: the rank.
  std::vector<std::string> lora_target;  ///< Empty: every linear layer but the last.
  std::string adapter_out;
  std::string batch_norm = "exported";
  double dropout = 0;
  std::vector<std::string> padding_row;  ///< Each is GLOB:INDEX.
  int64_t accumulate = 1;
  std::string recompute = "cheap";
  std::string memory_limit;       ///< Such as "4GB". Empty: none.
  std::optional<int64_t> epochs;  ///< With neither, one epoch.
  std::optional<int64_t> steps;
  uint64_t seed = 0;
  bool no_shuffle = false;
  std::string eval_data;
  std::optional<int64_t> eval_every;      ///< Absent: after each epoch.
  std::optional<int64_t> early_stopping;  ///< The evaluations in a row that may fail to improve.
  bool keep_best = false;
  std::string monitor = "loss";
  std::string log;
  std::string tensorboard;
  std::string report;
  bool profile = false;
  std::string trace;
  std::string layouts = "all";
  std::string checkpoint;
  std::optional<int64_t> checkpoint_every;  ///< Absent: only at the end.
  int64_t keep = 3;                         ///< 0: all checkpoints.
  bool resume = false;
};

}  // namespace onnxfit
