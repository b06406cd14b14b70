#include "layout/weight_layout.h"

#include <algorithm>

#include "ir/builder.h"
#include "ir/rewrite.h"
#include "layout/unwind.h"

namespace onnxfit {
namespace {

using Part = WeightLayout::Part;

Value sliceBox(Value x, const Box& box) { return slice(x, box.start, Ints(box.rank(), 1), box.shape()); }

/// Where a packing's elements lie in the row-major tensor of `shape`.
std::pair<Ints, int64_t> stridesAndOffset(const Packing& packing, const Shape& shape) {
  const Ints logical = rowMajorStrides(shape);
  Ints strides;
  int64_t offset = dot(packing.box().start, logical);
  for (const auto& [axis, size, step, isReversed] : packing.digits()) {
    strides.push_back((isReversed ? -step : step) * logical[axis]);
    if (isReversed) offset -= (size - 1) * strides.back();
  }
  return {strides, offset};
}

/// Chooses a plane that cuts the box along one part's border, and through as few other parts as possible.
std::pair<int64_t, int64_t> chooseCut(const std::vector<Part>& parts, const Box& box) {
  std::map<std::pair<int64_t, int64_t>, int64_t> crossings;
  std::vector<Box> inside;
  for (const Part& part : parts) {
    if (const Box common = part.packing.box() & box; common.size() > 0) inside.push_back(common);
  }
  for (const Box& border : inside) {
    for (int64_t axis = 0; axis < box.rank(); ++axis) {
      const int64_t at = border.start[axis];
      const auto isCrossed = [&](const Box& other) { return other.start[axis] < at && at < other.end[axis]; };
      if (at > box.start[axis]) crossings[{axis, at}] = std::ranges::count_if(inside, isCrossed);
    }
  }
  return std::ranges::min_element(crossings, {}, [](const auto& entry) { return entry.second; })->first;
}

class Storer {
 public:
  Storer(const Graph& graph, const WeightLayouts& layouts)
      : graph_(graph), layouts_(layouts), twins_(graph.valueCount()), copier_(graph, result_) {}

  Graph run() {
    for (const Node* node : graph_.nodes()) {
      result_.setOrigin(node->origin);
      if (!addStored(*node) && !addViewOfPart(*node)) copier_.copy(*node);
    }
    copier_.copyRoots();
    return withoutDeadNodes(std::move(result_));
  }

 private:
  /// A value's counterpart as it is stored in a layout.
  struct Twin {
    const WeightLayout* layout = nullptr;
    Value stored;
  };

  const WeightLayout* layoutFor(const Node& node) const {
    if (node.op == Op::State) {
      const auto found = layouts_.find(node.attributes.text("name"));
      return found == layouts_.end() || found->second.isRowMajor() ? nullptr : &found->second;
    }
    if (!canUnwind(node) || isView(node.op) || node.op == Op::Concat) return nullptr;
    const auto packed = std::ranges::find_if(node.operands, [&](Value x) { return twins_[x.id()].layout != nullptr; });
    return packed == node.operands.end() ? nullptr : twins_[packed->id()].layout;
  }

  bool addStored(const Node& node) {
    const WeightLayout* layout = layoutFor(node);
    if (layout == nullptr) return false;
    Values operands;
    for (Value operand : node.operands) {
      const Twin& twin = twins_[operand.id()];
      operands.push_back(twin.layout && twin.layout->storesAlike(*layout) ? twin.stored
                                                                          : layout->pack(copier_[operand]));
    }
    const Value stored =
        result_.add(node.op, operands, node.attributes, {{node.types[0].dtype, layout->storedShape()}}).result();
    twins_[node.firstValueId] = {layout, stored};
    copier_.bind(node.result(), layout->unpack(stored, Box::whole(layout->shape)));
    return true;
  }

