#pragma once

#include <filesystem>
#include <map>

#include "base/shape.h"

namespace onnxfit {

/// Notices a file that is overwritten in place while a model lies in its mapping.
class FileStamps {
 public:
  explicit FileStamps(const std::vector<std::string>& paths);

  void requireUnchanged() const;

 private:
  std::map<std::filesystem::path, Ints> stamps_;
};

}  // namespace onnxfit
