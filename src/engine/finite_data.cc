#include "engine/finite_data.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "data/batcher.h"
#include "data/streaming.h"

namespace onnxfit {
namespace {

enum class NonFinite { NaN, Infinity, MinusInfinity };

NonFinite flawOf(double value) {
  return std::isnan(value) ? NonFinite::NaN : value > 0 ? NonFinite::Infinity : NonFinite::MinusInfinity;
}

const char* nameOf(NonFinite flaw) {
  return flaw == NonFinite::NaN ? "NaN" : flaw == NonFinite::Infinity ? "infinity" : "-infinity";
}

/// The position at which each flaw first appears.
std::map<NonFinite, int64_t> flawsIn(const Tensor& array) {
  constexpr int64_t kPartElements = 1 << 14;
  std::map<NonFinite, int64_t> flaws;
  Sweep sweep(array);
  for (int64_t first = 0; first < array.size(); first += kPartElements) {
    sweep.reach(first);
    const Tensor part({array.dtype(), {std::min(kPartElements, array.size() - first)}},
                      array.data() + first * byteSize(array.dtype()), nullptr);
    if (part.allFinite()) continue;
    for (int64_t i = 0; i < part.size(); ++i) {
      if (const double value = part.real(i); !std::isfinite(value)) flaws.try_emplace(flawOf(value), first + i);
    }
  }
  return flaws;
}

/// Whether a node may give finite results from an operand with this flaw.
bool mayAbsorb(Op op, NonFinite flaw) {
  switch (op) {
    case Op::Select: return true;
    case Op::Max:
    case Op::Min:
    case Op::ReduceMax:
    case Op::ReduceMin:
    case Op::MaxPool:
    case Op::Div:
    case Op::Exp:
    case Op::Tanh:
    case Op::Sigmoid:
    case Op::Erf: return flaw != NonFinite::NaN;
    case Op::Softmax:
    case Op::Attention:
    case Op::CrossEntropy: return flaw == NonFinite::MinusInfinity;
    default: return false;
  }
}

/// Follows a flaw from an input. It spoils the step once it enters a product with weights, or the loss, unless the
/// graph has compared it on the way, as IsNaN and IsInf do.
bool spoils(const Graph& graph, const std::string& input, NonFinite flaw) {
  const std::vector<bool> isNeeded = findAncestors(graph, graph.roots());
  std::vector<bool> carries(graph.nodes().size());
  const auto isCarried = [&](Value value) { return carries[value.node().id]; };
  bool entersProduct = false;
  for (const Node* node : graph.nodes()) {
    if (node->op == Op::Input) carries[node->id] = node->attributes.text("name") == input;
    if (!isNeeded[node->id] || std::ranges::none_of(node->operands, isCarried)) continue;
    if (node->op == Op::Equal && (flaw != NonFinite::NaN || node->operands[0] == node->operands[1])) return false;
    const bool isProduct = node->op == Op::MatMul || node->op == Op::Conv || node->op == Op::ConvInputGrad;
    entersProduct |= isProduct;
    carries[node->id] = !isProduct && !mayAbsorb(node->op, flaw) && isFloat(node->result().dtype());
  }
  return entersProduct || std::ranges::any_of(graph.roots(), isCarried);
}

}  // namespace

std::string findNonFinite(const Module& module, const Dataset& data, const ArrayFile& file) {
  std::optional<Imported> imported;
  for (const auto& [name, array] : data.arrays()) {
    if (!isFloat(array.dtype())) continue;
    for (const auto& [flaw, position] : flawsIn(array)) {
      if (!imported)
        imported.emplace(
            module.importLoss(onnx::Mode::Inference, sampleBatch(data, module.objective->inputs().fixedBatch)));
      if (!spoils(imported->graph, name, flaw)) continue;
      return fmt::format("{}{}: it holds {}", describeArray(data.path(), module.objective->nameInFile(name, file)),
                         data.hasRowPerExample(name) ? ", " + describePosition(array, position) : "", nameOf(flaw));
    }
  }
  return "";
}

}  // namespace onnxfit