  /// A slice of a weight that is stored in several parts reads only the parts that it needs, not their concatenation.
  bool addViewOfPart(const Node& node) {
    if (!isView(node.op) || node.types[0].size() == 0) return false;
    std::optional<Packing> packing = Packing::rowMajor(Box::whole(node.types[0].shape));
    Value source = node.result();
    for (; packing && isView(source.op()) && canUnwind(source.node()); source = source.operand(0)) {
      packing = unwind(source.node(), 0, *packing);
    }
    const Twin& twin = twins_[source.id()];
    if (!packing || twin.layout == nullptr || twin.layout->parts.size() == 1) return false;
    const Value elements = packing->pack(twin.layout->unpack(twin.stored, packing->box()));
    copier_.bind(node.result(), reshape(elements, node.types[0].shape));
    return true;
  }

  const Graph& graph_;
  const WeightLayouts& layouts_;
  std::vector<Twin> twins_;  // By value id.
  Graph result_;
  GraphCopier copier_;
};

}  // namespace

bool WeightLayout::storesAlike(const WeightLayout& other) const {
  return std::ranges::equal(parts, other.parts, {}, &Part::packing, &Part::packing);
}

Shape WeightLayout::storedShape() const {
  if (isRowMajor()) return shape;
  return parts.size() == 1 ? parts[0].packing.packedShape() : Shape{elementCount(shape)};
}

Value WeightLayout::pack(Value logical) const {
  if (parts.size() == 1) return parts[0].packing.pack(logical);
  Values packed;
  for (const Part& part : parts) {
    packed.push_back(reshape(part.packing.pack(sliceBox(logical, part.packing.box())), {part.packing.box().size()}));
  }
  return concat(packed, 0);
}

Value WeightLayout::unpack(Value stored, const Box& box) const {
  int64_t offset = 0;
  for (const auto& [packing, creator, path] : parts) {
    if (packing.box().contains(box)) {
      const Value own = parts.size() == 1 ? stored : sliceAxis(stored, 0, offset, packing.box().size());
      Box within = box;
      for (int64_t axis = 0; axis < box.rank(); ++axis) within = within.shifted(axis, -packing.box().start[axis]);
      return sliceBox(packing.unpack(reshape(own, packing.packedShape())), within);
    }
    offset += packing.box().size();
  }
  const auto [axis, at] = chooseCut(parts, box);
  const Value before = unpack(stored, {box.start, replaced(box.end, axis, at)});
  return concat({before, unpack(stored, {replaced(box.start, axis, at), box.end})}, axis);
}

Tensor WeightLayout::pack(const Tensor& logical) const {
  if (isRowMajor()) return logical;
  Tensor stored({logical.dtype(), storedShape()});
  std::byte* next = stored.data();
  for (const Part& part : parts) {
    const auto [strides, offset] = stridesAndOffset(part.packing, shape);
    const Tensor packed = logical.strided(part.packing.packedShape(), strides, offset);
    next = copyBytes(packed.bytes(), next);
  }
  return stored;
}

Tensor WeightLayout::unpack(const Tensor& stored) const {
  if (isRowMajor()) return stored;
  Tensor logical({stored.dtype(), shape});
  const std::byte* next = stored.data();
  for (const Part& part : parts) {
    const auto [strides, offset] = stridesAndOffset(part.packing, shape);
    const Tensor packed({stored.dtype(), part.packing.packedShape()}, next, nullptr);
    logical.setStrided(packed, strides, offset);
    next += packed.bytes().size();
  }
  return logical;
}

std::string toString(const WeightLayouts& layouts) {
  std::string text;
  for (const auto& [name, layout] : layouts) {
    for (const Part& part : layout.parts)
      text += name + toString(part.packing.box()) + " " + toString(part.packing) + "\n";
  }
  return text;
}

Graph storeInLayouts(const Graph& graph, const WeightLayouts& layouts) { return Storer(graph, layouts).run(); }

}  // namespace onnxfit
