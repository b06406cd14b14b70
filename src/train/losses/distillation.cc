#include "train/losses/distillation.h"

#include "base/notice.h"
#include "ir/builder.h"
#include "ir/composites.h"
#include "onnx/lowering.h"
#include "train/losses/cross_entropy.h"

namespace onnxfit {
namespace {

Divergence::Of kindFor(const TensorFacts& facts) {
  if (facts.meaning == Meaning::Probabilities) return Divergence::Of::Flags;
  const bool hasClasses = facts.meaning != Meaning::Features && facts.type.rank() > 1 &&
                          facts.type.shape[facts.classAxis.value_or(facts.type.rank() - 1)] > 1;
  return hasClasses ? Divergence::Of::Classes : Divergence::Of::Numbers;
}

/// The teacher alone says what is right. Accuracy is then how often the two choose the same class.
class Distillation : public Objective {
 public:
  explicit Distillation(const ObjectiveContext& context)
      : Objective(context, {chooseOutput(context.model, context.options.model_output)}),
        kind_(kindFor(facts())),
        divergence_(context, kind_),
        classAxis_(context.options.class_axis ? context.options.class_axis : facts().classAxis) {}

  bool hasAccuracy() const override { return kind_ == Divergence::Of::Classes; }

  LossTerms loss(const Values& values, const Batch& batch, const onnx::ImportSettings&) const override {
    beginLoss(values[0]);
    Value student = examplesFirst(hasAccuracy()                    ? logitsOf(values[0], facts().meaning)
                                  : kind_ == Divergence::Of::Flags ? logOddsOf(values[0], facts().meaning)
                                                                   : values[0]);
    Value target = divergence_.targetFor(student, values.back());
    const Value isReal = realElements(student, batch);
    if (!hasAccuracy()) return LossTerms::addUp(divergence_.between(student, target), {}, {}, isReal);
    const int64_t last = student.rank() - 1;
    const int64_t axis = onnx::wrapAxis(classAxis_.value_or(last), student.rank());
    for (Value* x : {&student, &target}) *x = moveAxis(*x, axis < facts().exampleAxis ? axis + 1 : axis, last);
    const Value agrees = squeeze(equal(argMax(student, last), argMax(target, last)), last);
    return LossTerms::addUp(divergence_.between(student, target), {}, agrees, isReal);
  }

 private:
  Divergence::Of kind_;
  Divergence divergence_;
  std::optional<int64_t> classAxis_;
};

}  // namespace

Divergence::Divergence(const ObjectiveContext& context, Of kind)
    : kind_(kind), temperature_(temperatureOf(context.options)), path_(context.options.teacher) {
  if (context.teacher == nullptr) reject("--loss distill needs a --teacher");
  teacher_ = context.teacher->facts();
}

Value Divergence::targetFor(Value student, Value teacher) const {
  if (isFloat(teacher.dtype()) && kind_ != Of::Numbers)
    teacher = kind_ == Of::Classes ? logitsOf(teacher, teacher_.meaning) : logOddsOf(teacher, teacher_.meaning);
  if (teacher.rank() > 0) teacher = moveAxis(teacher, teacher_.exampleAxis.value_or(0), 0);
  if (!isFloat(teacher.dtype()) || teacher.shape() != student.shape()) {
    reject("--teacher {} gives {}, where the model gives {}. Both need the same classes, so tune the teacher first.",
           path_, toString(teacher.type()), toString(student.type()));
  }
  return cast(teacher, student.dtype());
}

// The square of the temperature keeps the gradient's size the same at any temperature.
Value Divergence::between(Value student, Value target) const {
  if (kind_ == Of::Numbers) return square(student - target);
  const Value ours = student / temperature_;
  const Value theirs = target / temperature_;
  const double factor = temperature_ * temperature_;
  if (kind_ == Of::Flags) return factor * (softplus(ours) - softplus(theirs) - sigmoid(theirs) * (ours - theirs));
  const int64_t last = student.rank() - 1;
  const Value wanted = logSoftmax(theirs, last);
  const Value terms = select(equal(exp(wanted), 0.0), 0.0, exp(wanted) * (wanted - logSoftmax(ours, last)));
  return factor * squeeze(sum(terms, {last}), last);
}

std::unique_ptr<Objective> makeDistillation(const ObjectiveContext& context) {
  auto alone = std::make_unique<Distillation>(context);
  const std::string labels = chooseLabels(context.options, context.sample);
  if (!context.sample.contains(labels) || context.options.teacher_weight == 1) {
    if (alone->hasAccuracy())
      notify(context.observer, "The teacher's outputs are the only targets, so accuracy is agreement with it.");
    return alone;
  }
  const bool areClasses = alone->hasAccuracy() && !isFloat(context.sample.get(labels, "the loss").dtype());
  if (!areClasses || (alone->facts().tokenAxis && alone->facts().isCausal != Answer::No)) {
    reject("{} has \"{}\". Name the loss for them with --loss, or leave them out with --teacher-weight 1.",
           context.sample.path, labels);
  }
  return std::make_unique<CrossEntropy>(context);
}

}  // namespace onnxfit
