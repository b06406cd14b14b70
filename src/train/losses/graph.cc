// A loss that an ONNX file of its own computes, as its first output. Each of its inputs is the model's output of that
// name, or else the data's array, or else one of the model's inner tensors.
#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"
#include "onnx/collectives.h"
#include "onnx/reader.h"
#include "train/losses/output.h"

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

class GraphLoss : public OutputLoss {
 public:
  GraphLoss(const ObjectiveContext& context, onnx::Model graph, InputRecords inputs, onnx::Names modelOutputs)
      : OutputLoss(context, std::move(modelOutputs)),
        graph_(std::move(graph)),
        records_(std::move(inputs)),
        labels_(context.options.labels) {}

  std::string file() const override { return graph_.path; }

  void addTargets(NamedTensors& arrays, const ArrayFile& file, const TensorType&) const override {
    for (const onnx::ValueRecord& record : records_) {
      if (std::ranges::count(tensors(), record.name) > 0) continue;
      const std::string name = nameInFile(arrayFor(record), file);
      const Tensor& array = file.get(name, fmt::format("an input of {} that is no tensor of the model", graph_.path));
      within(describeArray(file.path, name), [&] {
        if (!fitsDeclaredShape(record, array.shape())) {
          reject("its shape is {}, but {} takes {}", toString(array.shape()), graph_.path, record.describeShape());
        }
        arrays[arrayFor(record)] = convertLosslessly(array, onnx::computeType(record.dtype.value()));
      });
    }
  }

  std::string nameInFile(const std::string& array, const ArrayFile& /*file*/) const override {
    if (!array.starts_with(kArrayPrefix)) return array;
    const std::string input = array.substr(kArrayPrefix.size());
    return input == "labels" && !labels_.empty() ? labels_ : input;
  }

  LossTerms loss(const Values& values, const Batch& batch, const onnx::ImportSettings& given) const override {
    onnx::ImportSettings settings = given;
    settings.examples = batch.examples;
    settings.leafValue = [](const Node& /*leaf*/) -> Tensor {
      reject("a shape or a setting depends on the values of an input, which a loss does not support");
    };
    Graph& graph = values.at(0).graph();
    onnx::Importer importer(graph_, graph, settings);
    const Values result = within(graph_.path, [&] {
      auto output = values.begin();
      for (const onnx::ValueRecord& record : records_) {
        const Value array = batch.inputOf(graph, arrayFor(record));
        importer.bind(record.name, array ? array : asDeclared(*output++, record));
      }
      return importer.lower({graph_.graph.outputs[0].name});
    });
    return meanOf(result[0], batch);
  }

 private:
  onnx::Model graph_;
  InputRecords records_;  // Of that graph's inputs.
  std::string labels_;
};

}  // namespace

std::unique_ptr<Objective> makeGraphLoss(const ObjectiveContext& context) {
  if (!context.options.model_output.empty())
    reject("--model-output has no use: a loss graph's inputs name what it reads");
  onnx::Model graph = onnx::readModel(context.argument);
  graph.plugins = context.model.plugins;
  InputRecords inputs = ModelInputs(graph, {graph.graph.outputs.at(0).name}).records;
  if (onnx::usesCollectives(graph)) reject("{}: a loss cannot contain collectives. Put them in the model.", graph.path);
  const onnx::Names offered = context.model.graph.outputNames();
  onnx::Names read;
  for (const onnx::ValueRecord& input : inputs) {
    const bool isInner = !context.sample.contains(input.name) &&
                         context.model.graph.producerOf(input.name) != nullptr &&
                         (input.name != "labels" || context.options.labels.empty());
    if (isInner || std::ranges::count(offered, input.name) > 0) read.push_back(input.name);
  }
  if (read.empty()) {
    reject(
        "{}: the loss reads none of the model's outputs, which are {}, and no inner tensor. Give its inputs their "
        "names.",
        graph.path, quotedList(offered));
  }
  return std::make_unique<GraphLoss>(context, std::move(graph), std::move(inputs), std::move(read));
}

}  // namespace onnxfit
