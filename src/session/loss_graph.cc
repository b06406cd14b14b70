#include "session/loss_graph.h"

#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"
#include "onnx/collectives.h"
#include "onnx/reader.h"
#include "session/feeds.h"

namespace onnxfit {
namespace {

constexpr std::string_view kArrayPrefix = "onnxfit::loss/";

std::string arrayFor(const onnx::ValueRecord& record) { return std::string(kArrayPrefix) + record.name; }

/// The model's output as the loss declares it. Only the width of a float may differ.
Value asDeclared(Value output, const onnx::ValueRecord& record) {
  const DType dtype = onnx::computeType(record.dtype.value());
  within(fmt::format("the model's output \"{}\"", record.name), [&] {
    if (!fitsDeclaredShape(record, output.shape()) ||
        (dtype != output.dtype() && !(isFloat(dtype) && isFloat(output.dtype())))) {
      reject("it is {}, but the loss takes {} {}", toString(output.type()), nameOf(dtype), record.describeShape());
    }
  });
  return cast(output, dtype);
}

}  // namespace

LossGraph::LossGraph(const std::string& path, const onnx::Model& model, std::string labels)
    : graph_(onnx::readModel(path)), labels_(std::move(labels)) {
  const onnx::Names result = {graph_.graph.outputs.at(0).name};
  requireSupported(graph_, result);
  if (onnx::usesCollectives(graph_)) reject("{}: a loss cannot contain collectives. Put them in the model.", path);
  const onnx::Names offered = model.graph.outputNames();
  for (const onnx::ValueRecord& record : neededInputs(graph_, result)) {
    const bool isOutput = std::ranges::count(offered, record.name) > 0;
    (isOutput ? fromModel_ : fromData_).push_back(record);
    if (isOutput) modelOutputs_.push_back(record.name);
  }
  if (modelOutputs_.empty()) {
    reject("{}: the loss reads none of the model's outputs, which are {}. Give its inputs their names.", path,
           quotedList(offered));
  }
}

NamedTensors LossGraph::arraysFrom(const ArrayFile& file) const {
  NamedTensors arrays;
  for (const onnx::ValueRecord& record : fromData_) {
    const std::string name = nameInFile(arrayFor(record));
    const Tensor& array = file.get(name, fmt::format("an input of {} that is no output of the model", graph_.path));
    within(describeArray(file.path, name), [&] {
      if (!fitsDeclaredShape(record, array.shape())) {
        reject("its shape is {}, but {} takes {}", toString(array.shape()), graph_.path, record.describeShape());
      }
      arrays[arrayFor(record)] = convertLosslessly(array, onnx::computeType(record.dtype.value()));
    });
  }
  return arrays;
}

std::string LossGraph::nameInFile(const std::string& array) const {
  if (!array.starts_with(kArrayPrefix)) return array;
  const std::string input = array.substr(kArrayPrefix.size());
  return input == "labels" && !labels_.empty() ? labels_ : input;
}

Value LossGraph::lower(const Values& outputs, const Batch& batch, onnx::ImportSettings settings) const {
  settings.examples = batch.examples;
  settings.leafValue = [](const Node& /*leaf*/) -> Tensor {
    reject("a shape or a setting depends on the values of an input, which a loss does not support");
  };
  Graph& graph = outputs.at(0).graph();
  onnx::Importer importer(graph_, graph, settings);
  return within(graph_.path, [&] {
    for (size_t i = 0; i < outputs.size(); ++i)
      importer.bind(fromModel_[i].name, asDeclared(outputs[i], fromModel_[i]));
    for (const onnx::ValueRecord& record : fromData_) {
      importer.bind(record.name, input(graph, arrayFor(record), batch.typeOf(arrayFor(record))));
    }
    return importer.lower({graph_.graph.outputs[0].name})[0];
  });
}

}  // namespace onnxfit
