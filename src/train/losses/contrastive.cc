// The contrastive loss. An example's first member must pick its second among all the later members of the batch.
#include "base/checksum.h"
#include "data/streaming.h"
#include "ir/builder.h"
#include "ir/composites.h"
#include "train/losses/paired.h"

namespace onnxfit {
namespace {

/// A checksum of each member's inputs, as [examples, members, kKeyBytes]. Bytes pass through bfloat16 unharmed.
constexpr const char* kKeysInput = "onnxfit::keys";
constexpr int64_t kKeyBytes = 6;

/// For each row of `a` and each of `b`: whether they are the same.
Value areSame(Value a, Value b) { return equal(squeeze(sum(abs(unsqueeze(a, 1) - unsqueeze(b, 0)), {2}), 2), 0.0); }

class Contrastive : public EmbeddingObjective {
 public:
  explicit Contrastive(const ObjectiveContext& context)
      : EmbeddingObjective(context, /*takesNegatives=*/true), temperature_(temperatureOf(context.options)) {}

  Coupling coupling() const override { return Coupling::Features; }
  bool hasAccuracy() const override { return true; }

  void addTargets(NamedTensors& arrays, const ArrayFile&, const TensorType&) const override {
    const onnx::Names names = inputsOfMembers(arrays);
    const int64_t examples = arrays.at(names.at(0)).shape()[0];
    int64_t members = 0;
    while (arrays.contains(nameOfMember(names[0], members))) ++members;
    std::vector<uint64_t> sums(examples * members);
    for (int64_t member = 0; member < members; ++member) {
      for (const std::string& name : names) {
        const Tensor& array = arrays.at(nameOfMember(name, member));
        const size_t width = array.bytes().size() / examples;
        Sweep sweep(array);
        for (int64_t example = 0; example < examples; ++example) {
          uint64_t& sum = sums[example * members + member];
          sum = checksum(array.bytes().subspan(example * width, width), sum);
          sweep.reach(example * (array.size() / examples));
        }
      }
    }
    Tensor& keys = arrays[kKeysInput] = Tensor({DType::U8, {examples, members, kKeyBytes}});
    for (int64_t i = 0; i < keys.size(); ++i) keys.data()[i] = std::byte(sums[i / kKeyBytes] >> (i % kKeyBytes * 8));
  }

  /// The embeddings, each followed by its key.
  Value features(const Values& values, const Batch& batch) const override {
    const Value embeddings = embed(values[0], batch);
    return concat({embeddings, cast(batch.inputOf(embeddings.graph(), kKeysInput), embeddings.dtype())}, 2);
  }

  Comparison compare(Value features) const override {
    const int64_t examples = features.dim(0);
    const int64_t width = features.dim(2) - kKeyBytes;
    const auto members = [&](int64_t first, int64_t count) { return flatten(sliceAxis(features, 1, first, count), 2); };
    const auto embeddingsIn = [&](Value rows) { return sliceAxis(rows, 1, 0, width); };
    const auto keysIn = [&](Value rows) {
      const Value keys = sliceAxis(rows, 1, width, kKeyBytes);
      return straightThrough(keys, fullLike(keys, 0));
    };
    const int64_t choices = features.dim(1) - 1;
    const Value firsts = members(0, 1);
    const Value candidates = members(1, choices);
    const Value similarities = matmul(embeddingsIn(firsts) / temperature_, transposeMatrix(embeddingsIn(candidates)));

    // A copy of the right choice is no negative, and nor is what is right for a copy of the first member.
    Graph& graph = features.graph();
    const Value own = iota(graph, {examples}, 0) * static_cast<double>(choices);
    const Value isRightForCopy =
        unsqueeze(areSame(keysIn(firsts), keysIn(firsts)), 2) & equal(iota(graph, {1, 1, choices}, 2), 0.0);
    const Value isRight = flatten(isRightForCopy, 1) | areSame(keysIn(members(1, 1)), keysIn(candidates));
    const Value isOwn = equal(iota(graph, {1, candidates.dim(0)}, 1), unsqueeze(own, 1));
    constexpr double kHidden = -1e9;
    const Value logits = select(isRight & logicalNot(isOwn), kHidden, similarities);

    const Value losses = crossEntropy(logits, own);
    return {losses, LossTerms::addUp(losses, {}, equal(squeeze(argMax(logits, 1), 1), own), {})};
  }

  LossTerms loss(const Values& values, const Batch& batch, const onnx::ImportSettings&) const override {
    return compare(features(values, batch)).terms;
  }

 private:
  double temperature_;
};

}  // namespace

std::unique_ptr<Objective> makeContrastive(const ObjectiveContext& context) {
  return std::make_unique<Contrastive>(context);
}

}  // namespace onnxfit
