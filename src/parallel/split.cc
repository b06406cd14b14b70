#include "parallel/split.h"

#include <algorithm>
#include <numeric>

#include "ir/builder.h"

namespace onnxfit {
namespace {

/// The shape in which the units have an axis of their own, at `split.axis + 1`.
Shape withUnitsApart(const Split& split, const Shape& shape, int64_t units) {
  return joined(joined(sublist(shape, 0, split.axis), {split.outer, units, split.inner}),
                sublist(shape, split.axis + 1, std::ssize(shape)));
}

/// Calls `visit(offset in the whole, offset in the part, bytes)` for each piece of a device's part.
template <class Visit>
void forEachPiece(const Split& split, const TensorType& whole, int64_t device, const Visit& visit) {
  const int64_t width = elementCount(whole.shape, split.axis + 1, whole.rank()) * byteSize(whole.dtype);
  const std::vector<Chunk> stretches = split.stretchesOf(device);
  int64_t done = 0;
  for (int64_t row = 0; row < elementCount(whole.shape, 0, split.axis); ++row) {
    for (const auto [first, count] : stretches) {
      visit((row * whole.shape[split.axis] + first) * width, done, count * width);
      done += count * width;
    }
  }
}

}  // namespace

Split Split::balanced(int64_t units, int64_t devices) {
  Split split;
  for (int64_t i = 0; i <= devices; ++i) split.bounds.push_back(i * (units / devices) + std::min(i, units % devices));
  return split;
}

bool Split::isEven() const {
  const Ints all = range(0, devices());
  return std::ranges::all_of(all, [&](int64_t device) { return unitsOf(device) == unitsOf(0); });
}

int64_t Split::unitLength() const {
  return unequalInners.empty() ? outer * inner : std::reduce(unequalInners.begin(), unequalInners.end());
}

std::vector<Chunk> Split::stretchesOf(int64_t device) const {
  std::vector<Chunk> stretches;
  int64_t start = 0;
  for (int64_t size : inners()) {
    stretches.push_back({start + bounds[device] * size, unitsOf(device) * size});
    start += units() * size;
  }
  return stretches;
}

Split Split::withInners(const Ints& sizes) const {
  const bool areEqual = std::ranges::count(sizes, sizes.at(0)) == std::ssize(sizes);
  return {axis, std::ssize(sizes), areEqual ? sizes[0] : 0, bounds, areEqual ? Ints() : sizes};
}

std::optional<Split> Split::stretchedTo(int64_t length) const {
  if (length == units() * unitLength()) return *this;
  if (outer != 1 || length % units() != 0) return std::nullopt;
  return withInners({length / units()});
}

std::optional<Split> Split::reshaped(const Shape& from, const Shape& to) const {
  if (elementCount(to) == 0) return std::nullopt;
  if (!unequalInners.empty()) {
    for (int64_t other = 0; other < std::ssize(to); ++other) {
      if (to[other] == from[axis] && elementCount(to, 0, other) == elementCount(from, 0, axis)) return along(other);
    }
    return std::nullopt;
  }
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
  return replaced(whole, axis, unitsOf(device) * unitLength());
}

Value Split::takePart(Value whole, int64_t device) const {
  if (outer == 1) return sliceAxis(whole, axis, bounds[device] * inner, unitsOf(device) * inner);
  if (!unequalInners.empty()) {
    Values runs;
    for (const auto [first, count] : stretchesOf(device)) runs.push_back(sliceAxis(whole, axis, first, count));
    return concat(runs, axis);
  }
  const Value apart = reshape(whole, withUnitsApart(*this, whole.shape(), units()));
  return reshape(sliceAxis(apart, axis + 1, bounds[device], unitsOf(device)), partShape(whole.shape(), device));
}

Tensor Split::takePart(const Tensor& whole, int64_t device) const {
  Tensor part({whole.dtype(), partShape(whole.shape(), device)});
  forEachPiece(*this, whole.type(), device, [&](int64_t inWhole, int64_t inPart, int64_t bytes) {
    std::copy_n(whole.data() + inWhole, bytes, part.data() + inPart);
  });
  return part;
}

void Split::putPart(Tensor& whole, const Tensor& part, int64_t device) const {
  forEachPiece(*this, whole.type(), device, [&](int64_t inWhole, int64_t inPart, int64_t bytes) {
    std::copy_n(part.data() + inPart, bytes, whole.data() + inWhole);
  });
}

Value Split::padPart(Value part, const Shape& whole, int64_t device) const {
  if (!unequalInners.empty()) {
    Values runs;
    int64_t taken = 0;
    for (int64_t size : unequalInners) {
      const Value run = sliceAxis(part, axis, taken, unitsOf(device) * size);
      runs.push_back(withInners({size}).padPart(run, replaced(whole, axis, units() * size), device));
      taken += run.dim(axis);
    }
    return concat(runs, axis);
  }
  const Value apart = reshape(part, withUnitsApart(*this, whole, unitsOf(device)));
  const Ints start = replaced(Ints(apart.rank(), 0), axis + 1, bounds[device]);
  return reshape(pad(apart, start, Ints(apart.rank(), 1), withUnitsApart(*this, whole, units())), whole);
}

Value Split::joinParts(Value parts, const Shape& whole) const {
  const Shape stacked = joined({devices()}, withUnitsApart(*this, whole, unitsOf(0)));
  return reshape(moveAxis(reshape(parts, stacked), 0, axis + 1), whole);
}

}  // namespace onnxfit
