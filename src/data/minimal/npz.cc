// A minimal build has no libzip.
#include "data/npz.h"

#include "base/error.h"

namespace onnxfit {

void readNpz(const std::shared_ptr<const MappedFile>& /*file*/, ArrayFile& /*arrays*/) {
  reject("this minimal build of onnxfit reads no .npz. Save the arrays as .safetensors.");
}

void writeNpz(const std::string& path, const NamedTensors& /*arrays*/) {
  reject("{}: this minimal build of onnxfit writes no .npz", path);
}

}  // namespace onnxfit
