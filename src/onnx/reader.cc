#include "onnx/reader.h"

#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "onnx/expansion.h"
#include "onnx/external_data.h"
#include "onnx/fields.h"
#include "onnx/metadata.h"
#include "onnx/packed.h"
#include "onnx/validation.h"
#include "onnx/wire.h"

namespace onnxfit::onnx {
namespace {

void readEntry(Bytes message, Metadata& entries) {
  auto [key, value] = parseMetadataEntry(message);
  entries[key] = std::move(value);
}

std::string readDomain(const Field& field) { return field.text() == "ai.onnx" ? "" : field.text(); }

void readOpset(Bytes message, Opsets& opsets) {
  std::string domain;
  int64_t version = 0;
  for (const Field& field : fieldsOf(message)) {
    if (field.number == OpsetField::kDomain) domain = readDomain(field);
    if (field.number == OpsetField::kVersion) version = field.integer();
  }
  opsets[domain] = version;
}

std::vector<Dimension> readShape(Bytes message) {
  std::vector<Dimension> shape;
  for (const Field& dimension : fieldsOf(message)) {
    if (dimension.number != ShapeField::kDimension) continue;
    if (std::ssize(shape) == kMostAxes) reject("a declared shape has more than {} axes. Export it again.", kMostAxes);
    shape.emplace_back();
    for (const Field& field : fieldsOf(dimension.message())) {
      // Some converters write -1 for an unknown size.
      if (field.number == DimensionField::kSize && field.integer() >= 0) shape.back().size = field.integer();
      if (field.number == DimensionField::kName) shape.back().name = field.text();
    }
  }
  return shape;
}

ValueRecord readValue(Bytes message) {
  ValueRecord value{.source = message};
  for (const Field& field : fieldsOf(message)) {
    if (field.number == ValueField::kName) value.name = field.text();
    if (field.number != ValueField::kType) continue;
    for (const Field& kind : fieldsOf(field.message())) {
      if (kind.number != TypeField::kTensor) continue;
      for (const Field& part : fieldsOf(kind.message())) {
        if (part.number == TensorTypeField::kDType) value.dtype = dtypeOfCode(part.integer());
        if (part.number == TensorTypeField::kDType) value.isString = part.integer() == kCodeOfStrings;
        if (part.number == TensorTypeField::kShape) value.shape = readShape(part.message());
      }
    }
  }
  return value;
}

/// The innermost module in a list such as `['', 'encoder', 'encoder.query', 'linear']`, whose last item is the call.
std::string innermostModule(const std::string& scopes) {
  const size_t end = scopes.rfind("', '");
  const size_t begin = end == std::string::npos || end == 0 ? std::string::npos : scopes.rfind('\'', end - 1);
  return begin == std::string::npos ? "" : scopes.substr(begin + 1, end - begin - 1);
}

void checkSize(const TensorType& type, size_t found, int64_t expected) {
  if (std::cmp_not_equal(found, expected)) {
    reject("its data does not fit its type {}. The file is damaged: export it again.", toString(type));
  }
}

class Reader {
 public:
  explicit Reader(Model& model) : model_(model), externalData_(model) {}

  void read() {
    for (const Field& field : fieldsOf(model_.files[0].second->bytes())) {
      switch (field.number) {
        case ModelField::kIrVersion: model_.irVersion = field.integer(); break;
        case ModelField::kGraph:
          if (!model_.graph.source.empty() || field.message().empty()) {
            reject("it has an empty graph, or more than one. The file is damaged: export it again.");
          }
          model_.graph = graph(field.message(), 0);
          break;
        case ModelField::kOpset: readOpset(field.message(), model_.opsets); break;
        case ModelField::kFunction: model_.functions.push_back(function(field.message())); break;
        default: break;
      }
    }
    if (model_.graph.outputs.empty() || model_.opsets.empty()) {
      reject("this is not a whole ONNX model: it lacks a graph, outputs or an opset. Copy or download it again.");
    }
    for (ValueRecord& input : model_.graph.inputs) input.dtype = input.isString ? DType::U64 : input.dtype;
    checkCalls(model_);
  }

