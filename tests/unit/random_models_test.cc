// Random models, each trained by a random plan. ONNXFIT_SEEDS=FIRST:COUNT runs others than the usual few hundred.
#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "base/error.h"
#include "model_trial.h"
#include "options/table.h"

namespace onnxfit::test {
namespace {

/// Says what was running if the process crashes, or if ranks wait for each other for ever.
class LastWords {
 public:
  explicit LastWords(std::string words) {
    constexpr unsigned kTimeoutSeconds = 300;
    words_ = std::move(words);
    for (const int signal : {SIGSEGV, SIGFPE, SIGABRT, SIGALRM}) previous_[signal] = std::signal(signal, speak);
    alarm(kTimeoutSeconds);
  }
  ~LastWords() {
    alarm(0);
    for (const auto& [signal, handler] : previous_) std::signal(signal, handler);
  }

 private:
  static void speak(int signal) {
    std::ignore = write(STDERR_FILENO, words_.data(), words_.size());
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }

  static inline std::string words_;
  std::map<int, void (*)(int)> previous_;
};

void chooseOptimizer(Random& random, const GrownModel& model, TrainOptions& options) {
  // The velocity and the first moment show the gradients themselves.
  options.optimizer = oneOf(random, {"sgd", "sgd", "adamw", "lamb"});
  options.lr = 0.03;
  options.momentum = options.optimizer == "sgd" ? 0.5 : 0;
  // With these, neither Adam nor LAMB turns a gradient that is only rounding into a full step.
  options.eps = 0.1;
  options.weight_decay = options.optimizer == "lamb" || oneIn(random, 4) ? 0.1 : 0;
  if (oneIn(random, 4)) options.clip_norm = 0.5;
  options.sparse_updates = oneIn(random, 4);
  options.loss = model.loss;
  options.assume_causal = model.loss == "next-token";
  if (model.data.at("labels").dtype() == DType::I64 && oneIn(random, 5)) options.label_smoothing = 0.1;
}

void choosePlan(Random& random, TrainOptions& options) {
  // Each rank compiles for itself, and that is most of this test's time.
  const int64_t mostRanks = oneOf(random, {2, 2, 2, 3, 4, 4, 8});
  do {
    options.replicas = oneOf(random, {1, 1, 1, 2, 2, 3, 4});
    options.tensor_parallel = oneOf(random, {1, 1, 2, 2, 3});
    options.pipeline = oneOf(random, {1, 1, 1, 2, 2, 3});
  } while (*options.replicas * options.tensor_parallel * options.pipeline > mostRanks);
  options.shard = oneOf(random, {"none", "optimizer", "gradients", "weights"});
  options.shard_min_elements = oneOf(random, {0, 0, 30});
  if (options.replicas == 4 && oneIn(random, 2)) options.shard_group = 2;
  options.bucket_mb = oneOf(random, {0.0, 0.001, 25.0});
  options.accumulate =
      std::min<int64_t>(oneIn(random, options.pipeline > 1 ? 1 : 3) ? between(random, 2, 3) : 1, options.batch_size);
  options.recompute = oneOf(random, {"none", "cheap", "all"});
  options.layouts = oneOf(random, {"all", "all", "all", "activations", "none"});
  options.threads = oneOf(random, {1, 1, 3});
#ifdef __SANITIZE_THREAD__
  options.threads = 1;  // It cannot see how OpenMP's threads wait for each other.
#endif
}

Trial drawTrial(uint64_t seed, bool isText) {
  Random random(seed);
  Trial trial;
  TrainOptions& options = trial.options;
  options.steps = 2;
  options.batch_size = between(random, 1, 7);
  // The second batch may be smaller, so that its executable differs.
  trial.model = (isText ? growTextModel : growModel)(
      random, options.batch_size + (oneIn(random, 4) ? between(random, 1, options.batch_size) : 0));
  chooseOptimizer(random, trial.model, options);
  choosePlan(random, options);
  options.sparse_updates &= !isText;
  if (oneIn(random, isText ? 3 : 8)) trial.floats = DType::F64;
  if (!trial.model.mixesExamples && oneIn(random, 12)) trial.fixedBatch = between(random, 1, 3);
  return trial;
}

std::string describe(uint64_t seed, const Trial& trial) {
  std::string flags;
  TrainOptions options = trial.options;
  for (const Option& option : optionsOf(options)) {
    if (!option.isDefault()) flags += fmt::format(" {} {}", option.flag(), option.text());
  }
  return fmt::format("seed {}: {} examples in {}{}, with{}\n{} stands for the batch in:\n{}", seed,
                     trial.model.data.at("labels").shape()[0], nameOf(trial.floats),
                     trial.fixedBatch ? fmt::format(", {} at a time", *trial.fixedBatch) : "", flags, kBatch,
                     toText(*trial.model.graph));
}

constexpr int kUsualCount = 200;

/// `rareParts` need ten times the usual number of models.
void trainAll(bool areText, const std::vector<std::string>& parts, const std::vector<std::string>& rareParts) {
  int first = 0;
  int count = kUsualCount;
  if (const char* seeds = std::getenv("ONNXFIT_SEEDS")) {
    ASSERT_EQ(std::sscanf(seeds, "%d:%d", &first, &count), 2) << "ONNXFIT_SEEDS must be FIRST:COUNT";
  }
  int instructionSets = 0;
  forEachInstructionSet([&] { ++instructionSets; });

  std::map<std::string, int> reached;
  int illConditioned = 0;
  int turn = 0;
  forEachInstructionSet([&] {
    for (int seed = first; seed < first + count; ++seed) {
      if (seed % instructionSets != turn) continue;
      const Trial trial = drawTrial(seed, areText);
      const std::string description = describe(seed, trial);
      const LastWords lastWords(description);
      const TrialResult result = runTrial(trial);
      EXPECT_TRUE(result.fault.empty()) << result.fault << "\n" << description;
      illConditioned += result.isIllConditioned ? 1 : 0;
      for (const std::string& part : result.reached) ++reached[part];
    }
    ++turn;
  });
  testing::Test::RecordProperty("ill-conditioned", illConditioned);
  for (const auto& [part, models] : reached) testing::Test::RecordProperty("reached " + part, models);

  if (count < kUsualCount) return;
  EXPECT_LE(illConditioned, count / 50) << "the wider limits must stay an exception";
  for (const std::string& part : parts) EXPECT_GT(reached[part], 0) << "no model has reached " << part;
  if (count < 10 * kUsualCount) return;
  for (const std::string& part : rareParts) EXPECT_GT(reached[part], 0) << "no model has reached " << part;
}

TEST(RandomModels, TrainAsOnTheOracleByAnyPlan) {
  trainAll(/*areText=*/false,
           {"fused matmul", "fused conv", "attention_grad", "layer_norm_grad", "cross_entropy_grad", "bag_sum",
            "gather_concat", "weight layout", "shard optimizer", "shard gradients", "shard weights", "even split",
            "uneven split", "send"},
           {"scatter_fused", "accumulated rows"});
}

// The oracle computes every row.
TEST(RandomModels, SkipOnlyTheRowsThatDoNotCount) {
  trainAll(/*areText=*/true,
           {"packed_attention_grad", "shared packed_attention_grad", "local packed_attention_grad", "local gather",
            "attention_grad", "softmax_grad", "random rows", "even split", "send"},
           {"balanced replicas"});
}

}  // namespace
}  // namespace onnxfit::test
