#pragma once

#include "ir/factors.h"

namespace onnxfit::cpu {

/// What this processor has for 16-bit products, beyond what Highway tells.
struct Processor {
  bool hasAvx2 = false;
  bool hasAvxVnni = false;
  bool hasAvx512Vnni = false;
  bool hasAvx512BFloat16 = false;
  bool hasAmx = false;
  bool isAmd = false;
};

const Processor& processor();

/// Under 1 MB. Only what has no effect on rounding may depend on this.
bool hasSmallSecondLevelCache();

/// Told from its features and not by timing, so that a run repeats.
Factors fastestFactors(const Processor& features);

}  // namespace onnxfit::cpu
