#include "backends/cpu/fused_convolution.h"

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "ir/builder.h"
#include "ir/rewrite.h"

namespace onnxfit::cpu {
namespace {

/// The Fused node's work, with one operand in place of the convolution and the convolution's two operands.
TileProgram translate(const KernelSpec& spec) {
  const Graph& whole = spec.node.attributes.graph("body");
  const Node& convolution = convolutionOf(spec.node);
  const auto body = std::make_shared<Graph>();
  GraphCopier copier(whole, *body);
  Graph outer;
  Values operands;
  for (const Node* node : std::span(whole.nodes()).subspan(convolution.id)) {
    if (node != &convolution && node->op != Op::Input) {
      copier.copy(*node);
      continue;
    }
    const std::string name = std::to_string(operands.size());
    copier.bind(node->result(), input(*body, name, node->types[0]));
    operands.push_back(input(outer, name, node->types[0]));
  }
  copier.copyRoots();

  KernelSpec rest{outer.add(Op::Fused, operands, {{"body", std::shared_ptr<const Graph>(body)}}),
                  {spec.strides.begin() + 1, spec.strides.end()},
                  spec.overwrites};
  // The same scratch memory serves all pixels, so there is nothing to prefetch.
  rest.strides[0] = replaced(Ints(convolution.types[0].rank(), 0), 1, 1);
  for (std::vector<bool>& shared : rest.overwrites) shared.erase(shared.begin());
  return TileProgram(rest);
}

const KernelFamily& innerFamily(const Node& node) { return *familyOf(convolutionOf(node)); }

bool accepts(const Node& node) {
  const Node& convolution = convolutionOf(node);
  if (&convolution == &node || !takesEpilogue(convolution)) return false;
  const auto rest = std::span(node.attributes.graph("body").nodes()).subspan(convolution.id + 1);
  return std::ranges::all_of(rest, [](const Node* inner) {
    return inner->op == Op::Input || (isElementwise(inner->op) && TileProgram::canRun(*inner));
  });
}

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) { return innerFamily(spec.node).make(spec, threads); }

Form form(const Node& node, size_t slot) {
  if (slot < 2) return innerFamily(node).form(convolutionOf(node), slot);
  return slot < node.operands.size() ? Form::Any : Form::ChannelsLast;
}

bool canOverwrite(const Node& /*node*/, size_t operand, size_t /*result*/) { return operand >= 2; }

std::optional<Packing> packing(const Node& node, size_t slot) {
  const auto rule = innerFamily(node).packing;
  return slot < 2 && rule != nullptr ? rule(convolutionOf(node), slot) : std::nullopt;
}

}  // namespace

const Node& convolutionOf(const Node& node) {
  if (node.op != Op::Fused) return node;
  const auto& body = node.attributes.graph("body").nodes();
  return body.size() > 2 && body[2]->op == Op::Conv && body[1]->op == Op::Input ? *body[2] : node;
}

bool takesEpilogue(const Node& node) {
  if (node.op != Op::Conv || node.types[0].size() == 0) return false;
  const KernelFamily* family = familyOf(node);
  return family != nullptr && family != &kDirectKernels;
}

ConvolutionEpilogue::ConvolutionEpilogue(const KernelSpec& spec) : program_(translate(spec)) {
  const auto stridesAlong = [&](int64_t axis) {
    Ints strides = {0};
    for (size_t slot = 2; slot < spec.strides.size(); ++slot) strides.push_back(spec.strides[slot][axis]);
    return strides;
  };
  channelStrides_ = stridesAlong(1);
  const Shape& shape = spec.node.types[0].shape;
  for (int64_t axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    if (axis == 1 || shape[axis] == 1) continue;
    const Ints strides = stridesAlong(axis);
    const auto follows = [&](int64_t outer, int64_t inner) { return outer == inner * axes_.back().size; };
    if (!axes_.empty() && std::ranges::equal(strides, axes_.back().strides, follows)) {
      axes_.back().size *= shape[axis];
    } else {
      axes_.push_back({shape[axis], strides});
    }
  }
  if (axes_.empty()) axes_.push_back({1, stridesAlong(0)});
}

void ConvolutionEpilogue::Task::finish(const Piece& piece) {
  const int64_t length = epilogue_.axes_[0].size;
  const int64_t tile = epilogue_.program_.tileSize();
  for (int64_t channel = 0; channel < piece.channels; channel += tile) {
    Piece run = piece;
    run.firstChannel += channel;
    run.channels = std::min(tile, piece.channels - channel);
    for (int64_t done = 0; done < piece.pixels; done += run.pixels) {
      run.data = piece.data + done * piece.pixelStride + channel;
      run.firstPixel = piece.firstPixel + done;
      run.pixels = std::min(piece.pixels - done, length - run.firstPixel % length);
      finishRun(run);
    }
  }
}

/// The run lies along the innermost axis, and each of its pixels fits in a tile.
void ConvolutionEpilogue::Task::finishRun(const Piece& run) {
  const auto& [program, axes, channelStrides] = epilogue_;
  frame_.window(0) = {reinterpret_cast<std::byte*>(run.data), run.pixelStride, 1};
  for (size_t stream = 1; stream < program.streamCount(); ++stream) {
    int64_t offset = run.firstChannel * channelStrides[stream];
    int64_t rest = run.firstPixel;
    for (size_t axis = 0; axis + 1 < axes.size(); rest /= axes[axis++].size) {
      offset += rest % axes[axis].size * axes[axis].strides[stream];
    }
    offset += rest * axes.back().strides[stream];
    frame_.window(stream) = {tensors_[stream + 1] + offset * program.elementBytes(stream), axes[0].strides[stream],
                             channelStrides[stream]};
  }
  // A frame trusts its copy of a window that has not moved, but scratch memory changes. So rows with gaps between
  // them go one by one, which needs no copy.
  const int64_t rows = run.pixelStride == run.channels ? program.tileSize() / run.channels : 1;
  for (int64_t done = 0; done < run.pixels; done += rows) {
    frame_.run(std::min(rows, run.pixels - done), run.channels, /*fetchAhead=*/true);
    for (size_t stream = 0; stream < program.streamCount(); ++stream) {
      TileWindow& window = frame_.window(stream);
      window.data += rows * window.rowStride * program.elementBytes(stream);
    }
  }
}

const KernelFamily kFusedConvolutionKernels = {accepts, make, form, canOverwrite, packing};

}  // namespace onnxfit::cpu
