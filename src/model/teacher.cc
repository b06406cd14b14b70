#include "model/teacher.h"

#include <algorithm>

#include "base/error.h"
#include "model/encoding.h"
#include "model/provenance.h"
#include "onnx/editor.h"
#include "onnx/reader.h"

namespace onnxfit {
namespace {

constexpr const char* kTeacherPrefix = "onnxfit::teacher/";

onnx::Model readTeacher(const std::string& path, const InputRecords& studentInputs, const ArrayFile& sample,
                        const PluginOperators& plugins) {
  onnx::Model model = onnx::readModel(path);
  model.plugins = plugins;
  if (const std::string preparation = Provenance::of(sample, {}).preparation; lacksEncoding(model, preparation))
    within(path, [&] { addEncoding(model, preparation); });
  std::map<std::string, std::string> names;
  for (const StoredTensor& tensor : frozenWeights(model, model.graph.outputNames())) {
    if (tensor.role != StoredTensor::Role::Constant) names[tensor.name] = kTeacherPrefix + tensor.name;
  }
  const InputRecords inputs = model.graph.requiredInputs();
  if (inputs.size() == 1 && studentInputs.size() == 1 && !sample.contains(inputs[0].name)) {
    names[studentInputs[0].name] = kTeacherPrefix + studentInputs[0].name;
    names[inputs[0].name] = studentInputs[0].name;
  }
  onnx::rename(model.graph, names);
  return model;
}

std::string targetOf(const onnx::Model& model, const std::string& wish) {
  return chooseOutput(model, std::ranges::count(model.graph.outputNames(), wish) > 0 ? wish : "");
}

}  // namespace

Teacher::Teacher(const std::string& path, const std::string& wish, const InputRecords& studentInputs,
                 const ArrayFile& sample, const PluginOperators& plugins)
    : model_(readTeacher(path, studentInputs, sample, plugins)),
      output_(targetOf(model_, wish)),
      signature_(Signature::of(model_, {output_}, sample)),
      weights_(frozenWeights(model_, {output_})) {
  if (!signature_.failure.empty()) reject("--teacher {} cannot take this data: {}", path, signature_.failure);
  std::erase_if(weights_, [](const StoredTensor& tensor) { return tensor.role == StoredTensor::Role::Constant; });
  for (StoredTensor& tensor : weights_) tensor.isOfTeacher = true;
}

Value Teacher::importInto(Imported& student, const Batch& batch) const {
  std::map<std::string, Value> named = std::move(student.named);
  const Value target = importBeside(student, model_, weights_, output_, batch, inputs().roles);
  // What has a name can be computed once for all epochs.
  for (const auto& [name, value] : student.named) {
    if (facts().isIndependent == Answer::Yes) named[kTeacherPrefix + name] = value;
  }
  student.named = std::move(named);
  return target;
}

}  // namespace onnxfit
