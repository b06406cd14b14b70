#include "model/signature.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "data/batcher.h"
#include "ir/builder.h"
#include "model/head.h"
#include "model/import.h"
#include "model/made_up_inputs.h"
#include "model/masks.h"
#include "model/reach.h"
#include "onnx/name_index.h"

namespace onnxfit {
namespace {

using Question = Reach::Question;

/// Long sequences are studied at this length. It is a prime, so that no other axis is likely to have it.
constexpr int64_t kShortLength = 13;
constexpr int64_t kLongestStudied = 64;

/// The one axis on which some positions vary, and do so from 0 upwards like those of an axis of this length.
std::optional<int64_t> axisOf(const Tensor& positions, const Shape& shape, int64_t length) {
  for (int64_t axis = 0; axis < positions.rank(); ++axis) {
    if (length > 1 && shape[axis] == length && positions.shape()[axis] == length) return axis;
  }
  return std::nullopt;
}

/// Whether no element depends on a later position than its own along an axis.
bool looksOnlyBack(const Tensor& latest, int64_t axis) {
  const int64_t inner = elementCount(latest.shape(), axis + 1, latest.rank());
  return std::ranges::all_of(range(0, latest.size()),
                             [&](int64_t i) { return latest.integer(i) <= i / inner % latest.shape()[axis]; });
}

Answer answer(bool isProven, bool isExact) { return isProven ? Answer::Yes : isExact ? Answer::No : Answer::Unknown; }

/// Whether dynamic quantisation lies on the way to a value. Its scales are rounded values with a carrier of zero.
bool roundsByBatch(Value value) {
  const std::vector<bool> isNeeded = findAncestors(value.graph(), {value});
  return std::ranges::any_of(value.graph().nodes(), [&](const Node* node) {
    return isNeeded[node->id] && isRounding(node->result()) && uniformValue(node->operands[1]) == 0;
  });
}

bool isRecurrent(const onnx::Model& model) {
  return std::ranges::any_of(model.graph.nodes, [](const onnx::NodeRecord& node) {
    return node.type == "LSTM" || node.type == "GRU" || node.type == "RNN";
  });
}

/// `Reach` is exact for a loop that is unrolled, and gives only a bound for a longer one.
constexpr int64_t kLongestFollowed = 32;

/// One import of a model, under one reading of its inputs.
class Study {
 public:
  Study(const onnx::Model& model, const onnx::Names& names, const StoredTensors& weights, const ModelInputs& inputs,
        const ArrayFile& file, int64_t replicas)
      : model_(model), names_(names), result_{inputs} {
    const Batch sample = sampleBatch(inputs.datasetOf(file.path, inputs.arraysOf(file)), inputs.fixedBatch);
    const auto import = [&](const Batch& batch) {
      batch_ = batch;
      imported_ =
          importModel(model, weights, names,
                      {.mode = onnx::Mode::Inference, .replicas = replicas, .mostUnrolledTurns = kLongestFollowed},
                      batch_, {inputs.roles});
    };
    try {
      import(shortened(sample));
    } catch (const UserError&) {
      if (std::exchange(fullLength_, 0) == 0) throw;
      import(sample);
    }
    result_.examples = sample.examples;
    for (size_t i = 0; i < names.size(); ++i) result_.tensors[names[i]].type = imported_.values[i].type();
    hidings_ = findMasks(imported_.graph, batch_, result_.inputs.roles);
    followExamples();
  }

  bool isIndependent() const { return result_.tensors.at(names_[0]).isIndependent == Answer::Yes; }

  bool hasAxisOfExamples() const { return result_.tensors.at(names_[0]).exampleAxis.has_value(); }

  Signature finish() {
    followTokens();
    const onnx::NameIndex index(model_.graph);
    for (size_t i = 0; i < names_.size(); ++i) {
      TensorFacts& facts = result_.tensors.at(names_[i]);
      if (roundsByBatch(imported_.values[i])) facts.isIndependent = Answer::No;
      static_cast<Scores&>(facts) = interpret(imported_.values[i]);
      if (const onnx::NodeRecord* layer =
              facts.meaning == Meaning::Features ? findLastLayer(index.find(names_[i])) : nullptr) {
        std::tie(facts.meaning, facts.reason) =
            std::pair(Meaning::Logits, "it comes straight from " + layer->describe());
      }
      if (facts.reason.empty()) facts.reason = "it is neither confined like probabilities, nor a linear layer's result";
      for (int64_t axis = 0; axis < facts.type.rank() && fullLength_ > 0; ++axis) {
        if (facts.type.shape[axis] == kShortLength && axis != facts.classAxis) facts.type.shape[axis] = fullLength_;
      }
    }
    return result_;
  }

