#include "model/exporter_notes.h"

#include <algorithm>
#include <array>
#include <sstream>

#include "base/glob.h"
#include "base/measures.h"
#include "onnx/metadata.h"
#include "onnx/reader.h"
#include "onnx/wire.h"

namespace onnxfit {
namespace {

// Field numbers of onnx.proto.
constexpr uint32_t kModelProducer = 2;
constexpr uint32_t kGraphMetadata = 16;
constexpr uint32_t kValueMetadata = 4;

std::string metadataIn(Bytes message, uint32_t number, const std::string& key) {
  for (const onnx::Field& field : onnx::fieldsOf(message)) {
    if (field.number != number) continue;
    if (auto [name, value] = onnx::parseMetadataEntry(field.message()); name == key) return value;
  }
  return "";
}

/// The strings in Python's text for a list, such as "['a', 'b']".
onnx::Names quotedIn(const std::string& text) {
  onnx::Names names;
  std::istringstream stream(text);
  for (std::string between, name; std::getline(stream, between, '\'') && std::getline(stream, name, '\'');) {
    names.push_back(name);
  }
  return names;
}

bool matchesAny(const std::string& name, std::initializer_list<const char*> globs) {
  return std::ranges::any_of(globs, [&](const char* glob) { return matchesGlob(glob, name); });
}

}  // namespace

bool isAnonymous(const std::string& name) {
  for (const char* marker : {"onnx::", "_output_", "const_fold", "Constant"}) {
    if (name.find(marker) != std::string::npos) return true;
  }
  // A number alone, or the name of an operation and perhaps a number.
  const std::string stem = name.substr(0, name.find_last_not_of("0123456789_") + 1);
  constexpr std::string_view kStems[] = {
      "",      "val",       "_v",    "t",    "permute",   "transpose", "view",     "clone", "expand",
      "slice", "unsqueeze", "zeros", "ones", "new_zeros", "new_ones",  "_to_copy", "full",  "convert_element_type"};
  return name.starts_with('/') || std::ranges::count(kStems, stem) > 0;
}

// "scale" and "alpha" are left out, because as many buffers as parameters are called so.
bool namesParameter(const std::string& name) {
  return matchesAny(name, {"*.weight", "*.bias", "*.gamma", "*.beta", "*.[wb]_[0-9]", "*/ReadVariableOp:0"});
}

bool isFromPyTorch(const onnx::Model& model) {
  for (const onnx::Field& field : onnx::fieldsOf(model.files.empty() ? Bytes() : model.files[0].second->bytes())) {
    if (field.number == kModelProducer) return field.text() == "pytorch";
  }
  return false;
}

RecordedCall::RecordedCall(const onnx::NodeRecord& node) : text_(onnx::metadataOf(node, "pkg.torch.onnx.fx_node")) {}

bool RecordedCall::calls(std::string_view functionPart) const {
  return text_.find(functionPart, text_.find("[target=")) < text_.find("(args");
}

onnx::Names RecordedCall::argumentsWith(const std::string& prefix) const {
  onnx::Names names;
  for (size_t at = text_.find("(args"); (at = text_.find("%" + prefix, at)) != std::string::npos; ++at) {
    names.push_back(text_.substr(at, text_.find_first_of(",)]}", at) - at));
  }
  return names;
}

SourceKinds::SourceKinds(const onnx::GraphRecord& graph) {
  readSignature(metadataIn(graph.source, kGraphMetadata, "pkg.torch.export.ExportedProgram.graph_signature"));
  if (entries_.empty()) return;
  for (const onnx::ValueRecord& value : graph.intermediates) {
    addFolded(value.name, metadataIn(value.source, kValueMetadata, "pkg.onnxscript.optimizer.folded_from"));
  }
}

// It has a line for each input, such as "b_stft_basis: BUFFER target='stft.basis' persistent=True".
void SourceKinds::readSignature(const std::string& signature) {
  // A module that the exporter reached only through a closure has all its weights listed as constants.
  const bool hasParameters = signature.find(": PARAMETER ") != std::string::npos;
  std::istringstream lines(signature);
  for (std::string line; std::getline(lines, line);) {
    const onnx::Names target = quotedIn(line);
    if (target.empty()) continue;
    if (matchesGlob("*: PARAMETER *", line)) {
      entries_[target[0]] = {SourceKind::Parameter};
    } else if (matchesGlob("*: BUFFER *", line) || (hasParameters && matchesGlob("*: CONSTANT_TENSOR *", line))) {
      entries_[target[0]] = {SourceKind::Buffer};
    }
  }
}

void SourceKinds::addFolded(const std::string& name, const std::string& sources) {
  for (const std::string& source : quotedIn(sources)) {
    const SourceKind kind = find(source).kind;
    if (kind != SourceKind::Unknown && find(name).kind != SourceKind::Parameter) entries_[name] = {kind, true};
  }
}

// The exporter stores equal tensors once, under one of their names, so the reader's call has the last word.
SourceKind SourceKinds::of(const std::string& name, const Tensor& value, const onnx::NodeRecord& reader,
                           size_t dataInputs) const {
  const Entry entry = find(name);
  const RecordedCall call(reader);
  // A batch norm's call is also recorded for the convolution that it was folded into.
  if (!call.exists() || call.calls("batch_norm")) return entry.kind;
  const size_t tensors = call.tensors().size();
  const size_t buffers = call.buffers().size();
  const bool takesParameter = !call.parameters().empty();
  if (buffers > 0 && !takesParameter && tensors <= buffers + dataInputs && entry.kind != SourceKind::Parameter) {
    return SourceKind::Buffer;
  }
  const bool isArithmetic = std::ranges::any_of(std::array{".add.", ".sub.", ".mul.", ".div."},
                                                [&](const char* function) { return call.calls(function); });
  if (isArithmetic && dataInputs == 1 && takesParameter) return SourceKind::Parameter;
  if (isArithmetic && dataInputs == 1 && buffers > 0) return SourceKind::Buffer;
  if (!isUniform(value)) return entry.kind;
  if (entry.kind == SourceKind::Buffer) return takesParameter && buffers == 0 ? SourceKind::Parameter : entry.kind;
  return takesParameter || (entry.isFolded && tensors > dataInputs) ? entry.kind : SourceKind::Unknown;
}

}  // namespace onnxfit
