// Direct preference optimisation (Rafailov et al., 2023). A pair is a chosen and a rejected answer, and the first
// should gain more in log-probability than the second, against a reference that the data holds.
#include "base/error.h"
#include "ir/builder.h"
#include "ir/composites.h"
#include "train/losses/cross_entropy.h"
#include "train/losses/next_token.h"
#include "train/losses/paired.h"

namespace onnxfit {
namespace {

constexpr const char* kReference = "reference";
constexpr const char* kReferenceInput = "onnxfit::reference";

class DirectPreference : public PairedObjective {
 public:
  explicit DirectPreference(const ObjectiveContext& context)
      : PairedObjective(context, /*takesNegatives=*/false), options_(context.options) {
    requireCausal(context, *this);
  }

  bool hasAccuracy() const override { return true; }

  void addTargets(NamedTensors& arrays, const ArrayFile& file, const TensorType& output) const override {
    const std::string name = chooseLabels(options_, file);
    const Tensor& labels = file.get(name, "the tokens of the chosen answers");
    within(describeArray(file.path, name), [&] {
      if (output.rank() != 3 || labels.rank() != 2 || labels.shape()[1] != output.shape[1])
        reject("its shape is {}, which does not fit the model's output {}", toString(labels.shape()), toString(output));
      arrays[kLabelsInput] = convertLosslessly(labels, DType::I64);
    });
    addMember(arrays, kLabelsInput, file, nameOfMember(name, 1));
    const Tensor& reference =
        file.get(kReference, "both answers' log-probabilities before tuning, which `onnxfit prepare` adds");
    within(describeArray(file.path, kReference), [&] {
      if (reference.shape() != Shape{labels.shape()[0], 2}) reject("it needs two numbers for each example");
      arrays[kReferenceInput] = convertLosslessly(reference, output.dtype);
    });
  }

  std::string nameInFile(const std::string& array, const ArrayFile& file) const override {
    if (array == kReferenceInput) return kReference;
    if (!array.starts_with(kLabelsInput)) return array;
    return nameOfMember(chooseLabels(options_, file), array == kLabelsInput ? 0 : 1);
  }

  LossTerms loss(const Values& values, const Batch& batch, const onnx::ImportSettings&) const override {
    Graph& graph = values[0].graph();
    beginLoss(values[0]);
    const Value logits = logitsOf(values[0], facts().meaning);
    const Value isReal = realPositionsOf(logits, batch);
    const Value labels = nextLabels(checkedLabels(inputOfAll(graph, batch, kLabelsInput), logits.dim(2)), isReal);
    const Value counts = isReal ? isReal & lessEqual(0.0, labels) : lessEqual(0.0, labels);
    const Value surprises = reshape(sum(select(counts, crossEntropy(logits, labels), 0.0), {1}), {batch.examples, 2});
    const Value rewards = -options_.dpo_beta * (surprises + batch.inputOf(graph, kReferenceInput));
    const Value margins = flat(sliceAxis(rewards, 1, 0, 1) - sliceAxis(rewards, 1, 1, 1));
    return LossTerms::addUp(softplus(-margins), {}, less(0.0, margins), batch.inputOf(graph, kIsRealInput));
  }

 private:
  EvalOptions options_;
};

}  // namespace

std::unique_ptr<Objective> makeDirectPreference(const ObjectiveContext& context) {
  return std::make_unique<DirectPreference>(context);
}

}  // namespace onnxfit
