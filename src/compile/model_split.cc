#include "compile/model_split.h"

#include "base/error.h"
#include "onnx/collectives.h"

namespace onnxfit {
namespace {

/// A split that spares its fullest device less than this is not worth its traffic.
constexpr double kLeastSavedShare = 0.05;

/// The nodes that carry an annotation, by origin, with its values numbered from 0 without gaps.
struct Annotations {
  Annotations(const onnx::Model& model, std::string_view attribute) {
    std::set<int64_t> numbers;
    for (const onnx::NodeRecord& node : model.graph.nodes) {
      if (node.attribute(attribute) != nullptr) numbers.insert(places[node.describe()] = node.integer(attribute, 0));
    }
    for (auto& [origin, place] : places) place = std::distance(numbers.begin(), numbers.find(place));
    count = std::ssize(numbers);
  }

  std::map<std::string, int64_t> places;
  int64_t count;
};

bool gains(const SplitChoice& choice) { return choice.savedShare >= kLeastSavedShare; }
bool gains(const StageChoice& choice, int64_t stages) {
  return choice.stages == stages && choice.savedShare >= kLeastSavedShare;
}

/// The nearest mesh that works, as flags.
std::string advise(const Graph& forward, const StageCosts& costs, const std::set<std::string>& keptWhole, int64_t parts,
                   bool prefersTensor) {
  const auto tensor = [&]() -> std::string {
    for (int64_t devices = parts; devices > 1; --devices) {
      if (gains(chooseSplits(forward, devices, keptWhole))) return formatMessage("--tensor-parallel {}", devices);
    }
    return "";
  };
  const StageChoice cuts = chooseStages(forward, parts, costs);
  const std::string pipeline = gains(cuts, cuts.stages) ? formatMessage("--pipeline {}", cuts.stages) : "";
  const std::string split = prefersTensor || pipeline.empty() ? tensor() : "";
  return !split.empty() ? split : !pipeline.empty() ? pipeline : formatMessage("--replicas {}", parts);
}

}  // namespace

void followAnnotations(const onnx::Model& model, Distribution& distribution) {
  Mesh& mesh = distribution.mesh;
  if (!mesh.splitsModel()) return;
  if (onnx::usesCollectives(model)) {
    reject("{} contains collectives between replicas, so it cannot be split. Use --replicas alone.", model.path);
  }
  const Annotations devices(model, "__ipu_number");
  const Annotations stages(model, "__pipeline_stage");
  if (devices.count == mesh.devices * mesh.stages) mesh = {.replicas = mesh.replicas, .stages = devices.count};
  for (const Annotations* each : {&devices, &stages}) {
    if (each->count < 2 || each->count != mesh.stages) continue;
    distribution.stages.pinned = each->places;
    return;
  }
  if (devices.count > 1) {
    reject("{0} places its nodes on {1} devices, by __ipu_number. Use --pipeline {1} or --tensor-parallel {1}.",
           model.path, devices.count);
  }
  if (stages.count > 1 && mesh.stages > 1) {
    reject("{0} places its nodes on {1} stages, by __pipeline_stage. Use --pipeline {1}.", model.path, stages.count);
  }
}

void divideModel(const Graph& forward, const StageCosts& costs, const std::set<std::string>& keptWhole,
                 Distribution& distribution) {
  const Mesh& mesh = distribution.mesh;
  if (mesh.devices > 1) {
    distribution.layers = chooseSplits(forward, mesh.devices, keptWhole);
    if (!gains(distribution.layers)) {
      reject(
          "--tensor-parallel {0} gains nothing for this model: each device would still hold {1:.0f}% of its weights. "
          "What splits is attention with {0} heads or more, pairs of matmuls, and tables. Try {2}.",
          mesh.devices, 100 * (1 - distribution.layers.savedShare),
          advise(forward, costs, keptWhole, mesh.devices, true));
    }
  }
  if (!distribution.stages.pinned.empty()) {
    distribution.stages = followPinnedNodes(forward, distribution.stages.pinned);
  } else if (mesh.stages > 1) {
    const StageChoice choice = chooseStages(forward, mesh.stages, costs);
    if (!gains(choice, mesh.stages)) {
      reject("--pipeline {} gains nothing for this model: {}. Try {}.", mesh.stages,
             choice.stages < mesh.stages ? fmt::format("its weights can fill no more than {}", choice.stages)
                                         : "one layer has nearly all its work and its weights",
             advise(forward, costs, keptWhole, mesh.stages, false));
    }
    distribution.stages = choice.plan;
  }
}

}  // namespace onnxfit
