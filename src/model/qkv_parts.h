// The queries, keys and values in the result of a fused QKV projection.
#pragma once

#include <unordered_map>

#include "onnx/name_index.h"

namespace onnxfit {

/// Some of a layer's outputs. These are `groups` equal runs, and the part is `width` columns from `first` in each run.
/// There is one run, unless the layer gives each head's query, key and value in turn.
struct QkvPart {
  int64_t size() const { return groups * width; }
  bool operator==(const QkvPart&) const = default;

  char role;  ///< 'q', 'k' or 'v'.
  int64_t first;
  int64_t width;
  int64_t groups = 1;
};

/// All three, or none.
using QkvParts = std::vector<QkvPart>;

/// Follows the results of a graph's layers to where they are cut in three for attention.
class QkvFinder {
 public:
  explicit QkvFinder(const onnx::NameIndex& scope);

  QkvParts partsOf(const onnx::NodeRecord& layer, int64_t outputWidth) const;

 private:
  struct Reader {
    const onnx::NodeRecord* node = nullptr;
    size_t position = 0;
  };

  /// Those that read more than the shape.
  const std::vector<Reader>& readersOf(const std::string& name) const;
  Reader firstProductAfter(const std::string& name) const;
  std::string rolesOf(const onnx::Names& pieces) const;

  const onnx::NameIndex& scope_;
  std::unordered_map<std::string, std::vector<Reader>> readers_;
};

/// The names that a part would have in a model with three layers, given a name of the fused one.
onnx::Names namesOfPart(const std::string& fusedName, char role);

}  // namespace onnxfit