 private:
  const InputRoles& roles() const { return result_.inputs.roles; }
  bool hasExamples(const std::string& name) const {
    return batch_.arrays.at(name).rank() > 0 && roles().at(name).exampleAxis;
  }
  bool hasTokens(const std::string& name) const {
    const InputRole role = roles().at(name).role;
    return hasExamples(name) && batch_.arrays.at(name).rank() == (role == InputRole::Ids      ? 2
                                                                  : role == InputRole::Values ? 3
                                                                                              : -1);
  }

  /// What is found of a short sequence holds for a long one, whose attention would take long to follow.
  Batch shortened(Batch batch) {
    const onnx::ValueRecord* primary = findPrimary(result_.inputs.records, roles());
    batch_ = batch;
    if (primary == nullptr || !hasTokens(primary->name) ||
        !contains(dynamicAxes(*primary), roles().at(primary->name).exampleAxis == 0 ? 1 : 0))
      return batch;
    const int64_t length = batch.arrays.at(primary->name).shape()[1];
    if (length <= kLongestStudied) return batch;
    fullLength_ = length;
    for (auto& [name, array] : batch.arrays) {
      if (array.rank() > 1 && array.shape()[1] == length)
        array = array.strided(replaced(array.shape(), 1, kShortLength), rowMajorStrides(array.shape()));
    }
    return batch;
  }

  void followExamples() {
    std::map<std::string, int64_t> sources;
    for (const auto& [name, array] : batch_.arrays) {
      if (hasExamples(name)) sources[name] = 0;
    }
    // A ragged array's examples lie wherever its offsets say.
    if (!result_.inputs.ragged.empty()) return;
    Reach latest(imported_.graph, sources, Question::Latest);
    Reach earliest(imported_.graph, sources, Question::Earliest);
    for (size_t i = 0; i < names_.size(); ++i) {
      TensorFacts& facts = result_.tensors.at(names_[i]);
      const Tensor last = latest.of(imported_.values[i]);
      const Tensor first = earliest.of(imported_.values[i]);
      const bool isOwn = last.shape() == first.shape() && std::ranges::all_of(range(0, last.size()), [&](int64_t at) {
                           return last.integer(at) < 0 || last.integer(at) + first.integer(at) == batch_.examples - 1;
                         });
      facts.isIndependent = answer(isOwn, latest.isExact());
      facts.exampleAxis = axisOf(last, facts.type.shape, batch_.examples);
      if (facts.type.rank() == 0 || facts.type.shape[0] != batch_.examples) continue;
      if (facts.isIndependent == Answer::No)
        result_.rowsAreSequence |=
            (facts.exampleAxis && looksOnlyBack(last, *facts.exampleAxis)) || isRecurrent(model_);
      // One example, or examples that are all mixed, leave only the size to go by.
      if (!facts.exampleAxis && (batch_.examples == 1 || facts.isIndependent != Answer::Yes)) facts.exampleAxis = 0;
    }
  }

  /// Whether a mask hides positions of the input that `tokens` follows.
  bool belongTogether(const std::string& mask, Reach& tokens) const {
    if (!hidings_.contains(mask)) return false;
    const Value hidden = hidings_.at(mask)->result();
    const Tensor own = Reach(imported_.graph, {{mask, 1}}, Question::Aligned).of(hidden);
    const Tensor theirs = tokens.of(hidden);
    return std::ranges::any_of(range(0, own.rank()),
                               [&](int64_t axis) { return own.shape()[axis] > 1 && theirs.shape()[axis] > 1; });
  }

