// Composites that work on one row at a time: softmax, cross-entropy and layer norm.
#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd/rows.h"
#include "backends/cpu/threads.h"

namespace onnxfit::cpu {
namespace {

struct Rows {
  Rows(const Node& node, int threads)
      : length(node.operands[0].dim(-1)), partition(node.operands[0].size() / length, length, threads) {}

  int64_t length;
  Partition partition;
  const RowRoutines& routines = rowRoutines();
};

/// A kernel that calls `body(arguments, row, the row's offset)` for every row.
template <class Body>
std::unique_ptr<Kernel> forEachRow(const Rows& rows, Body body) {
  return kernelFrom([=](const KernelArguments& arguments) {
    rows.partition.forEach([&](int64_t row) { body(arguments, row, row * rows.length); });
  });
}

std::unique_ptr<Kernel> makeSoftmax(const Rows& rows) {
  return forEachRow(rows, [=](const KernelArguments& in, int64_t /*row*/, int64_t at) {
    rows.routines.softmax(in.floats(1) + at, in.floats(0) + at, 1, nullptr, rows.length);
  });
}

std::unique_ptr<Kernel> makeSoftmaxGrad(const Rows& rows) {
  return forEachRow(rows, [=](const KernelArguments& in, int64_t /*row*/, int64_t at) {
    rows.routines.softmaxGrad(in.floats(2) + at, in.floats(0) + at, in.floats(1) + at, rows.length);
  });
}

std::unique_ptr<Kernel> makeCrossEntropy(const Rows& rows) {
  enum : size_t { kLogits, kLabels, kLosses, kLogSumExp };
  return forEachRow(rows, [=](const KernelArguments& in, int64_t row, int64_t at) {
    const float* logits = in.floats(kLogits) + at;
    const int64_t label = in.get<int64_t>(kLabels)[row];
    const float logSumExp = in.floats(kLogSumExp)[row] = rows.routines.logSumExp(logits, rows.length);
    in.floats(kLosses)[row] = label >= 0 && label < rows.length ? logSumExp - logits[label] : 0;
  });
}

std::unique_ptr<Kernel> makeCrossEntropyGrad(const Rows& rows) {
  enum : size_t { kLogits, kLabels, kLogSumExp, kDLosses, kDLogits };
  return forEachRow(rows, [=](const KernelArguments& in, int64_t row, int64_t at) {
    float* dLogits = in.floats(kDLogits) + at;
    const int64_t label = in.get<int64_t>(kLabels)[row];
    if (label < 0 || label >= rows.length) {
      std::fill_n(dLogits, rows.length, 0.0F);
      return;
    }
    const float dLoss = in.floats(kDLosses)[row];
    rows.routines.scaledExp(dLogits, in.floats(kLogits) + at, in.floats(kLogSumExp)[row], dLoss, rows.length);
    dLogits[label] -= dLoss;
  });
}

std::unique_ptr<Kernel> makeLayerNorm(const Rows& rows, float epsilon) {
  enum : size_t { kX, kScale, kBias, kY, kMean, kInverseDeviation };
  return forEachRow(rows, [=](const KernelArguments& in, int64_t row, int64_t at) {
    const NormStatistics statistics = rows.routines.layerNorm(in.floats(kY) + at, in.floats(kX) + at, in.floats(kScale),
                                                              in.floats(kBias), epsilon, rows.length);
    in.floats(kMean)[row] = statistics.mean;
    in.floats(kInverseDeviation)[row] = statistics.inverseDeviation;
  });
}

// Each task sums the parameters' gradients over its own rows, and the tasks' sums are then added in order.
std::unique_ptr<Kernel> makeLayerNormGrad(const Rows& rows) {
  enum : size_t { kX, kScale, kMean, kInverseDeviation, kDy, kDx, kDScale, kDBias };
  const int64_t length = rows.length;
  const int64_t padded = roundUp(length, kAlignment);
  const auto run = [=](const KernelArguments& in) {
    auto* sums = reinterpret_cast<float*>(in.scratch);
    parallelTasks(rows.partition.tasks(), [&](int64_t task, int /*thread*/) {
      float* own = sums + 2 * task * padded;
      std::fill_n(own, 2 * padded, 0.0F);
      for (int64_t row = rows.partition.begin(task), end = rows.partition.end(task); row < end; ++row) {
        rows.routines.layerNormGrad(in.floats(kDx) + row * length, own, own + padded, in.floats(kX) + row * length,
                                    in.floats(kScale), in.floats(kDy) + row * length,
                                    {in.floats(kMean)[row], in.floats(kInverseDeviation)[row]}, length);
      }
    });
    for (int64_t task = 1; task < rows.partition.tasks(); ++task) {
      rows.routines.addTo(sums, sums + 2 * task * padded, 2 * padded);
    }
    std::copy_n(sums, length, in.floats(kDScale));
    std::copy_n(sums + padded, length, in.floats(kDBias));
  };
  return kernelFrom(run, rows.partition.tasks() * 2 * padded * int64_t{sizeof(float)});
}

bool accepts(const Node& node) {
  return node.op >= Op::Softmax && node.op <= Op::LayerNormGrad && node.types[0].dtype == DType::F32;
}

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  const Rows rows(spec.node, threads);
  switch (spec.node.op) {
    case Op::Softmax: return makeSoftmax(rows);
    case Op::SoftmaxGrad: return makeSoftmaxGrad(rows);
    case Op::CrossEntropy: return makeCrossEntropy(rows);
    case Op::CrossEntropyGrad: return makeCrossEntropyGrad(rows);
    case Op::LayerNorm: return makeLayerNorm(rows, static_cast<float>(spec.node.attributes.real("epsilon")));
    default: return makeLayerNormGrad(rows);
  }
}

bool canOverwrite(const Node& node, size_t operand, size_t result) {
  if (result != 0 || node.op == Op::CrossEntropy) return false;
  return operand == 0 || node.op == Op::SoftmaxGrad || (node.op == Op::LayerNormGrad && operand == 4);
}

}  // namespace

const KernelFamily kRowKernels = {accepts, make, everySlot<Form::RowMajor>, canOverwrite};

}  // namespace onnxfit::cpu
