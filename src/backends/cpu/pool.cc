// Pooling over channels-last tensors, where every tap of a window is one contiguous run of channels.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <tuple>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd/rows.h"
#include "backends/cpu/threads.h"
#include "base/measures.h"
#include "ir/window.h"

namespace onnxfit::cpu {
namespace {

constexpr int64_t kFewestInVectors = 5;

/// For each position of the result, the positions of the operand that it reads.
std::vector<std::vector<int32_t>> findSources(const Node& node) {
  const auto taps = SlidingWindow(node).taps();
  std::vector<std::vector<int32_t>> sources(planeSize(node.types[0].shape));
  for (int64_t output = 0; output < std::ssize(taps); ++output) {
    for (const auto& tap : taps[output]) {
      const bool isBackward = node.op == Op::SumPoolGrad;
      sources[isBackward ? tap.input : output].push_back(static_cast<int32_t>(isBackward ? output : tap.input));
    }
  }
  return sources;
}

/// One channel of one pixel.
void poolElement(float* y, int32_t* position, const float* image, const std::vector<int32_t>& window,
                 int64_t channels) {
  if (position == nullptr) {
    *y = std::transform_reduce(window.begin(), window.end(), 0.0F, std::plus(),
                               [&](int32_t at) { return image[at * channels]; });
    return;
  }
  float best = -std::numeric_limits<float>::infinity();
  int32_t place = window.empty() ? -1 : window[0];
  for (const int32_t at : window) {
    const float x = image[at * channels];
    place = x > best ? at : place;
    best = std::max(best, x);
    if (!std::isnan(x)) continue;
    std::tie(best, place) = std::pair(x, at);
    break;
  }
  *y = best;
  *position = place;
}

std::unique_ptr<Kernel> makePool(const Node& node, int threads) {
  const bool isMax = node.op == Op::MaxPool;
  const int64_t channels = node.types[0].shape[1];
  const int64_t sourcePlane = planeSize(node.operands[0].shape());
  const int64_t plane = planeSize(node.types[0].shape);
  const Partition partition(node.types[0].shape[0] * plane, 4 * std::max<int64_t>(channels, 4), threads);
  return kernelFrom([=, sources = findSources(node), &routines = rowRoutines()](const KernelArguments& arguments) {
    partition.forEach([&](int64_t pixel) {
      const float* image = arguments.floats(0) + pixel / plane * sourcePlane * channels;
      const std::vector<int32_t>& window = sources[pixel % plane];
      float* y = arguments.floats(1) + pixel * channels;
      int32_t* positions = isMax ? arguments.get<int32_t>(2) + pixel * channels : nullptr;
      if (channels < kFewestInVectors) {
        for (int64_t i = 0; i < channels; ++i)
          poolElement(y + i, isMax ? positions + i : nullptr, image + i, window, channels);
        return;
      }
      if (window.empty()) {
        std::fill_n(y, channels, isMax ? -std::numeric_limits<float>::infinity() : 0.0F);
      } else {
        std::copy_n(image + window[0] * channels, channels, y);
      }
      if (isMax) std::fill_n(positions, channels, window.empty() ? -1 : window[0]);
      for (size_t tap = 1; tap < window.size(); ++tap) {
        const float* x = image + window[tap] * channels;
        isMax ? routines.takeMaxima(y, positions, x, window[tap], channels) : routines.addTo(y, x, channels);
      }
    });
  });
}

std::unique_ptr<Kernel> makeMaxPoolGrad(const Node& node, int threads) {
  const int64_t channels = node.types[0].shape[1];
  const int64_t inputPlane = planeSize(node.types[0].shape);
  const int64_t outputPlane = planeSize(node.operands[0].shape());
  const Partition partition(node.types[0].shape[0], inputPlane * channels, threads);
  return kernelFrom([=](const KernelArguments& arguments) {
    partition.forEach([&](int64_t example) {
      const float* dy = arguments.floats(0) + example * outputPlane * channels;
      const int32_t* positions = arguments.get<int32_t>(1) + example * outputPlane * channels;
      float* dx = arguments.floats(2) + example * inputPlane * channels;
      std::fill_n(dx, inputPlane * channels, 0.0F);
      for (int64_t pixel = 0; pixel < outputPlane; ++pixel, dy += channels, positions += channels) {
        for (int64_t channel = 0; channel < channels; ++channel) {
          const int64_t position = positions[channel];
          if (position >= 0 && position < inputPlane) dx[position * channels + channel] += dy[channel];
        }
      }
    });
  });
}

bool accepts(const Node& node) {
  return node.op >= Op::MaxPool && node.op <= Op::SumPoolGrad && node.types[0].dtype == DType::F32;
}

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  return spec.node.op == Op::MaxPoolGrad ? makeMaxPoolGrad(spec.node, threads) : makePool(spec.node, threads);
}

}  // namespace

const KernelFamily kPoolKernels = {accepts, make, everySlot<Form::ChannelsLast>};

}  // namespace onnxfit::cpu
