// Reading images between their pixels, at coordinates that need not be known until the graph runs.
#pragma once

#include "ir/builder.h"

namespace onnxfit::onnx {

/// Along one axis: a whole coordinate, held as a float, and how much of the pixel there goes into a sample.
struct Tap {
  Value coordinate;
  Value weight;
};
using Taps = std::vector<Tap>;

Taps linearTaps(Value coordinate);
Taps cubicTaps(Value coordinate);

/// The cubic convolution kernel at a distance in [0, 1], and at one in [1, 2].
template <class Number>
Number cubicNear(Number distance, double a) {
  return ((a + 2) * distance - (a + 3)) * distance * distance + 1.0;
}
template <class Number>
Number cubicFar(Number distance, double a) {
  return (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a;
}

/// Counts through the pixels of a batch of images of shape `sizes`. Gives -1 for coordinates outside the image.
Value pixelNumbers(Value image, const Values& coordinates, const Shape& sizes);

/// `x` [N, C, spatial...] as a matrix with a row for each of those pixels.
Value pixelRows(Value x);

/// Samples of `x` [N, C, spatial...], which is zero outside its bounds. `image` and the taps of each spatial axis
/// broadcast to one shape; the result has that, then C. `combine` joins the weighted pixels of a sample.
Value interpolate(Value x, Value image, const std::vector<Taps>& taps, Op combine = Op::Add);

}  // namespace onnxfit::onnx
