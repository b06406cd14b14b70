// The table of options. The fields of options.h, the flags, their help, Python's keywords and docs/flags.md all come
// from these rows, and so do the checks between ranks and on resuming. A row is
//
//   X(type, name, default, placeholder, on resume, ranks, scope, help, further rules...)
//
// src/options/table.h explains the columns. After a change, `./dev generate` rewrites the stubs and the reference.
#pragma once

// clang-format off
#define ONNXFIT_FILE_OPTIONS(X) \
  X(std::string, data, "", "FILE", DataChecked, Own, Run, "An .npz or .safetensors file with an array for each input", \
    .isRequired = true) \
  X(std::string, adapter, "", "FILE", ModelChecked, Own, Module, "Apply this LoRA adapter: our file, or PEFT's folder")

#define ONNXFIT_PLUGIN_OPTIONS(X) \
  X(std::vector<std::string>, plugin, {}, "FILE", Free, Own, Module, "A shared library with operators of your own")

#define ONNXFIT_MACHINE_OPTIONS(X) \
  X(int, threads, 0, "N", Rounding, Own, Step, "For this process, shared by its ranks; 0 is all usable cores", \
    .range = between(0, 4096)) \
  X(std::string, device, "cpu", "NAME", Rounding, Same, Module, \
    "Of these, cuda has not yet run on a GPU, and reference is the slow scalar oracle", \
    .choices = "cpu cuda reference") \
  X(std::string, precision, "fp32", "NAME", Rounding, Same, Step, "Of large products; auto is the fastest here", \
    .choices = "fp32 bf16 int16 auto") \
  X(std::optional<int64_t>, replicas, {}, "N", Rounding, Own, Module, \
    "Data-parallel copies (1, or as many as mpirun or srun started)", .range = between(1, kMostRanks)) \
  X(double, bucket_mb, 25, "X", Rounding, Same, Step, "The size of a merged collective in MiB; 0 merges none", \
    .range = between(0, 1e9)) \
  X(std::string, collectives, "auto", "KIND", Rounding, Same, Step, \
    "Under a launcher: MPI's or NCCL's own, or the direct exchange", .choices = "auto library direct") \
  X(double, timeout, 600, "SECONDS", Free, Same, Step, "End the job once a rank has stalled this long; 0 never does")

#define ONNXFIT_RUN_OPTIONS(X) \
  X(std::string, out, "", "FILE", Free, Own, Run, "Where to write the outputs, as .npz", .isRequired = true) \
  X(std::string, model_output, "", "NAME", Free, Same, Run, "Compute this tensor instead of the outputs") \
  X(std::optional<int64_t>, batch_size, {}, "N", Free, Same, Run, \
    "Examples computed at once (32 if they are independent, and otherwise all)", .range = atLeast(1)) \
  X(bool, per_replica, false, "", Free, Same, Run, \
    "Every input and output has an entry for each replica on its first axis")

#define ONNXFIT_MERGE_OPTIONS(X) \
  X(std::string, adapter, "", "FILE", Free, Own, Module, "What `train --adapter-out` wrote", .isRequired = true) \
  X(std::string, out, "", "FILE", Free, Own, Run, "Where to write the merged .onnx", .isRequired = true)

