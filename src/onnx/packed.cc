#include "onnx/packed.h"

#include "ir/builder.h"
#include "ir/composites.h"
#include "onnx/fields.h"
#include "onnx/wire.h"

namespace onnxfit::onnx {

std::optional<TensorType> fourBitType(const TensorRecord& record) {
  constexpr int64_t kSignedCode = 22;
  if (record.unsupported.empty()) return std::nullopt;
  Shape shape;
  int64_t code = 0;
  for (const Field& field : fieldsOf(record.source)) {
    if (field.number == TensorField::kDims) field.appendIntegers(shape);
    if (field.number == TensorField::kDType) code = field.integer();
  }
  if (!isFourBitCode(code)) return std::nullopt;
  return TensorType{code == kSignedCode ? DType::I8 : DType::U8, shape};
}

Value unpack(Value bytes, int64_t bits, bool isSigned) {
  const auto number = [&](double value) { return full(bytes.graph(), {DType::F32, {}}, value); };
  return dequantised(bytes, number(1), number(0), {{"bits", bits}, {"signed", int64_t{isSigned}}});
}

Value unpackFourBits(Value bytes, const TensorType& type) {
  const bool isSigned = isSignedInteger(type.dtype);
  if (type.rank() > 0 && type.shape.back() % 2 == 0)
    return unpack(reshape(bytes, replaced(type.shape, type.rank() - 1, type.shape.back() / 2)), 4, isSigned);
  return reshape(sliceAxis(unpack(bytes, 4, isSigned), 0, 0, type.size()), type.shape);
}

}  // namespace onnxfit::onnx
