#include "model/provenance.h"

#include <algorithm>

#include "base/json.h"
#include "base/notice.h"

namespace onnxfit {
namespace {

using Json = nlohmann::json;

constexpr const char* kLabelNames = "label_names";
constexpr const char* kPreparationInData = "preparation";
constexpr const char* kPreparationInModel = "onnxfit.preparation";
constexpr const char* kUltralyticsNames = "names";
constexpr const char* kCure = "Make it with `onnxfit prepare --like` the training data.";

/// None if it is anything but a list of strings: other programs may use the same key.
std::vector<std::string> parseNames(const std::string& text) {
  const Json list = parseJson(text);
  if (!list.is_array() || !std::ranges::all_of(list, &Json::is_string)) return {};
  return list.get<std::vector<std::string>>();
}

/// What of a preparation gives the inputs' numbers their meaning. Null for text, and if unknown.
Json scalingIn(const std::string& preparation) {
  const Json all = parseJson(preparation);
  if (!all.is_object()) return {};
  if (Json numbers = all.value("numbers", Json()); numbers.is_object()) {
    if (all.contains("original_columns")) numbers["columns"] = all.at("original_columns");
    return numbers;
  }
  const Json images = all.value("images", Json());
  Json pixels;
  for (const char* key : {"is_bgr", "scale", "mean", "std"}) {
    if (images.contains(key)) pixels[key] = images.at(key);
  }
  return pixels;
}

/// Ultralytics keeps a model's classes as a Python dict.
bool hasUltralyticsNames(const onnx::Model& model) {
  return onnx::metadataOf(model)[kUltralyticsNames].starts_with("{0:");
}

std::string toText(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string asPythonDict(const std::vector<std::string>& names) {
  std::string entries;
  for (size_t i = 0; i < names.size(); ++i) entries += fmt::format("{}{}: {}", i > 0 ? ", " : "", i, toText(names[i]));
  return "{" + entries + "}";
}

void requireSameInputs(const Provenance& trained, const Provenance& data) {
  if (trained.hasSameInputs(data)) return;
  reject("{}: its {} are not chosen and scaled like those of {}. {}", data.path,
         scalingIn(data.preparation).contains("columns") ? "columns" : "pixels", trained.path, kCure);
}

}  // namespace

Provenance Provenance::of(const ArrayFile& file, const EvalOptions& options) {
  const auto textsOf = [&](const char* name) {
    // Arrays in memory cannot hold strings, so they have the text's bytes.
    if (file.arrays.contains(name) && file.arrays.at(name).dtype() == DType::U8)
      return std::vector{std::string(asText(file.arrays.at(name).bytes()))};
    return file.texts.contains(name) ? file.texts.at(name) : std::vector<std::string>();
  };
  Provenance provenance{.path = file.path};
  if (const auto texts = textsOf(kPreparationInData); texts.size() == 1) provenance.preparation = texts[0];
  if (!options.labels.empty() && options.labels != "labels") return provenance;
  provenance.labelNames = textsOf(kLabelNames);
  // A safetensors file can only hold the list as JSON.
  if (provenance.labelNames.size() == 1) {
    if (auto names = parseNames(provenance.labelNames[0]); !names.empty()) provenance.labelNames = std::move(names);
  }
  return provenance;
}

Provenance Provenance::of(const onnx::Model& model, onnx::Metadata changes) {
  changes.merge(onnx::metadataOf(model));
  return {model.path, parseNames(changes[kLabelNames]), changes[kPreparationInModel]};
}

void Provenance::requireSameLabels(const Provenance& data) const {
  if (labelNames.empty()) return;
  const auto [theirs, ours] = std::ranges::mismatch(data.labelNames, labelNames);
  if (theirs == data.labelNames.end()) return;
  reject("{}: its class {} is \"{}\", but in {} {}. {}", data.path, theirs - data.labelNames.begin(), *theirs, path,
         ours == labelNames.end() ? "there is no such class" : fmt::format("it is \"{}\"", *ours), kCure);
}

bool Provenance::hasSameInputs(const Provenance& data) const {
  const Json ours = scalingIn(preparation);
  const Json theirs = scalingIn(data.preparation);
  return ours.is_null() || theirs.is_null() || ours == theirs;
}

void Provenance::requireSameMeaning(const Provenance& data) const {
  requireSameLabels(data);
  requireSameInputs(*this, data);
}

void Provenance::checkForPrediction(const Provenance& data, const Observer& observer) const {
  requireSameInputs(*this, data);
  try {
    requireSameLabels(data);
  } catch (const UserError& error) {
    warn(observer, "{} The outputs are in the order of the model's classes.", error.what());
  }
}

void forgetProvenance(const onnx::Model& model, onnx::Metadata& changes) {
  if (!Provenance::of(model, changes).labelNames.empty()) changes[kLabelNames] = "";
  if (hasUltralyticsNames(model)) changes[kUltralyticsNames] = "";
  changes[kPreparationInModel] = "";
}

onnx::Metadata tunedMetadata(const onnx::Model& model, onnx::Metadata changes, const Provenance& data) {
  const Provenance before = Provenance::of(model, changes);
  try {
    before.requireSameLabels(data);
  } catch (const UserError& error) {
    reject("{} For new classes, add --head classifier:{}.", error.what(), data.labelNames.size());
  }
  requireSameInputs(before, data);
  if (data.labelNames.size() > before.labelNames.size()) {
    changes[kLabelNames] = toText(data.labelNames);
    if (changes.contains(kUltralyticsNames)) changes[kUltralyticsNames] = asPythonDict(data.labelNames);
  }
  if (!data.preparation.empty()) changes[kPreparationInModel] = data.preparation;
  return changes;
}

}  // namespace onnxfit
