#include "reports.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/printable.h"

namespace onnxfit::cli {
namespace {

using Json = nlohmann::ordered_json;

/// Names come from the user's files, and need not be valid UTF-8, or free of control codes.
std::string toText(const Json& json) {
  return json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

Json toJson(const Inspection::Port& port) {
  return {{"name", port.name}, {"dtype", port.dtype}, {"shape", port.shape}};
}

/// The Signature's facts of a port. One that is not known, or does not apply, is null.
Json signatureOf(const Inspection::Port& port) {
  const auto orNull = [](const auto& fact) { return fact ? Json(*fact) : Json(); };
  return {{"role", port.role.empty() ? Json() : Json(port.role)},
          {"reason", port.reason},
          {"example_axis", orNull(port.example_axis)},
          {"token_axis", orNull(port.token_axis)},
          {"class_axis", orNull(port.class_axis)},
          {"optional", port.optional},
          {"marks_padding", port.marks_padding},
          {"only_counted", port.only_counted},
          {"fills_missing", port.fills_missing},
          {"scale", port.scale},
          {"offset", port.offset},
          {"mask", port.mask.empty() ? Json() : Json(port.mask)},
          {"independent", orNull(port.independent)},
          {"causal", orNull(port.causal)}};
}

Json toJson(const std::vector<Inspection::Port>& ports) {
  Json list = Json::array();
  for (const Inspection::Port& port : ports) list.push_back(toJson(port));
  return list;
}

Json signatureOf(const Inspection& inspection) {
  Json signature = {{"inputs", Json::object()},
                    {"outputs", Json::object()},
                    {"scores", toJson(inspection.scores)},
                    {"classes", inspection.classes},
                    {"class_names", inspection.class_names}};
  for (const Inspection::Port& port : inspection.inputs) signature["inputs"][port.name] = signatureOf(port);
  for (const Inspection::Port& port : inspection.outputs) signature["outputs"][port.name] = signatureOf(port);
  signature["scores"].update(signatureOf(inspection.scores));
  return signature;
}

Json toJson(const Inspection& inspection) {
  Json tensors = Json::array();
  for (const Inspection::Tensor& tensor : inspection.tensors) {
    tensors.push_back({{"name", tensor.name},
                       {"aliases", tensor.aliases},
                       {"dtype", tensor.dtype},
                       {"shape", tensor.shape},
                       {"trainable", tensor.trainable},
                       {"reason", tensor.reason},
                       {"bits", tensor.bits},
                       {"tied_to", tensor.tied_to.empty() ? Json() : Json(tensor.tied_to)}});
  }
  return {{"opsets", inspection.opsets},
          {"metadata", inspection.metadata},
          {"inputs", toJson(inspection.inputs)},
          {"outputs", toJson(inspection.outputs)},
          {"signature", signatureOf(inspection)},
          {"trainable_parameters", inspection.trainable_parameters},
          {"tensors", tensors},
          {"unsupported", inspection.unsupported},
          {"obstacles", inspection.obstacles}};
}

using Table = std::vector<std::vector<std::string>>;

std::string section(const std::string& title, const Table& rows) {
  constexpr size_t kWidestColumn = 72;
  if (rows.empty()) return "";
  std::vector<size_t> widths(rows[0].size());
  for (const auto& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) widths[i] = std::clamp(row[i].size(), widths[i], kWidestColumn);
  }
  std::string text = "\n" + title + "\n";
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) text += fmt::format("  {:{}}", printable(row[i]), widths[i]);
    text += "\n";
  }
  return text;
}

std::string factsOf(const Inspection::Port& port) {
  if (port.role.empty()) return "";
  std::string text = port.role + ", since " + port.reason;
  text += port.example_axis ? fmt::format("; examples on axis {}", *port.example_axis) : "; no axis of examples";
  if (port.token_axis) text += fmt::format("; positions on axis {}", *port.token_axis);
  if (!port.mask.empty()) text += fmt::format(", under \"{}\"", port.mask);
  if (port.class_axis)
    text += fmt::format("; {} on axis {}", port.role == "features" || port.role == "pixels" ? "channels" : "classes",
                        *port.class_axis);
  if (port.scale != 1 || port.offset != 0)
    text += fmt::format("; the graph scales x to {:.3g}x{:+.3g}", port.scale, port.offset);
  if (port.fills_missing) text += "; NaN is a missing value";
  if (port.independent) text += *port.independent ? "; examples are independent" : "; examples are coupled";
  if (port.causal) text += *port.causal ? "; no position sees a later one" : "; positions see later ones";
  return port.optional ? text + "; data may leave it out" : text;
}

Table portTable(const std::vector<Inspection::Port>& ports) {
  Table rows;
  for (const Inspection::Port& port : ports) rows.push_back({port.name, port.dtype + port.shape, factsOf(port)});
  return rows;
}

std::vector<std::pair<const char*, int64_t>> byKind(const Plan::Memory& memory) {
  return {{"weights", memory.weights},       {"gradients", memory.gradients},
          {"optimizer", memory.optimizer},   {"activations", memory.activations},
          {"in_transit", memory.in_transit}, {"constants", memory.constants},
          {"paged", memory.paged},           {"process", memory.process},
          {"total", memory.total()}};
}

