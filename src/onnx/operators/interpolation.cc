#include "onnx/operators/interpolation.h"

#include "onnx/operators/geometry.h"
#include "onnx/unrolling.h"

namespace onnxfit::onnx {

Taps linearTaps(Value coordinate) {
  const Value below = floor(coordinate);
  const Value fraction = coordinate - below;
  return {{below, 1.0 - fraction}, {below + 1.0, fraction}};
}

Taps cubicTaps(Value coordinate) {
  constexpr double kSharpness = -0.75;
  const Value below = floor(coordinate);
  const Value fraction = coordinate - below;
  return {{below - 1.0, cubicFar(1.0 + fraction, kSharpness)},
          {below, cubicNear(fraction, kSharpness)},
          {below + 1.0, cubicNear(1.0 - fraction, kSharpness)},
          {below + 2.0, cubicFar(2.0 - fraction, kSharpness)}};
}

Value pixelNumbers(Value image, const Values& coordinates, const Shape& sizes) {
  Value number = image;
  Value inside = full(image.graph(), {DType::Bool, {}}, 1);
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const auto size = static_cast<double>(sizes[axis]);
    const Value fits = lessEqual(0.0, coordinates[axis]) & less(coordinates[axis], size);
    number = number * size + cast(select(fits, coordinates[axis], 0.0), DType::I64);
    inside = inside & fits;
  }
  return select(inside, number, -1.0);
}

Value pixelRows(Value x) { return flatten(moveAxis(x, 1, x.rank() - 1), x.rank() - 1); }

Value interpolate(Value x, Value image, const std::vector<Taps>& taps, Op combine) {
  const Value rows = pixelRows(x);
  Shape tapCounts;
  for (const Taps& along : taps) tapCounts.push_back(std::ssize(along));
  checkTurns(elementCount(tapCounts));
  Value result;
  Ints corner(taps.size());
  do {
    Values coordinates;
    Value weight;
    for (size_t axis = 0; axis < taps.size(); ++axis) {
      const Tap& tap = taps[axis][corner[axis]];
      coordinates.push_back(tap.coordinate);
      weight = weight ? weight * tap.weight : tap.weight;
    }
    const Value pixels = gather(rows, pixelNumbers(image, coordinates, spatialShape(x)), 0);
    const Value term = pixels * cast(unsqueeze(weight, weight.rank()), x.dtype());
    result = result ? elementwise(combine, result, term) : term;
  } while (advance(corner, tapCounts));
  return result;
}

}  // namespace onnxfit::onnx
