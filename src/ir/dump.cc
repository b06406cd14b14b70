#include "ir/dump.h"

#include <atomic>
#include <cstdlib>

#include "base/error.h"
#include "base/file.h"
#include "ir/text.h"

namespace onnxfit {

void dump(const Graph& graph, std::string_view pass) {
  static std::atomic<int> count = 0;
  const char* folder = std::getenv("ONNXFIT_DUMP");
  if (folder == nullptr) return;
  AtomicFile file(fmt::format("{}/{:03}-{}.ir", folder, count++, pass));
  file.write(asBytes(toText(graph)));
  file.commit();
}

}  // namespace onnxfit
