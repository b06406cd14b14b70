// What each of a model's inputs is for, as far as the ONNX graph shows that without any shapes.
#pragma once

#include "onnx/model.h"

namespace onnxfit {

using InputRecords = std::vector<onnx::ValueRecord>;

enum class InputRole {
  Values,  ///< Any other numbers that belong to an example.
  Pixels,
  Ids,
  TokenTypes,  ///< Which of two texts a token belongs to.
  Mask,        ///< Which positions are real.
  Positions,
  Cache,        ///< The keys or values of earlier tokens.
  CacheSwitch,  ///< Chooses between a merged decoder's graphs with and without a cache.
  State,        ///< What a recurrent model has kept of earlier chunks.
  Setting,      ///< The same for all examples.
};
std::string_view nameOf(InputRole role);

struct InputFacts {
  InputRole role = InputRole::Values;
  std::string reason;
  std::optional<int64_t> exampleAxis = 0;
  std::optional<int64_t> lengthAxis;   ///< That of the tokens.
  std::optional<int64_t> channelAxis;  ///< Of pixels.
  bool isOptional = false;             ///< `addImpliedInputs` can make it.
  bool isOfEncoder = false;            ///< A cache that the decoder's tokens do not extend.
  bool marksPadding = false;           ///< A mask that is 1 where there is no token.
  bool isOnlyCounted = false;          ///< A mask of which the graph reads only the number of tokens.
  std::string nextState;               ///< The output that a State continues as.
};

/// By name, for all required inputs.
using InputRoles = std::map<std::string, InputFacts>;

/// A mask is known here only by its name. The Signature puts that right.
InputRoles findRoles(const onnx::Model& model);

/// The input whose examples the others go with: the first of a dynamic length that holds data of its own. Null if none.
const onnx::ValueRecord* findPrimary(const InputRecords& inputs, const InputRoles& roles);
/// The name of the first input that has this role, or nothing.
std::string firstWith(InputRole role, const InputRecords& inputs, const InputRoles& roles);

/// The inputs that some tensors depend on, in the model's order.
InputRecords inputsBehind(const onnx::Model& model, const onnx::Names& tensors);
/// -1 if it is unknown.
inline int64_t rankOf(const onnx::ValueRecord& record) { return record.shape ? std::ssize(*record.shape) : -1; }
Ints dynamicAxes(const onnx::ValueRecord& record);

}  // namespace onnxfit
