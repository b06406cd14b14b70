#include "model/head_site.h"

#include <algorithm>

#include "base/notice.h"

namespace onnxfit {
namespace {

using onnx::Definition;

/// The axis of a tensor that holds its channels, judging by the nearest layer before it. -1 is the last.
std::optional<int64_t> findChannelAxis(Definition tensor) {
  std::vector<const Ints*> transpositions;
  while (!tensor.is({"Conv", "ConvTranspose", "MatMul", "MatMulNBits"})) {
    if (tensor.node == nullptr || tensor.is({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Gather", "Einsum"})) {
      return std::nullopt;
    }
    const onnx::AttributeRecord* perm = tensor.is({"Transpose"}) ? tensor.node->attribute("perm") : nullptr;
    if (perm != nullptr) transpositions.push_back(&perm->ints);
    const bool startsWithWeight = tensor.node->inputs.size() > 1 && isStored(tensor.operand(0));
    tensor = tensor.operand(startsWithWeight ? 1 : 0);
  }
  int64_t axis = tensor.is({"Conv", "ConvTranspose"}) ? 1 : -1;
  std::ranges::reverse(transpositions);
  for (const Ints* order : transpositions) {
    const int64_t last = std::ssize(*order) - 1;
    axis = std::ranges::find(*order, axis < 0 ? last : axis) - order->begin();
    if (axis == last) axis = -1;
  }
  return axis;
}

/// A layer that a tensor may be the logits of.
struct OldLayer {
  const onnx::NodeRecord* node = nullptr;
  std::string resized;
  bool isCertain = false;  ///< Otherwise it is one only if the tensor holds probabilities.
};

OldLayer findOldLayer(Definition tensor) {
  if (const onnx::NodeRecord* plain = findLastLayer(tensor)) return {plain, "", true};
  OldLayer layer;
  bool onlyMoves = true;
  while (!tensor.is({"Conv", "ConvTranspose", "MatMul", "MatMulNBits", "MatMulBnb4", "Gemm"}) ||
         !isStored(tensor.operand(1))) {
    if (tensor.node == nullptr || tensor.node->inputs.empty() ||
        tensor.is({"If", "Loop", "Scan", "Gather", "LSTM", "GRU", "RNN"}))
      return {};
    if (tensor.is({"Resize", "Upsample"})) layer.resized = tensor.name;
    const bool isBias = tensor.is({"Add"}) && (isStored(tensor.operand(0)) || isStored(tensor.operand(1)));
    onlyMoves &=
        isBias || tensor.is({"Resize", "Upsample", "Transpose", "Identity", "Cast", "Reshape", "Flatten", "Squeeze",
                             "GlobalAveragePool", "ReduceMean", "QuantizeLinear", "DequantizeLinear"});
    tensor = tensor.operand(isStored(tensor.operand(0)) ? 1 : 0);
  }
  layer.node = tensor.node;
  // A convolution that narrows its channels, with no activation behind it, gives the scores of a segmentation.
  const onnx::TensorRecord* weight = withoutRounding(tensor.operand(1)).stored;
  if (weight == nullptr || weight->value.rank() < 3 || tensor.node->integer("group", 1) != 1) return layer;
  const Shape& shape = weight->value.shape();
  layer.isCertain = onlyMoves && (tensor.is({"Conv"}) ? shape[0] < shape[1] : shape[1] < shape[0]);
  return layer;
}

bool hasChannelsFirst(const TensorFacts& facts) {
  const Shape& shape = facts.type.shape;
  if (shape.size() <= 2) return false;
  return facts.classAxis ? facts.classAxis == 1 : shape.size() > 3 && (shape[1] > 1 || shape.back() == 1);
}

/// What is known of the head's logits, without another import.
TensorFacts factsOfHead(const SavedHead& head, TensorFacts features) {
  const bool isPooled = !keepsPositions(head);
  features.meaning = Meaning::Logits;
  features.reason = "it is the new head's";
  features.classAxis = isPooled || head.site.value().hasChannelsFirst ? 1 : head.features.rank() - 1;
  features.exampleAxis = 0;
  features.tokenAxis =
      isPooled || !features.tokenAxis ? std::nullopt : std::optional(head.site.value().hasChannelsFirst ? 2 : 1);
  return features;
}

}  // namespace

void checkPooling(Pooling pooling, const std::string& tensor, const TensorFacts& facts) {
  if (pooling != Pooling::First || facts.isCausal != Answer::Yes) return;
  reject("--pool first cannot learn on this model: the first position of \"{}\" sees no later token. Use --pool mean.",
         tensor);
}

Signature placeHead(const onnx::Model& model, SavedHead& head, bool mayReplaceLayer, const ArrayFile& sample,
                    int64_t replicas, const Observer& observer) {
  const onnx::NameIndex names(model.graph);
  OldLayer old = mayReplaceLayer ? findOldLayer(names.find(head.source)) : OldLayer();
  onnx::Names studied = {old.node != nullptr ? old.node->inputs[0] : head.source};
  if (old.node != nullptr && !old.isCertain) studied.push_back(head.source);
  Signature signature = Signature::of(model, studied, sample, replicas);
  if (!signature.failure.empty()) throw UserError(signature.failure);
  const bool isOldResult = isProbability(signature.tensors.at(studied.back()).meaning) && studied.back() == head.source;
  if (!old.isCertain && !isOldResult) old = {};

  HeadSite& site = head.site.emplace(HeadSite{.features = old.node != nullptr ? old.node->inputs[0] : head.source});
  const TensorFacts facts = signature.tensors.at(site.features);
  if (!isFloat(facts.type.dtype) || facts.type.rank() < 2) {
    reject("a head needs float features for each example, but \"{}\" is {}. Choose them with --model-output.",
           site.features, toString(facts.type));
  }
  if (mayReplaceLayer && old.node == nullptr && isOldResult) {
    reject(
        "a head needs features, but \"{}\" holds {}, since {}, and its last layer cannot be replaced. Leave out "
        "--head, or choose a tensor with --model-output.",
        site.features, nameOf(facts.meaning), facts.reason);
  }
  if (old.node != nullptr) {
    std::tie(site.replaced, site.resized) = std::pair(old.node->outputs.at(0), old.resized);
    notify(observer, "The new head replaces the model's last layer, {}.", old.node->describe());
  }
  site.hasChannelsFirst = old.node != nullptr ? old.node->type.starts_with("Conv") : hasChannelsFirst(facts);
  site.exampleAxis = facts.exampleAxis.value_or(0);
  site.mask = facts.mask;
  site.maskMarksPadding = !site.mask.empty() && signature.inputs.roles.at(site.mask).marksPadding;
  head.features = facts.type;
  std::rotate(head.features.shape.begin(), head.features.shape.begin() + site.exampleAxis,
              head.features.shape.begin() + site.exampleAxis + 1);
  if (site.exampleAxis == 1 && head.labelShape.size() > 1 && head.labelShape[0] == facts.type.shape[0]) {
    reject("the model has its examples on axis 1, and a head puts them first. Give labels of shape [examples, steps].");
  }
  if (!head.labelShape.empty()) head.labelShape[0] = signature.examples;

  const int64_t width = site.hasChannelsFirst ? head.features.shape[1] : head.features.shape.back();
  if (width == 1 && head.features.rank() > 2 && !keepsPositions(head)) {
    reject("a head on \"{}\", which is {}, would read one averaged channel. Choose other features with --model-output.",
           site.features, toString(facts.type));
  }
  if (!keepsPositions(head)) checkPooling(HeadSpec::parse(head.head, head.pool).pool, site.features, facts);
  signature.tensors = {{kHeadOutput, factsOfHead(head, facts)}};
  return signature;
}

HeadSite recoverSite(const onnx::Model& model, const SavedHead& head) {
  const onnx::NameIndex names(model.graph);
  const bool isOutput = std::ranges::count(model.graph.outputNames(), head.source) > 0;
  const onnx::NodeRecord* last = isOutput ? findLastLayer(names.find(head.source)) : nullptr;
  HeadSite site{.features = last != nullptr ? last->inputs[0] : head.source,
                .replaced = last != nullptr ? last->outputs.at(0) : ""};
  const std::optional<int64_t> channels = findChannelAxis(names.find(last != nullptr ? site.replaced : head.source));
  site.hasChannelsFirst = head.features.rank() > 2 && channels.value_or(head.features.rank() > 3 ? 1 : -1) == 1;
  for (const onnx::ValueRecord& input : model.graph.requiredInputs()) {
    if (input.name == "attention_mask" && (!input.shape || input.shape->size() == 2)) site.mask = input.name;
  }
  return site;
}

}  // namespace onnxfit
