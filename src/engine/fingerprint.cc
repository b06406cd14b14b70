#include "engine/fingerprint.h"

#include "base/checksum.h"
#include "base/error.h"
#include "data/streaming.h"

namespace onnxfit {

std::string fingerprint(const onnx::Model& model) {
  uint64_t sum = 0;
  for (const auto& [path, mapped] : model.files) {
    // The model may be larger than this rank's memory.
    const std::shared_ptr<const MappedFile> file = path.empty() ? mapped : openForStreaming(path);
    sum = sweptChecksum({{DType::U8, {std::ssize(file->bytes())}}, file->bytes().data(), file}, sum);
  }
  return fmt::format("{:016x}", sum);
}

std::string fingerprint(const NamedTensors& arrays) {
  uint64_t sum = 0;
  for (const auto& [name, array] : arrays) {
    sum = sweptChecksum(array, checksum(asBytes(name + toString(array.type())), sum));
  }
  return fmt::format("{:016x}", sum);
}

void requireSameJob(const std::string& command, const Options& options, const onnx::Model& model,
                    const NamedTensors& data, const NamedTensors& heldOut) {
  requireAgreement([&] {
    Settings settings = sharedSettings(options);
    settings.insert({{"the command", command},
                     {"onnxfit's version", version()},
                     {"the model's checksum", fingerprint(model)},
                     {"the data's checksum", fingerprint(data)},
                     {"the held-out data's checksum", heldOut.empty() ? "" : fingerprint(heldOut)}});
    return settings;
  });
}

}  // namespace onnxfit
