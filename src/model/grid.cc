#include "model/grid.h"

#include <algorithm>
#include <cmath>

#include "onnx/expansion.h"
#include "onnx/levels.h"
#include "onnx/packed.h"

namespace onnxfit {
namespace {

using Use = TensorUses::Use;

/// Calls `visit(element, scale, zero point)` in row-major order.
template <class Visit>
void forEachLevel(const Grid& grid, const Visit& visit) {
  if (elementCount(grid.shape) == 0) return;
  Shape counts = grid.shape;
  for (size_t axis = 0; axis < counts.size(); ++axis) counts[axis] = ceilDiv(counts[axis], grid.blocks[axis]);
  const Ints strides = rowMajorStrides(counts);
  const Shape rows = sublist(grid.shape, 0, std::ssize(grid.shape) - 1);
  const bool hasOneZero = grid.zeros.bits == 0 && grid.zeros.data.size() == 1;
  Ints row(rows.size());
  for (int64_t element = 0; element < elementCount(grid.shape); advance(row, rows)) {
    int64_t block = 0;
    for (size_t axis = 0; axis < row.size(); ++axis) block += row[axis] / grid.blocks[axis] * strides[axis];
    for (const int64_t end = element + grid.shape.back(); element < end; ++block) {
      const auto scale = static_cast<float>(grid.scales.real(grid.scales.size() == 1 ? 0 : block));
      const auto zero = static_cast<float>(grid.zeros.at(hasOneZero ? 0 : block));
      for (const int64_t last = std::min(end, element + grid.blocks.back()); element < last; ++element)
        visit(element, scale, zero);
    }
  }
}

PackedIntegers integersOf(const onnx::TensorRecord& record) {
  const std::optional<TensorType> unpacked = onnx::fourBitType(record);
  return {record.value, unpacked ? 4 : 0, isSignedInteger(unpacked ? unpacked->dtype : record.value.dtype())};
}

/// The position of the levels among a node's inputs, if it dequantises them.
std::optional<size_t> levelsPosition(const onnx::NodeRecord& node) {
  if (node.is({"DequantizeLinear", "GatherBlockQuantized"})) return 0;
  return node.is({"MatMulNBits", "MatMulBnb4"}) ? std::optional(1) : std::nullopt;
}

bool takesScale(const Use& use) {
  if (use.node->is({"QuantizeLinear", "DequantizeLinear"})) return use.position > 0;
  return levelsPosition(*use.node) && (use.position == 2 || use.position == 3);
}

/// A stored scale, or the product of two as a bias has it.
std::optional<Tensor> findScales(const TensorUses& uses, const std::string& name, bool mayMultiply = true) {
  if (const onnx::TensorRecord* stored = uses.storedTensor(name))
    return stored->unsupported.empty() && stored->value.size() > 0 ? std::optional(stored->value) : std::nullopt;
  const onnx::NodeRecord* node = uses.producerOf(name);
  if (node == nullptr || node->inputs.empty() || !mayMultiply) return std::nullopt;
  std::optional<Tensor> a = findScales(uses, node->inputs[0], false);
  if (node->is({"Reshape", "Identity"})) return a;
  const std::optional<Tensor> b = node->is({"Mul"}) ? findScales(uses, node->inputs.back(), false) : std::nullopt;
  if (!a || !b || a->size() != 1) return std::nullopt;
  Tensor product({DType::F32, b->shape()});
  for (int64_t i = 0; i < b->size(); ++i) product.setReal(i, a->real(0) * b->real(i));
  return product;
}

/// The grid on which one node reads a tensor. `isMoved` if its elements have changed places on the way.
std::optional<Grid> gridOf(const TensorUses& uses, const onnx::TensorRecord& record, const onnx::NodeRecord& reader,
                           bool isMoved) {
  const bool isLinear = reader.is({"DequantizeLinear"});
  const auto input = [&](size_t position) { return position < reader.inputs.size() ? reader.inputs[position] : ""; };
  const std::optional<Tensor> scales = findScales(uses, input(isLinear ? 1 : 2));
  const std::string zeroName = input(isLinear ? 2 : 3);
  const onnx::TensorRecord* zero = uses.storedTensor(zeroName);
  if (const onnx::NodeRecord* node = uses.producerOf(zeroName);
      zero == nullptr && node != nullptr && node->is({"Reshape"}))
    zero = uses.storedTensor(node->inputs.at(0));
  if (!scales || (!zeroName.empty() && zero == nullptr) || reader.is({"MatMulBnb4"})) return std::nullopt;
  Grid grid{.shape = onnx::fourBitType(record).value_or(record.value.type()).shape,
            .levels = integersOf(record),
            .scales = *scales,
            .zeros = zero != nullptr ? integersOf(*zero) : PackedIntegers{Tensor::scalar(DType::F32, 0)}};
  if (grid.shape.empty()) return std::nullopt;
  const int64_t blockSize = reader.integer("block_size", isLinear ? 0 : 128);
  int64_t axis = reader.integer(isLinear ? "axis" : "quantize_axis", 1);
  if (!isLinear && grid.levels.bits == 0) {
    // Bytes in blocks along the last axis lie alike in any shape, so each block is taken for a row.
    const int64_t bits = reader.integer("bits", 4);
    if ((bits != 2 && bits != 4 && bits != 8) || axis != 1 || blockSize < 8) return std::nullopt;
    const int64_t size = record.value.size() * 8 / bits;
    if (size / blockSize != scales->size() || size % scales->size() != 0 || scales->size() % grid.shape[0] != 0)
      return std::nullopt;
    grid.shape = {grid.shape[0], size / grid.shape[0]};
    grid.levels.bits = bits;
    if (zero == nullptr) grid.zeros.data = Tensor::scalar(DType::F32, 1 << (bits - 1));
    if (zero != nullptr && zero->value.dtype() == DType::U8)
      grid.zeros = {zero->value, bits, false, grid.shape[1] / blockSize};
  } else if (isMoved && scales->size() > 1) {
    return std::nullopt;
  }
  const int64_t rank = std::ssize(grid.shape);
  grid.blocks = grid.shape;
  const onnx::AttributeRecord* axes = reader.attribute(onnx::kScaleAxes);
  for (int64_t i = 0;
       scales->size() > 1 && i < (axes != nullptr ? std::min(scales->rank(), std::ssize(axes->ints)) : 1); ++i) {
    if (axes != nullptr) axis = axes->ints[i];
    if (axis < -rank || axis >= rank) return std::nullopt;
    if (blockSize > 0) grid.blocks.assign(rank, 1);
    grid.blocks[(axis + rank) % rank] = std::max<int64_t>(blockSize, 1);
  }
  int64_t count = 1;
  for (int64_t i = 0; i < rank; ++i)
    count *= ceilDiv(grid.shape[i], grid.blocks[i] = std::max<int64_t>(grid.blocks[i], 1));
  const PackedIntegers& zeros = grid.zeros;
  const int64_t rowLength = zeros.rowLength > 0 ? zeros.rowLength : count;
  const bool hasAllZeros =
      zeros.bits == 0 ? zeros.data.size() == 1 || zeros.data.size() == count
                      : count > 0 && zeros.data.size() == count / rowLength * ceilDiv(rowLength * zeros.bits, 8);
  return count == scales->size() && hasAllZeros ? std::optional(grid) : std::nullopt;
}

bool isSameGrid(const Grid& a, const Grid& b) {
  const auto isSame = [](const Tensor& x, const Tensor& y) {
    return x.dtype() == y.dtype() && x.size() == y.size() &&
           (x.data() == y.data() || std::ranges::equal(x.bytes(), y.bytes()));
  };
  return a.shape == b.shape && a.blocks == b.blocks && isSame(a.scales, b.scales) && isSame(a.zeros.data, b.zeros.data);
}

}  // namespace

double PackedIntegers::at(int64_t index) const {
  if (bits == 0) return data.real(index);
  if (rowLength > 0) index = index / rowLength * roundUp(rowLength, 8 / bits) + index % rowLength;
  const int number = (std::to_integer<int>(data.data()[index * bits / 8]) >> (index * bits % 8)) & ((1 << bits) - 1);
  return isSigned && number >= 1 << (bits - 1) ? number - (1 << bits) : number;
}

Tensor Grid::decode() const {
  Tensor shadow({DType::F32, shape});
  auto* values = reinterpret_cast<float*>(shadow.data());
  forEachLevel(*this, [&](int64_t i, float scale, float zero) {
    values[i] = (static_cast<float>(levels.at(i)) - zero) * scale;
  });
  return shadow;
}

// The same arithmetic as `onnx::dequantise` has for a shadow, so that the file computes what trained.
Tensor Grid::encode(const Tensor& shadow) const {
  Tensor stored(levels.data.type());
  const int64_t bits = levels.bits;
  forEachLevel(*this, [&](int64_t i, float scale, float zero) {
    const float steps = static_cast<float>(shadow.real(i)) / (scale == 0 ? 1 : scale);
    const double level = std::clamp<double>(std::nearbyint(steps + zero), range.first, range.second);
    if (bits == 0) return stored.setReal(i, level);
    stored.data()[i * bits / 8] |=
        static_cast<std::byte>((static_cast<int>(level) & ((1 << bits) - 1)) << (i * bits % 8));
  });
  return stored;
}

std::pair<double, double> Grid::findRange() const {
  const int64_t bits = levels.bits > 0 ? levels.bits : 8 * byteSize(levels.data.dtype());
  const double lowest = levels.isSigned ? -std::exp2(bits - 1) : 0;
  const std::pair<double, double> whole = {lowest, lowest + std::exp2(bits) - 1};
  if (bits != 8 || levels.bits > 0) return whole;
  const std::pair<double, double> reduced = levels.isSigned ? std::pair(-64, 64) : std::pair(0, 127);
  bool fillsIt = false;
  for (int64_t i = 0; i < levels.data.size(); ++i) {
    const double level = levels.data.real(i);
    if (level < reduced.first || level > reduced.second) return whole;
    fillsIt |= std::abs(level) >= reduced.second - 1;
  }
  return fillsIt ? reduced : whole;
}

QuantisedUse findQuantisedUse(const TensorUses& uses, const std::string& name, const onnx::TensorRecord& record) {
  QuantisedUse found;
  const bool holdsIntegers =
      onnx::fourBitType(record) || (record.unsupported.empty() && isInteger(record.value.dtype()));
  bool hasGrid = true;
  std::vector<std::pair<Use, bool>> pending;  // Each with whether the elements have moved.
  for (const Use& use : uses.directUses(name)) pending.emplace_back(use, false);
  std::set<const onnx::NodeRecord*> passed;
  while (!pending.empty()) {
    const auto [use, isMoved] = pending.back();
    pending.pop_back();
    const onnx::NodeRecord& node = *use.node;
    if (takesScale(use)) return {QuantisedUse::Kind::Scale};
    if (use.position == 0 && onnx::movesLevels(node)) {
      found.isWeight |= node.is({"Gather"});
      for (const std::string& output : passed.insert(&node).second ? node.outputs : onnx::Names()) {
        for (const Use& next : uses.directUses(output)) pending.emplace_back(next, isMoved || !node.is({"Identity"}));
      }
    } else if (holdsIntegers && use.position == levelsPosition(node)) {
      const std::optional<Grid> grid = gridOf(uses, record, node, isMoved);
      hasGrid &= grid && (!found.grid || isSameGrid(*found.grid, *grid));
      found = {QuantisedUse::Kind::Levels, grid, found.isWeight || uses.isTakenAsWeight(use)};
    } else if (!node.is({"Shape", "Size"})) {
      hasGrid = false;
      if (node.is({"MatMulInteger", "ConvInteger"}) && use.position < 2) found = {QuantisedUse::Kind::Levels, {}, true};
    }
  }
  if (!hasGrid) found.grid.reset();
  return found;
}

}  // namespace onnxfit
