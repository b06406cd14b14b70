// Windows, mel filters and Fourier transforms. A transform is one product with a constant matrix, which suits the
// short frames of audio models. Complex numbers are pairs on the last axis.
#include <algorithm>
#include <cmath>
#include <complex>
#include <numbers>

#include "onnx/operators/families.h"
#include "onnx/unrolling.h"

namespace onnxfit::onnx {
namespace {

int64_t positiveInput(const OnnxNode& node, size_t position, std::string_view name) {
  const int64_t value = node.knownScalar(position).integer(0);
  if (value < 1 || value > INT32_MAX) reject("{} must be from 1 to {}, but is {}", name, INT32_MAX, value);
  return value;
}

Tensor emptyTable(DType dtype, const Shape& shape) {
  checkTable(shape);
  return Tensor(TensorType{dtype, shape});
}

DType outputType(const OnnxNode& node) {
  return node.has("output_datatype") ? computeType(node.dtype("output_datatype")) : DType::F32;
}

/// a0 - a1 cos(t) + a2 cos(2t), over one turn of t.
Value cosineWindow(const OnnxNode& node, double a0, double a1, double a2) {
  Tensor window = emptyTable(outputType(node), {node.knownScalar(0).integer(0)});
  const int64_t period = std::max<int64_t>(node.flag("periodic", true) ? window.size() : window.size() - 1, 1);
  for (int64_t i = 0; i < window.size(); ++i) {
    const double angle = 2 * std::numbers::pi * static_cast<double>(i) / static_cast<double>(period);
    window.setReal(i, a0 - a1 * std::cos(angle) + a2 * std::cos(2 * angle));
  }
  return constant(node.graph(), window);
}

Value blackmanWindow(const OnnxNode& node) { return cosineWindow(node, 0.42, 0.5, 0.08); }
Value hannWindow(const OnnxNode& node) { return cosineWindow(node, 0.5, 0.5, 0); }

Value hammingWindow(const OnnxNode& node) {
  if (node.opset() < 29) return cosineWindow(node, 25.0 / 46, 21.0 / 46, 0);
  return cosineWindow(node, node.real("alpha", 0.54F), node.real("beta", 0.46F), 0);
}

// Triangles whose corners are evenly spaced in mels, and then rounded down to whole bins.
Value melWeightMatrix(const OnnxNode& node) {
  const int64_t bands = positiveInput(node, 0, "num_mel_bins");
  const int64_t length = positiveInput(node, 1, "dft_length");
  const auto rate = static_cast<double>(positiveInput(node, 2, "sample_rate"));
  const double lowest = node.knownScalar(3).real(0);
  const double highest = node.knownScalar(4).real(0);
  if (!(lowest >= 0 && lowest <= highest)) reject("{} to {} Hz is not a range of frequencies", lowest, highest);
  const int64_t bins = length / 2 + 1;
  const auto corner = [&](int64_t index) {
    // Mels are proportional to log(700 + hertz), up to an offset.
    const double share = static_cast<double>(index) / static_cast<double>(bands + 2);
    const double hertz = (700 + lowest) * std::pow((700 + highest) / (700 + lowest), share) - 700;
    const double bin = std::floor(static_cast<double>(length + 1) * hertz / rate);
    if (!(bin <= static_cast<double>(bins))) reject("{} Hz is above half the sample rate of {}", highest, rate);
    return static_cast<int64_t>(bin);
  };

  Tensor weights = emptyTable(outputType(node), {bins, bands});
  for (int64_t band = 0; band < bands; ++band) {
    const int64_t left = corner(band);
    const int64_t peak = corner(band + 1);
    const int64_t right = corner(band + 2);
    for (int64_t bin = left; bin <= std::min(right, bins - 1); ++bin) {
      const int64_t foot = bin < peak ? left : right;
      const double height = bin == peak ? 1 : static_cast<double>(bin - foot) / static_cast<double>(peak - foot);
      weights.setReal(bin * bands + band, std::abs(height));
    }
  }
  return constant(node.graph(), weights);
}

/// e^(2 pi i step / length), exact at the quarter turns so that parts which should vanish do.
std::complex<double> rootOfUnity(int64_t step, int64_t length) {
  const auto root =
      std::polar(1.0, 2 * std::numbers::pi * static_cast<double>(step % length) / static_cast<double>(length));
  return 4 * step % length == 0 ? std::complex(std::round(root.real()), std::round(root.imag())) : root;
}

/// The transform along the last axis but one, which is cut or padded with zeros to `length`. A one-sided spectrum
/// leaves out the half that mirrors the other, and belongs to a real signal.
Value fourier(Value x, int64_t length, bool inverse, bool oneSided) {
  const int64_t half = length / 2 + 1;
  const bool fromHalf = inverse && oneSided;
  const int64_t inputs = std::min(x.dim(-2), fromHalf ? half : length);
  const int64_t outputs = oneSided && !inverse ? half : length;
  const int64_t inParts = x.dim(-1);
  const int64_t outParts = fromHalf ? 1 : 2;

  Tensor basis = emptyTable(x.dtype(), {inputs * inParts, outputs * outParts});
  int64_t position = 0;
  for (int64_t row = 0; row < inputs * inParts; ++row) {
    const int64_t input = row / inParts;
    const double copies = fromHalf && 2 * input % length != 0 ? 2 : 1;
    const auto unit = row % inParts == 0 ? std::complex(copies, 0.0) : std::complex(0.0, copies);
    for (int64_t output = 0; output < outputs; ++output) {
      const std::complex<double> root = rootOfUnity(input * output, length);
      const std::complex<double> entry = unit * (inverse ? root : std::conj(root));
      basis.setReal(position++, entry.real());
      if (outParts == 2) basis.setReal(position++, entry.imag());
    }
  }
  const Value product =
      matmul(flatten(sliceAxis(x, x.rank() - 2, 0, inputs), x.rank() - 2), constant(x.graph(), basis));
  const Value sums = reshape(product, joined(sublist(x.shape(), 0, x.rank() - 2), {outputs, outParts}));
  return inverse ? sums / static_cast<double>(length) : sums;
}

Value checkedSignal(Value x) {
  if (x.rank() < 2 || !isFloat(x.dtype()) || (x.dim(-1) != 1 && x.dim(-1) != 2)) {
    reject("the signal must be floats [..., 1] if real or [..., 2] if complex, but is {}", toString(x.type()));
  }
  return x;
}

Value dft(const OnnxNode& node) {
  const Value x = checkedSignal(node.input(0));
  const int64_t last = x.rank() - 2;
  const int64_t named =
      node.hasInput(2) ? node.knownScalar(2).integer(0) : node.integer("axis", node.opset() < 20 ? 1 : -2);
  const int64_t axis = wrapAxis(named, x.rank());
  if (axis > last) reject("axis {} holds the real and imaginary parts, and cannot be transformed", named);
  const bool inverse = node.flag("inverse");
  const bool oneSided = node.flag("onesided");
  const int64_t implied = inverse && oneSided ? 2 * (x.dim(axis) - 1) : x.dim(axis);
  const int64_t length = node.hasInput(1) ? positiveInput(node, 1, "dft_length") : implied;
  if (length < 1) reject("axis {} of {} is too short to transform", axis, toString(x.shape()));
  return moveAxis(fourier(moveAxis(x, axis, last), length, inverse, oneSided), last, axis);
}

Value stft(const OnnxNode& node) {
  // PyTorch's exporter leaves out the last axis of a real signal.
  const Value x = checkedSignal(node.input(0).rank() == 2 ? unsqueeze(node.input(0), 2) : node.input(0));
  const int64_t step = positiveInput(node, 1, "frame_step");
  const int64_t implied = node.hasInput(2) ? node.input(2).size() : x.dim(1);
  const int64_t length = node.hasInput(3) ? positiveInput(node, 3, "frame_length") : implied;
  if (x.rank() != 3 || length < 1 || length > x.dim(1)) {
    reject("frames of {} samples do not fit a signal of shape {}", length, toString(x.shape()));
  }
  const Shape grid = {(x.dim(1) - length) / step + 1, length};
  Value frames = gather(x, iota(node.graph(), grid, 0) * static_cast<double>(step) + iota(node.graph(), grid, 1), 1);
  if (node.hasInput(2)) {
    if (implied != length) reject("the window has {} samples, but a frame has {}", implied, length);
    frames = frames * reshape(node.input(2), {length, 1});
  }
  return fourier(frames, length, false, node.flag("onesided", true));
}

}  // namespace

Operators signalOperators() {
  return {
      {"BlackmanWindow", blackmanWindow, "-"},   {"DFT", dft, "d-"},
      {"HammingWindow", hammingWindow, "-"},     {"HannWindow", hannWindow, "-"},
      {"MelWeightMatrix", melWeightMatrix, "-"}, {"STFT", stft, "d-"},
  };
}

}  // namespace onnxfit::onnx
