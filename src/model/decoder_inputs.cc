#include "model/decoder_inputs.h"

#include <algorithm>

#include "base/error.h"
#include "data/padding.h"
#include "ir/builder.h"
#include "onnx/importer.h"

namespace onnxfit {
namespace {

using onnx::ValueRecord;
using InputValues = std::map<std::string, Value>;

int64_t rankOf(const ValueRecord& input) { return input.shape ? std::ssize(*input.shape) : -1; }

bool mentions(const ValueRecord& input, std::string_view word) { return input.name.find(word) != std::string::npos; }

Ints dynamicAxes(const ValueRecord& input) {
  Ints axes = range(0, std::max<int64_t>(rankOf(input), 0));
  std::erase_if(axes, [&](int64_t axis) { return (*input.shape)[axis].size.has_value(); });
  return axes;
}

/// A cache's last dynamic axis is its length. Another before it is the batch.
bool isCache(const ValueRecord& input) {
  const Ints axes = dynamicAxes(input);
  return (mentions(input, "past") || mentions(input, "cache")) && input.dtype && isFloat(*input.dtype) &&
         rankOf(input) >= 3 && !axes.empty() && axes.size() <= 2 && axes.back() > 0;
}

bool isPositions(const ValueRecord& input) {
  return input.dtype && ((input.name == "position_ids" && rankOf(input) == 2) ||
                         (input.name == "cache_position" && rankOf(input) == 1));
}

/// The input whose first two axes are the examples and their new tokens.
const ValueRecord* findTokens(const InputRecords& inputs) {
  for (const char* name : {"input_ids", "inputs_embeds"}) {
    const auto found = std::ranges::find(inputs, name, &ValueRecord::name);
    if (found != inputs.end() && rankOf(*found) >= 2) return &*found;
  }
  const auto found = std::ranges::find_if(inputs, [](const ValueRecord& input) {
    return rankOf(input) >= 2 && !isCache(input) && !isPositions(input) && input.name != kMaskInput;
  });
  return found == inputs.end() ? nullptr : &*found;
}

int64_t cachedTokens(const InputRecords& inputs, const InputValues& values) {
  for (const ValueRecord& input : inputs) {
    if (isCache(input) && !mentions(input, "encoder") && values.contains(input.name)) {
      return values.at(input.name).dim(dynamicAxes(input).back());
    }
  }
  return 0;
}

Value emptyCache(const ValueRecord& input, Value tokens) {
  Shape shape;
  for (const onnx::Dimension& dim : *input.shape) shape.push_back(dim.size.value_or(tokens.dim(0)));
  shape[dynamicAxes(input).back()] = 0;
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

bool isCacheSwitch(const ValueRecord& input) { return input.name == "use_cache_branch" && input.dtype == DType::Bool; }

bool showsBatchSize(const ValueRecord& input) {
  return !isCacheSwitch(input) && !isCache(input) && !(isPositions(input) && rankOf(input) == 1);
}

bool isOptionalDecoderInput(const ValueRecord& input, const InputRecords& inputs) {
  if (!isCache(input) && !isPositions(input) && !isCacheSwitch(input)) return false;
  // Only a merged decoder can compute the encoder's keys and values. Any other would attend to nothing.
  if (mentions(input, "encoder") && std::ranges::none_of(inputs, isCacheSwitch)) return false;
  return findTokens(inputs) != nullptr;
}

void addDecoderInputs(const InputRecords& inputs, InputValues& values) {
  const ValueRecord* tokensRecord = findTokens(inputs);
  if (tokensRecord == nullptr || !values.contains(tokensRecord->name)) return;
  const Value tokens = values.at(tokensRecord->name);
  const Value mask = values.contains(kMaskInput) ? values.at(kMaskInput) : Value();
  const int64_t cached = cachedTokens(inputs, values);
  for (const ValueRecord& input : inputs) {
    if (values.contains(input.name) || !isOptionalDecoderInput(input, inputs)) continue;
    if (isCache(input)) {
      values[input.name] = emptyCache(input, tokens);
    } else if (isPositions(input)) {
      values[input.name] = cast(positions(input, tokens, mask, cached), onnx::computeType(*input.dtype));
    } else {
      values[input.name] = full(tokens.graph(), {DType::Bool, {1}}, cached > 0 ? 1 : 0);
    }
  }
}

std::string describeDecoderInputs(const InputRecords& inputs, const NamedTensors& arrays) {
  std::string text;
  const auto add = [&](const std::string& sentence) { text += (text.empty() ? "" : " ") + sentence; };
  onnx::Names caches;
  for (const ValueRecord& input : inputs) {
    if (arrays.contains(input.name)) continue;
    if (isCache(input)) caches.push_back(input.name);
    if (!isPositions(input)) continue;
    add(fmt::format("There is no array \"{}\", so it counts the tokens{}.", input.name,
                    arrays.contains(kMaskInput) && rankOf(input) == 2 ? " under \"attention_mask\"" : ""));
  }
  if (!caches.empty())
    add(fmt::format("There are no arrays for the caches {}, so they are empty.", quotedList(caches)));
  return text;
}

}  // namespace onnxfit
