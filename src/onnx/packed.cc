#include "onnx/packed.h"

#include "ir/builder.h"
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

Value bitField(Value bytes, int64_t bits, int64_t position) {
  const int64_t shift = bits * position;
  return cast(bytes & static_cast<double>(((1 << bits) - 1) << shift), DType::F32) * (1.0 / (1 << shift));
}

Value unpackRows(Value bytes, int64_t bits) {
  Values fields;
  for (const int64_t position : range(0, 8 / bits)) fields.push_back(unsqueeze(bitField(bytes, bits, position), 2));
  return flatten(concat(fields, 2), 1);
}

Value unpackFourBits(Value bytes, const TensorType& type) {
  const Value numbers = reshape(sliceAxis(unpackRows(unsqueeze(bytes, 0), 4), 1, 0, type.size()), type.shape);
  return isSignedInteger(type.dtype) ? select(less(numbers, 8.0), numbers, numbers - 16.0) : numbers;
}

}  // namespace onnxfit::onnx
