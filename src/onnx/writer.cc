#include "onnx/writer.h"

#include <unistd.h>

#include <filesystem>
#include <limits>
#include <random>

#include "base/error.h"
#include "onnx/expansion.h"
#include "onnx/fields.h"
#include "onnx/packed.h"
#include "onnx/wire.h"

namespace onnxfit::onnx {
namespace {

/// Optimum and Transformers.js look for the data under its other usual name.
std::string dataPathOf(const Model& model, const std::string& path) {
  const bool hasOtherName = model.files.size() > 1 && model.files[1].first.ends_with(".onnx_data");
  return path + (hasOtherName ? "_data" : ".data");
}

Message entry(std::string_view key, std::string_view value) {
  return Message().text(EntryField::kKey, key).text(EntryField::kValue, value);
}

Message encodeType(int code, const std::optional<std::vector<Dimension>>& dimensions) {
  Message tensor;
  tensor.integer(TensorTypeField::kDType, code);
  if (dimensions) {
    Message shape;
    for (const auto& [size, name] : *dimensions) {
      Message dimension;
      if (size) dimension.integer(DimensionField::kSize, *size);
      if (!size && !name.empty()) dimension.text(DimensionField::kName, name);
      shape.message(ShapeField::kDimension, dimension);
    }
    tensor.message(TensorTypeField::kShape, shape);
  }
  return Message().message(TypeField::kTensor, tensor);
}

Message encodeValue(const ValueRecord& value) {
  Message message;
  message.text(ValueField::kName, value.name).fieldsFrom(value.source, {ValueField::kName});
  if (value.source.empty() && value.dtype)
    message.message(ValueField::kType, encodeType(value.isString ? kCodeOfStrings : codeOf(*value.dtype), value.shape));
  return message;
}

constexpr size_t kLargePiece = 1 << 20;

/// Tensors come from mapped files, whose pages would otherwise all stay in memory.
Sink sinkFor(AtomicFile& file, const Model& model) {
  return [&](Bytes bytes) {
    file.write(bytes);
    if (bytes.size() < kLargePiece) return;
    model.releasePages();
  };
}

class Encoder {
 public:
  Encoder(std::string dataFileName, bool allLargeAreExternal)
      : dataFileName_(std::move(dataFileName)), allLargeAreExternal_(allLargeAreExternal) {}

  Message model(const Model& expanded, const Metadata& metadata) {
    const Model model = withOriginalsRestored(expanded);
    Message message;
    auto nextFunction = model.functions.begin();
    for (const Field& field : fieldsOf(model.files[0].second->bytes())) {
      if (field.number == ModelField::kMetadata && metadata.contains(parseMetadataEntry(field.message()).first))
        continue;
      switch (field.number) {
        case ModelField::kGraph: message.message(field.number, graph(model.graph)); break;
        case ModelField::kFunction: message.message(field.number, function(*nextFunction++)); break;
        case ModelField::kOpset:
          if (!model.areOpsetsEdited) message.fieldsFrom(field.whole);
          break;
        default: message.fieldsFrom(field.whole);
      }
    }
    for (const auto& [domain, version] : model.areOpsetsEdited ? model.opsets : Opsets()) {
      message.message(ModelField::kOpset,
                      Message().text(OpsetField::kDomain, domain).integer(OpsetField::kVersion, version));
    }
    for (const auto& [key, value] : metadata) {
      if (!value.empty()) message.message(ModelField::kMetadata, entry(key, value));
    }
    return message;
  }

  bool hasExternalData() const { return !external_.empty(); }

  void writeExternalData(const Sink& write) const {
    int64_t end = 0;
    for (const auto& [offset, tensor] : external_) {
      write(asBytes(std::string(offset - end, '\0')));
      write(tensor.bytes());
      end = offset + tensor.type().bytes();
    }
  }

