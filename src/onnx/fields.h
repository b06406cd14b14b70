// The field numbers of onnx.proto that the reader and the writer use.
#pragma once

#include <cstdint>

namespace onnxfit::onnx {

// clang-format off
struct ModelField { enum : uint32_t { kIrVersion = 1, kGraph = 7, kOpset = 8, kMetadata = 14, kFunction = 25 }; };
struct OpsetField { enum : uint32_t { kDomain = 1, kVersion = 2 }; };
struct EntryField { enum : uint32_t { kKey = 1, kValue = 2 }; };
struct GraphField {
  enum : uint32_t { kNode = 1, kInitializer = 5, kInput = 11, kOutput = 12, kIntermediate = 13, kSparse = 15 };
};
struct FunctionField {
  enum : uint32_t { kName = 1, kInput = 4, kOutput = 5, kNode = 7, kOpset = 9, kDomain = 10, kDefault = 11,
                    kOverload = 13 };
};
struct NodeField {
  enum : uint32_t { kInput = 1, kOutput = 2, kName = 3, kType = 4, kAttribute = 5, kDomain = 7, kOverload = 8,
                    kMetadata = 9 };
};
struct AttributeField {
  enum : uint32_t { kName = 1, kFloat = 2, kInt = 3, kText = 4, kTensor = 5, kGraph = 6, kFloats = 7, kInts = 8,
                    kTexts = 9, kKind = 20, kReference = 21 };
};
struct TensorField {
  enum : uint32_t { kDims = 1, kDType = 2, kFloats = 4, kInt32s = 5, kStrings = 6, kInt64s = 7, kName = 8, kRaw = 9,
                    kDoubles = 10, kUint64s = 11, kExternal = 13, kLocation = 14 };
};
struct ValueField { enum : uint32_t { kName = 1, kType = 2 }; };
struct TypeField { enum : uint32_t { kTensor = 1 }; };
struct TensorTypeField { enum : uint32_t { kDType = 1, kShape = 2 }; };
struct ShapeField { enum : uint32_t { kDimension = 1 }; };
struct DimensionField { enum : uint32_t { kSize = 1, kName = 2 }; };
// clang-format on

}  // namespace onnxfit::onnx
