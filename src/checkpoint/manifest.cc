#include "checkpoint/manifest.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "base/checksum.h"
#include "base/error.h"
#include "checkpoint/escape.h"
#include "checkpoint/folder.h"
#include "data/safetensors.h"

namespace onnxfit {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kFormat = "onnxfit-checkpoint";
constexpr int64_t kVersion = 1;

/// The first line's checksum covers the raw bytes after it, so checking it needs no canonical form of JSON.
std::string firstLineFor(std::string_view rest) {
  return fmt::format("{{\"checksum\": \"{:016x}\",\n", checksum(asBytes(rest)));
}

std::string literal(std::string_view bytes) { return Json(percentEscaped(bytes)).dump(); }

/// One item a line, between the two `brackets`, for a value whose own line is indented by `depth` levels.
std::string block(std::string_view brackets, const std::vector<std::string>& items, size_t depth) {
  if (items.empty()) return std::string(brackets);
  const std::string indent(2 * depth, ' ');
  std::string text(1, brackets[0]);
  for (size_t i = 0; i < items.size(); ++i) text += fmt::format("{}\n{}  {}", i ? "," : "", indent, items[i]);
  return fmt::format("{}\n{}{}", text, indent, brackets[1]);
}

std::string formatSettings(const std::map<std::string, Settings>& topics) {
  std::vector<std::string> items;
  for (const auto& [topic, settings] : topics) {
    std::vector<std::string> lines;
    for (const auto& [name, value] : settings) lines.push_back(fmt::format("{}: {}", literal(name), literal(value)));
    items.push_back(fmt::format("{}: {}", literal(topic), block("{}", lines, 2)));
  }
  return block("{}", items, 1);
}

std::string formatTensors(const Manifest& manifest) {
  std::vector<std::string> items;
  for (const auto& [name, type] : manifest.contents.tensors) {
    std::vector<std::string> lines;
    for (const Piece& piece : manifest.pieces.at(name)) {
      lines.push_back(fmt::format(R"({{"file": {}, "first": {}, "count": {}, "checksum": "{:016x}"}})",
                                  literal(piece.file), piece.chunk.first, piece.chunk.count, piece.checksum));
    }
    items.push_back(fmt::format(R"({}: {{"dtype": "{}", "shape": {}, "pieces": {}}})", literal(name),
                                safetensorsNameOf(type.dtype), toString(type.shape), block("[]", lines, 2)));
  }
  return block("{}", items, 1);
}

// These return the library's own containers, so that a value of another kind throws instead of being converted.
const Json::object_t& objectIn(const Json& value) { return value.get_ref<const Json::object_t&>(); }
const Json::array_t& arrayIn(const Json& value) { return value.get_ref<const Json::array_t&>(); }
const std::string& textIn(const Json& value) { return value.get_ref<const std::string&>(); }

int64_t countIn(const Json& value) {
  if (!value.is_number_unsigned() || value.get<int64_t>() < 0) reject("a count is negative, too large or not whole");
  return value.get<int64_t>();
}

std::string bytesOf(const std::string& text) {
  std::optional<std::string> bytes = percentUnescaped(text);
  if (!bytes) reject("\"{}\" is wrongly escaped", text);
  return *std::move(bytes);
}

uint64_t checksumIn(const Json& value) {
  const std::string& text = textIn(value);
  uint64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number, 16);
  if (fmt::format("{:016x}", number) != text) reject("a checksum is not 16 hexadecimal digits");
  return number;
}

/// A name without a slash that ends like this cannot lead out of the checkpoint's folder.
std::string fileIn(const Json& value) {
  std::string name = bytesOf(textIn(value));
  if (name != textIn(value) || name.find('/') != std::string::npos || !name.ends_with(".safetensors")) {
    reject("\"{}\" is not the name of a safetensors file in the same folder", textIn(value));
  }
  return name;
}

