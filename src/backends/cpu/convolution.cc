// Convolutions that have no kernel of our own, through oneDNN 2.x or 3.x. Activations are channels-last. Weights come
// in the order that oneDNN asks for. Only if that has padding do they come row-major, to be repacked around the call.
#include "backends/cpu/convolution.h"

#include "backends/cpu/kernels.h"
#include "base/error.h"

namespace onnxfit::cpu {
namespace {

struct Blocking {
  Ints paddedShape;
  Ints strides;  ///< Between the blocks.
  Ints blockSizes;
  Ints blockAxes;
};

std::optional<Blocking> blockingOf(const Descriptor& descriptor) {
#if DNNL_VERSION_MAJOR >= 3
  if (descriptor.get_format_kind() != dnnl::memory::format_kind::blocked) return std::nullopt;
  return Blocking{descriptor.get_padded_dims(), descriptor.get_strides(), descriptor.get_inner_blks(),
                  descriptor.get_inner_idxs()};
#else
  const dnnl_memory_desc_t& data = descriptor.data;
  if (data.format_kind != dnnl_blocked) return std::nullopt;
  const dnnl_blocking_desc_t& blocking = data.format_desc.blocking;
  const auto first = [](const dnnl_dims_t& numbers, int count) { return Ints(numbers, numbers + count); };
  return Blocking{first(data.padded_dims, data.ndims), first(blocking.strides, data.ndims),
                  first(blocking.inner_blks, blocking.inner_nblks), first(blocking.inner_idxs, blocking.inner_nblks)};
#endif
}

size_t weightSlot(const Node& node) { return node.op == Op::ConvWeightGrad ? 2 : 1; }

std::optional<Packing> packingOf(const Descriptor& weights, const ConvolutionProblem& problem, const Node& node) {
  const Shape& shape = problem.weightShape;
  const std::optional<Blocking> blocking = blockingOf(weights);
  if (!blocking || blocking->paddedShape != shape || weights.get_size() != problem.plainWeights.get_size()) {
    return std::nullopt;
  }
  std::vector<Packing::Digit> digits;
  Ints steps(shape.size(), 1);
  for (int64_t i = std::ssize(blocking->blockAxes) - 1; i >= 0; --i) {
    const int64_t axis = blocking->blockAxes[i];
    digits.insert(digits.begin(), {axis, blocking->blockSizes[i], steps[axis]});
    steps[axis] *= blocking->blockSizes[i];
  }
  auto next = digits.begin();
  for (int64_t axis : memoryOrder(blocking->strides)) {
    next = digits.insert(next, {axis, shape[axis] / steps[axis], steps[axis]}) + 1;
  }
  const Shape& own = node.op == Op::ConvWeightGrad ? node.types[0].shape : node.operands[1].shape();
  return Packing(Box::whole(shape), digits).reshaped(shape, own);
}

class ConvolutionKernel final : public Kernel {
 public:
  ConvolutionKernel(const KernelSpec& spec, int /*threads*/) try {
    const ConvolutionProblem problem(spec.node);
    const auto forward = problem.describe<dnnl::convolution_forward>();
    const Descriptor weights = problem.weightsFor(spec.node.op);
    const size_t slot = weightSlot(spec.node);
    const size_t packed = packingOf(weights, problem, spec.node) ? slot : kPacked;
    if (packed != slot && spec.node.op != Op::ConvWeightGrad)
      calls_.addReorder(problem.plainWeights, slot, weights, packed);
    if (spec.node.op == Op::Conv) {
      calls_.add(dnnl::convolution_forward(forward), forward,
                 {{DNNL_ARG_SRC, problem.x, 0}, {DNNL_ARG_WEIGHTS, weights, packed}, {DNNL_ARG_DST, problem.y, 2}});
    } else if (spec.node.op == Op::ConvInputGrad) {
      const auto backward = problem.describe<dnnl::convolution_backward_data>(forward);
      calls_.add(
          dnnl::convolution_backward_data(backward), backward,
          {{DNNL_ARG_DIFF_DST, problem.y, 0}, {DNNL_ARG_WEIGHTS, weights, packed}, {DNNL_ARG_DIFF_SRC, problem.x, 2}});
    } else {
      const auto backward = problem.describe<dnnl::convolution_backward_weights>(forward);
      calls_.add(
          dnnl::convolution_backward_weights(backward), backward,
          {{DNNL_ARG_SRC, problem.x, 0}, {DNNL_ARG_DIFF_DST, problem.y, 1}, {DNNL_ARG_DIFF_WEIGHTS, weights, packed}});
      if (packed != slot) calls_.addReorder(weights, packed, problem.plainWeights, slot);
    }
  } catch (const dnnl::error& error) {
    fail("{}: oneDNN has no kernel for it: {}", spec.node.origin, error.what());
  }

  int64_t scratchBytes() const override { return calls_.bytesAt(kPacked) + calls_.bytesAt(kLibraryScratch); }

  void run(const KernelArguments& arguments) override {
    const Places places = {arguments.tensors[0], arguments.tensors[1], arguments.tensors[2], arguments.scratch,
                           arguments.scratch + calls_.bytesAt(kPacked)};
    if (!calls_.run(places)) fail("oneDNN could not run a convolution");
  }

 private:
  Calls calls_;
};

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  if (spec.node.op == Op::Fused) return makeBandedConvolution(spec, threads);
  return std::make_unique<ConvolutionKernel>(spec, threads);
}

bool accepts(const Node& node) {
  return node.op >= Op::Conv && node.op <= Op::ConvWeightGrad && isAllFloat32(node) && node.types[0].rank() <= 5;
}

Form form(const Node& node, size_t slot) { return slot == weightSlot(node) ? Form::RowMajor : Form::ChannelsLast; }

std::optional<Packing> packing(const Node& node, size_t slot) try {
  if (slot != weightSlot(node)) return std::nullopt;
  const ConvolutionProblem problem(node);
  return packingOf(problem.weightsFor(node.op), problem, node);
} catch (const dnnl::error& error) {
  fail("{}: oneDNN has no kernel for it: {}", node.origin, error.what());
}

}  // namespace

Descriptor storedWeightsOf(const Node& node) {
  const ConvolutionProblem problem(node);
  const Descriptor wanted = problem.weightsFor(node.op);
  return packingOf(wanted, problem, node) ? wanted : problem.plainWeights;
}

const KernelFamily kConvolutionKernels = {accepts, make, form, nullptr, packing, suitsBands};

}  // namespace onnxfit::cpu