  void followTokens() {
    std::map<std::string, Reach> streams;
    NamedTensors masks;
    for (const onnx::ValueRecord& input : model_.graph.requiredInputs()) {
      const bool isFed = batch_.arrays.contains(input.name);
      if (isFed && hasTokens(input.name))
        streams.try_emplace(input.name, imported_.graph, std::map<std::string, int64_t>{{input.name, 1}},
                            Question::Aligned);
      if (isFed && roles().at(input.name).role == InputRole::Mask)
        masks[input.name] = withoutPadding(batch_.typeOf(input.name), roles().at(input.name));
    }
    for (size_t i = 0; i < names_.size() && !streams.empty(); ++i) {
      TensorFacts& facts = result_.tensors.at(names_[i]);
      std::map<std::string, int64_t> own;
      for (auto& [name, stream] : streams) {
        const auto axis = axisOf(stream.of(imported_.values[i]), facts.type.shape, batch_.arrays.at(name).shape()[1]);
        if (!axis) continue;
        own[name] = 1;
        facts.tokenAxis = axis;
      }
      // A layer that mixes all tokens leaves only the length to go by.
      const std::string& only = streams.begin()->first;
      if (own.empty() && streams.size() == 1 && roles().at(only).role == InputRole::Ids && facts.type.rank() == 3 &&
          facts.type.shape[1] == batch_.arrays.at(only).shape()[1]) {
        own[only] = 1;
        facts.tokenAxis = 1;
      }
      if (!facts.tokenAxis) continue;
      Reach latest(imported_.graph, own, Question::Latest, masks);
      facts.isCausal = answer(looksOnlyBack(latest.of(imported_.values[i]), *facts.tokenAxis), latest.isExact());
      // In an encoder with a decoder, each has its own positions and its own mask.
      for (const onnx::ValueRecord& input : model_.graph.requiredInputs()) {
        if (roles().at(input.name).role != InputRole::Mask || !facts.mask.empty()) continue;
        const auto isHidden = [&](const auto& stream) { return belongTogether(input.name, streams.at(stream.first)); };
        if (own.size() == streams.size() || std::ranges::any_of(own, isHidden)) facts.mask = input.name;
      }
    }
  }

  const onnx::Model& model_;
  const onnx::Names& names_;
  Signature result_;
  Batch batch_;
  int64_t fullLength_ = 0;  // If the sequences were shortened.
  Imported imported_;
  std::map<std::string, const Node*> hidings_;
};

}  // namespace

Signature Signature::of(const onnx::Model& model, const onnx::Names& tensors, const ArrayFile& sample,
                        int64_t replicas) {
  const StoredTensors weights = frozenWeights(model, tensors);
  ModelInputs inputs(model, tensors);
  Signature failed{inputs};
  const auto study = [&](int64_t axis, bool mayShare) -> std::optional<Study> {
    inputs.findExampleAxes(sample, axis, mayShare);
    try {
      return std::optional<Study>(std::in_place, model, tensors, weights, inputs, sample, replicas);
    } catch (const UserError& error) {
      if (axis == 0) failed = {.inputs = inputs, .failure = error.what()};
      return std::nullopt;
    }
  };
  const auto studyEitherWay = [&](int64_t axis) {
    std::optional<Study> found = study(axis, /*mayShare=*/true);
    return found || !inputs.sharesArrays() ? std::move(found) : study(axis, /*mayShare=*/false);
  };
  std::optional<Study> usual = studyEitherWay(0);
  // Recurrent models often have the steps first, and then the examples.
  const onnx::ValueRecord* primary = findPrimary(inputs.records, inputs.roles);
  if ((!usual || !usual->isIndependent()) && primary != nullptr && contains(dynamicAxes(*primary), 1) &&
      inputs.ragged.empty()) {
    std::optional<Study> timeMajor = studyEitherWay(1);
    if (timeMajor && timeMajor->isIndependent() && timeMajor->hasAxisOfExamples()) return timeMajor->finish();
  }
  if (usual) return usual->finish();
  for (const std::string& name : tensors) failed.tensors[name].reason = "the model could not be imported";
  return failed;
}

Signature Signature::of(const onnx::Model& model, const onnx::Names& tensors) {
  const ModelInputs inputs(model, tensors);
  Signature signature{.inputs = inputs, .failure = "its inputs are too large to make up"};
  tryMadeUpInputs(inputs, frozenWeights(model, tensors),
                  [&](const ArrayFile& file) { return (signature = of(model, tensors, file)).failure.empty(); });
  return signature;
}

}  // namespace onnxfit
