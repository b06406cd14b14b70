// Checks on an operator's inputs. `name` is the input's name in the operator's definition.
#pragma once

#include "base/error.h"
#include "ir/builder.h"

namespace onnxfit::onnx {

inline Value withShape(Value x, const Shape& shape, std::string_view name) {
  if (x.shape() != shape) reject("{} must have shape {}, but has {}", name, toString(shape), toString(x.shape()));
  return x;
}

inline Value withRank(Value x, int64_t rank, std::string_view name) {
  if (x.rank() != rank) reject("{} must have {} axes, but has shape {}", name, rank, toString(x.shape()));
  return x;
}

/// Unlike a plain broadcast, says which input does not fit.
inline Value stretchedTo(Value x, const Shape& shape, std::string_view name) {
  if (within(name, [&] { return broadcastShapes(x.shape(), shape); }) != shape) {
    reject("{} has shape {}, which does not broadcast to {}", name, toString(x.shape()), toString(shape));
  }
  return broadcast(x, shape);
}

/// As int64. One outside [0, size) is an error when the graph runs.
inline Value indicesBelow(Value x, int64_t size) {
  if (!isInteger(x.dtype())) reject("indices must be integers, but are {}", nameOf(x.dtype()));
  return apply(Op::CheckIndex, {cast(x, DType::I64)}, {{"low", int64_t{0}}, {"high", size}, {"noun", "index"}});
}

}  // namespace onnxfit::onnx
