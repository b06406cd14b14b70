// Convolutions that have no kernel of our own, through oneDNN 2.x or 3.x. Activations are channels-last. Weights come
// in the order that oneDNN asks for. Only if that has padding do they come row-major, to be repacked around the call.
#include <algorithm>
#include <array>

#include "backends/cpu/kernels.h"
#include "backends/cpu/onednn.h"
#include "base/error.h"
#include "ir/window.h"
#include "layout/view.h"

namespace onnxfit::cpu {
namespace {

using Descriptor = dnnl::memory::desc;

constexpr auto kFloat = dnnl::memory::data_type::f32;

/// A convolution as oneDNN describes it.
struct Problem {
  explicit Problem(const Node& node) : window(node) {
    const int64_t groups = node.attributes.integer("groups");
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

std::optional<Packing> packingOf(const Descriptor& weights, const Problem& problem, const Node& node) {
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
    const Problem problem(spec.node);
    const auto forward = problem.describe<dnnl::convolution_forward>();
    const Descriptor weights = problem.weightsFor(spec.node.op);
    const size_t slot = weightSlot(spec.node);
    const size_t packed = packingOf(weights, problem, spec.node) ? slot : kPacked;
    if (packed != slot && spec.node.op != Op::ConvWeightGrad) addReorder(problem.plainWeights, slot, weights, packed);
    if (spec.node.op == Op::Conv) {
      addCall(dnnl::convolution_forward(forward), forward,
              {{DNNL_ARG_SRC, problem.x, 0}, {DNNL_ARG_WEIGHTS, weights, packed}, {DNNL_ARG_DST, problem.y, 2}});
    } else if (spec.node.op == Op::ConvInputGrad) {
      const auto backward = problem.describe<dnnl::convolution_backward_data>(forward);
      addCall(
          dnnl::convolution_backward_data(backward), backward,
          {{DNNL_ARG_DIFF_DST, problem.y, 0}, {DNNL_ARG_WEIGHTS, weights, packed}, {DNNL_ARG_DIFF_SRC, problem.x, 2}});
    } else {
      const auto backward = problem.describe<dnnl::convolution_backward_weights>(forward);
      addCall(
          dnnl::convolution_backward_weights(backward), backward,
          {{DNNL_ARG_SRC, problem.x, 0}, {DNNL_ARG_DIFF_DST, problem.y, 1}, {DNNL_ARG_DIFF_WEIGHTS, weights, packed}});
      if (packed != slot) addReorder(weights, packed, problem.plainWeights, slot);
    }
  } catch (const dnnl::error& error) {
    fail("{}: oneDNN has no kernel for it: {}", spec.node.origin, error.what());
  }

  int64_t scratchBytes() const override { return packedBytes_ + libraryScratchBytes_; }

  void run(const KernelArguments& arguments) override {
    const std::array<std::byte*, kPlaces> places = {arguments.tensors[0], arguments.tensors[1], arguments.tensors[2],
                                                    arguments.scratch, arguments.scratch + packedBytes_};
    for (const Call& call : calls_) {
      for (const auto& [memory, place] : call.memories) memory.set_data_handle(places[place]);
      const auto count = static_cast<int>(call.arguments.size());
      if (dnnl_primitive_execute(call.primitive.get(), stream_.get(), count, call.arguments.data()) != dnnl_success) {
        fail("oneDNN could not run a convolution");
      }
    }
    stream_.wait();
  }

 private:
  /// Places after the kernel's three slots.
  enum : size_t { kPacked = 3, kLibraryScratch, kPlaces };

  struct Argument {
    int role;
    Descriptor descriptor;
    size_t place;
  };
  struct Call {
    dnnl::primitive primitive;
    std::vector<std::pair<dnnl::memory, size_t>> memories;
    std::vector<dnnl_exec_arg_t> arguments;
  };

  void addCall(const dnnl::primitive& primitive, const dnnl::primitive_desc_base& description,
               std::vector<Argument> arguments) {
    arguments.push_back({DNNL_ARG_SCRATCHPAD, description.scratchpad_desc(), kLibraryScratch});
    Call& call = calls_.emplace_back(Call{primitive});
    for (const auto& [role, descriptor, place] : arguments) {
      const int64_t bytes = roundUp(static_cast<int64_t>(descriptor.get_size()), kAlignment);
      if (place == kPacked) packedBytes_ = bytes;
      if (place == kLibraryScratch) libraryScratchBytes_ = std::max(libraryScratchBytes_, bytes);
      call.memories.emplace_back(dnnl::memory(descriptor, engine(), DNNL_MEMORY_NONE), place);
      call.arguments.push_back({role, call.memories.back().first.get()});
    }
  }

  void addReorder(const Descriptor& from, size_t fromPlace, const Descriptor& to, size_t toPlace) {
    const dnnl::reorder::primitive_desc description(engine(), from, engine(), to, withOurScratch());
    addCall(dnnl::reorder(description), description, {{DNNL_ARG_FROM, from, fromPlace}, {DNNL_ARG_TO, to, toPlace}});
  }

  dnnl::stream stream_{engine()};
  std::vector<Call> calls_;
  int64_t packedBytes_ = 0;
  int64_t libraryScratchBytes_ = 0;
};

bool accepts(const Node& node) {
  return node.op >= Op::Conv && node.op <= Op::ConvWeightGrad && isAllFloat32(node) && node.types[0].rank() <= 5;
}

Form form(const Node& node, size_t slot) { return slot == weightSlot(node) ? Form::RowMajor : Form::ChannelsLast; }

std::optional<Packing> packing(const Node& node, size_t slot) try {
  if (slot != weightSlot(node)) return std::nullopt;
  const Problem problem(node);
  return packingOf(problem.weightsFor(node.op), problem, node);
} catch (const dnnl::error& error) {
  fail("{}: oneDNN has no kernel for it: {}", node.origin, error.what());
}

}  // namespace

const KernelFamily kConvolutionKernels = {accepts, makeKernel<ConvolutionKernel>, form, nullptr, packing};

}  // namespace onnxfit::cpu
