#include "model/import.h"

#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/text.h"
#include "onnx/packed.h"

namespace onnxfit {
namespace {

using Role = StoredTensor::Role;

const StoredTensor& named(const StoredTensors& tensors, const std::string& name) {
  return *std::ranges::find(tensors, name, &StoredTensor::name);
}

/// Applies a model to inputs, once or again and again, in one graph.
class Application {
 public:
  Application(const onnx::Model& model, const StoredTensors& tensors, onnx::ImportSettings settings, const Batch& batch,
              const Feeding& feeding, Imported& result)
      : model_(model),
        tensors_(tensors),
        settings_(std::move(settings)),
        batch_(batch),
        feeding_(feeding),
        result_(result),
        records_(model.graph.requiredInputs()) {
    settings_.examples = batch.examples;
    settings_.leafValue = std::bind_front(&Application::leafValue, this);
  }

  /// The batch's arrays, with the examples on the first axis.
  InputValues fedValues() const {
    InputValues values;
    for (const auto& [name, array] : batch_.arrays) values[name] = batch_.inputOf(result_.graph, name);
    if (feeding_.editInputs) feeding_.editInputs(values);
    return values;
  }

  /// All the model's inputs, in its own layout.
  InputValues complete(InputValues values) const {
    for (const auto& [name, facts] : feeding_.roles) {
      if (!batch_.arrays.contains(name)) continue;
      if (batch_.movedAxes.contains(name) && facts.exampleAxis)
        values[name] = moveAxis(values[name], 0, *facts.exampleAxis);
      if (facts.role != InputRole::CacheSwitch) continue;
      // As a constant, the switch selects one decoder. As an Input, it would run both.
      values[name] = constant(result_.graph, (result_.knownInputs[name] = batch_.arrays.at(name)).reshaped({1}));
    }
    addImpliedInputs(records_, feeding_.roles, values);
    return values;
  }

  Values lower(const InputValues& inputs, const onnx::Names& wanted) const {
    Graph& graph = result_.graph;
    onnx::ImportSettings settings = settings_;
    if (feeding_.isPaddingOurs) settings.realTokens = realTokensIn(inputs);
    onnx::Importer importer(model_, graph, settings);
    for (const auto& [name, value] : inputs) importer.bind(name, value);
    for (const StoredTensor& tensor : tensors_) {
      if (tensor.role == Role::Constant) continue;
      const StoredTensor& original = originalOf(tensor, tensors_);
      const Value value = state(graph, original.name, stateType(original));
      if (tensor.hasShadow()) {
        const TensorType type = tensor.unpacked ? TensorType{DType::F32, tensor.unpacked->shape} : tensor.value.type();
        const Value any = reshape(cast(sliceAxis(flat(value), 0, 0, 1), type.dtype), {});
        importer.bind(tensor.name, broadcast(any, type.shape), {.shadow = value, .range = tensor.grid.value().range});
        continue;
      }
      importer.bind(tensor.name, tensor.unpacked           ? onnx::unpackFourBits(value, *tensor.unpacked)
                                 : tensor.isTransposedCopy ? transposeMatrix(value)
                                                           : value);
    }
    Values values = within(model_.path, [&] { return importer.lower(wanted); });
    result_.named = importer.tensors();
    for (const auto& [name, value] : importer.statistics()) {
      std::erase_if(graph.updates, [&, &state = name](const NamedValue& update) { return update.name == state; });
      if (named(tensors_, name).role == Role::Statistic) graph.updates.push_back({name, value});
    }
    return values;
  }

