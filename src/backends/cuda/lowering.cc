#include "backends/cuda/lowering.h"

#include <algorithm>

#include "base/error.h"
#include "passes/passes.h"

namespace onnxfit::cuda {
namespace {

using Lowering = void (*)(const Site&);

Lowering loweringOf(const Node& node) {
  if (loopShapeOf(node)) return lowerGroup;
  if (isAccumulation(node)) return lowerMatMul;
  switch (node.op) {
    case Op::Copy:
    case Op::Pad:
    case Op::Concat:
    case Op::Place:
    case Op::StraightThrough: return lowerMovement;
    case Op::Gather:
    case Op::ScatterAdd:
    case Op::Scatter:
    case Op::CheckIndex:
    case Op::Unique: return lowerIndexing;
    case Op::ReduceMax:
    case Op::ReduceMin:
    case Op::ReduceProd:
    case Op::ArgMax:
    case Op::ArgSort:
    case Op::CumSum: return lowerAlongAxes;
    case Op::MatMul: return lowerMatMul;
    case Op::Conv:
    case Op::ConvInputGrad:
    case Op::ConvWeightGrad: return lowerConvolution;
    case Op::MaxPool:
    case Op::MaxPoolGrad:
    case Op::SumPool:
    case Op::SumPoolGrad: return lowerPool;
    case Op::Random: return lowerRandom;
    case Op::Softmax:
    case Op::SoftmaxGrad:
    case Op::CrossEntropy:
    case Op::CrossEntropyGrad:
    case Op::LayerNorm:
    case Op::LayerNormGrad: return lowerRows;
    case Op::Attention:
    case Op::AttentionGrad: return isRounded(node) ? lowerAttention : nullptr;
    default: return nullptr;
  }
}

/// Whether the node's lowering takes bfloat16 tensors: at no cost, or by converting them where a library cannot.
bool takesConversions(const Node& node) {
  const Lowering lowering = loweringOf(node);
  return lowering == lowerMatMul || lowering == lowerRows || lowering == lowerAttention ||
         (lowering == lowerConvolution && isRounded(node));
}

Value beneathCast(Value value) { return value.op() == Op::Cast ? value.operand(0) : value; }

/// The primitive reads and writes the Fused node's tensors, in whatever dtype they have. A result that is wanted twice
/// is copied.
void lowerBetweenConversions(const Site& whole, const Node& core) {
  const Graph& body = whole.node.attributes.graph("body");
  std::map<const Node*, Strided> inputs;
  for (const Node* node : body.nodes()) {
    if (node->op == Op::Input) inputs.emplace(node, whole.in[inputs.size()]);
  }
  Site site{core, {}, {}, false, whole.routine, whole.context};
  for (Value operand : core.operands) site.in.push_back(inputs.at(&beneathCast(operand).node()));
  site.out.assign(whole.out.begin(), whole.out.begin() + std::ssize(core.types));
  loweringOf(core)(site);
  for (size_t i = site.out.size(); i < whole.out.size(); ++i) {
    copy(whole.routine, whole.out[i], site.out[beneathCast(body.outputs[i].value).index()]);
  }
}

}  // namespace

const Node& coreOf(const Node& node) {
  if (node.op != Op::Fused) return node;
  const Graph& body = node.attributes.graph("body");
  const auto isEdge = [](const Node* each) { return each->op == Op::Input || each->op == Op::Cast; };
  if (std::ranges::count_if(body.nodes(), isEdge) + 1 != std::ssize(body.nodes())) return node;
  const Node& core = **std::ranges::find_if_not(body.nodes(), isEdge);
  bool fits = takesConversions(core) && body.outputs.size() >= core.types.size();
  for (size_t i = 0; i < body.outputs.size(); ++i) {
    const Value source = beneathCast(body.outputs[i].value);
    fits &= &source.node() == &core && (i >= core.types.size() || source == core.result(i));
  }
  return fits ? core : node;
}

void Context::noteSlowPath(const Node& node, std::string_view reason) {
  if (std::ranges::none_of(slowPaths, [&](const std::string& told) { return told.ends_with(reason); }))
    slowPaths.push_back(fmt::format("{} and its like will be slow on the GPU: {}", node.origin, reason));
}

bool canLower(const Node& node) { return loweringOf(coreOf(node)) != nullptr; }

Routine lower(const KernelSpec& spec, Context& context) {
  const Node& node = spec.node;
  if (!canLower(node)) {
    reject("{}: --device cuda has no kernel for the primitive {}. Use --device cpu.", node.origin, nameOf(node.op));
  }
  Routine routine;
  const std::vector<Strided> tensors = tensorsOf(spec);
  const auto results = tensors.begin() + std::ssize(node.operands);
  Site site{node, {tensors.begin(), results}, {results, tensors.end()}, spec.overwrites[0][0], routine, context};
  if (isAccumulation(node) && spec.overwrites[0][2]) site.in[2] = site.out[0];
  const Node& core = coreOf(node);
  &core == &node ? loweringOf(node)(site) : lowerBetweenConversions(site, core);
  return routine;
}

}  // namespace onnxfit::cuda
