#include "model/adaptation.h"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "base/checksum.h"
#include "base/notice.h"
#include "model/head.h"
#include "model/peft_names.h"

namespace onnxfit {
namespace {

std::string checksumOfWeights(const onnx::Model& model, const LoraTargets& targets) {
  uint64_t sum = 0;
  for (const LoraTarget& target : targets) {
    sum = checksum(model.graph.storedTensor(target.layers[0].weight)->value.bytes(), sum);
    model.releasePages();
  }
  return fmt::format("{:016x}", sum);
}

LoraTargets targetsOf(const Adapter& adapter, const onnx::Model& model) {
  LoraTargets targets = possibleLoraTargets(model, model.graph.outputNames());
  std::erase_if(targets, [&](const LoraTarget& target) { return !adapter.tensors.contains(target.downName()); });
  return targets;
}

/// Why an adapter cannot belong to a model, or nothing.
std::string findMisfit(const Adapter& adapter, const onnx::Model& model, const LoraTargets& targets) {
  std::map<std::string, TensorType> places;
  for (const LoraTarget& target : targets) {
    const LinearLayer& layer = target.layers[0];
    if (!adapter.tensors.contains(target.upName())) return fmt::format("it lacks \"{}\"", target.upName());
    places[target.downName()] = {layer.dtype, {adapter.rank, layer.inputWidth}};
    places[target.upName()] = {layer.dtype, {target.outputWidth(), adapter.rank}};
  }
  for (const auto& [name, tensor] : adapter.tensors) {
    if (const onnx::TensorRecord* stored = model.graph.storedTensor(name)) places[name] = stored->value.type();
    if (!places.contains(name)) return fmt::format("the model has no place for its \"{}\"", name);
    if (places[name] == tensor.type()) continue;
    return fmt::format("its \"{}\" is {}, and the model needs {}", name, toString(tensor.type()),
                       toString(places[name]));
  }
  return adapter.baseChecksum == checksumOfWeights(model, targets) ? "" : "it was trained on other weights";
}

[[noreturn]] void rejectMisfit(const std::string& path, const onnx::Model& model, const std::string& reason) {
  reject("{} is not an adapter of {}: {}. Give the model that it was trained on.", path, model.path, reason);
}

}  // namespace

Adaptation::Adaptation(const onnx::Model& model, const onnx::Names& outputs, const TrainOptions& options,
                       std::optional<SavedHead> head, const onnx::Names& headTensors)
    : adapter_{.rank = options.lora.value(),
               .alpha = options.lora_alpha.value_or(options.lora.value()),
               .head = std::move(head)},
      lora_(chooseLoraTargets(model, outputs, options, headTensors), adapter_.rank, adapter_.alpha) {
  adapter_.tensors = lora_.initialFactors(options.seed);
  if (!options.adapter_out.empty()) adapter_.baseChecksum = checksumOfWeights(model, lora_.targets());
}

Adaptation::Adaptation(const onnx::Model& model, Adapter adapter, const std::string& path)
    : adapter_(std::move(adapter)), lora_(targetsOf(adapter_, model), adapter_.rank, adapter_.alpha) {
  if (const std::string misfit = findMisfit(adapter_, model, lora_.targets()); !misfit.empty()) {
    rejectMisfit(path, model, misfit);
  }
}

void Adaptation::applyTo(onnx::Model& model) const {
  lora_.attach(model, adapter_.tensors);
  for (const auto& [name, value] : adapter_.tensors) {
    onnx::TensorRecord& record = *model.graph.storedTensor(name);
    record.value = value;
    record.edited = true;
  }
}

std::string Adaptation::describe() const {
  const LoraTargets& targets = lora_.targets();
  std::string text = fmt::format("LoRA of rank {} and alpha {} changes {} weight{}.", adapter_.rank, adapter_.alpha,
                                 targets.size(), targets.size() == 1 ? "" : "s");
  const int64_t parts =
      std::ranges::count_if(targets, [](const LoraTarget& target) { return target.part.has_value(); });
  if (parts > 0) text += fmt::format(" Parts of a fused QKV weight: {}.", parts);
  if (const int64_t pruned = std::ranges::count(targets, true, &LoraTarget::keepsZeros); pruned > 0) {
    text += fmt::format(" Pruned, and so changed only where they are not zero: {}.", pruned);
  }
  return text;
}

void Adaptation::checkFormat(const StoredTensors& tensors, const std::string& path) const {
  if (!PeftAdapter::isFolder(path)) return;
  std::set<std::string> factors;
  for (const LoraTarget& target : targets()) factors.insert({target.downName(), target.upName()});
  for (const StoredTensor& tensor : tensors) {
    if (tensor.role != StoredTensor::Role::Trained || factors.contains(tensor.name)) continue;
    reject(
        "PEFT's format cannot hold \"{}\", which trains beside LoRA's factors. Give --adapter-out the path of a file.",
        tensor.name);
  }
  toPeft(adapter_, targets());
}

void Adaptation::writeAdapter(const onnx::Model& tuned, const StoredTensors& tensors, const onnx::Metadata& metadata,
                              const std::string& path) const {
  onnx::Names names = tensorNames();
  for (const StoredTensor& tensor : tensors) {
    const bool changes = tensor.role == StoredTensor::Role::Trained || tensor.role == StoredTensor::Role::Statistic;
    if (changes) names.push_back(tensor.name);
  }
  Adapter trained = adapter_;
  trained.modelMetadata = metadata;
  for (const std::string& name : names) trained.tensors[name] = tuned.graph.storedTensor(name)->value;
  PeftAdapter::isFolder(path) ? toPeft(trained, targets()).write(path) : trained.write(path);
}

void Adaptation::mergeInto(onnx::Model& tuned, const Observer& observer) const {
  lora_.merge(tuned, [&](const std::string& text) { notify(observer, "{}", text); });
}

Adapter readAdapterFor(onnx::Model& model, const std::string& path) {
  if (std::error_code ignored; PeftAdapter::isFolder(path) && !std::filesystem::exists(adapterFileOf(path), ignored))
    reject("{}: this is not a folder with PEFT's adapter_model.safetensors. Check the path.", path);
  const auto file = model.files.emplace_back(adapterFileOf(path), MappedFile::open(adapterFileOf(path))).second;
  if (PeftAdapter::isFolder(path)) {
    const PeftAdapter peft = PeftAdapter::read(path, file);
    Adapter adapter =
        within(path, [&] { return fromPeft(peft, possibleLoraTargets(model, model.graph.outputNames())); });
    // That format does not say which weights it is for.
    adapter.baseChecksum = checksumOfWeights(model, targetsOf(adapter, model));
    return adapter;
  }
  Adapter adapter = Adapter::read(path, file);
  if (adapter.head) within(path, [&] { HeadSpec::parse(adapter.head->head, adapter.head->pool); });
  if (adapter.head && !model.graph.definedNames().contains(adapter.head->source)) {
    rejectMisfit(path, model, fmt::format("the model has no \"{}\" for its head", adapter.head->source));
  }
  return adapter;
}

}  // namespace onnxfit
