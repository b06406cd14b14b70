#include "parallel/split.h"

#include <algorithm>

#include "ir/builder.h"

namespace onnxfit {
namespace {

/// The shape in which the units have an axis of their own, at `split.axis + 1`.
Shape withUnitsApart(const Split& split, const Shape& shape, int64_t units) {
  return joined(joined(sublist(shape, 0, split.axis), {split.outer, units, split.inner}),
                sublist(shape, split.axis + 1, std::ssize(shape)));
}

}  // namespace

Split Split::balanced(int64_t units, int64_t devices) {
  Split split;
  for (int64_t i = 0; i <= devices; ++i) split.bounds.push_back(i * (units / devices) + std::min(i, units % devices));
  return split;
}

bool Split::isEven() const {
  const Ints devices = range(0, std::ssize(bounds) - 1);
  return std::ranges::all_of(devices, [&](int64_t device) { return unitsOf(device) == unitsOf(0); });
}

std::optional<Split> Split::reshaped(const Shape& from, const Shape& to) const {
  if (elementCount(to) == 0) return std::nullopt;
  int64_t repeats = elementCount(from, 0, axis) * outer;
  for (int64_t candidate = 0; candidate < std::ssize(to); ++candidate) {
    const int64_t size = to[candidate];
    if (size % (repeats * units()) == 0) return Split{candidate, repeats, size / (repeats * units()), bounds};
    if (repeats % size != 0) break;
    repeats /= size;
  }
  return std::nullopt;
}

Shape Split::partShape(const Shape& whole, int64_t device) const {
  return replaced(whole, axis, outer * unitsOf(device) * inner);
}

Value Split::takePart(Value whole, int64_t device) const {
  if (outer == 1) return sliceAxis(whole, axis, bounds[device] * inner, unitsOf(device) * inner);
  const Value apart = reshape(whole, withUnitsApart(*this, whole.shape(), units()));
  return reshape(sliceAxis(apart, axis + 1, bounds[device], unitsOf(device)), partShape(whole.shape(), device));
}

Value Split::padPart(Value part, const Shape& whole, int64_t device) const {
  const Value apart = reshape(part, withUnitsApart(*this, whole, unitsOf(device)));
  const Ints start = replaced(Ints(apart.rank(), 0), axis + 1, bounds[device]);
  return reshape(pad(apart, start, Ints(apart.rank(), 1), withUnitsApart(*this, whole, units())), whole);
}

Value Split::joinParts(Value parts, const Shape& whole) const {
  const Shape stacked = joined({std::ssize(bounds) - 1}, withUnitsApart(*this, whole, unitsOf(0)));
  return reshape(moveAxis(reshape(parts, stacked), 0, axis + 1), whole);
}

}  // namespace onnxfit
