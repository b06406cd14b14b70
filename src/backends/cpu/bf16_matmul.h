#pragma once

namespace onnxfit::cpu {

/// How oneDNN multiplies bfloat16 matrices on this processor. Emulation is slower than float32.
enum class BFloat16Support { None, Emulated, Native };

BFloat16Support findBFloat16Support();

}  // namespace onnxfit::cpu
