// From a model and a batch to a graph.
#pragma once

#include "data/batch.h"
#include "model/implied_inputs.h"
#include "model/weights.h"
#include "onnx/importer.h"

namespace onnxfit {

/// How a recurrent model's states pass from one example to the next.
enum class Carry {
  None,
  ByBatch,  ///< The model itself takes a batch's rows as a sequence.
  ByRow,    ///< The model is applied to each row in turn.
};

/// The name of the State in which a recurrent model's input waits for the next batch.
std::string carriedStateName(const std::string& input, onnx::Mode mode);

/// How a batch's arrays reach a model.
struct Feeding {
  const InputRoles& roles;
  Carry carry = Carry::None;
  std::function<void(InputValues&)> editInputs;  ///< Optional. It sees the examples on the first axis.
  bool isPaddingOurs = false;                    ///< The user gave texts, so padding must not widen a dynamic range.
};

struct Imported {
  Graph graph;    ///< Without outputs as yet. Batch norm's statistics and carried states are its updates.
  Values values;  ///< Of the tensors that were asked for.
  std::map<std::string, Value> named;  ///< Those on the way to them too.
  NamedTensors knownInputs;  ///< The inputs whose values were needed in order to compile, and not just their shapes.
};

/// Lowers some tensors of a model for one batch, with its weights as States.
Imported importModel(const onnx::Model& model, const StoredTensors& tensors, const onnx::Names& wanted,
                     onnx::ImportSettings settings, const Batch& batch, const Feeding& feeding);

/// Lowers a tensor of another model into the same graph, for inference. `named` is then that model's.
Value importBeside(Imported& imported, const onnx::Model& model, const StoredTensors& tensors,
                   const std::string& wanted, const Batch& batch, const InputRoles& roles);

}  // namespace onnxfit
