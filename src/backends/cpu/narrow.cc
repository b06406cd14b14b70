// Weights of 16 bits and fewer. A product widens them a panel at a time, so no float copy of a matrix exists.
#include "backends/cpu/narrow.h"

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/lookup.h"
#include "backends/cpu/threads.h"

namespace onnxfit::cpu {
namespace {

constexpr int64_t kMostNarrowAxes = 8;

bool widens(const Node& node) {
  if (node.types[0].dtype != DType::F32 || node.types[0].rank() > kMostNarrowAxes) return false;
  if (node.op != Op::Cast) return node.op == Op::Dequantise;
  return node.operands[0].dtype() == DType::F16 || node.operands[0].dtype() == DType::BF16;
}

/// The parts of a Fused node that `fuseWidening` has made.
struct WideningProduct {
  const Node* widening;
  const Node* product;
  Value matrix;  ///< As it is stored.
};

std::optional<WideningProduct> partsOf(const Node& node) {
  if (node.op != Op::Fused) return std::nullopt;
  const std::vector<const Node*>& body = node.attributes.graph("body").nodes();
  const Node& product = *body.back();
  if (body.size() < node.operands.size() + 2 || product.operands.size() < 2 || !kMatMulKernels.accepts(product) ||
      product.types != node.types)
    return std::nullopt;
  const Node* widening = body[node.operands.size()];
  const Value b = product.operands[1];
  const auto isView = [](const Node* each) { return each->op == Op::Reshape || each->op == Op::Transpose; };
  if (!widens(*widening) || b.rank() != 2 || !std::all_of(body.begin() + widening->id + 1, body.end() - 1, isView) ||
      b.op() == Op::Input)
    return std::nullopt;
  return WideningProduct{widening, &product, b.op() == Op::Transpose ? b.operand(0) : b};
}

size_t extraOperandsOf(const Node& node) { return partsOf(node).value().widening->operands.size() - 1; }

std::unique_ptr<Kernel> makeDequantise(const KernelSpec& spec, int threads) {
  const NarrowTensor tensor(spec.node, spec.strides, {0, 1, 2});
  const Partition partition(spec.node.types[0].size(), 1, threads);
  return kernelFrom([=](const KernelArguments& arguments) {
    parallelTasks(partition.tasks(), [&](int64_t task, int /*thread*/) {
      const int64_t first = partition.begin(task);
      tensor.widen(arguments.floats(3) + first, arguments.tensors, first, partition.end(task) - first);
    });
  });
}

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  if (spec.node.op == Op::Dequantise) return makeDequantise(spec, threads);
  const auto [widening, product, matrix] = partsOf(spec.node).value();
  const size_t extra = extraOperandsOf(spec.node);
  const auto skipped = static_cast<int64_t>(extra);
  KernelSpec inner{*product, {spec.strides.begin() + skipped, spec.strides.end()}, spec.overwrites};
  inner.strides[1] = {matrix.dim(1), 1};
  for (std::vector<bool>& shared : inner.overwrites) shared.erase(shared.begin(), shared.begin() + skipped);
  const NarrowTensor tensor(*widening, spec.strides, {extra + 1, 0, 1});
  return makeMatMul(inner, threads, NarrowFactor{tensor, matrix.dim(1), matrix != product->operands[1], extra});
}

bool accepts(const Node& node) { return node.op == Op::Dequantise ? widens(node) : partsOf(node).has_value(); }

Form form(const Node& node, size_t slot) {
  if (node.op == Op::Dequantise) return slot == 0 ? Form::ContiguousRows : slot == 3 ? Form::RowMajor : Form::Any;
  return slot == extraOperandsOf(node) + 1 || slot >= node.operands.size() ? Form::ContiguousRows : Form::Any;
}

bool canOverwrite(const Node& node, size_t operand, size_t /*result*/) {
  return node.op == Op::Fused && operand >= extraOperandsOf(node) + 2;
}

}  // namespace

