#include "onnx/reader.h"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "onnx/fields.h"
#include "onnx/packed.h"
#include "onnx/wire.h"

namespace onnxfit::onnx {
namespace {

constexpr int kDeepestSubgraph = 64;

using Entries = std::map<std::string, std::string>;

void readEntry(Bytes message, Entries& entries) {
  std::string key;
  std::string value;
  for (const Field& field : fieldsOf(message)) {
    if (field.number == EntryField::kKey) key = field.text();
    if (field.number == EntryField::kValue) value = field.text();
  }
  entries[key] = value;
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

size_t byteCount(const Entries& entries, const std::string& key, size_t fallback) {
  if (!entries.contains(key)) return fallback;
  const std::string& text = entries.at(key);
  size_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) reject("its {} \"{}\" is not a size", key, text);
  return value;
}

void checkSize(const TensorType& type, size_t found, int64_t expected) {
  if (std::cmp_not_equal(found, expected)) {
    reject("its data does not fit its type {}. The file is damaged: export it again.", toString(type));
  }
}

/// For each node, the nodes that read one of its results, once for each such operand.
std::vector<std::vector<size_t>> readersOf(const std::vector<NodeRecord>& nodes) {
  std::unordered_map<std::string, size_t> producers;
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const std::string& name : nodes[i].outputs) {
      if (name.empty() || producers.emplace(name, i).second) continue;
      reject("{} defines \"{}\" a second time. Check the file with onnx.checker.", nodes[i].describe(), name);
    }
  }
  std::vector<std::vector<size_t>> readers(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const std::string& name : nodes[i].usedNames()) {
      if (const auto found = producers.find(name); found != producers.end()) readers[found->second].push_back(i);
    }
  }
  return readers;
}

/// Puts each node after those that it reads, and otherwise keeps their order. ONNX demands that, but ONNX Runtime does
/// not, and float16 converters leave their casts at the end.
void sortNodes(std::vector<NodeRecord>& nodes) {
  const std::vector<std::vector<size_t>> readers = readersOf(nodes);
  Ints waiting(nodes.size());
  for (const std::vector<size_t>& list : readers) {
    for (const size_t reader : list) ++waiting[reader];
  }
  std::set<size_t> ready;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (waiting[i] == 0) ready.insert(i);
  }
  std::vector<NodeRecord> sorted;
  while (!ready.empty()) {
    const size_t next = ready.extract(ready.begin()).value();
    sorted.push_back(std::move(nodes[next]));
    for (const size_t reader : readers[next]) {
      if (--waiting[reader] == 0) ready.insert(reader);
    }
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (waiting[i] > 0)
      reject("{} depends on a cycle of nodes. Check the file with onnx.checker.", nodes[i].describe());
  }
  nodes = std::move(sorted);
}

class Reader {
 public:
  explicit Reader(Model& model) : model_(model) {}

  void read() {
    for (const Field& field : fieldsOf(model_.files[0].second->bytes())) {
      switch (field.number) {
        case ModelField::kIrVersion: model_.irVersion = field.integer(); break;
        case ModelField::kGraph: model_.graph = graph(field.message(), 0); break;
        case ModelField::kOpset: readOpset(field.message(), model_.opsets); break;
        case ModelField::kFunction: model_.functions.push_back(function(field.message())); break;
        default: break;
      }
    }
    if (model_.graph.outputs.empty() || model_.opsets.empty()) {
      reject("this is not a whole ONNX model: it lacks a graph, outputs or an opset. Copy or download it again.");
    }
  }

 private:
  Tensor externalTensor(const TensorType& type, const Entries& entries) {
    namespace fs = std::filesystem;
    const fs::path location = entries.contains("location") ? entries.at("location") : "";
    if (location.empty() || location.is_absolute() || std::ranges::count(location, "..") > 0) {
      reject("its data file \"{}\" is not inside the model's folder", location.string());
    }
    const std::string path = fs::path(model_.path).parent_path() / location;
    auto found = std::ranges::find_if(model_.files, [&](const auto& file) { return file.first == path; });
    if (found == model_.files.end()) found = model_.files.emplace(found, path, MappedFile::open(path));
    const Bytes file = found->second->bytes();
    const size_t offset = byteCount(entries, "offset", 0);
    const size_t length = byteCount(entries, "length", type.bytes());
    checkSize(type, length, type.bytes());
    if (offset > file.size() || length > file.size() - offset) {
      reject("its data file {} is cut short. Copy or download it again.", path);
    }
    return {type, file.data() + offset, found->second};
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
    TensorRecord record{.source = message};
    Shape shape;
    int64_t code = 0;
    std::vector<Bytes> runs;
    Ints varints;
    Entries external;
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
        return record.external ? externalTensor(type, external) : embeddedTensor(type, runs, varints);
      });
    }
    if (!dtype) {
      record.unsupported = fmt::format("tensor \"{}\" has element type {}, which is not supported", record.name, code);
    }
    return record;
  }

  AttributeRecord attribute(Bytes message, int depth) {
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
    if (depth > kDeepestSubgraph) reject("its subgraphs are nested more than {} deep", kDeepestSubgraph);
    GraphRecord record{.source = message};
    for (const Field& field : fieldsOf(message)) {
      switch (field.number) {
        case GraphField::kNode: record.nodes.push_back(node(field.message(), depth)); break;
        case GraphField::kInitializer: record.initializers.push_back(tensor(field.message())); break;
        case GraphField::kInput: record.inputs.push_back(readValue(field.message())); break;
        case GraphField::kOutput: record.outputs.push_back(readValue(field.message())); break;
        case GraphField::kIntermediate: record.intermediates.push_back(readValue(field.message())); break;
        case GraphField::kSparse: reject("sparse initializers are not supported. Store them as dense tensors.");
        default: break;
      }
    }
    sortNodes(record.nodes);
    return record;
  }

  FunctionRecord function(Bytes message) {
    FunctionRecord record{.source = message};
    for (const Field& field : fieldsOf(message)) {
      switch (field.number) {
        case FunctionField::kName: record.name = field.text(); break;
        case FunctionField::kDomain: record.domain = readDomain(field); break;
        case FunctionField::kOverload: record.overload = field.text(); break;
        case FunctionField::kOpset: readOpset(field.message(), record.opsets); break;
        case FunctionField::kInput: record.body.inputs.push_back({.name = field.text()}); break;
        case FunctionField::kOutput: record.body.outputs.push_back({.name = field.text()}); break;
        case FunctionField::kNode: record.body.nodes.push_back(node(field.message(), 0)); break;
        case FunctionField::kDefault: record.defaults.push_back(attribute(field.message(), 0)); break;
        default: break;
      }
    }
    sortNodes(record.body.nodes);
    return record;
  }

  Model& model_;
};

}  // namespace

std::string metadataOf(const NodeRecord& node, const std::string& key) {
  Entries metadata;
  for (const Field& field : fieldsOf(node.source)) {
    if (field.number == NodeField::kMetadata) readEntry(field.message(), metadata);
  }
  return metadata[key];
}

Model readModel(const std::string& path) {
  Model model{.path = path, .files = {{path, MappedFile::open(path)}}};
  within(path, [&] { Reader(model).read(); });
  return model;
}

}  // namespace onnxfit::onnx