 private:
  Message tensor(const TensorRecord& record) {
    constexpr int64_t kLarge = 1024;
    constexpr int64_t kPage = 4096;  // Runtimes map external tensors that start on a page.
    const bool isPacked = fourBitType(record).has_value();
    if (record.external && !record.unsupported.empty() && !isPacked)
      reject("{}. Store it inside the model's file, or as another type.", record.unsupported);
    const Tensor& value = record.value;
    const bool external = record.external || (allLargeAreExternal_ && value.type().bytes() >= kLarge);
    Message message;
    if (!record.edited && !external) return message.fieldsFrom(record.source);

    using F = TensorField;
    if (isPacked) {
      for (const Field& field : fieldsOf(record.source)) {
        if (field.number == F::kDims || field.number == F::kDType) message.fieldsFrom(field.whole);
      }
    } else {
      for (int64_t dim : value.shape()) message.integer(F::kDims, dim);
      message.integer(F::kDType, codeOf(value.dtype()));
    }
    if (!record.name.empty()) message.text(F::kName, record.name);
    message.fieldsFrom(record.source, {F::kDims, F::kDType, F::kName, F::kRaw, F::kFloats, F::kDoubles, F::kInt32s,
                                       F::kInt64s, F::kUint64s, F::kExternal, F::kLocation});
    if (!external || value.size() == 0) return message.tensorData(F::kRaw, value);

    const int64_t offset = roundUp(externalBytes_, kPage);
    external_.emplace_back(offset, value);
    externalBytes_ = offset + value.type().bytes();
    return message.message(F::kExternal, entry("location", dataFileName_))
        .message(F::kExternal, entry("offset", std::to_string(offset)))
        .message(F::kExternal, entry("length", std::to_string(value.type().bytes())))
        .integer(F::kLocation, 1);
  }

  Message attribute(const AttributeRecord& record) {
    using F = AttributeField;
    Message message;
    message.fieldsFrom(record.source, {F::kTensor, F::kGraph});
    if (record.source.empty()) {
      message.text(F::kName, record.name).integer(F::kKind, record.kind);
      for (int64_t value : record.ints)
        message.integer(record.kind == AttributeRecord::kInt ? F::kInt : F::kInts, value);
      for (const double value : record.reals)
        message.real(record.kind == AttributeRecord::kFloat ? F::kFloat : F::kFloats, static_cast<float>(value));
      for (const std::string& text : record.texts)
        message.text(record.kind == AttributeRecord::kText ? F::kText : F::kTexts, text);
    }
    if (record.tensor) message.message(F::kTensor, tensor(*record.tensor));
    if (record.graph) message.message(F::kGraph, graph(*record.graph));
    return message;
  }

  Message node(const NodeRecord& record) {
    using F = NodeField;
    Message message;
    for (const std::string& name : record.inputs) message.text(F::kInput, name);
    for (const std::string& name : record.outputs) message.text(F::kOutput, name);
    if (!record.name.empty()) message.text(F::kName, record.name);
    if (record.source.empty()) message.text(F::kType, record.type);
    if (record.source.empty() && !record.domain.empty()) message.text(F::kDomain, record.domain);
    for (const AttributeRecord& item : record.attributes) message.message(F::kAttribute, attribute(item));
    return message.fieldsFrom(record.source, {F::kInput, F::kOutput, F::kName, F::kAttribute});
  }

  Message graph(const GraphRecord& record) {
    using F = GraphField;
    Message message;
    for (const NodeRecord& item : record.nodes) message.message(F::kNode, node(item));
    for (const TensorRecord& item : record.initializers) message.message(F::kInitializer, tensor(item));
    for (const ValueRecord& item : record.inputs) message.message(F::kInput, encodeValue(item));
    for (const ValueRecord& item : record.outputs) message.message(F::kOutput, encodeValue(item));
    for (const ValueRecord& item : record.intermediates) message.message(F::kIntermediate, encodeValue(item));
    return message.fieldsFrom(record.source, {F::kNode, F::kInitializer, F::kInput, F::kOutput, F::kIntermediate});
  }

  Message function(const FunctionRecord& record) {
    Message message;
    for (const NodeRecord& item : record.body.nodes) message.message(FunctionField::kNode, node(item));
    return message.fieldsFrom(record.source, {FunctionField::kNode});
  }

