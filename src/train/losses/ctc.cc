// Connectionist temporal classification, as PyTorch's `ctc_loss` averages it: each example's loss is divided by the
// number of its labels. A row of labels ends in kIgnoredLabel where it is shorter than the others.
#include "base/error.h"
#include "data/streaming.h"
#include "ir/builder.h"
#include "ir/composites.h"
#include "model/masks.h"
#include "train/losses/cross_entropy.h"

namespace onnxfit {
namespace {

constexpr const char* kFramesArray = "input_lengths";
constexpr const char* kFramesInput = "onnxfit::frames";

class Ctc : public Objective {
 public:
  explicit Ctc(const ObjectiveContext& context)
      : Objective(context, {chooseOutput(context.model, context.options.model_output)}),
        options_(context.options),
        mask_(mask().empty() ? firstWith(InputRole::Mask, inputs().records, inputs().roles) : mask()) {}

  void addTargets(NamedTensors& arrays, const ArrayFile& file, const TensorType& output) const override {
    const Shape shape = permuted(output.shape, orderOf(output));
    if (arrays.contains(mask_) && findLeftPadding(arrays.at(mask_), marksPadding()))
      reject("{}: --loss ctc needs the padding on the right", describeArray(file.path, mask_));
    if (file.contains(kFramesArray)) {
      const Tensor& given = file.get(kFramesArray, "the loss");
      arrays[kFramesInput] = within(describeArray(file.path, kFramesArray), [&] {
        if (given.rank() != 1) reject("it needs one number of frames for each example");
        return convertLosslessly(given, DType::I64);
      });
    }
    const std::string name = chooseLabels(options_, file);
    const Tensor& labels = file.get(name, formatMessage("the loss (--labels names another)"));
    within(describeArray(file.path, name), [&] {
      if (labels.rank() != 2 || labels.size() == 0)
        reject("it needs a row of symbols for each example, filled up with {}", kIgnoredLabel);
      arrays[kLabelsInput] = convertLosslessly(labels, DType::I64);
      checkRows(arrays, shape[1], blankAmong(shape[2]));
    });
  }

  std::string nameInFile(const std::string& array, const ArrayFile& file) const override {
    return array == kLabelsInput ? chooseLabels(options_, file) : array == kFramesInput ? kFramesArray : array;
  }

  LossTerms loss(const Values& values, const Batch& batch, const onnx::ImportSettings&) const override {
    Graph& graph = values[0].graph();
    beginLoss(values[0]);
    const Value logits = transpose(logitsOf(values[0], facts().meaning), orderOf(values[0].type()));
    const Value labels = checkedLabels(batch.inputOf(graph, kLabelsInput), logits.dim(2));
    const TensorType column{DType::I64, {labels.dim(0), 1}};
    const Value blank = full(graph, column, static_cast<double>(blankAmong(logits.dim(2))));
    const Value symbols = unsqueeze(concat({blank, maximum(labels, 0.0)}, 1), 1);
    const Value emissions = apply(
        Op::GatherAlong, {logSoftmax(logits, 2), broadcast(symbols, replaced(symbols.shape(), 1, logits.dim(1)))});
    const Value losses = apply(Op::Ctc, {emissions, labels, framesIn(batch, graph, column, logits.dim(1))});
    const Value lengths = sum(cast(lessEqual(0.0, labels), losses.dtype()), {1});
    return LossTerms::addUp(losses / maximum(lengths, 1.0), {}, {}, batch.inputOf(graph, kIsRealInput));
  }

 private:
  bool marksPadding() const { return inputs().roles.contains(mask_) && inputs().roles.at(mask_).marksPadding; }

  /// The output's axes of examples, frames and classes.
  Ints orderOf(const TensorType& output) const {
    const int64_t examples = facts().exampleAxis.value_or(0);
    int64_t classes = options_.class_axis.value_or(facts().classAxis.value_or(-1));
    classes += classes < 0 ? output.rank() : 0;
    if (output.rank() == 3 && contains({0, 1, 2}, classes) && classes != examples)
      return {examples, 3 - examples - classes, classes};
    reject(
        "--loss ctc needs scores for each frame and class, but the output is {}. Check --model-output and "
        "--class-axis.",
        toString(output));
  }

  int64_t blankAmong(int64_t classes) const {
    const int64_t blank = options_.ctc_blank + (options_.ctc_blank < 0 ? classes : 0);
    if (blank < 0 || blank >= classes)
      reject("--ctc-blank is {}, but the model has {} classes", options_.ctc_blank, classes);
    return blank;
  }

  /// A mask may be of the samples that the frames are made from. It then says which share of them is real.
  Value framesIn(const Batch& batch, Graph& graph, const TensorType& column, int64_t all) const {
    if (const Value given = batch.inputOf(graph, kFramesInput)) return reshape(given, column.shape);
    const Value mask = mask_.empty() ? Value() : batch.inputOf(graph, mask_);
    if (!mask || mask.rank() != 2) return full(graph, column, static_cast<double>(all));
    const Value isReal = marksPadding() ? equal(mask, 0.0) : logicalNot(equal(mask, 0.0));
    const auto width = static_cast<double>(mask.dim(1));
    return (sum(cast(isReal, DType::I64), {1}) * static_cast<double>(all) + (width - 1)) / width;
  }

  static void checkRows(const NamedTensors& arrays, int64_t all, int64_t blank) {
    const Tensor& labels = arrays.at(kLabelsInput);
    const Tensor given = arrays.contains(kFramesInput) ? arrays.at(kFramesInput) : Tensor();
    const int64_t width = labels.shape()[1];
    Sweep sweep(labels);
    for (int64_t row = 0; row < labels.shape()[0]; ++row) {
      sweep.reach(row * width);
      int64_t needed = 0;
      for (int64_t i = 0, before = blank; i < width; before = labels.integer(row * width + i++)) {
        const int64_t label = labels.integer(row * width + i);
        if (label == blank || (before == kIgnoredLabel && label != before)) {
          reject("example {}: it has the blank, {}, or a gap. Fill rows up with {}, and check --ctc-blank.", row, blank,
                 kIgnoredLabel);
        }
        // A blank must part two equal symbols.
        needed += label == kIgnoredLabel ? 0 : label == before ? 2 : 1;
      }
      const int64_t frames = row < given.size() ? given.integer(row) : all;
      if (frames > all)
        reject("example {}: its \"{}\" is {}, but the model gives {} frames", row, kFramesArray, frames, all);
      if (needed > frames)
        reject("example {}: its symbols need {} frames, but it has {}. Shorten or remove it.", row, needed, frames);
    }
  }

  EvalOptions options_;
  std::string mask_;
};

}  // namespace

std::unique_ptr<Objective> makeCtc(const ObjectiveContext& context) { return std::make_unique<Ctc>(context); }

}  // namespace onnxfit
