#include "backends/cpu/processor.h"

#include <array>

#include "base/system.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace onnxfit::cpu {
namespace {

Processor examine() {
#if defined(__x86_64__)
  // Not every compiler has a name for these two.
  const auto leaf = [](unsigned part) {
    std::array<unsigned, 4> registers{};
    __get_cpuid_count(7, part, registers.data(), &registers[1], &registers[2], &registers[3]);
    return registers;
  };
  const bool hasAvx2 = __builtin_cpu_supports("avx2") != 0;
  const bool hasBFloat16 = __builtin_cpu_supports("avx512bf16") != 0;
  return {.hasAvx2 = hasAvx2,
          .hasAvxVnni = hasAvx2 && (leaf(1)[0] >> 4 & 1) != 0,
          .hasAvx512Vnni = __builtin_cpu_supports("avx512vnni") != 0,
          .hasAvx512BFloat16 = hasBFloat16,
          .hasAmx = hasBFloat16 && (leaf(0)[3] >> 22 & 1) != 0,
          .isAmd = __builtin_cpu_is("amd") != 0};
#else
  return {};
#endif
}

}  // namespace

const Processor& processor() {
  static const Processor kFeatures = examine();
  return kFeatures;
}

bool hasSmallSecondLevelCache() {
  static const int64_t kBytes = secondLevelCacheBytes();
  return kBytes > 0 && kBytes < (1 << 20);
}

Factors fastestFactors(const Processor& features) {
  if (features.hasAmx) return Factors::BFloat16;
  // Without VNNI a product takes two instructions, and only AMD's cores have spare units for the second.
  const bool gains = features.hasAvxVnni || features.hasAvx512Vnni || (features.hasAvx2 && features.isAmd);
  return gains ? Factors::Int16 : Factors::Float32;
}

}  // namespace onnxfit::cpu