TensorType typeIn(const Json& tensor) {
  const std::optional<DType> dtype = dtypeWithSafetensorsName(textIn(tensor.at("dtype")));
  if (!dtype) reject("its dtype is unknown");
  TensorType type{*dtype, {}};
  for (const Json& dim : arrayIn(tensor.at("shape"))) type.shape.push_back(countIn(dim));
  return type;
}

std::vector<Piece> piecesIn(const Json& tensor, int64_t elements) {
  std::vector<Piece> pieces;
  for (const Json& piece : arrayIn(tensor.at("pieces"))) {
    const Chunk chunk{countIn(piece.at("first")), countIn(piece.at("count"))};
    pieces.push_back({fileIn(piece.at("file")), chunk, checksumIn(piece.at("checksum"))});
  }
  if (!coverOnce(pieces, elements)) reject("its pieces do not hold each of its {} elements once", elements);
  return pieces;
}

Manifest manifestIn(const Json& root) {
  Manifest manifest;
  CheckpointContents& contents = manifest.contents;
  const Json& position = root.at("position");
  contents.position = {countIn(position.at("step")), countIn(position.at("epoch")), countIn(position.at("example"))};
  for (const auto& [topic, entries] : objectIn(root.at("settings"))) {
    Settings& settings = contents.settings[bytesOf(topic)];
    for (const auto& [name, value] : objectIn(entries)) settings[bytesOf(name)] = bytesOf(textIn(value));
  }
  for (const auto& entry : objectIn(root.at("tensors"))) {
    const std::string name = bytesOf(entry.first);
    within(fmt::format("tensor \"{}\"", entry.first), [&] {
      const TensorType& type = contents.tensors[name] = typeIn(entry.second);
      manifest.pieces[name] = piecesIn(entry.second, type.size());
    });
  }
  return manifest;
}

/// Runs `work`, and reports whatever it finds wrong as damage to the file at `path`.
template <class Work>
auto asDamageTo(const std::string& path, const Work& work) {
  try {
    return work();
  } catch (const UserError& error) {
    rejectDamagedFile(path, error.what());
  } catch (const Json::exception&) {
    rejectDamagedFile(path, "a field is missing or of the wrong kind");
  }
}

int64_t versionIn(const Json& root) {
  if (root.is_discarded()) reject("it is cut short or is not JSON");
  if (textIn(root.at("format")) != kFormat) reject("its format is not \"{}\"", kFormat);
  const int64_t version = countIn(root.at("version"));
  if (version == 0) reject("there is no version 0");
  return version;
}

}  // namespace

bool coverOnce(const std::vector<Piece>& pieces, int64_t elements) {
  int64_t next = 0;
  for (const Piece& piece : pieces) {
    if (piece.chunk.first != next || piece.chunk.count < 1 || piece.chunk.count > elements - next) return false;
    next += piece.chunk.count;
  }
  return next == elements;
}

std::string formatManifest(const Manifest& manifest) {
  const RunPosition& position = manifest.contents.position;
  const std::string rest = fmt::format(
      R"(  "format": "{}",
  "version": {},
  "position": {{"step": {}, "epoch": {}, "example": {}}},
  "settings": {},
  "tensors": {}
}}
)",
      kFormat, kVersion, position.step, position.epoch, position.example, formatSettings(manifest.contents.settings),
      formatTensors(manifest));
  return firstLineFor(rest) + rest;
}

Manifest parseManifest(std::string_view text, const std::string& path) {
  const Json root = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  // The version comes first, because a later one may be checksummed in another way.
  const int64_t version = asDamageTo(path, [&] { return versionIn(root); });
  if (version > kVersion) {
    reject("{}: the checkpoint has format version {}, and this onnxfit reads up to version {}. Use a newer onnxfit.",
           path, version, kVersion);
  }
  const size_t lineEnd = text.find('\n');
  if (lineEnd == std::string_view::npos || !text.starts_with(firstLineFor(text.substr(lineEnd + 1)))) {
    rejectDamagedFile(path, "it does not match its checksum");
  }
  return asDamageTo(path, [&] { return manifestIn(root); });
}

}  // namespace onnxfit
