// Lowers a model for its declared inputs, and has the oracle compute it, which shows what the shape rules let through.
#include "base/limits.h"
#include "ir/builder.h"
#include "ir/verify.h"
#include "onnx/importer.h"
#include "onnx/reader.h"
#include "support.h"

namespace onnxfit::fuzz {
namespace {

Tensor smallNumbers(const Node& leaf) {
  if (leaf.types[0].size() > kMostFoldedElements) reject("there is no such data");
  Tensor numbers(leaf.types[0]);
  for (int64_t i = 0; i < numbers.size(); ++i) numbers.setInteger(i, (i + 1) % 3);
  return numbers;
}

TensorType typeOf(const onnx::ValueRecord& input) {
  TensorType type{onnx::computeType(input.dtype.value_or(DType::F32))};
  for (const onnx::Dimension& dim : input.shape.value_or(std::vector<onnx::Dimension>())) {
    type.shape.push_back(dim.size.value_or(2));
  }
  return type;
}

}  // namespace

void testInput(std::string_view bytes) {
  const onnx::Model model = onnx::readModel(scratchFile("model.onnx", bytes));
  const onnx::Mode mode = model.irVersion % 2 == 0 ? onnx::Mode::AsExported : onnx::Mode::Training;
  Graph graph;
  onnx::Importer importer(model, graph, {.mode = mode, .leafValue = smallNumbers});
  for (const onnx::ValueRecord& record : model.graph.requiredInputs()) {
    importer.bind(record.name, input(graph, "input " + record.name, typeOf(record)));
  }
  const Values outputs = importer.lower(model.graph.outputNames());
  verify(graph);
  reference::Evaluator evaluate(smallNumbers);
  for (Value output : outputs) {
    if (evaluate(output).type() != output.type())
      fail("the oracle and the shape rule disagree on {}", nameOf(output.op()));
  }
}

}  // namespace onnxfit::fuzz
