#include "backends/cuda/backend.h"

#include "base/error.h"

namespace onnxfit {

std::unique_ptr<Backend> makeCudaBackend(bool /*activationsFollowReaders*/, int64_t /*mostAttentionBytes*/) {
  reject("this minimal build of onnxfit has no CUDA back end. Use --device cpu.");
}

}  // namespace onnxfit
