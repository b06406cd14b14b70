// What the two kernels that convolve through oneDNN share.
#pragma once

#include "backends/cpu/onednn_calls.h"
#include "ir/window.h"
#include "layout/view.h"

namespace onnxfit::cpu {

/// A convolution as oneDNN describes it.
struct ConvolutionProblem {
  static constexpr auto kFloat = dnnl::memory::data_type::f32;

  explicit ConvolutionProblem(const Node& node)
      : ConvolutionProblem(SlidingWindow(node), node.attributes.integer("groups")) {}
  ConvolutionProblem(SlidingWindow sliding, int64_t groups) : window(std::move(sliding)) {
    const Shape channels = {window.outputShape[1] / groups, window.inputShape[1] / groups};
    weightShape = joined(groups > 1 ? joined({groups}, channels) : channels, window.window);
    const auto channelsLast = [](const Shape& shape) {
      return Descriptor(shape, kFloat, stridesInOrder(shape, channelsLastOrder(std::ssize(shape))));
    };
    x = channelsLast(window.inputShape);
    y = channelsLast(window.outputShape);
    plainWeights = Descriptor(weightShape, kFloat, rowMajorStrides(weightShape));
    anyWeights = Descriptor(weightShape, kFloat, dnnl::memory::format_tag::any);
    for (size_t i = 0; i < window.window.size(); ++i) {
      gaps.push_back(window.dilations[i] - 1);
      const int64_t reach =
          (window.outputShape[i + 2] - 1) * window.strides[i] + (window.window[i] - 1) * window.dilations[i];
      padEnd.push_back(std::max<int64_t>(reach + 1 - window.inputShape[i + 2] - window.padding[i], 0));
    }
  }

  /// oneDNN 3 folded each operation's descriptor into its primitive descriptor, and takes the rest in another order.
  template <class Operation, class... Hint>
  typename Operation::primitive_desc describe(const Hint&... forward) const {
    const auto build = [&](const auto&... kind) -> typename Operation::primitive_desc {
#if DNNL_VERSION_MAJOR >= 3
      return {engine(),       kind..., x,          anyWeights,      y, window.strides, gaps,
              window.padding, padEnd,  forward..., withOurScratch()};
#else
      const typename Operation::desc operation(kind..., x, anyWeights, y, window.strides, gaps, window.padding, padEnd);
      return {operation, withOurScratch(), engine(), forward...};
#endif
    };
    if constexpr (sizeof...(Hint) == 0) {
      return build(dnnl::prop_kind::forward_training, dnnl::algorithm::convolution_direct);
    } else {
      return build(dnnl::algorithm::convolution_direct);
    }
  }

  Descriptor weightsFor(Op op) const {
    const auto forward = describe<dnnl::convolution_forward>();
    if (op == Op::Conv) return forward.weights_desc();
    if (op == Op::ConvInputGrad) return describe<dnnl::convolution_backward_data>(forward).weights_desc();
    return describe<dnnl::convolution_backward_weights>(forward).diff_weights_desc();
  }

  SlidingWindow window;
  Shape weightShape;  ///< With an axis for the groups, if there are several.
  Descriptor x;
  Descriptor y;
  Descriptor plainWeights;
  Descriptor anyWeights;
  Ints gaps;
  Ints padEnd;
};

/// How a forward convolution's weights reach its kernel.
Descriptor storedWeightsOf(const Node& node);

bool suitsBands(const Node& convolution);
/// For a Fused node that starts with such a convolution.
std::unique_ptr<Kernel> makeBandedConvolution(const KernelSpec& spec, int threads);

}  // namespace onnxfit::cpu
