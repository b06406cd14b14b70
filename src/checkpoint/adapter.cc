#include "checkpoint/adapter.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/checksum.h"
#include "base/error.h"
#include "base/limits.h"
#include "checkpoint/escape.h"
#include "data/safetensors.h"

namespace onnxfit {
namespace {

constexpr const char* kAdapterFormat = "onnxfit-adapter";
constexpr int64_t kAdapterVersion = 1;
constexpr std::string_view kModelPrefix = "model.";

using Metadata = std::map<std::string, std::string>;

[[noreturn]] void rejectDamage(std::string_view what) {
  reject("the adapter is damaged: {}. Copy or download it again.", what);
}

std::string unescaped(const std::string& text) {
  std::optional<std::string> bytes = percentUnescaped(text);
  if (!bytes) rejectDamage("a name is not percent-encoded");
  return *std::move(bytes);
}

std::string textAt(const Metadata& metadata, const std::string& key) {
  if (!metadata.contains(key)) rejectDamage(fmt::format("it has no \"{}\"", key));
  return unescaped(metadata.at(key));
}

template <class Number>
Number parse(std::string_view text) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) rejectDamage(fmt::format("\"{}\" is no number", text));
  return number;
}

Shape shapeAt(const Metadata& metadata, const std::string& key) {
  const std::string text = textAt(metadata, key);
  Shape shape;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find(',', start), text.size());
    shape.push_back(parse<int64_t>(text.substr(start, end - start)));
    start = end + 1;
  }
  return shape;
}

SavedHead headIn(const Metadata& metadata) {
  const std::optional<DType> dtype = dtypeWithSafetensorsName(textAt(metadata, "head_dtype"));
  if (!dtype) rejectDamage("its head has no dtype");
  std::optional<HeadSite> site;
  if (metadata.contains("head_reads")) {
    const auto number = [&](const char* key) { return parse<int64_t>(textAt(metadata, key)); };
    site = {textAt(metadata, "head_reads"),        textAt(metadata, "head_replaces"), textAt(metadata, "head_resizes"),
            number("head_channels_first") != 0,    number("head_example_axis"),       textAt(metadata, "head_mask"),
            number("head_mask_marks_padding") != 0};
  }
  return {textAt(metadata, "head"),         textAt(metadata, "head_pool"),
          textAt(metadata, "head_source"),  {*dtype, shapeAt(metadata, "head_features")},
          shapeAt(metadata, "head_labels"), site};
}

/// A head is allocated from its description, so the description must not claim far more than the tensors hold.
void checkHead(const SavedHead& head, const NamedTensors& tensors) {
  if (head.features.rank() < 2 || head.features.size() == 0) rejectDamage("its head has no features");
  int64_t largest = 0;
  for (const auto& [name, tensor] : tensors) largest = std::max(largest, tensor.size());
  const int64_t outputs = head.head == "span" ? 2 : parse<int64_t>(head.head.substr(head.head.find(':') + 1));
  // The features' width is axis 1 or the last axis. The other of the two is tokens or pixels.
  const int64_t widest = std::max(head.features.shape[1], head.features.shape.back());
  if (outputs > largest || elementCount({outputs, widest}) > std::max(kMostFoldedElements, 64 * largest)) {
    rejectDamage("its head is larger than its tensors");
  }
}

std::string checksumOf(const NamedTensors& tensors) {
  uint64_t sum = 0;
  for (const auto& [name, tensor] : tensors) sum = checksum(tensor.bytes(), sum);
  return fmt::format("{:016x}", sum);
}

}  // namespace

Adapter Adapter::read(const std::string& path, const std::shared_ptr<const MappedFile>& file) {
  return within(path, [&] {
    constexpr size_t kHeaderStart = 8;
    const bool isSafetensors = file->bytes().size() > kHeaderStart && asText(file->bytes())[kHeaderStart] == '{';
    Metadata metadata = isSafetensors ? readSafetensorsMetadata(*file) : Metadata();
    if (metadata["format"] != kAdapterFormat)
      reject("this is not an adapter. Give a file that `train --adapter-out` wrote.");
    if (const auto version = parse<int64_t>(textAt(metadata, "version")); version != kAdapterVersion) {
      reject("the adapter has version {}, and this onnxfit reads version {}. Upgrade onnxfit.", version,
             kAdapterVersion);
    }
    Adapter adapter{parse<int64_t>(textAt(metadata, "rank")), parse<double>(textAt(metadata, "alpha")),
                    textAt(metadata, "base_checksum")};
    if (adapter.rank < 1 || !std::isfinite(adapter.alpha)) rejectDamage("its rank or alpha is impossible");
    if (metadata.contains("head")) adapter.head = headIn(metadata);
    for (const auto& [key, value] : metadata) {
      if (key.starts_with(kModelPrefix)) adapter.modelMetadata[key.substr(kModelPrefix.size())] = unescaped(value);
    }
    ArrayFile arrays;
    readSafetensors(file, arrays);
    for (const auto& [name, tensor] : arrays.arrays) adapter.tensors[unescaped(name)] = tensor;
    if (checksumOf(adapter.tensors) != textAt(metadata, "checksum")) rejectDamage("its tensors fail their checksum");
    if (adapter.head) checkHead(*adapter.head, adapter.tensors);
    return adapter;
  });
}

void Adapter::write(const std::string& path) const {
  Metadata metadata = {{"format", kAdapterFormat},      {"version", std::to_string(kAdapterVersion)},
                       {"rank", std::to_string(rank)},  {"alpha", fmt::format("{}", alpha)},
                       {"base_checksum", baseChecksum}, {"checksum", checksumOf(tensors)}};
  if (head) {
    metadata.insert({{"head", head->head},
                     {"head_pool", head->pool},
                     {"head_source", percentEscaped(head->source)},
                     {"head_dtype", safetensorsNameOf(head->features.dtype)},
                     {"head_features", fmt::format("{}", fmt::join(head->features.shape, ","))},
                     {"head_labels", fmt::format("{}", fmt::join(head->labelShape, ","))}});
  }
  if (head && head->site) {
    const HeadSite& site = *head->site;
    metadata.insert({{"head_reads", percentEscaped(site.features)},
                     {"head_replaces", percentEscaped(site.replaced)},
                     {"head_resizes", percentEscaped(site.resized)},
                     {"head_channels_first", site.hasChannelsFirst ? "1" : "0"},
                     {"head_example_axis", std::to_string(site.exampleAxis)},
                     {"head_mask", percentEscaped(site.mask)},
                     {"head_mask_marks_padding", site.maskMarksPadding ? "1" : "0"}});
  }
  for (const auto& [key, value] : modelMetadata) metadata[std::string(kModelPrefix) + key] = percentEscaped(value);
  std::map<std::string, TensorType> types;
  for (const auto& [name, tensor] : tensors) types[percentEscaped(name)] = tensor.type();
  SafetensorsWriter writer(path, types, metadata);
  for (const auto& [name, tensor] : tensors) writer.write(percentEscaped(name), tensor.bytes());
  writer.commit();
}

}  // namespace onnxfit