NarrowTensor::NarrowTensor(const Node& node, const std::vector<Ints>& strides, const std::vector<size_t>& slots)
    : shape_(node.types[0].shape) {
  for (size_t i = 0; i < node.operands.size(); ++i) streams_.push_back({slots[i], strides[slots[i]]});
  if (node.op == Op::Cast) {
    widenFloats_ = findLoop({Op::Cast, node.operands[0].dtype(), DType::F32});
    return;
  }
  bits_ = node.attributes.integer("bits");
  widenLevels_ = findWidenLevels(bits_, node.attributes.integer("signed") != 0);
  if (!node.attributes.has("codes")) return;
  for (const double code : node.attributes.tensor("codes").reals()) codes_.push_back(static_cast<float>(code));
}

void NarrowTensor::cast(float* to, std::byte* const* tensors, const Stretch& stretch) const {
  const std::byte* first = tensors[streams_[0].slot] + 2 * (stretch.offsets[0] + stretch.start);
  if (stretch.ahead[0] != 0) prefetchRow(first + 2 * stretch.ahead[0], 2 * stretch.length);
  widenFloats_(to, first, nullptr, nullptr, stretch.length);
}

void NarrowTensor::dequantise(float* to, std::byte* const* tensors, const Stretch& stretch) const {
  const auto& [offsets, ahead, start, length, rows] = stretch;
  const auto floats = [&](size_t i) {
    return reinterpret_cast<const float*>(tensors[streams_[i].slot]) + stretch.offsets[i];
  };
  LevelRun levels = {tensors[streams_[0].slot] + offsets[0],
                     floats(1),
                     floats(2),
                     streams_[1].strides.back(),
                     streams_[2].strides.back(),
                     codes_.empty() ? nullptr : codes_.data()};
  levels.rows = rows;
  for (size_t i = 0; rows > 1 && i < streams_.size(); ++i)
    levels.rowStrides[i] = streams_[i].strides[shape_.size() - 2];
  if (ahead[0] != 0) {
    prefetchRow(levels.bytes + ahead[0] + start * bits_ / 8, rows * length * bits_ / 8);
    __builtin_prefetch(levels.scales + ahead[1]);
  }
  widenLevels_(to, levels, start, length);
}

void NarrowTensor::widen(float* to, std::byte* const* tensors, int64_t first, int64_t count, int64_t runs,
                         int64_t distance) const {
  const int64_t last = std::ssize(shape_) - 1;
  // Runs are short and far apart, so the processor does not fetch them ahead by itself.
  std::array<int64_t, 2> ahead{};
  for (int64_t axis = last - 1, rest = kRowsAhead * distance / shape_[last]; axis >= 0; rest /= shape_[axis--]) {
    for (size_t i = 0; i < std::min(ahead.size(), streams_.size()); ++i)
      ahead[i] += rest % shape_[axis] * streams_[i].strides[axis];
  }
  for (int64_t run = 0; run < runs; ++run, first += distance) {
    // An index and the streams' offsets, which then only count on.
    std::array<int64_t, kMostNarrowAxes> index{};
    std::array<int64_t, 3> offsets{};
    const auto move = [&](int64_t axis, int64_t steps) {
      index[axis] += steps;
      for (size_t i = 0; i < streams_.size(); ++i) offsets[i] += steps * streams_[i].strides[axis];
    };
    int64_t start = first % shape_[last];
    for (int64_t axis = last - 1, rest = first / shape_[last]; axis >= 0; rest /= shape_[axis--])
      move(axis, rest % shape_[axis]);
    for (int64_t left = count; left > 0; start = 0) {
      const int64_t length = std::min(left, shape_[last] - start);
      const bool takesRows = widenLevels_ != nullptr && last > 0 && length == shape_[last];
      const int64_t rows = takesRows ? std::min(left / length, shape_[last - 1] - index[last - 1]) : 1;
      const Stretch stretch = {offsets, ahead, start, length, rows};
      widenLevels_ != nullptr ? dequantise(to, tensors, stretch) : cast(to, tensors, stretch);
      if (rows > 1) move(last - 1, rows - 1);
      to += rows * length;
      left -= rows * length;
      for (int64_t axis = last - 1; axis >= 0 && left > 0; move(axis, -shape_[axis]), --axis) {
        move(axis, 1);
        if (index[axis] < shape_[axis]) break;
      }
    }
  }
}

const KernelFamily kNarrowKernels = {accepts, make, form, canOverwrite};

}  // namespace onnxfit::cpu
