#include "parallel/micro_batches.h"

#include <map>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/rewrite.h"

namespace onnxfit {
namespace {

constexpr std::string_view kPrefix = "onnxfit::micro_batch/";

using Updated = std::map<std::string, Value>;

/// Adds what `roots` need of one micro-batch's graph, and returns their copies.
std::vector<NamedValue> copyInto(Graph& target, const Graph& graph, std::vector<NamedValue> roots, int64_t microBatch,
                                 const Updated& updated) {
  Values values;
  for (const NamedValue& root : roots) values.push_back(root.value);
  const std::vector<bool> isNeeded = findAncestors(graph, values);
  GraphCopier copier(graph, target);
  for (const Node* node : graph.nodes()) {
    if (!isNeeded[node->id]) continue;
    if (node->op == Op::Input) {
      copier.bind(node->result(),
                  input(target, inMicroBatch(microBatch, node->attributes.text("name")), node->types[0]));
    } else if (node->op == Op::State && updated.contains(node->attributes.text("name"))) {
      copier.bind(node->result(), updated.at(node->attributes.text("name")));
    } else {
      copier.copy(*node);
    }
  }
  for (NamedValue& root : roots) root.value = copier[root.value];
  return roots;
}

}  // namespace

std::string inMicroBatch(int64_t microBatch, const std::string& input) {
  return fmt::format("{}{}/{}", kPrefix, microBatch, input);
}

std::optional<MicroBatchInput> parseMicroBatchInput(const std::string& name) {
  if (!name.starts_with(kPrefix)) return std::nullopt;
  return MicroBatchInput{std::stoll(name.substr(kPrefix.size())), name.substr(name.find('/', kPrefix.size()) + 1)};
}

Graph joinMicroBatches(const std::vector<const Graph*>& graphs) {
  Graph joined;
  // Autodiff sweeps from the end. With the first micro-batch last, gradients add up in the micro-batches' order.
  std::vector<std::vector<NamedValue>> outputs(graphs.size());
  for (int64_t i = std::ssize(graphs) - 1; i >= 0; --i) {
    outputs[i] = copyInto(joined, *graphs[i], graphs[i]->outputs, i, {});
  }
  joined.outputs = outputs[0];
  Updated updated;
  for (int64_t i = 0; i < std::ssize(graphs); ++i) {
    for (const auto& [name, value] : copyInto(joined, *graphs[i], graphs[i]->updates, i, updated))
      updated[name] = value;
    for (size_t output = 0; i > 0 && output < outputs[i].size(); ++output) {
      joined.outputs[output].value = joined.outputs[output].value + outputs[i][output].value;
    }
  }
  for (const auto& [name, value] : updated) joined.updates.push_back({name, value});
  return joined;
}

}  // namespace onnxfit
