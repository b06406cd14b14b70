#include "model/lora_targets.h"

#include <algorithm>

#include "base/error.h"
#include "base/glob.h"
#include "model/weights.h"

namespace onnxfit {
namespace {

LoraTarget partOf(LoraTarget target, const QkvPart& part) {
  target.name += fmt::format(".{}", part.role);
  target.part = part;
  return target;
}

LoraTarget keepingZeros(LoraTarget target) {
  target.name += ".pruned";
  target.keepsZeros = true;
  return target;
}

/// Those on which all its layers agree.
QkvParts partsOf(const LoraTarget& target) {
  const QkvParts& parts = target.layers[0].parts;
  return std::ranges::count(target.layers, parts, &LinearLayer::parts) == std::ssize(target.layers) ? parts
                                                                                                    : QkvParts();
}

onnx::Names namesOf(const LoraTarget& target) {
  onnx::Names names;
  for (const LinearLayer& layer : target.layers) {
    names.push_back(layer.weight);
    std::ranges::copy_if(layer.aliases, back_inserter(names), [](const std::string& name) { return !name.empty(); });
  }
  return names;
}

bool matchesAny(const std::string& glob, const onnx::Names& names) {
  return std::ranges::any_of(names, [&](const std::string& name) { return matchesGlob(glob, name); });
}

/// The roles of the parts that a glob matches.
std::string rolesMatching(const std::string& glob, const LoraTarget& target) {
  std::string roles;
  for (const QkvPart& part : partsOf(target)) {
    const auto fits = [&](const std::string& name) { return matchesAny(glob, namesOfPart(name, part.role)); };
    if (std::ranges::any_of(namesOf(target), fits)) roles += part.role;
  }
  return roles;
}

/// What the globs choose of each target.
struct Choice {
  bool isWhole = false;
  std::string roles;
};

/// A glob that tells the parts apart means those parts, though '*v_proj*' also matches "qkv_proj". One that does not,
/// such as '*proj*', means the layers that really have such a name, if there are any. Returns whether it matched.
bool choose(const std::string& glob, const LoraTargets& targets, std::vector<Choice>& choices) {
  bool hasMatched = false;
  std::vector<size_t> inAllParts;
  for (size_t i = 0; i < targets.size(); ++i) {
    const std::string roles = rolesMatching(glob, targets[i]);
    if (roles.size() == 1 || roles.size() == 2) {
      choices[i].roles += roles;
      hasMatched = true;
    } else if (matchesAny(glob, namesOf(targets[i]))) {
      choices[i].isWhole = hasMatched = true;
    } else if (!roles.empty()) {
      inAllParts.push_back(i);
    }
  }
  if (hasMatched) return true;
  for (const size_t i : inAllParts) choices[i].roles = "qkv";
  return !inAllParts.empty();
}

LoraTargets matching(const LoraTargets& targets, const onnx::Names& globs) {
  std::vector<Choice> choices(targets.size());
  for (const std::string& glob : globs) {
    if (choose(glob, targets, choices)) continue;
    onnx::Names known;
    for (const LoraTarget& target : targets) {
      const LinearLayer& layer = target.layers[0];
      known.push_back(layer.aliases.back().empty() ? layer.weight : layer.aliases.back());
    }
    reject("--lora-target \"{}\" matches no linear layer of the model. They are {}.", glob, quotedList(known));
  }
  LoraTargets chosen;
  for (size_t i = 0; i < targets.size(); ++i) {
    if (choices[i].isWhole) chosen.push_back(targets[i]);
    for (const QkvPart& part : choices[i].isWhole ? QkvParts() : partsOf(targets[i])) {
      if (choices[i].roles.find(part.role) != std::string::npos) chosen.push_back(partOf(targets[i], part));
    }
  }
  return chosen;
}

/// Leaves out those that fit, unless all do.
void leaveOut(LoraTargets& targets, const std::function<bool(const LoraTarget&)>& fits) {
  if (!std::ranges::all_of(targets, fits)) std::erase_if(targets, fits);
}

/// One for each weight and orientation, without parts or a mask.
LoraTargets wholeTargets(const onnx::Model& model, const onnx::Names& outputs) {
  std::set<std::string> taken = model.graph.definedNames();
  std::map<std::pair<std::string, bool>, size_t> places;
  LoraTargets targets;
  for (LinearLayer& layer : findLinearLayers(model, outputs)) {
    const auto [place, isNew] = places.try_emplace({layer.weight, layer.isStoredByOutput}, targets.size());
    if (isNew) {
      LoraTarget& target = targets.emplace_back(LoraTarget{layer.weight});
      for (int number = 2; taken.contains(target.downName()) || taken.contains(target.upName()); ++number) {
        target.name = fmt::format("{}_{}", layer.weight, number);
      }
      taken.insert(target.downName());
    }
    targets[place->second].layers.push_back(std::move(layer));
  }
  return targets;
}

}  // namespace

LoraTargets possibleLoraTargets(const onnx::Model& model, const onnx::Names& outputs) {
  LoraTargets targets;
  for (const LoraTarget& whole : wholeTargets(model, outputs)) {
    LoraTargets forms = {whole};
    for (const QkvPart& part : partsOf(whole)) forms.push_back(partOf(whole, part));
    for (const LoraTarget& form : forms) targets.insert(targets.end(), {form, keepingZeros(form)});
  }
  return targets;
}

LoraTargets chooseLoraTargets(const onnx::Model& model, const onnx::Names& outputs, const TrainOptions& options,
                              const onnx::Names& head) {
  const onnx::Names& globs = options.lora_target;
  LoraTargets targets = wholeTargets(model, outputs);
  std::erase_if(targets, [&](const LoraTarget& target) {
    const std::string& weight = target.layers[0].weight;
    const bool isEarlierFactor = weight.ends_with(".lora_A") || weight.ends_with(".lora_B");
    return std::ranges::none_of(target.layers, &LinearLayer::isNeeded) || isEarlierFactor ||
           std::ranges::count(head, weight) > 0;
  });
  if (targets.empty()) {
    reject(
        "{}: --lora finds no linear layer, which is a MatMul, Gemm, MatMulNBits or Attention on a stored matrix, "
        "outside any function. Choose the weights to train with --train instead.",
        model.path);
  }
  const StoredTensors tensors = findWeights(model, outputs);
  const auto weightOf = [&](const LoraTarget& target) -> const StoredTensor* {
    const auto found = std::ranges::find(tensors, target.layers[0].weight, &StoredTensor::name);
    return found == tensors.end() ? nullptr : &*found;
  };
  if (globs.empty()) {
    leaveOut(targets, [&](const LoraTarget& target) {
      return weightOf(target) != nullptr && weightOf(target)->role == StoredTensor::Role::Constant;
    });
    leaveOut(targets,
             [](const LoraTarget& target) { return std::ranges::all_of(target.layers, &LinearLayer::isLast); });
  } else {
    targets = matching(targets, globs);
  }
  for (LoraTarget& target : targets) {
    // Nothing is merged into a quantised weight, so its zeros are safe.
    const StoredTensor* weight = target.layers[0].isQuantised ? nullptr : weightOf(target);
    if (weight != nullptr && weight->isPruned && !weight->matchesAny(options.train_zeros))
      target = keepingZeros(target);
  }
  return targets;
}

}  // namespace onnxfit