 private:
  /// Two bytes of a file can become a record of hundreds.
  void countRecord() {
    if (++records_ <= kMostNodes) return;
    reject("it has more than {} nodes, attributes and tensors. Export a smaller part of the model.", kMostNodes);
  }

  ValueRecord value(Bytes message) {
    countRecord();
    return readValue(message);
  }

  ValueRecord formal(const Field& name) {
    countRecord();
    return {.name = name.text()};
  }

  /// `runs` are stretches of little-endian elements: raw data, or float and double fields.
  Tensor embeddedTensor(const TensorType& type, const std::vector<Bytes>& runs, const Ints& varints) const {
    if (runs.size() == 1) {
      checkSize(type, runs[0].size(), type.bytes());
      return {type, runs[0].data(), model_.files[0].second};
    }
    if (!runs.empty() || type.dtype == DType::F32 || type.dtype == DType::F64) {
      const auto joined = std::make_shared<std::string>();
      for (Bytes run : runs) *joined += asText(run);
      checkSize(type, joined->size(), type.bytes());
      return {type, asBytes(*joined).data(), joined};
    }
    checkSize(type, varints.size(), type.size());
    if (!isFloat(type.dtype)) return Tensor::ofInts(type, varints);
    // The varints of a 16-bit float are its bits.
    const auto bits = std::make_shared<const Tensor>(Tensor::ofInts({DType::U16, type.shape}, varints));
    return {type, bits->data(), bits};
  }

  TensorRecord tensor(Bytes message) {
    countRecord();
    TensorRecord record{.source = message};
    Shape shape;
    int64_t code = 0;
    std::vector<Bytes> runs;
    Ints varints;
    Metadata external;
    for (const Field& field : fieldsOf(message)) {
      switch (field.number) {
        case TensorField::kDims: field.appendIntegers(shape); break;
        case TensorField::kDType: code = field.integer(); break;
        case TensorField::kName: record.name = field.text(); break;
        case TensorField::kRaw:
        case TensorField::kFloats:
        case TensorField::kDoubles: runs.push_back(field.payload); break;
        case TensorField::kInt32s:
        case TensorField::kInt64s:
        case TensorField::kUint64s: field.appendIntegers(varints); break;
        case TensorField::kExternal: readEntry(field.message(), external); break;
        case TensorField::kLocation: record.external = field.integer() == 1; break;
        default: break;
      }
    }
    const std::optional<DType> dtype = dtypeOfCode(code);
    if (dtype || isFourBitCode(code)) {
      record.value = within(fmt::format("tensor \"{}\"", record.name), [&] {
        const TensorType type =
            dtype ? TensorType{*dtype, shape} : TensorType{DType::U8, {ceilDiv(elementCount(shape), 2)}};
        return record.external ? externalData_.tensor(type, external) : embeddedTensor(type, runs, varints);
      });
    }
    if (!dtype) {
      record.unsupported = fmt::format("tensor \"{}\" has element type {}, which is not supported", record.name, code);
    }
    return record;
  }

  AttributeRecord attribute(Bytes message, int depth) {
    countRecord();
    AttributeRecord record{.source = message};
    for (const Field& field : fieldsOf(message)) {
      switch (field.number) {
        case AttributeField::kName: record.name = field.text(); break;
        case AttributeField::kKind: record.kind = static_cast<int>(field.integer()); break;
        case AttributeField::kReference: record.reference = field.text(); break;
        case AttributeField::kFloat:
        case AttributeField::kFloats: field.appendFloats(record.reals); break;
        case AttributeField::kInt:
        case AttributeField::kInts: field.appendIntegers(record.ints); break;
        case AttributeField::kText:
        case AttributeField::kTexts: record.texts.push_back(field.text()); break;
        case AttributeField::kTensor: record.tensor = tensor(field.message()); break;
        case AttributeField::kGraph:
          record.graph = std::make_shared<GraphRecord>(graph(field.message(), depth + 1));
          break;
        default: break;
      }
    }
    // A proto3 writer leaves out a value of zero.
    if (record.kind == AttributeRecord::kInt) record.ints.resize(1);
    if (record.kind == AttributeRecord::kFloat) record.reals.resize(1);
    if (record.kind == AttributeRecord::kText) record.texts.resize(1);
    return record;
  }