#define ONNXFIT_LOSS_OPTIONS(X) \
  X(std::string, loss, "", "NAME", NewMetric, Same, Module, lossNames()) \
  X(std::string, labels, "", "KEY", NewMetric, Same, Module, "The array of targets (labels)") \
  X(std::string, model_output, "", "NAME", NewMetric, Same, Module, \
    "The tensor that the head or loss reads (the first output)") \
  X(std::optional<int64_t>, class_axis, {}, "N", NewMetric, Same, Module, \
    "The axis of the classes (the last, or 1 if only that fits)") \
  X(double, label_smoothing, 0, "X", NewMetric, Same, Module, "The share of each label that goes to all classes", \
    .range = between(0, 1)) \
  X(std::vector<double>, class_weights, {}, "X,X,...", NewMetric, Same, Module, \
    "A weight for each class, or with bce for each output's 1s (1)", \
    .range = atLeast(0)) \
  X(std::string, pool, "mean", "NAME", OtherModel, Same, Module, "How a head or a loss makes one vector of tokens", \
    .choices = "mean first last") \
  X(bool, assume_causal, false, "", Free, Same, Module, "Take it that no position sees a later one, whatever the graph shows") \
  X(bool, carry_state, false, "", NewMetric, Same, Module, \
    "The examples are consecutive chunks of one sequence: pass recurrent states from each to the next") \
  X(std::string, teacher, "", "FILE", NewMetric, Own, Module, "A frozen model whose outputs are targets too") \
  X(double, teacher_weight, 0.5, "X", NewMetric, Same, Module, "The teacher's share of the loss, where there are labels", \
    .range = between(0, 1), .needs = "teacher") \
  X(std::optional<double>, temperature, {}, "X", NewMetric, Same, Module, \
    "Divides the similarities of pairs (0.05), or the logits that are compared with a teacher's (2)", \
    .range = above(0)) \
  X(double, dpo_beta, 0.1, "X", NewMetric, Same, Module, "How closely dpo holds the model to its reference", \
    .range = above(0)) \
  X(double, huber_delta, 1, "X", NewMetric, Same, Module, "The error at which huber turns from squared to linear", \
    .range = above(0)) \
  X(int64_t, ctc_blank, 0, "N", NewMetric, Same, Module, "The class that ctc takes for no symbol; -1 is the last")

#define ONNXFIT_BATCH_OPTIONS(X) \
  X(int64_t, batch_size, 32, "N", NewHolds, Same, Run, "Examples in a batch, and so in an optimizer step", \
    .range = atLeast(1)) \
  X(bool, keep_padding, false, "", NewHolds, Same, Run, "Compute every row in every step, even those that cannot count")

#define ONNXFIT_WEIGHT_OPTIONS(X) \
  X(std::vector<std::string>, train, {}, "GLOB", ModelChecked, Same, Module, "Train only these tensors") \
  X(std::vector<std::string>, freeze, {}, "GLOB", ModelChecked, Same, Module, "Never train these tensors") \
  X(std::vector<std::string>, train_zeros, {}, "GLOB", NewHolds, Same, Module, \
    "Let the zeros of these pruned matrices or padded biases train too")

#define ONNXFIT_OPTIMIZER_OPTIONS(X) \
  X(std::string, optimizer, "adamw", "NAME", OtherOptimizer, Same, Step, "The update rule", \
    .choices = "sgd adam adamw lamb adamax adagrad rmsprop adadelta") \
  X(std::string, optimizer_state, "fp32", "NAME", OtherOptimizer, Same, Step, \
    "How the moments are held; bf16 rounds them stochastically", .choices = "fp32 bf16") \
  X(double, lr, 1e-4, "X", NewHolds, Same, Run, "Learning rate", .range = atLeast(0)) \
  X(std::vector<std::string>, lr_for, {}, "GLOB:X", NewHolds, Same, Step, "Another learning rate for these tensors") \
  X(double, momentum, 0, "X", OtherOptimizer, Same, Step, "For sgd and rmsprop", .range = atLeast(0)) \
  X(bool, nesterov, false, "", OtherOptimizer, Same, Step, "For sgd: Nesterov's form of momentum") \
  X(double, beta1, 0.9, "X", OtherOptimizer, Same, Step, "How slowly the Adam family's first moment fades", \
    .range = belowOne()) \
  X(double, beta2, 0.999, "X", OtherOptimizer, Same, Step, "How slowly the Adam family's second moment fades", \
    .range = belowOne()) \
  X(std::optional<double>, rho, {}, "X", OtherOptimizer, Same, Step, \
    "How slowly the squares fade, for rmsprop (0.99) and adadelta (0.9)", .range = belowOne()) \
  X(std::optional<double>, eps, {}, "X", OtherOptimizer, Same, Step, \
    "Added to the update's divisor (1e-8; 1e-6 for lamb and adadelta; 1e-10 for adagrad)", .range = atLeast(0)) \
  X(double, weight_decay, 0, "X", NewHolds, Same, Step, "Decoupled for adamw and lamb, and otherwise an L2 penalty", \
    .range = atLeast(0)) \
  X(std::vector<std::string>, no_decay, {}, "GLOB", NewHolds, Same, Step, "Except these tensors from weight decay") \
  X(bool, no_bias_correction, false, "", OtherOptimizer, Same, Step, \
    "For the Adam family: use the moments as they are") \
  X(std::optional<double>, max_weight_norm, {}, "X", OtherOptimizer, Same, Step, \
    "For lamb: cap the weight's norm in the trust ratio (off)", .range = above(0, INFINITY)) \
  X(std::optional<double>, clip_norm, {}, "X", NewHolds, Same, Step, "Limit the norm of all gradients together (off)", \
    .range = above(0, INFINITY)) \
  X(bool, skip_nonfinite, false, "", NewHolds, Same, Step, \
    "Skip a step that meets an infinity or NaN, instead of stopping") \
  X(bool, sparse_updates, false, "", NewHolds, Same, Step, "Update only the rows of a table that the batch looks up") \
  X(std::string, schedule, "constant", "NAME", NewHolds, Same, Run, "How the rate falls after the warm-up", \
    .choices = "constant linear cosine") \
  X(int64_t, warmup, 0, "STEPS", NewHolds, Same, Run, "Steps over which the rate rises", .range = atLeast(0))

