// A quantised weight trains as a float shadow. The forward pass rounds that to the levels that the file's own scales
// allow, and the tuned file gets those levels. So scales never change.
#pragma once

#include "model/tensor_uses.h"

namespace onnxfit {

/// Integers as a file holds them: perhaps several to a byte, and each row perhaps padded to whole bytes.
struct PackedIntegers {
  double at(int64_t index) const;

  Tensor data;
  int64_t bits = 0;  ///< 0 if each is an element of `data`.
  bool isSigned = false;
  int64_t rowLength = 0;  ///< 0 if rows are not padded.
};

struct Grid {
  /// The real values, in float32.
  Tensor decode() const;
  /// The nearest levels, in the type of `levels.data`.
  Tensor encode(const Tensor& shadow) const;
  /// The lowest and the highest level. A file that was quantised to 7 bits, against overflow on AVX2, keeps to them.
  std::pair<double, double> findRange() const;

  Shape shape;
  PackedIntegers levels;
  Tensor scales;
  PackedIntegers zeros;  ///< One for each scale, or one for all.
  Ints blocks;           ///< On each axis, the number of neighbours that share a scale.
  std::pair<double, double> range;
};

/// What a stored tensor is to the nodes that dequantise.
struct QuantisedUse {
  enum class Kind { None, Levels, Scale };

  Kind kind = Kind::None;
  /// Of levels, if every reader dequantises them by the same stored scales.
  std::optional<Grid> grid;
  bool isWeight = false;  ///< Of levels: they are looked up or multiplied by, as a layer's are.
};

QuantisedUse findQuantisedUse(const TensorUses& uses, const std::string& name, const onnx::TensorRecord& record);

}  // namespace onnxfit
