// Values that a formula gave and no training did.
#pragma once

#include "base/tensor.h"

namespace onnxfit {

/// The axes that are longer than 1.
Ints longAxesOf(const Tensor& value);
inline bool hasOneLongAxis(const Tensor& value) { return value.rank() > 0 && longAxesOf(value).size() <= 1; }
/// Up to `count` numbers below `size`, spread so that they share no period with a tensor's shape.
Ints spreadBelow(int64_t size, int64_t count);

/// The elements along `axis` at one place on the other axes, which `place` counts in row-major order.
std::vector<double> lineOf(const Tensor& value, int64_t axis, int64_t place, int64_t longest = INT64_MAX);

bool isZerosAndOnes(const Tensor& value);
/// Zeros and ones, or entries so negative that they switch a softmax off. Swin's are only -100.
bool looksLikeMask(const Tensor& value);
/// A detector's grid of whole and half numbers, or a progression such as ALiBi's slopes, a diffusion model's
/// frequencies or evenly spaced coordinates.
bool looksComputed(const Tensor& value);
/// One row of evenly spaced numbers, or several copies of it.
bool isRamp(const Tensor& value);

/// A table with a sine wave down every column, as for positions.
bool looksSinusoidal(const Tensor& value);
/// Sines or cosines of several frequencies, or both, in any layout and under any window.
bool isFourierBasis(const Tensor& value);
/// Bands that each rise and fall once, and follow each other along the spectrum.
bool isMelBasis(const Tensor& value);
/// A symmetric or periodic bell, such as Hann's or a Gaussian.
bool isWindow(const Tensor& value);

}  // namespace onnxfit
