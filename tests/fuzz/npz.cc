// An archive, or one array on its own. Edits inside an archive's entry would only ever fail its CRC.
#include "data/npy.h"
#include "support.h"

namespace onnxfit::fuzz {

void testInput(std::string_view input) {
  if (input.starts_with("PK")) return useArrays(scratchFile("data.npz", input));
  const auto parsed = parseNpy(Tensor({DType::U8, {std::ssize(input)}}, asBytes(input).data(), nullptr));
  if (const Tensor* array = std::get_if<Tensor>(&parsed)) useArray(*array);
}

}  // namespace onnxfit::fuzz