Json toJson(const Plan::Memory& memory) {
  Json result;
  for (const auto& [kind, bytes] : byKind(memory)) result[kind] = bytes;
  return result;
}

Json toJson(const Plan& plan) {
  Json stages = Json::array();
  for (const Plan::Memory& stage : plan.stages) stages.push_back(toJson(stage));
  Json placements = Json::array();
  for (const auto& [tensor, stage, axis, sizes, reason] : plan.placements) {
    placements.push_back({{"tensor", tensor},
                          {"stage", stage},
                          {"split_axis", axis ? Json(*axis) : Json()},
                          {"split_sizes", sizes},
                          {"reason", reason}});
  }
  Json collectives = Json::array();
  for (const Plan::Collective& each : plan.collectives) {
    collectives.push_back({{"kind", each.kind},
                           {"axis", each.axis},
                           {"stage", each.stage},
                           {"reduction", each.reduction.empty() ? Json() : Json(each.reduction)},
                           {"group_size", each.group_size},
                           {"tensors", each.tensors},
                           {"bytes", each.bytes},
                           {"bytes_sent", each.bytes_sent},
                           {"messages_sent", each.messages_sent},
                           {"by_library", each.by_library},
                           {"per_step", each.per_step},
                           {"origin", each.origin}});
  }
  Json layouts = Json::array();
  for (const auto& [tensor, parts] : plan.layouts) {
    layouts.push_back({{"tensor", tensor}, {"parts", Json::array()}});
    for (const auto& [region, order, creator, path] : parts) {
      layouts.back()["parts"].push_back({{"region", region},
                                         {"order", order},
                                         {"creator", creator.empty() ? Json() : Json(creator)},
                                         {"path", path}});
    }
  }
  Json copies = Json::array();
  for (const auto& [kind, type, origin, bytes, times] : plan.copies) {
    copies.push_back({{"kind", kind}, {"type", type}, {"origin", origin}, {"bytes", bytes}, {"per_step", times}});
  }
  Json savings = Json::array();
  for (const auto& [kind, applies, detail] : plan.savings)
    savings.push_back({{"kind", kind}, {"applies", applies}, {"detail", detail}});
  return {{"replicas", plan.replicas},
          {"tensor_parallel", plan.tensor_parallel},
          {"pipeline", plan.pipeline},
          {"shard", plan.shard},
          {"accumulate", plan.accumulate},
          {"recompute", plan.recompute},
          {"trainable_parameters", plan.trainable_parameters},
          {"memory", toJson(plan.memory)},
          {"stages", stages},
          {"collectives", collectives},
          {"placements", placements},
          {"layouts", layouts},
          {"copies", copies},
          {"savings", savings},
          {"slow_paths", plan.slow_paths}};
}

std::string inUnits(int64_t bytes) {
  auto amount = static_cast<double>(bytes);
  for (const char* unit : {"B", "kB", "MB", "GB"}) {
    if (amount < 999.5) return fmt::format("{:.3g} {}", amount, unit);
    amount /= 1000;
  }
  return fmt::format("{:.1f} TB", amount);
}

std::string memorySection(const std::vector<Plan::Memory>& stages) {
  Table rows;
  for (const auto& [kind, bytes] : byKind({})) rows.push_back({kind});
  for (const Plan::Memory& stage : stages) {
    auto row = rows.begin();
    for (const auto& [kind, bytes] : byKind(stage)) (row++)->push_back(fmt::format("{:>9}", inUnits(bytes)));
  }
  return section(stages.size() > 1 ? "Memory per rank, by stage" : "Memory per rank", rows);
}

std::string placementsSection(const std::vector<Plan::Placement>& placements) {
  if (placements.empty()) return "";
  Table rows = {{"tensor", "stage", "split", "why"}};
  for (const auto& [tensor, stage, axis, sizes, reason] : placements) {
    const std::string split = axis ? fmt::format("axis {}: {}", *axis, fmt::join(sizes, " + ")) : "whole";
    rows.push_back({tensor, std::to_string(stage), split, reason});
  }
  return section("Placement", rows);
}

std::string collectivesSection(const Plan& plan, int64_t stage) {
  std::vector<Plan::Collective> collectives = plan.collectives;
  std::erase_if(collectives, [&](const Plan::Collective& each) { return each.stage != stage; });
  if (collectives.empty()) return "\nThere are no collectives.\n";
  Table rows = {{"kind", "axis", "times", "ranks", "tensors", "size", "by", "first for"}};
  int64_t messages = 0;
  int64_t count = 0;
  int64_t sent = 0;
  for (const Plan::Collective& each : collectives) {
    count += each.per_step;
    sent += each.per_step * each.bytes_sent;
    messages += each.per_step * each.messages_sent;
    rows.push_back({each.kind + (each.reduction.empty() ? "" : " (" + each.reduction + ")"), each.axis,
                    std::to_string(each.per_step), std::to_string(each.group_size), std::to_string(each.tensors),
                    inUnits(each.bytes), each.by_library ? "library" : "direct", each.origin});
  }
  const std::string whose = plan.stages.size() > 1 ? fmt::format(" of stage {}", stage) : "";
  return section(fmt::format("Collectives{}: {} per step, in which each rank sends {} in {} messages", whose, count,
                             inUnits(sent), messages),
                 rows);
}

