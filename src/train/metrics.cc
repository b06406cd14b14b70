#include "train/metrics.h"

#include <utility>

#include "base/error.h"
#include "data/batch.h"
#include "ir/builder.h"

namespace onnxfit {

LossTerms LossTerms::addUp(Value losses, Value counts, Value isCorrect, Value isReal, Value weights) {
  if (!counts) counts = full(losses.graph(), {DType::Bool, losses.shape()}, 1);
  if (isReal) {
    // The positions are on axis 1, unless channels come before them.
    Shape shape = replaced(Shape(losses.rank(), 1), 0, isReal.dim(0));
    if (isReal.rank() > 1 && isReal.dim(1) > 1)
      shape.at(losses.rank() > 1 && losses.dim(1) == isReal.dim(1) ? 1 : losses.rank() - 1) = isReal.dim(1);
    counts = counts & reshape(isReal, shape);
  }
  const auto asNumbers = [&](Value flags) { return cast(flags, losses.dtype()); };
  Values summands = {select(counts, losses, 0.0), asNumbers(counts)};
  if (isCorrect) summands.push_back(asNumbers(isCorrect & counts));
  LossTerms terms{total(summands[0]), total(summands[1]), isCorrect ? total(summands[2]) : Value(), {}, summands};
  if (weights) terms.predictions = std::exchange(terms.count, total(select(counts, weights, 0.0)));
  return terms;
}

std::vector<NamedValue> LossTerms::outputsByExample() const {
  if (summands.empty()) reject("this loss belongs to a whole batch, and not to each example");
  std::vector<NamedValue> named;
  for (const char* name : {kLossSumOutput, kCountOutput, kCorrectOutput}) {
    if (named.size() == summands.size()) break;
    const Value terms = summands[named.size()];
    named.push_back({name, flat(onnxfit::sum(terms, range(1, terms.rank())))});
  }
  return named;
}

std::vector<NamedValue> LossTerms::outputs(bool withAccuracy) const {
  std::vector<NamedValue> named = {{kLossSumOutput, sum}, {kCountOutput, count}};
  if (withAccuracy && correct) named.push_back({kCorrectOutput, correct});
  if (withAccuracy && predictions) named.push_back({kPredictionsOutput, predictions});
  return named;
}

Evaluation Totals::evaluation(const std::string& path, int64_t examples) const {
  if (count == 0)
    reject("{}: every label is {}, or of a class without weight, so there is nothing to evaluate", path, kIgnoredLabel);
  return {
      .loss = loss(), .accuracy = correct ? std::optional(*correct / predictions) : std::nullopt, .examples = examples};
}

void Totals::add(const NamedTensors& outputs) {
  if (outputs.empty()) return;
  lossSum += outputs.at(kLossSumOutput).real(0);
  count += outputs.at(kCountOutput).real(0);
  if (outputs.contains(kCorrectOutput)) correct = correct.value_or(0) + outputs.at(kCorrectOutput).real(0);
  predictions += outputs.at(outputs.contains(kPredictionsOutput) ? kPredictionsOutput : kCountOutput).real(0);
  if (outputs.contains(kGradientNormOutput)) gradientNorm = outputs.at(kGradientNormOutput).real(0);
  isSkipped = outputs.contains(kSkippedOutput) && outputs.at(kSkippedOutput).integer(0) != 0;
}

}  // namespace onnxfit
