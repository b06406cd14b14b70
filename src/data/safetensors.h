#pragma once

#include "base/file.h"
#include "data/arrays.h"

namespace onnxfit {

/// The arrays stay in the mapped file.
void readSafetensors(const std::shared_ptr<const MappedFile>& file, ArrayFile& arrays);

/// The strings that a file has under `kSafetensorsMetadata`.
std::map<std::string, std::string> readSafetensorsMetadata(const MappedFile& file);

/// The format's names for dtypes are ours in capitals: "F32".
std::string safetensorsNameOf(DType dtype);
std::optional<DType> dtypeWithSafetensorsName(std::string name);

/// The key that the format keeps for itself, and so the one name that no array can have.
inline constexpr std::string_view kSafetensorsMetadata = "__metadata__";

/// Writes a file one array at a time, in any order. The file appears at `commit`.
class SafetensorsWriter {
 public:
  /// The names must be valid UTF-8.
  SafetensorsWriter(std::string path, const std::map<std::string, TensorType>& types,
                    const std::map<std::string, std::string>& metadata = {});

  void write(const std::string& name, Bytes elements);
  void commit();

 private:
  struct Place {
    int64_t offset;
    int64_t bytes;
  };

  AtomicFile file_;
  int64_t headerBytes_ = 0;
  std::map<std::string, Place> unwritten_;
};

}  // namespace onnxfit