std::string layoutsSection(const std::vector<Plan::Layout>& layouts) {
  Table rows = {{"tensor", "region", "order of axes", "chosen by"}};
  for (const auto& [tensor, parts] : layouts) {
    for (const auto& [region, order, creator, path] : parts) {
      const std::string way = path.empty() ? "" : fmt::format(", through {}", fmt::join(path, ", "));
      rows.push_back({tensor, region, order, creator.empty() ? "default" : creator + way});
    }
  }
  return section("Layouts", rows);
}

std::string savingsSection(const std::vector<Plan::Saving>& savings) {
  Table rows;
  for (const auto& [kind, applies, detail] : savings) rows.push_back({kind, applies ? "yes" : "no", detail});
  return rows.empty() ? "" : section("Skipped work, for the first examples", rows);
}

std::string copiesSection(const std::vector<Plan::Copy>& copies) {
  if (copies.empty()) return "\nThere are no copies.\n";
  Table rows = {{"kind", "times", "type", "size", "for"}};
  int64_t total = 0;
  for (const auto& [kind, type, origin, bytes, times] : copies) {
    total += times * bytes;
    rows.push_back({kind, std::to_string(times), type, inUnits(bytes), origin});
  }
  return section(fmt::format("Copies: {} per step", inUnits(total)), rows);
}

}  // namespace

std::string report(const Plan& plan, bool json) {
  if (json) return toText(toJson(plan));
  std::string text = fmt::format("{} trainable parameters, --replicas {}, ", plan.trainable_parameters, plan.replicas);
  if (!plan.placements.empty())
    text += fmt::format("--tensor-parallel {}, --pipeline {}, ", plan.tensor_parallel, plan.pipeline);
  text += fmt::format("--shard {}, --accumulate {}, --recompute {}\n", plan.shard, plan.accumulate, plan.recompute);
  text += savingsSection(plan.savings) + memorySection(plan.stages) + placementsSection(plan.placements);
  for (int64_t stage = 0; stage < std::ssize(plan.stages); ++stage) text += collectivesSection(plan, stage);
  Table slow;
  for (const std::string& sentence : plan.slow_paths) slow.push_back({sentence});
  if (!slow.empty()) text += section("Slow paths", slow);
  return text + layoutsSection(plan.layouts) + copiesSection(plan.copies);
}

std::string summary(const Evaluation& evaluation) {
  return fmt::format("loss {:.4f}", evaluation.loss) +
         (evaluation.accuracy ? fmt::format(", accuracy {:.4f}", *evaluation.accuracy) : "");
}

std::string report(const Evaluation& evaluation, bool json) {
  if (!json) return fmt::format("{} on {} examples\n", summary(evaluation), evaluation.examples);
  Json result = {{"loss", evaluation.loss}};
  if (evaluation.accuracy) result["accuracy"] = *evaluation.accuracy;
  result["examples"] = evaluation.examples;
  return toText(result);
}

std::string report(const Inspection& inspection, bool json) {
  if (json) return toText(toJson(inspection));
  Table trained;
  Table fixed;
  int scalars = 0;
  for (const Inspection::Tensor& tensor : inspection.tensors) {
    if (!tensor.trainable && tensor.shape.empty()) {
      ++scalars;
      continue;
    }
    const std::string name = tensor.name + (tensor.aliases.empty() ? "" : " (" + tensor.aliases[0] + ")");
    const std::string type = fmt::format("{}[{}]", tensor.dtype, fmt::join(tensor.shape, ","));
    (tensor.trainable ? trained : fixed).push_back({name, type, tensor.reason});
  }
  if (scalars > 0)
    fixed.push_back({fmt::format("{} scalar{}", scalars, scalars == 1 ? "" : "s"), "", "--json lists them"});
  Table unsupported;
  for (const auto& [name, count] : inspection.unsupported)
    unsupported.push_back({name, fmt::format("{} node{}", count, count == 1 ? "" : "s")});
  Table obstacles;
  for (const std::string& obstacle : inspection.obstacles) obstacles.push_back({obstacle});
  std::string opsets;
  for (const auto& [domain, version] : inspection.opsets)
    opsets += fmt::format("{}{} {}", opsets.empty() ? "" : ", ", domain, version);

  return "Opsets: " + printable(opsets) + "\n" + section("Inputs", portTable(inspection.inputs)) +
         section("Outputs", portTable(inspection.outputs)) +
         (inspection.scores.name == inspection.outputs.at(0).name
              ? ""
              : section("A loss reads", portTable({inspection.scores}))) +
         section(fmt::format("Would train: {} parameters", inspection.trainable_parameters), trained) +
         section("Would not train", fixed) + section("Unsupported operators", unsupported) +
         section("Obstacles to training", obstacles) +
         (unsupported.empty() && obstacles.empty() ? "\nEvery operator is supported.\n" : "");
}

}  // namespace onnxfit::cli
