#include "model/encoding.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "onnx/editor.h"

namespace onnxfit {
namespace {

using Json = nlohmann::json;
using Reals = std::vector<double>;
using onnx::AttributeRecord;
using onnx::intAttribute;
using onnx::ValueRecord;

constexpr std::string_view kPath = "/onnxfit/encoding/";
constexpr const char* kDomain = "ai.onnx.ml";
constexpr int kVersion = 1;

Json encodingIn(const std::string& preparation) {
  const Json all = parseJson(preparation);
  const Json numbers = all.is_object() ? all.value("numbers", Json()) : Json();
  return numbers.is_object() ? numbers.value("encoding", Json()) : Json();
}

class Encoder {
 public:
  explicit Encoder(onnx::Model& model) : model_(model), graph_(model.graph), editor_(model) {}

  /// Replaces an input with those of its parts.
  void encodeInput(const Json& spec) {
    const std::string name = spec.at("name");
    const auto place = std::ranges::find(graph_.inputs, name, &ValueRecord::name) - graph_.inputs.begin();
    if (place == std::ssize(graph_.inputs) || !graph_.inputs[place].dtype)
      reject("it was prepared for a model with the input \"{}\", which {} lacks", name, model_.path);
    const ValueRecord old = graph_.inputs[place];
    const std::string result = editor_.freshName(named("Input"));
    onnx::rename(graph_, {{name, result}});
    const auto first = std::ssize(graph_.nodes);

    const Shape row = spec.at("shape");
    const onnx::Dimension examples = old.shape && !old.shape->empty() ? old.shape->front() : onnx::Dimension();
    std::vector<ValueRecord> inputs;
    onnx::Names parts;
    for (const Json& part : spec.at("parts")) {
      ValueRecord& input = inputs.emplace_back(ValueRecord{freed(part.at("name")), DType::F32, {{examples}}});
      input.isString = part.contains("categories");
      if (input.isString || old.dtype == DType::F64) input.dtype = input.isString ? DType::U64 : DType::F64;
      const Shape shape = part.at("shape");
      for (const int64_t size : shape) input.shape.value().push_back({.size = size});
      parts.push_back(input.isString ? encodeCategories(input.name, part)
                                     : encodeNumbers(asMatrix(input, shape), part));
    }
    std::string x = parts.size() == 1 ? parts[0] : add("Concat", parts, {intAttribute("axis", 1)});
    if (row.size() != 1) x = reshaped(x, row);
    cast(x, old.dtype.value());
    graph_.nodes.back().outputs = {result};

    std::rotate(graph_.nodes.begin(), graph_.nodes.begin() + first, graph_.nodes.end());
    graph_.inputs.insert(graph_.inputs.erase(graph_.inputs.begin() + place), inputs.begin(), inputs.end());
  }

  /// The layers then learn the amounts in their deviations from the mean.
  void decodeOutput(const Json& spec) {
    const std::string name = graph_.outputs.at(0).name;
    const std::string inner = editor_.renameAside(name, named("Output"));
    Reals offsets = spec.at("mean");
    for (size_t i = 0; i < offsets.size(); ++i) offsets[i] /= -spec.at("std").at(i).get<double>();
    addOfMl("Scaler", inner, {onnx::realsAttribute("offset", offsets), onnx::realsAttribute("scale", spec.at("std"))});
    graph_.nodes.back().outputs = {graph_.outputs[0].name = name};
  }

 private:
  static std::string named(std::string_view what) { return fmt::format("{}{}", kPath, what); }

  /// Gives another name to any inner tensor that has a column's.
  std::string freed(const std::string& name) {
    const auto has = [&](const auto& records) { return std::ranges::count(records, name, &ValueRecord::name) > 0; };
    if (has(graph_.outputs) || has(graph_.requiredInputs()))
      reject("the column \"{}\" has the name of another input or an output of {}. Rename it.", name, model_.path);
    if (graph_.definedNames().contains(name)) onnx::rename(graph_, {{name, editor_.freshName("original_" + name)}});
    return name;
  }

  std::string add(const std::string& type, onnx::Names inputs, std::vector<AttributeRecord> attributes = {}) {
    return editor_.addNode(named(type), type, std::move(inputs), std::move(attributes));
  }
  std::string addOfMl(const std::string& type, const std::string& x, std::vector<AttributeRecord> attributes) {
    std::string result = add(type, {x}, std::move(attributes));
    graph_.nodes.back().domain = kDomain;
    model_.areOpsetsEdited |= model_.opsets.try_emplace(kDomain, 1).second;
    return result;
  }
  std::string cast(const std::string& x, DType dtype) {
    return add("Cast", {x}, {intAttribute("to", onnx::codeOf(dtype))});
  }
  std::string reshaped(const std::string& x, const Shape& row) {
    const Tensor shape = Tensor::ofInts({DType::I64, {std::ssize(row) + 1}}, joined({-1}, row));
    return add("Reshape", {x, editor_.addInitializer(named("shape"), shape)});
  }
  std::string asMatrix(const ValueRecord& input, const Shape& row) {
    const std::string x = input.dtype == DType::F32 ? input.name : cast(input.name, DType::F32);
    return row.size() == 1 ? x : reshaped(x, {elementCount(row)});
  }

  std::string encodeNumbers(std::string x, const Json& part, double missing = NAN) {
    x = addOfMl("Imputer", x,
                {onnx::realsAttribute("imputed_value_floats", part.at("fill")),
                 {.name = "replaced_value_float", .kind = AttributeRecord::kFloat, .reals = {missing}}});
    if (!part.contains("std")) return x;
    Reals scales = part.at("std");
    for (double& scale : scales) scale = 1 / scale;
    return addOfMl("Scaler", x,
                   {onnx::realsAttribute("offset", part.at("mean")), onnx::realsAttribute("scale", scales)});
  }

  /// A missing or unknown category is all zeros, or the number that fills in for it.
  std::string encodeCategories(const std::string& x, const Json& part) {
    const AttributeRecord categories = onnx::textsAttribute("cats_strings", part.at("categories"));
    if (!part.contains("fill")) return add("Flatten", {addOfMl("OneHotEncoder", x, {categories})});
    const AttributeRecord numbers = onnx::intsAttribute("cats_int64s", range(0, std::ssize(categories.texts)));
    const std::string number = addOfMl("CategoryMapper", x, {categories, numbers, intAttribute("default_int64", -1)});
    return encodeNumbers(cast(number, DType::F32), part, -1);
  }

  onnx::Model& model_;
  onnx::GraphRecord& graph_;
  onnx::Editor editor_;
};

}  // namespace

bool lacksEncoding(const onnx::Model& model, const std::string& preparation) {
  const auto isOurs = [](const onnx::NodeRecord& node) { return node.name.starts_with(kPath); };
  return !preparation.empty() && std::ranges::none_of(model.graph.nodes, isOurs) && !encodingIn(preparation).is_null();
}

void addEncoding(onnx::Model& model, const std::string& preparation) {
  try {
    const Json spec = encodingIn(preparation);
    if (spec.at("version") != kVersion)
      reject("its encoding has format {}, and this onnxfit reads {}. Upgrade onnxfit.", spec["version"].dump(),
             kVersion);
    Encoder encoder(model);
    for (const Json& input : spec.at("inputs")) encoder.encodeInput(input);
    if (spec.contains("output")) encoder.decodeOutput(spec.at("output"));
  } catch (const Json::exception&) {
    reject("its record of how it was prepared is damaged. Prepare the data again.");
  }
}

}  // namespace onnxfit
