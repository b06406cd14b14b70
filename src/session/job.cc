#include "session/job.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "comm/launch.h"
#include "data/streaming.h"

namespace onnxfit {
namespace {

template <class T>
std::string textOf(const T& value) {
  return fmt::format("{}", value);
}
template <class T>
std::string textOf(const std::optional<T>& value) {
  return value ? textOf(*value) : "";
}
template <class T>
std::string textOf(const std::vector<T>& values) {
  return fmt::format("{}", fmt::join(values, " "));
}

Settings describeCommon(const CommonOptions& options, const std::string& command) {
  return {{"the command", command},
          {"onnxfit's version", version()},
          {"--device", options.device},
          {"--precision", options.precision},
          {"--timeout", textOf(options.timeout)},
          {"--bucket-mb", textOf(options.bucket_mb)}};
}

/// Each name and each value ends in a zero byte.
std::string serialise(const Settings& settings) {
  std::string text;
  for (const auto& [name, value] : settings) text.append(name).append(1, '\0').append(value).append(1, '\0');
  return text;
}

std::string valueIn(const std::string& serialised, const std::string& name) {
  const size_t found = ('\0' + serialised).find('\0' + name + '\0');
  return found == std::string::npos ? "" : serialised.c_str() + found + name.size() + 1;
}

}  // namespace

int64_t rank() { return findLaunch().value_or(Launch{0, 1}).rank; }

void together(const std::function<void()>& work) { findLaunch() ? jobCommunicator().together(work) : work(); }

Timeout timeoutOf(const CommonOptions& options, const Observer& observer) {
  if (options.timeout != 0 && !(options.timeout >= 1)) reject("--timeout must be at least 1 second, or 0 for none");
  return {options.timeout, observer.stall};
}

void runJob(const CommonOptions& options, const Observer& observer, const std::function<void()>& work) {
  together([&] {
    const Timeout timeout = timeoutOf(options, observer);
    findLaunch() ? jobCommunicator().watched(timeout, work) : work();
  });
}

std::vector<std::string> fromAllRanks(const std::string& own) {
  return findLaunch() ? jobCommunicator().gatherText(own) : std::vector{own};
}

Observer onRankZero(const Observer& observer, int64_t replica) { return replica == 0 ? observer : Observer(); }

void requireAgreement(const std::function<Settings()>& describe) {
  if (!findLaunch()) return;
  const Settings own = describe();
  const std::vector<std::string> all = jobCommunicator().gatherText(serialise(own));
  for (size_t other = 1; other < all.size(); ++other) {
    if (all[other] == all[0]) continue;
    for (const auto& [name, ignored] : own) {
      const std::string first = valueIn(all[0], name);
      const std::string theirs = valueIn(all[other], name);
      if (first == theirs) continue;
      reject(
          "the ranks disagree on {}: rank 0 has \"{}\" and rank {} has \"{}\". Give every rank the same command and "
          "the same files.",
          name, first, other, theirs);
    }
    reject("rank {} runs another command than rank 0. Give every rank the same one.", other);
  }
}

bool isSameOnAllRanks(const std::string& text) {
  if (!findLaunch()) return true;
  const std::vector<std::string> all = jobCommunicator().gatherText(std::to_string(checksum(asBytes(text))));
  return std::ranges::count(all, all[0]) == std::ssize(all);
}

int64_t largestOnAnyRank(int64_t own) {
  if (!findLaunch()) return own;
  for (const std::string& text : jobCommunicator().gatherText(std::to_string(own)))
    own = std::max<int64_t>(own, std::stoll(text));
  return own;
}

std::string fingerprint(const onnx::Model& model) {
  uint64_t sum = 0;
  for (const std::string& path : model.paths()) {
    // The model may be larger than this rank's memory.
    const std::shared_ptr<const MappedFile> file = openForStreaming(path);
    sum = sweptChecksum({{DType::U8, {std::ssize(file->bytes())}}, file->bytes().data(), file}, sum);
  }
  return fmt::format("{:016x}", sum);
}

std::string fingerprint(const NamedTensors& arrays) {
  uint64_t sum = 0;
  for (const auto& [name, array] : arrays) {
    sum = sweptChecksum(array, checksum(asBytes(name + toString(array.type())), sum));
  }
  return fmt::format("{:016x}", sum);
}

Settings withFiles(Settings settings, const onnx::Model& model, const NamedTensors& data) {
  settings.insert({{"the model's checksum", fingerprint(model)}, {"the data's checksum", fingerprint(data)}});
  return settings;
}

Settings describe(const RunOptions& options) {
  Settings settings = describeCommon(options, "run");
  settings.insert({{"--batch-size", textOf(options.batch_size)}, {"--per-replica", textOf(options.per_replica)}});
  return settings;
}

Settings describe(const EvalOptions& options) {
  Settings settings = describeCommon(options, "eval");
  settings.insert({{"--loss", options.loss},
                   {"--label-smoothing", textOf(options.label_smoothing)},
                   {"--class-weights", textOf(options.class_weights)},
                   {"--pool", options.pool},
                   {"--temperature", textOf(options.temperature)},
                   {"--labels", options.labels},
                   {"--model-output", options.model_output},
                   {"--class-axis", textOf(options.class_axis)},
                   {"--keep-padding", textOf(options.keep_padding)},
                   {"--batch-size", textOf(options.batch_size)}});
  return settings;
}

Settings describe(const TrainOptions& options) {
  Settings settings = {{"the command", "train"},
                       {"--train", textOf(options.train)},
                       {"--freeze", textOf(options.freeze)},
                       {"--head", options.head},
                       {"--lora", textOf(options.lora)},
                       {"--lora-alpha", textOf(options.lora_alpha)},
                       {"--lora-target", textOf(options.lora_target)},
                       {"--batch-norm", options.batch_norm},
                       {"--dropout", textOf(options.dropout)},
                       {"--padding-row", textOf(options.padding_row)},
                       {"--optimizer", options.optimizer},
                       {"--lr", textOf(options.lr)},
                       {"--lr-for", textOf(options.lr_for)},
                       {"--rho", textOf(options.rho)},
                       {"--momentum", textOf(options.momentum)},
                       {"--nesterov", textOf(options.nesterov)},
                       {"--beta1", textOf(options.beta1)},
                       {"--beta2", textOf(options.beta2)},
                       {"--eps", textOf(options.eps)},
                       {"--weight-decay", textOf(options.weight_decay)},
                       {"--no-decay", textOf(options.no_decay)},
                       {"--no-bias-correction", textOf(options.no_bias_correction)},
                       {"--max-weight-norm", textOf(options.max_weight_norm)},
                       {"--clip-norm", textOf(options.clip_norm)},
                       {"--skip-nonfinite", textOf(options.skip_nonfinite)},
                       {"--sparse-updates", textOf(options.sparse_updates)},
                       {"--layouts", options.layouts},
                       {"--schedule", options.schedule},
                       {"--warmup", textOf(options.warmup)},
                       {"--shard", options.shard},
                       {"--shard-min-elements", textOf(options.shard_min_elements)},
                       {"--shard-group", textOf(options.shard_group)},
                       {"--tensor-parallel", textOf(options.tensor_parallel)},
                       {"--pipeline", textOf(options.pipeline)},
                       {"--recompute", options.recompute},
                       {"--memory-limit", options.memory_limit},
                       {"--accumulate", textOf(options.accumulate)},
                       {"--epochs", textOf(options.epochs)},
                       {"--steps", textOf(options.steps)},
                       {"--seed", textOf(options.seed)},
                       {"--no-shuffle", textOf(options.no_shuffle)},
                       {"--eval-every", textOf(options.eval_every)},
                       {"--early-stopping", textOf(options.early_stopping)},
                       {"--keep-best", textOf(options.keep_best)},
                       {"--monitor", options.monitor},
                       {"--checkpoint", options.checkpoint.empty() ? "none" : "a folder"},
                       {"--checkpoint-every", textOf(options.checkpoint_every)},
                       {"--keep", textOf(options.keep)},
                       {"--resume", textOf(options.resume)}};
  settings.merge(describe(static_cast<const EvalOptions&>(options)));
  return settings;
}

}  // namespace onnxfit
