#include "model/model_set.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "base/measures.h"
#include "model/roles.h"
#include "model/separate.h"
#include "model/weights.h"
#include "onnx/editor.h"

namespace onnxfit {
namespace {

using NewNames = std::map<std::string, std::string>;

constexpr const char* kEncoderResult = "encoder_hidden_states";
constexpr const char* kEncoderMask = "encoder_attention_mask";
constexpr const char* kExportTogether = "Export all the files together, or give the path of one and write one.";

/// The encoder is exported by itself, so its nodes' paths lack the start that they have in the source.
void completePaths(onnx::GraphRecord& encoder, const onnx::GraphRecord& decoder) {
  std::string start;
  for (const onnx::NodeRecord& node : decoder.nodes) {
    const size_t at = node.name.find("/decoder/");
    if (start.empty() && at != std::string::npos) start = node.name.substr(0, at) + "/encoder";
  }
  for (onnx::NodeRecord& node : encoder.nodes) {
    if (node.name.starts_with('/') && !node.name.starts_with(start)) node.name.insert(0, start);
  }
}

/// Removes the encoder's matrices that the decoder has too, and returns their names there.
NewNames dropSharedWeights(onnx::GraphRecord& encoder, const onnx::GraphRecord& decoder) {
  NewNames shared;
  for (const onnx::TensorRecord& own : encoder.initializers) {
    if (own.value.rank() != 2 || (!isFloat(own.value.dtype()) && byteSize(own.value.dtype()) > 1) ||
        isUniform(own.value))
      continue;
    const auto same = std::ranges::find(decoder.initializers, own.value, &onnx::TensorRecord::value);
    if (same != decoder.initializers.end()) shared[own.name] = same->name;
  }
  const auto isShared = [&](const auto& record) { return shared.contains(record.name); };
  std::erase_if(encoder.initializers, isShared);
  std::erase_if(encoder.inputs, isShared);
  return shared;
}

template <class Record>
void prepend(std::vector<Record>& to, const std::vector<Record>& from) {
  to.insert(to.begin(), from.begin(), from.end());
}

bool canChange(const StoredTensor& tensor) {
  return tensor.role != StoredTensor::Role::Constant && tensor.value.size() > 0 && (!tensor.isQuantised || tensor.grid);
}

/// Transposing keeps these.
std::tuple<int64_t, uint64_t, uint64_t> keyOf(const Tensor& value) {
  return {value.size(), std::bit_cast<uint64_t>(value.real(0)), std::bit_cast<uint64_t>(value.real(value.size() - 1))};
}

/// Whether one of their names is the same, but for the modules that only one file has around it.
bool areNamesakes(const StoredTensor& a, const StoredTensor& b) {
  const auto namesOf = [](const StoredTensor& tensor) {
    return tensor.aliases.empty() ? onnx::Names{tensor.name} : tensor.aliases;
  };
  for (const std::string& x : namesOf(a)) {
    for (const std::string& y : namesOf(b)) {
      if (x == y || x.ends_with("." + y) || y.ends_with("." + x)) return true;
    }
  }
  return false;
}

/// Several weights may be equal, as fresh biases are. Their names then decide.
const StoredTensor* findEqual(const StoredTensor& weight, std::vector<const StoredTensor*> candidates) {
  const auto narrow = [&](const auto& fits) {
    if (std::ranges::any_of(candidates, fits)) std::erase_if(candidates, std::not_fn(fits));
  };
  std::erase_if(candidates, [&](const StoredTensor* other) {
    return other->value != weight.value && !isTransposeOf(other->value, weight.value);
  });
  narrow([&](const StoredTensor* other) { return other->value == weight.value; });
  narrow([&](const StoredTensor* other) { return other->tiedTo.empty(); });
  narrow([&](const StoredTensor* other) { return areNamesakes(*other, weight); });
  narrow([&](const StoredTensor* other) { return other->name == weight.name; });
  return candidates.size() == 1 ? candidates[0] : nullptr;
}

}  // namespace

onnx::Model joinEncoderAndDecoder(onnx::Model encoder, onnx::Model decoder) {
  const auto require = [&](bool holds, std::string_view fault) {
    if (!holds)
      reject("{} and {} cannot train as one model: {}. Export them with Optimum.", encoder.path, decoder.path, fault);
  };
  separateMergedParameters(encoder);
  separateMergedParameters(decoder);
  onnx::GraphRecord& graph = decoder.graph;
  require(std::ranges::count(graph.inputs, kEncoderResult, &onnx::ValueRecord::name) > 0,
          "the decoder has no input for the encoder's result");
  require(encoder.functions.empty(), "the encoder has functions");
  for (const auto& [domain, version] : encoder.opsets)
    require(decoder.opsets.try_emplace(domain, version).first->second == version, "their opsets differ");
  decoder.areOpsetsEdited = true;
  completePaths(encoder.graph, graph);

  NewNames inDecoder;
  const InputRecords inputs = encoder.graph.requiredInputs();
  for (const onnx::ValueRecord& input : inputs) inDecoder[input.name] = "decoder_" + input.name;
  onnx::rename(graph, inDecoder);

  NewNames inEncoder = dropSharedWeights(encoder.graph, graph);
  std::set<std::string> taken = graph.definedNames();
  const std::set<std::string> own = encoder.graph.definedNames();
  for (const std::string& name : own) {
    if (name.empty() || !taken.contains(name)) continue;
    std::string& fresh = inEncoder[name] = "encoder." + name;
    while (own.contains(fresh) || !taken.insert(fresh).second) fresh += "_";
  }
  inEncoder[encoder.graph.outputs.at(0).name] = kEncoderResult;
  const std::string mask = firstWith(InputRole::Mask, inputs, findRoles(encoder));
  onnx::rename(encoder.graph, inEncoder);

  std::erase_if(graph.inputs, [&](const onnx::ValueRecord& input) {
    return input.name == kEncoderResult || (input.name == kEncoderMask && !mask.empty());
  });
  if (!mask.empty()) onnx::rename(graph, {{kEncoderMask, mask}});
  prepend(graph.nodes, encoder.graph.nodes);
  prepend(graph.initializers, encoder.graph.initializers);
  prepend(graph.inputs, encoder.graph.inputs);
  decoder.files.insert(decoder.files.end(), encoder.files.begin(), encoder.files.end());
  return decoder;
}

void takeTunedWeights(onnx::Model& file, onnx::Model original, const onnx::Model& tuned) {
  separateMergedParameters(original);
  separateMergedParameters(file);
  const StoredTensors known = findWeights(original, original.graph.outputNames());
  std::map<std::tuple<int64_t, uint64_t, uint64_t>, std::vector<const StoredTensor*>> lookAlikes;
  for (const StoredTensor& tensor : known) {
    if (canChange(tensor)) lookAlikes[keyOf(tensor.value)].push_back(&tensor);
  }
  const std::set<std::string> names = original.graph.definedNames();
  for (const onnx::TensorRecord& tensor : tuned.graph.initializers) {
    if (!names.contains(tensor.name))
      reject("{}: it has no place for the new tensor \"{}\". Leave that layer out of --lora-target.", file.path,
             tensor.name);
  }
  for (const StoredTensor& weight : findWeights(file, file.graph.outputNames())) {
    if (!canChange(weight)) continue;
    const StoredTensor* equal = findEqual(weight, lookAlikes[keyOf(weight.value)]);
    if (equal == nullptr)
      reject("{}: its weight \"{}\" has no one equal in the files that train. {}", file.path, weight.name,
             kExportTogether);
    const Tensor& value = tuned.graph.storedTensor(equal->name)->value;
    onnx::TensorRecord& record = *file.graph.storedTensor(weight.name);
    record.value = equal->value == weight.value ? value : value.transposed({1, 0});
    record.edited = true;
  }
}

}  // namespace onnxfit
