#include "model/implied_inputs.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"
#include "onnx/importer.h"

namespace onnxfit {
namespace {

using onnx::ValueRecord;

/// The input whose first two axes are the examples and their new tokens: in a decoder, the last that is no encoder's.
Value findTokens(const InputRecords& inputs, const InputRoles& roles, const InputValues& values) {
  Value tokens;
  for (const InputRole role : {InputRole::Values, InputRole::Ids}) {
    for (const ValueRecord& input : inputs) {
      const bool fits =
          roles.at(input.name).role == role && values.contains(input.name) && values.at(input.name).rank() >= 2;
      if (fits && (!tokens || role == InputRole::Ids)) tokens = values.at(input.name);
    }
  }
  return tokens;
}

int64_t cachedTokens(const InputRoles& roles, const InputValues& values) {
  for (const auto& [name, facts] : roles) {
    if (facts.role == InputRole::Cache && !facts.isOfEncoder && values.contains(name))
      return values.at(name).dim(facts.lengthAxis.value());
  }
  return 0;
}

/// An axis that the file leaves open, such as the heads' width, is empty too.
Value emptyCache(const ValueRecord& input, const InputFacts& facts, Value tokens) {
  Shape shape;
  for (const onnx::Dimension& dim : *input.shape)
    shape.push_back(dim.size.value_or(std::ssize(shape) == facts.exampleAxis ? tokens.dim(0) : 0));
  return constant(tokens.graph(), Tensor({onnx::computeType(*input.dtype), shape}));
}

/// Padding is not counted, so that it may be on either side. Its own position is 1, as Optimum has it.
Value positionsUnder(Value mask, int64_t count) {
  const Value isToken = cast(cast(mask, DType::Bool), DType::I64);
  return sliceAxis(select(equal(isToken, 0.0), 1.0, cumSum(isToken, 1) - 1.0), 1, mask.dim(1) - count, count);
}

Value positions(const ValueRecord& input, Value tokens, Value mask, int64_t cached) {
  const Shape shape = {tokens.dim(0), tokens.dim(1)};
  const Value consecutive = constant(tokens.graph(), range(cached, cached + shape[1]));
  if (rankOf(input) == 1) return consecutive;
  const bool coversTokens = mask && mask.rank() == 2 && mask.dim(1) >= shape[1];
  return coversTokens ? positionsUnder(mask, shape[1]) : broadcast(unsqueeze(consecutive, 0), shape);
}

}  // namespace

TensorType typeOfState(const ValueRecord& input, int64_t examples) {
  TensorType type{onnx::computeType(input.dtype.value())};
  for (const onnx::Dimension& dim : input.shape.value()) type.shape.push_back(dim.size.value_or(examples));
  return type;
}

void addImpliedInputs(const InputRecords& inputs, const InputRoles& roles, InputValues& values) {
  const ValueRecord* primary = findPrimary(inputs, roles);
  if (primary == nullptr || !values.contains(primary->name)) return;
  const Value first = values.at(primary->name);
  const Value tokens = findTokens(inputs, roles, values);
  Value mask;
  for (const auto& [name, facts] : roles) {
    if (facts.role != InputRole::Mask || !values.contains(name) || (mask && tokens && mask.dim(-1) == tokens.dim(1)))
      continue;
    mask = facts.marksPadding ? equal(cast(values.at(name), DType::I64), 0.0) : values.at(name);
  }
  const int64_t cached = cachedTokens(roles, values);
  for (const ValueRecord& input : inputs) {
    const InputFacts& facts = roles.at(input.name);
    if (values.contains(input.name) || !facts.isOptional) continue;
    if (facts.role == InputRole::State) {
      values[input.name] =
          full(first.graph(), typeOfState(input, first.dim(roles.at(primary->name).exampleAxis.value())), 0);
    } else if (facts.role == InputRole::CacheSwitch) {
      values[input.name] = full(first.graph(), {DType::Bool, {1}}, cached > 0 ? 1 : 0);
    } else if (tokens) {
      values[input.name] = facts.role == InputRole::Cache
                               ? emptyCache(input, facts, tokens)
                               : cast(positions(input, tokens, mask, cached), onnx::computeType(*input.dtype));
    }
  }
}

std::string describeImpliedInputs(const InputRecords& inputs, const InputRoles& roles, const NamedTensors& arrays) {
  std::map<InputRole, onnx::Names> lacking;
  for (const ValueRecord& input : inputs) {
    if (!arrays.contains(input.name)) lacking[roles.at(input.name).role].push_back(input.name);
  }
  onnx::Names sentences;
  for (const std::string& name : lacking[InputRole::Positions])
    sentences.push_back(fmt::format("There is no array \"{}\", so it counts the real tokens.", name));
  if (const onnx::Names& caches = lacking[InputRole::Cache]; !caches.empty()) {
    sentences.push_back(fmt::format("There are no arrays for the caches {}, so they are empty.", quotedList(caches)));
  }
  if (const onnx::Names& states = lacking[InputRole::State]; !states.empty()) {
    sentences.push_back(
        fmt::format("There are no arrays for the states {}, so they start as zeros.", quotedList(states)));
  }
  return fmt::format("{}", fmt::join(sentences, " "));
}

}  // namespace onnxfit
