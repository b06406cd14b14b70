#include "onnx/metadata.h"

#include "base/error.h"
#include "onnx/fields.h"
#include "onnx/wire.h"

namespace onnxfit::onnx {

std::pair<std::string, std::string> parseMetadataEntry(Bytes message) {
  std::pair<std::string, std::string> entry;
  for (const Field& field : fieldsOf(message)) {
    if (field.number == EntryField::kKey) entry.first = field.text();
    if (field.number == EntryField::kValue) entry.second = field.text();
  }
  return entry;
}

Metadata metadataOf(const Model& model) {
  Metadata metadata;
  within(model.path, [&] {
    for (const Field& field : fieldsOf(model.files[0].second->bytes())) {
      if (field.number == ModelField::kMetadata) metadata.insert(parseMetadataEntry(field.message()));
    }
  });
  return metadata;
}

}  // namespace onnxfit::onnx