  std::string dataFileName_;
  bool allLargeAreExternal_;
  std::vector<std::pair<int64_t, Tensor>> external_;
  int64_t externalBytes_ = 0;
};

/// A model as the bytes of its two files.
struct Encoding {
  Encoding(const Model& source, const Metadata& metadata, const std::string& dataPath)
      : model(source), encoder(nameOf(dataPath), /*allLargeAreExternal=*/false), graph(encoder.model(model, metadata)) {
    if (graph.size() < std::numeric_limits<int32_t>::max()) return;
    encoder = Encoder(nameOf(dataPath), /*allLargeAreExternal=*/true);
    graph = encoder.model(model, metadata);
  }

  static std::string nameOf(const std::string& path) { return std::filesystem::path(path).filename(); }

  void writeGraph(const std::string& path) const {
    AtomicFile file(path);
    graph.writeTo(sinkFor(file, model));
    file.commit();
  }

  void writeData(const std::string& path, const std::string& like) const {
    AtomicFile file(path, like);
    encoder.writeExternalData(sinkFor(file, model));
    file.commit();
  }

  const Model& model;
  Encoder encoder;
  Message graph;
};

/// Writes the model and its data file, which gets the permissions of `like`. No existing model may depend on
/// `dataPath`.
void writeWithNewData(const Encoding& encoding, const std::string& path, const std::string& dataPath,
                      const std::string& like) {
  AtomicFile file(path);
  encoding.graph.writeTo(sinkFor(file, encoding.model));
  encoding.writeData(dataPath, like);
  file.commit();
}

}  // namespace

void checkOutputPath(const Model& model, const std::string& path) {
  refuseOverwrite(path, model.paths());
  refuseOverwrite(dataPathOf(model, path), model.paths());
  checkWritable(path);
  if (model.files.size() > 1) checkWritable(dataPathOf(model, path));
  within(model.path, [&] { Encoder("", /*allLargeAreExternal=*/false).model(model, {}); });
}

void moveToDisk(Model& model, TensorRecord& record, const std::string& path) {
  if (record.value.bytes().size() < kLargePiece) return;
  const std::string scratchPath = fmt::format("{}.{}.tensor", path, getpid());
  AtomicFile scratch(scratchPath);
  scratch.write(record.value.bytes());
  scratch.commit();
  const std::shared_ptr<const MappedFile> file = MappedFile::open(scratchPath);
  std::filesystem::remove(scratchPath);
  record.value = Tensor(record.value.type(), file->bytes().data(), file);
  model.files.emplace_back("", file);
}

void writeModel(const Model& model, const std::string& path, const Metadata& metadata) {
  const std::string dataPath = dataPathOf(model, path);
  const Encoding encoding(model, metadata, dataPath);
  if (!encoding.encoder.hasExternalData()) return encoding.writeGraph(path);
  std::error_code error;
  if (!std::filesystem::exists(dataPath, error)) return writeWithNewData(encoding, path, dataPath, path);

  // Two files cannot be replaced at once. So the earlier model first makes way for one whose data has another name.
  // The data is then written again, since the onnx package refuses a file that has two hard links.
  const std::string interimPath = fmt::format("{}.{:08x}", dataPath, std::random_device()());
  writeWithNewData(Encoding(model, metadata, interimPath), path, interimPath, dataPath);
  std::filesystem::remove(dataPath, error);
  writeWithNewData(encoding, path, dataPath, interimPath);
  std::filesystem::remove(interimPath, error);
}

std::vector<std::byte> serialiseModel(const Model& model, const Metadata& metadata) {
  const Encoding encoding(model, metadata, "");
  if (encoding.encoder.hasExternalData()) reject("{} needs external data, so it must be saved to a path", model.path);
  std::vector<std::byte> file;
  file.reserve(encoding.graph.size());
  encoding.graph.writeTo([&](Bytes bytes) { file.insert(file.end(), bytes.begin(), bytes.end()); });
  return file;
}

}  // namespace onnxfit::onnx
