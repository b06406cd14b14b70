// Integers of fewer than 8 bits, several to a byte, the first in its lowest bits.
#pragma once

#include "ir/graph.h"
#include "onnx/model.h"

namespace onnxfit::onnx {

/// Whether a TensorProto.DataType is uint4 or int4. The record of such a tensor counts as unsupported, but its `value`
/// is a vector of its bytes.
constexpr bool isFourBitCode(int64_t code) { return code == 21 || code == 22; }

/// The shape of a four-bit tensor, with uint8 or int8 for whether it has a sign. Nothing for any other tensor.
std::optional<TensorType> fourBitType(const TensorRecord& record);

/// The numbers in some bytes, as float32 and in order along the last axis.
Value unpack(Value bytes, int64_t bits, bool isSigned = false);

/// The numbers in the bytes of a four-bit tensor, as float32.
Value unpackFourBits(Value bytes, const TensorType& type);

}  // namespace onnxfit::onnx