#define ONNXFIT_SHARD_OPTIONS(X) \
  X(std::string, shard, "none", "LEVEL", Rounding, Same, Step, "What replicas divide, as ZeRO's stages do", \
    .choices = "none optimizer gradients weights") \
  X(int64_t, shard_min_elements, 8192, "N", Rounding, Same, Step, "Smaller tensors stay whole", .range = atLeast(0)) \
  X(std::optional<int64_t>, shard_group, {}, "N", Rounding, Same, Step, "Replicas that share one copy (all)") \
  X(int64_t, tensor_parallel, 1, "N", Rounding, Same, Module, "Devices that split each layer", \
    .range = between(1, kMostRanks)) \
  X(int64_t, pipeline, 1, "N", Rounding, Same, Module, "Stages that the layers are divided into", \
    .range = between(1, kMostRanks))

#define ONNXFIT_OUTPUT_OPTIONS(X) \
  X(std::string, out, "", "FILE", Free, Own, Run, "Where to write the tuned .onnx")

#define ONNXFIT_LAYER_OPTIONS(X) \
  X(std::string, head, "", "KIND:N", OtherModel, Same, Module, \
    "classifier:N or regressor:N: a new last layer, output as \"logits\"; or span, for answers in a text") \
  X(std::string, batch_norm, "exported", "MODE", NewHolds, Same, Module, "What happens to batch norm's statistics", \
    .choices = "exported frozen update") \
  X(double, dropout, 0, "P", NewHolds, Same, Module, "Add dropout on attention, on residual branches and before the head", \
    .range = belowOne()) \
  X(std::vector<std::string>, padding_row, {}, "GLOB:INDEX", NewHolds, Same, Module, \
    "Keep this row of these tables fixed")

#define ONNXFIT_LORA_OPTIONS(X) \
  X(std::optional<int64_t>, lora, {}, "N", OtherModel, Same, Module, \
    "Freeze the model, and train changes of this rank to its linear layers", .range = between(1, 1 << 14, "a rank ")) \
  X(std::optional<double>, lora_alpha, {}, "X", OtherModel, Same, Module, \
    "The changes are scaled by this over the rank (the rank)", .range = above(0), .needs = "lora") \
  X(std::vector<std::string>, lora_target, {}, "GLOB", ModelChecked, Same, Module, \
    "Change only these layers (all but the last)", .needs = "lora") \
  X(std::string, adapter_out, "", "FILE", Free, Own, Module, \
    "Write what was trained as an adapter, or as PEFT's if it ends in /; --out is then optional", .needs = "lora adapter")

