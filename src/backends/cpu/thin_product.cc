// Matrix products with one long side and two short ones, as direct convolutions whose pixels are the long side.
#include <algorithm>

#include "backends/cpu/kernels.h"
#include "ir/builder.h"
#include "ir/factors.h"

namespace onnxfit::cpu {
namespace {

constexpr int64_t kLongSide = 1024;

/// The narrower the result, the more lanes a blocked product would leave empty.
bool areShort(int64_t narrow, int64_t other) { return narrow < 8 && other <= (narrow <= 2 ? 512 : 64); }

bool accepts(const Node& node) {
  if (node.op != Op::MatMul || node.types[0].rank() != 2 || !isAllFloat32(node)) return false;
  const int64_t rows = node.operands[0].dim(0);
  const int64_t depth = node.operands[0].dim(1);
  const int64_t columns = node.operands[1].dim(1);
  const bool isTall = rows >= kLongSide && areShort(columns, depth);
  const bool isDeep = depth >= kLongSide && areShort(std::min(rows, columns), std::max(rows, columns));
  return (isTall || isDeep) && factorsOf(node) == Factors::Float32;
}

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  const bool isTall = spec.node.operands[0].dim(0) >= kLongSide;
  const Values matrices = {spec.node.operands[0], spec.node.operands[1], spec.node.result()};
  // The convolution's axes, where -1 is one of size 1. A deep product is a weight gradient.
  const std::vector<Ints> axes = isTall ? std::vector<Ints>{{-1, 1, 0}, {1, 0, -1}, {-1, 1, 0}}
                                        : std::vector<Ints>{{-1, 0, 1}, {-1, 1, 0}, {1, 0, -1}};
  std::vector<TensorType> types(matrices.size());
  std::vector<Ints> strides(matrices.size());
  for (size_t slot = 0; slot < matrices.size(); ++slot) {
    for (const int64_t axis : axes[slot]) {
      types[slot].shape.push_back(axis < 0 ? 1 : matrices[slot].dim(axis));
      strides[slot].push_back(axis < 0 ? 0 : spec.strides[slot][axis]);
    }
  }
  Graph graph;
  const Value convolution =
      apply(isTall ? Op::Conv : Op::ConvWeightGrad, {input(graph, "a", types[0]), input(graph, "b", types[1])},
            {{"strides", Ints{1}}, {"dilations", Ints{1}}, {"padding", Ints{0}}, {"groups", int64_t{1}}}, {types[2]});
  return kDirectKernels.make({convolution.node(), strides}, threads);
}

}  // namespace

const KernelFamily kThinProductKernels = {accepts, make};

}  // namespace onnxfit::cpu
