// Composites that work on one row at a time: softmax, cross-entropy and layer norm.
#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd/rows.h"
#include "backends/cpu/staging.h"
#include "backends/cpu/threads.h"
#include "layout/view.h"

namespace onnxfit::cpu {
namespace {

struct Rows {
  Rows(const KernelSpec& spec, int threads)
      : length(spec.node.operands[0].dim(-1)),
        partition(spec.node.operands[0].size() / length, length, threads),
        staging(spec, /*partRank=*/1, threads),
        resultSlot(spec.resultSlot()),
        resultStride(spec.node.types[0].dtype == DType::BF16 ? 0 : length) {}

  /// A row of the first result, which may be on its way to bfloat16.
  float* result(const KernelArguments& arguments, int64_t row) const {
    return arguments.floats(resultSlot) + row * resultStride;
  }

  /// Calls `body(arguments, row, the row's offset)` for each row of a task.
  template <class Body>
  void runTask(const KernelArguments& arguments, int64_t task, int thread, const Body& body) const {
    for (int64_t row = partition.begin(task), end = partition.end(task); row < end; ++row) {
      staging.withPart(arguments, row, thread, [&](const KernelArguments& in) { body(in, row, row * length); });
    }
  }

  int64_t length;
  Partition partition;
  Staging staging;
  size_t resultSlot;
  int64_t resultStride;
  const RowRoutines& routines = rowRoutines();
};

template <class Body>
std::unique_ptr<Kernel> forEachRow(const Rows& rows, Body body) {
  const auto run = [=](const KernelArguments& arguments) {
    parallelTasks(rows.partition.tasks(),
                  [&](int64_t task, int thread) { rows.runTask(arguments, task, thread, body); });
  };
  return kernelFrom(run, rows.staging.scratchBytes());
}

std::unique_ptr<Kernel> makeSoftmax(const Rows& rows) {
  return forEachRow(rows, [=](const KernelArguments& in, int64_t row, int64_t at) {
    rows.routines.softmax(rows.result(in, row), in.floats(0) + at, 1, nullptr, rows.length);
  });
}

std::unique_ptr<Kernel> makeSoftmaxGrad(const Rows& rows) {
  return forEachRow(rows, [=](const KernelArguments& in, int64_t row, int64_t at) {
    rows.routines.softmaxGrad(rows.result(in, row), in.floats(0) + at, in.floats(1) + at, rows.length);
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
  enum : size_t { kLogits, kLabels, kLogSumExp, kDLosses };
  return forEachRow(rows, [=](const KernelArguments& in, int64_t row, int64_t at) {
    float* dLogits = rows.result(in, row);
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
    const NormStatistics statistics = rows.routines.layerNorm(
        rows.result(in, row), in.floats(kX) + at, in.floats(kScale), in.floats(kBias), epsilon, rows.length);
    in.floats(kMean)[row] = statistics.mean;
    in.floats(kInverseDeviation)[row] = statistics.inverseDeviation;
  });
}

// Each task sums the parameters' gradients over its own rows, and the tasks' sums are then added in order.
std::unique_ptr<Kernel> makeLayerNormGrad(const Rows& rows) {
  enum : size_t { kX, kScale, kMean, kInverseDeviation, kDy, kDx, kDScale, kDBias };
  const int64_t length = rows.length;
  const int64_t padded = roundUp(length, kAlignment);
  const auto run = [=](const KernelArguments& arguments) {
    auto* sums = reinterpret_cast<float*>(rows.staging.shared(arguments).scratch);
    parallelTasks(rows.partition.tasks(), [&](int64_t task, int thread) {
      float* own = sums + 2 * task * padded;
      std::fill_n(own, 2 * padded, 0.0F);
      rows.runTask(arguments, task, thread, [&](const KernelArguments& in, int64_t row, int64_t at) {
        rows.routines.layerNormGrad(rows.result(in, row), own, own + padded, in.floats(kX) + at, in.floats(kScale),
                                    in.floats(kDy) + at, {in.floats(kMean)[row], in.floats(kInverseDeviation)[row]},
                                    length);
      });
    });
    for (int64_t task = 1; task < rows.partition.tasks(); ++task) {
      rows.routines.addTo(sums, sums + 2 * task * padded, 2 * padded);
    }
    std::copy_n(sums, length, arguments.floats(kDScale));
    std::copy_n(sums + padded, length, arguments.floats(kDBias));
  };
  return kernelFrom(run, rows.staging.scratchBytes() + rows.partition.tasks() * 2 * padded * int64_t{sizeof(float)});
}

bool accepts(const Node& whole) {
  const Node& node = withoutCasts(whole);
  if (node.op < Op::Softmax || node.op > Op::LayerNormGrad || node.types[0].dtype != DType::F32) return false;
  // A group norm's few long rows are better shared among threads as plain sums, which also lose less to rounding.
  constexpr int64_t kLongestNormed = 1 << 14;
  if ((node.op == Op::LayerNorm || node.op == Op::LayerNormGrad) && node.types[0].shape.back() > kLongestNormed)
    return false;
  // Only the result that has the rows' shape can be rounded.
  for (Value result : whole.results()) {
    const bool isFirst = innerSlot(whole, whole.operands.size() + result.index()) == whole.operands.size();
    if (result.dtype() == DType::BF16 && (!isFirst || node.op == Op::CrossEntropy)) return false;
  }
  return std::ranges::count(whole.operands, DType::BF16, &Value::dtype) == 0;
}

bool isPlainSoftmax(const Node& node) { return node.op == Op::Softmax || node.op == Op::SoftmaxGrad; }

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  constexpr int64_t kShortestRow = 16;
  const Shape& shape = spec.node.types[0].shape;
  const auto hasRows = [&](const Ints& strides) { return sameStrides(shape, strides, rowMajorStrides(shape)); };
  if (isPlainSoftmax(spec.node) && (shape.back() < kShortestRow || !std::ranges::all_of(spec.strides, hasRows)))
    return makeSoftmaxAcross(spec, threads);
  const Rows rows(spec, threads);
  const Node& node = withoutCasts(spec.node);
  switch (node.op) {
    case Op::Softmax: return makeSoftmax(rows);
    case Op::SoftmaxGrad: return makeSoftmaxGrad(rows);
    case Op::CrossEntropy: return makeCrossEntropy(rows);
    case Op::CrossEntropyGrad: return makeCrossEntropyGrad(rows);
    case Op::LayerNorm: return makeLayerNorm(rows, static_cast<float>(node.attributes.real("epsilon")));
    default: return makeLayerNormGrad(rows);
  }
}

// A matrix is most likely the logits of a loss, whose kernel wants rows too.
Form form(const Node& node, size_t /*slot*/) {
  return isPlainSoftmax(node) && node.types[0].rank() > 2 ? Form::Any : Form::RowMajor;
}

bool canOverwrite(const Node& whole, size_t operand, size_t result) {
  const Node& node = withoutCasts(whole);
  if (result != 0 || node.op == Op::CrossEntropy) return false;
  return operand == 0 || node.op == Op::SoftmaxGrad || (node.op == Op::LayerNormGrad && operand == 4);
}

}  // namespace

const KernelFamily kRowKernels = {accepts, make, form, canOverwrite};

}  // namespace onnxfit::cpu
