#include "engine/precision.h"

#include <cstdlib>

#include "backends/cpu/bf16_matmul.h"
#include "backends/cpu/simd/tiles.h"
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

bool canUseInt16() { return cpu::tileRoutines(Factors::Int16).multipliesPairs; }

std::string fastestPrecision(const std::string& device) {
  const Factors fastest = device == "cpu" ? cpu::fastestFactors(cpu::processor()) : Factors::Float32;
  const bool wantsBFloat16 = device == "cuda" || (fastest == Factors::BFloat16 && canUseBFloat16());
  if (largestOnAnyRank(wantsBFloat16 ? 0 : 1) == 0) return "bf16";
  return largestOnAnyRank(fastest != Factors::Float32 && canUseInt16() ? 0 : 1) == 0 ? "int16" : "fp32";
}

}  // namespace

// Every rank makes the same calls whatever its options are, since those are compared only later.
std::string usablePrecision(const CommonOptions& options, const Observer& observer) {
  const std::string& wanted = options.precision;
  const bool isAuto = largestOnAnyRank(wanted == "auto" ? 1 : 0) > 0;
  std::string fastest = isAuto ? fastestPrecision(options.device) : "";
  const bool lacksIt =
      options.device == "cpu" && ((wanted == "bf16" && !canUseBFloat16()) || (wanted == "int16" && !canUseInt16()));
  const int64_t lackingRank = largestOnAnyRank(lacksIt ? rank() : -1);
  if (wanted == "int16" && options.device == "cuda")
    reject("--precision int16 is for the CPU. With --device cuda, use bf16 or auto.");
  if (wanted == "auto") return fastest;
  if (lackingRank < 0 || wanted == "fp32") return wanted;
  warn(observer, "{} has no {}, so this run uses fp32.",
       findLaunch() ? fmt::format("The processor of rank {}", lackingRank) : "This processor",
       wanted == "bf16" ? "bfloat16 instructions that oneDNN can use" : "int16 products that onnxfit can use");
  return "fp32";
}

}  // namespace onnxfit