  NodeRecord node(Bytes message, int depth) {
    countRecord();
    NodeRecord record{.source = message};
    for (const Field& field : fieldsOf(message)) {
      switch (field.number) {
        case NodeField::kInput: record.inputs.push_back(field.text()); break;
        case NodeField::kOutput: record.outputs.push_back(field.text()); break;
        case NodeField::kName: record.name = field.text(); break;
        case NodeField::kType: record.type = field.text(); break;
        case NodeField::kDomain: record.domain = readDomain(field); break;
        case NodeField::kOverload: record.overload = field.text(); break;
        case NodeField::kAttribute: record.attributes.push_back(attribute(field.message(), depth)); break;
        default: break;
      }
    }
    record.modulePath = innermostModule(metadataOf(record, "pkg.torch.onnx.name_scopes"));
    return record;
  }

  GraphRecord graph(Bytes message, int depth) {
    if (depth > kDeepestNesting) {
      reject("subgraphs nest more than {} deep. Export the model with fewer levels.", kDeepestNesting);
    }
    GraphRecord record{.source = message};
    for (const Field& field : fieldsOf(message)) {
      switch (field.number) {
        case GraphField::kNode: record.nodes.push_back(node(field.message(), depth)); break;
        case GraphField::kInitializer: record.initializers.push_back(tensor(field.message())); break;
        case GraphField::kInput: record.inputs.push_back(value(field.message())); break;
        case GraphField::kOutput: record.outputs.push_back(value(field.message())); break;
        case GraphField::kIntermediate: record.intermediates.push_back(value(field.message())); break;
        case GraphField::kSparse: reject("sparse initializers are not supported. Store them as dense tensors.");
        default: break;
      }
    }
    sortNodes(record);
    return record;
  }

  FunctionRecord function(Bytes message) {
    countRecord();
    FunctionRecord record{.source = message};
    for (const Field& field : fieldsOf(message)) {
      switch (field.number) {
        case FunctionField::kName: record.name = field.text(); break;
        case FunctionField::kDomain: record.domain = readDomain(field); break;
        case FunctionField::kOverload: record.overload = field.text(); break;
        case FunctionField::kOpset: readOpset(field.message(), record.opsets); break;
        case FunctionField::kInput: record.body.inputs.push_back(formal(field)); break;
        case FunctionField::kOutput: record.body.outputs.push_back(formal(field)); break;
        case FunctionField::kNode: record.body.nodes.push_back(node(field.message(), 0)); break;
        case FunctionField::kDefault: record.defaults.push_back(attribute(field.message(), 0)); break;
        default: break;
      }
    }
    sortNodes(record.body);
    return record;
  }

  Model& model_;
  ExternalData externalData_;
  int64_t records_ = 0;
};

}  // namespace

std::string metadataOf(const NodeRecord& node, const std::string& key) {
  Metadata metadata;
  for (const Field& field : fieldsOf(node.source)) {
    if (field.number == NodeField::kMetadata) readEntry(field.message(), metadata);
  }
  return metadata[key];
}

static Model parsed(Model model) {
  within(model.path, [&] { Reader(model).read(); });
  expandQuantisedOperators(model);
  return model;
}

Model readModel(const std::string& path) { return parsed({.path = path, .files = {{path, MappedFile::open(path)}}}); }

Model readModel(Bytes bytes) {
  if (bytes.empty()) reject("the model in memory has no bytes");
  return parsed({.path = "the model in memory", .files = {{"", MappedFile::copyOf(bytes)}}});
}

}  // namespace onnxfit::onnx