  /// Lowers the batch as the next chunks of one sequence. Gradients reach back to its first row.
  Values lowerSequence(const onnx::Names& wanted) {
    const InputValues fed = fedValues();
    const Value continues = batch_.inputOf(result_.graph, kContinuesInput);
    const int64_t turns = feeding_.carry == Carry::ByRow ? batch_.examples : 1;
    settings_.examples /= turns;
    onnx::Names states;
    onnx::Names names = wanted;
    for (const auto& [name, facts] : feeding_.roles) {
      if (facts.role != InputRole::State) continue;
      states.push_back(name);
      names.push_back(facts.nextState);
    }
    std::vector<Values> rows(wanted.size());
    Values last;
    for (int64_t turn = 0; turn < turns; ++turn) {
      InputValues inputs = fed;
      for (auto& [name, value] : inputs) {
        const bool hasRows =
            value.rank() > 0 && (!feeding_.roles.contains(name) || feeding_.roles.at(name).exampleAxis);
        if (hasRows && turns > 1) value = sliceAxis(value, 0, turn, 1);
      }
      inputs = complete(inputs);
      for (size_t i = 0; i < states.size(); ++i) {
        Value& value = inputs.at(states[i]);
        if (turn > 0) value = reshape(last[wanted.size() + i], value.shape());
        if (turn == 0 && continues)
          value =
              select(continues, state(result_.graph, carriedStateName(states[i], settings_.mode), value.type()), value);
      }
      last = lower(inputs, names);
      for (size_t i = 0; i < wanted.size(); ++i) rows[i].push_back(last[i]);
    }
    for (size_t i = 0; i < states.size() && continues; ++i) {
      const TensorType type = typeOfState(*std::ranges::find(records_, states[i], &onnx::ValueRecord::name), 1);
      result_.graph.updates.push_back(
          {carriedStateName(states[i], settings_.mode), reshape(last[wanted.size() + i], type.shape)});
    }
    Values values;
    for (const Values& parts : rows) values.push_back(turns == 1 ? parts[0] : concat(parts, 0));
    return values;
  }

 private:
  /// Null unless the model has one mask.
  Value realTokensIn(const InputValues& inputs) const {
    Values masks;
    for (const auto& [name, facts] : feeding_.roles) {
      if (facts.role != InputRole::Mask || !inputs.contains(name)) continue;
      const Value isZero = equal(inputs.at(name), 0.0);
      masks.push_back(facts.marksPadding ? isZero : logicalNot(isZero));
    }
    return masks.size() == 1 ? masks[0] : Value();
  }

  Tensor leafValue(const Node& leaf) const {
    const std::string& name = leaf.attributes.text("name");
    if (leaf.op == Op::Input && batch_.arrays.contains(name)) return result_.knownInputs[name] = batch_.whole(name);
    if (leaf.op == Op::Input) reject("a shape or a setting depends on random numbers, which is not supported");
    if (std::ranges::count(tensors_, name, &StoredTensor::name) == 0)
      reject("a shape or a setting depends on a carried state");
    const StoredTensor& tensor = named(tensors_, name);
    if (tensor.role != Role::Frozen)
      reject("a shape or a setting depends on the weight \"{}\". Use --freeze on it.", name);
    return tensor.value.converted(leaf.types[0].dtype);
  }

  const onnx::Model& model_;
  const StoredTensors& tensors_;
  onnx::ImportSettings settings_;
  const Batch& batch_;
  const Feeding& feeding_;
  Imported& result_;
  InputRecords records_;
};

}  // namespace

std::string carriedStateName(const std::string& input, onnx::Mode mode) {
  return (mode == onnx::Mode::Training ? "onnxfit::carried/" : "onnxfit::carried_in_evaluation/") + input;
}

Value importBeside(Imported& imported, const onnx::Model& model, const StoredTensors& tensors,
                   const std::string& wanted, const Batch& batch, const InputRoles& roles) {
  const Feeding feeding{roles};
  const Application application(model, tensors, {.mode = onnx::Mode::Inference}, batch, feeding, imported);
  return application.lower(application.complete(application.fedValues()), {wanted})[0];
}

Imported importModel(const onnx::Model& model, const StoredTensors& tensors, const onnx::Names& wanted,
                     onnx::ImportSettings settings, const Batch& batch, const Feeding& feeding) {
  Imported result;
  Application application(model, tensors, std::move(settings), batch, feeding, result);
  result.values = feeding.carry == Carry::None
                      ? application.lower(application.complete(application.fedValues()), wanted)
                      : application.lowerSequence(wanted);
  dump(result.graph, "import");
  return result;
}

}  // namespace onnxfit
