// The squared difference between the cosine of a pair's embeddings and the pair's score.
#include <cmath>

#include "base/error.h"
#include "data/streaming.h"
#include "ir/builder.h"
#include "train/losses/labelled.h"
#include "train/losses/paired.h"

namespace onnxfit {
namespace {

class Cosine : public EmbeddingObjective {
 public:
  explicit Cosine(const ObjectiveContext& context)
      : EmbeddingObjective(context, /*takesNegatives=*/false), options_(context.options) {}

  void addTargets(NamedTensors& arrays, const ArrayFile& file, const TensorType& output) const override {
    const std::string name = chooseLabels(options_, file);
    const Tensor& given = file.get(name, formatMessage("the pairs' scores (--labels names another)"));
    within(describeArray(file.path, name), [&] {
      if (given.rank() == 0 || given.size() != given.shape()[0]) reject("it needs one score for each pair");
      const Tensor& scores = arrays[kLabelsInput] = convertLosslessly(given, output.dtype);
      if (const auto at = findPosition(scores, [&](int64_t i) { return !(std::abs(scores.real(i)) <= 1); }))
        reject("example {}: a cosine cannot be {}. Scale the scores to between 0 and 1.", *at, scores.real(*at));
    });
  }

  std::string nameInFile(const std::string& array, const ArrayFile& file) const override {
    return array == kLabelsInput ? chooseLabels(options_, file) : array;
  }

  LossTerms loss(const Values& values, const Batch& batch, const onnx::ImportSettings&) const override {
    const Value embeddings = embed(values[0], batch);
    Graph& graph = embeddings.graph();
    const Value cosines = flat(sum(sliceAxis(embeddings, 1, 0, 1) * sliceAxis(embeddings, 1, 1, 1), {2}));
    return LossTerms::addUp(square(cosines - flat(batch.inputOf(graph, kLabelsInput))), {}, {},
                            batch.inputOf(graph, kIsRealInput));
  }

 private:
  EvalOptions options_;
};

}  // namespace

std::unique_ptr<Objective> makeCosine(const ObjectiveContext& context) { return std::make_unique<Cosine>(context); }

}  // namespace onnxfit
