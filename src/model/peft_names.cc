#include "model/peft_names.h"

#include <algorithm>

#include "base/error.h"

namespace onnxfit {
namespace {

/// The builder of onnxruntime-genai has its own name for attention, and fuses the source's three projections.
bool isFromBuilder(const LinearLayer& layer) { return layer.weight.find(".MatMul.weight") != std::string::npos; }

/// Empty if the file does not tell.
std::string moduleOf(const LinearLayer& layer) {
  constexpr std::string_view kSuffix = ".weight";
  std::string name = layer.aliases.back().empty() ? layer.weight : layer.aliases.back();
  if (!name.ends_with(kSuffix)) return "";
  name.resize(name.size() - kSuffix.size());
  const size_t attention = isFromBuilder(layer) ? name.find(".attn.") : std::string::npos;
  return attention == std::string::npos ? name : name.insert(attention + 1, "self_");
}

/// An export may have a wrapper around the source's model, or be a part of it.
bool mayBeSame(const std::string& a, const std::string& b) {
  return a == b || a.ends_with("." + b) || b.ends_with("." + a);
}

}  // namespace

PeftAdapter toPeft(const Adapter& adapter, const LoraTargets& targets) {
  PeftAdapter peft{adapter.rank, adapter.alpha};
  for (const LoraTarget& target : targets) {
    const LinearLayer& layer = target.layers[0];
    const std::string module = moduleOf(layer);
    const auto require = [&](bool holds, std::string_view fault) {
      if (holds) return;
      reject("PEFT's format cannot hold the change to \"{}\": {}. Give --adapter-out the path of a file.", layer.weight,
             fault);
    };
    const auto add = [&](const std::string& name, const Tensor& up) {
      const bool isNew =
          peft.modules.try_emplace(name, PeftAdapter::Factors{adapter.tensors.at(target.downName()), up}).second;
      require(isNew, "another layer has its name");
    };
    require(!module.empty(), "the file does not say which module it came from");
    require(!target.keepsZeros, "it is pruned");
    require(!target.part || isFromBuilder(layer), "it is for a part of the layer");
    peft.areWeightsByInput |= !layer.isStoredByOutput && layer.weight == module + ".weight";
    const Tensor& up = adapter.tensors.at(target.upName());
    if (target.part) {
      add(namesOfPart(module, target.part->role)[0], up);
    } else if (isFromBuilder(layer) && !layer.parts.empty()) {
      for (const QkvPart& part : layer.parts)
        add(namesOfPart(module, part.role)[0],
            up.strided({part.width, adapter.rank}, {adapter.rank, 1}, part.first * adapter.rank));
    } else {
      add(module, up);
    }
  }
  return peft;
}

Adapter fromPeft(const PeftAdapter& peft, const LoraTargets& targets) {
  std::vector<std::pair<std::string, const LoraTarget*>> places;
  for (const LoraTarget& target : targets) {
    const std::string module = moduleOf(target.layers[0]);
    if (target.keepsZeros || module.empty()) continue;
    for (const std::string& name : target.part ? namesOfPart(module, target.part->role) : onnx::Names{module})
      places.emplace_back(name, &target);
  }
  Adapter adapter{peft.rank, peft.alpha};
  for (const auto& entry : peft.modules) {
    const auto& [module, factors] = entry;
    auto found = std::ranges::find_if(places, [&](const auto& place) { return place.first == entry.first; });
    const auto fits = [&](const auto& place) { return mayBeSame(place.first, entry.first); };
    if (found == places.end() && std::ranges::count_if(places, fits) == 1) found = std::ranges::find_if(places, fits);
    if (found == places.end() || adapter.tensors.contains(found->second->downName()))
      reject("the model has no layer of its own for \"{}\". Give the model that the adapter was trained on.", module);
    const LoraTarget& target = *found->second;
    adapter.tensors[target.downName()] = factors.down.converted(target.layers[0].dtype);
    adapter.tensors[target.upName()] = factors.up.converted(target.layers[0].dtype);
  }
  return adapter;
}

}  // namespace onnxfit
