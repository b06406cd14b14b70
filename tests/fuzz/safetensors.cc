#include "support.h"

namespace onnxfit::fuzz {

void testInput(std::string_view input) { useArrays(scratchFile("data.safetensors", asSafetensors(input))); }

}  // namespace onnxfit::fuzz
