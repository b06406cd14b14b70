#include "compile/precision.h"

#include <cstdlib>

#include "backends/cpu/bf16_matmul.h"
#include "base/notice.h"
#include "comm/job.h"
#include "comm/launch.h"

namespace onnxfit {
namespace {

bool canUseBFloat16() {
  const char* emulate = std::getenv("ONNXFIT_EMULATE_BF16");
  const bool mayEmulate = emulate != nullptr && std::string_view(emulate) == "1";
  const cpu::BFloat16Support support = cpu::findBFloat16Support();
  return support == cpu::BFloat16Support::Native || (support == cpu::BFloat16Support::Emulated && mayEmulate);
}

}  // namespace

std::string usablePrecision(const CommonOptions& options, const Observer& observer) {
  const bool wantsBFloat16 = options.precision == "bf16";
  const bool lacksIt = wantsBFloat16 && options.device == "cpu" && !canUseBFloat16();
  const int64_t lackingRank = largestOnAnyRank(lacksIt ? rank() : -1);
  if (lackingRank < 0 || !wantsBFloat16) return options.precision;
  warn(observer, "{} has no bfloat16 instructions that oneDNN can use, so this run uses fp32.",
       findLaunch() ? fmt::format("The processor of rank {}", lackingRank) : "This processor");
  return "fp32";
}

}  // namespace onnxfit