#define ONNXFIT_EPOCH_OPTIONS(X) \
  X(int64_t, accumulate, 1, "N", Rounding, Same, Step, "Split each batch into N micro-batches, to save memory", \
    .range = atLeast(1)) \
  X(std::optional<int64_t>, epochs, {}, "N", Free, Same, Run, "Passes over the data (1)", \
    .range = between(0, 1 << 30)) \
  X(std::optional<int64_t>, steps, {}, "N", Free, Same, Run, "Overrides --epochs: the data repeats as needed", \
    .range = atLeast(0)) \
  X(uint64_t, seed, 0, "N", SavedHolds, Same, Module, "For shuffling, dropout and new weights") \
  X(bool, no_shuffle, false, "", SavedHolds, Same, Run, "Take the examples in the file's order")

#define ONNXFIT_MEMORY_OPTIONS(X) \
  X(std::string, recompute, "cheap", "WHAT", Rounding, Same, Step, \
    "What the backward pass computes again (gradient checkpointing)", .choices = "none cheap all") \
  X(std::string, memory_limit, "", "SIZE", Rounding, Same, Run, \
    "Such as 4GB, or auto for what is available: picks the options that fit and keep the result (none)") \
  X(bool, page_weights, false, "", Rounding, Same, Step, "Keep frozen weights in memory only while their layer runs") \
  X(std::string, offload, "", "DIR", Rounding, Own, Step, "Keep the moments and the saved activations in files here") \
  X(std::string, layouts, "all", "WHICH", Rounding, Same, Module, "What gets the layout that its readers want", \
    .choices = "all activations none")

#define ONNXFIT_CHECKPOINT_OPTIONS(X) \
  X(std::string, checkpoint, "", "DIR", Free, Same, Run, \
    "Save the run in this folder, and keep it (beside --out, until the run succeeds)") \
  X(std::optional<double>, checkpoint_minutes, {}, "X", Free, Same, Run, \
    "Save after this many minutes; 0 never does (10, or 0 with --checkpoint-every)", .range = atLeast(0)) \
  X(std::optional<int64_t>, checkpoint_every, {}, "STEPS", Free, Same, Run, "Save after this many steps", \
    .range = atLeast(1), .needs = "checkpoint") \
  X(int64_t, keep, 3, "N", Free, Same, Run, "Remove all but the newest N checkpoints; 0 keeps all", \
    .range = atLeast(0)) \
  X(bool, resume, false, "", Free, Same, Run, "Continue from the newest checkpoint, on any number of replicas")

#define ONNXFIT_REPORT_OPTIONS(X) \
  X(std::string, eval_data, "", "FILE", DataChecked, Own, Run, \
    "Held-out data, evaluated after each epoch and at the end") \
  X(std::optional<int64_t>, eval_every, {}, "STEPS", NewHolds, Same, Run, \
    "Evaluate this often, instead of after each epoch", .range = atLeast(1), .needs = "eval_data") \
  X(std::optional<int64_t>, early_stopping, {}, "N", NewHolds, Same, Run, \
    "Stop once N evaluations in a row fail to improve", .range = atLeast(1), .needs = "eval_data") \
  X(bool, keep_best, false, "", OtherRun, Same, Run, "Write the weights of the best evaluation, instead of the last", \
    .needs = "eval_data") \
  X(std::string, monitor, "loss", "WHAT", NewMetric, Same, Run, "What --early-stopping and --keep-best go by", \
    .choices = "loss accuracy") \
  X(std::string, log, "", "FILE", Free, Own, Run, "Write a line of JSON for each step") \
  X(std::string, tensorboard, "", "DIR", Free, Own, Run, "Write the run's curves to this folder, for TensorBoard") \
  X(std::string, report, "", "FILE", Free, Own, Run, "Write a page of HTML with the run's curves and options") \
  X(bool, profile, false, "", Free, Own, Run, "Print the time spent in each kind of kernel and each ONNX node") \
  X(std::string, trace, "", "FILE", Free, Own, Run, "Write a timeline of the first steps, as JSON that Perfetto opens")
// clang-format on
