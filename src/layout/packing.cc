#include "layout/packing.h"

#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"

namespace onnxfit {
namespace {

using Digit = Packing::Digit;
using Digits = std::vector<Digit>;

Digits fewestDigits(const Digits& digits) {
  Digits fewest;
  for (Digit digit : digits) {
    if (digit.size == 1) continue;
    if (!fewest.empty() &&
        fewest.back() == Digit{digit.axis, fewest.back().size, digit.step * digit.size, digit.isReversed}) {
      digit.size *= fewest.back().size;
      fewest.pop_back();
    }
    fewest.push_back(digit);
  }
  return fewest;
}

/// The digits' positions, in the order in which a row-major tensor has them.
Ints logicalOrder(const Digits& digits) {
  Ints order = range(0, std::ssize(digits));
  std::ranges::sort(order, {}, [&](int64_t i) { return std::pair(digits[i].axis, -digits[i].step); });
  return order;
}

/// Appends a digit of a flat position as digits along the axes of `shape`. False if it does not divide at their ends.
bool addAlongAxes(Digit flat, const Shape& shape, Digits& digits) {
  const Ints strides = rowMajorStrides(shape);
  const auto first = static_cast<int64_t>(digits.size());
  for (int64_t axis = std::ssize(shape) - 1; axis >= 0 && flat.size > 1; --axis) {
    if (flat.step >= strides[axis] * shape[axis]) continue;
    const int64_t step = flat.step / strides[axis];
    const int64_t size = flat.size * step <= shape[axis] ? flat.size : shape[axis] / step;
    if (flat.step % strides[axis] != 0 || flat.size % size != 0 || (size < flat.size && size * step != shape[axis])) {
      return false;
    }
    digits.insert(digits.begin() + first, {axis, size, step, flat.isReversed});
    flat.size /= size;
    flat.step *= size;
  }
  return flat.size == 1;
}

}  // namespace

Packing::Packing(Box box, const Digits& digits) : box_(std::move(box)), digits_(fewestDigits(digits)) {}

Packing Packing::inOrder(const Box& box, const Ints& order) {
  Digits digits;
  for (int64_t axis : order) digits.push_back({axis, box.shape()[axis], 1});
  return {box, digits};
}

Shape Packing::digitShape() const {
  Shape shape;
  for (int64_t position : logicalOrder(digits_)) shape.push_back(digits_[position].size);
  return shape;
}

Ints Packing::digitOrder() const { return inversePermutation(logicalOrder(digits_)); }

Value Packing::pack(Value box) const {
  Value packed = transpose(reshape(box, digitShape()), digitOrder());
  for (int64_t i = 0; i < packed.rank(); ++i) packed = digits_[i].isReversed ? reverse(packed, i) : packed;
  return packed;
}

Value Packing::unpack(Value packed) const {
  for (int64_t i = 0; i < packed.rank(); ++i) packed = digits_[i].isReversed ? reverse(packed, i) : packed;
  return reshape(transpose(packed, logicalOrder(digits_)), box_.shape());
}

Packing Packing::restrictedTo(const Box& part) const {
  Digits digits;
  for (Digit digit : digits_) {
    const int64_t size = part.shape()[digit.axis];
    if (size != box_.shape()[digit.axis]) digit.size = digit.step == 1 ? size : 1;
    digits.push_back(digit);
  }
  return {part, digits};
}

std::optional<Packing> Packing::reshaped(const Shape& from, const Shape& to) const {
  const Ints strides = rowMajorStrides(from);
  Digits flat;
  for (const Digit& digit : digits_)
    flat.push_back({0, digit.size, digit.step * strides[digit.axis], digit.isReversed});
  Digits digits;
  for (const Digit& digit : fewestDigits(flat)) {
    if (!addAlongAxes(digit, to, digits)) return std::nullopt;
  }

  Box box{Ints(to.size()), Ints(to.size())};
  for (int64_t axis = std::ssize(to) - 1, rest = dot(box_.start, strides); axis >= 0; rest /= to[axis--]) {
    box.start[axis] = rest % to[axis];
    box.end[axis] = box.start[axis] + 1;
  }
  // From the smallest step up, each digit must go on where the others end.
  const Ints order = logicalOrder(digits);
  for (auto position = order.rbegin(); position != order.rend(); ++position) {
    const auto& [axis, size, step, isReversed] = digits[*position];
    if (step != box.shape()[axis] || box.start[axis] + size * step > to[axis]) return std::nullopt;
    box.end[axis] = box.start[axis] + size * step;
  }
  return Packing(box, digits);
}

std::string toString(const Packing& packing) {
  std::string text;
  for (const Digit& digit : packing.digits()) {
    const bool isOutermost = digit.size * digit.step == packing.box().shape()[digit.axis];
    text += fmt::format("{}{}{}{}", text.empty() ? "" : " ", digit.isReversed ? "-" : "", digit.axis,
                        isOutermost ? "" : fmt::format(":{}", digit.size));
  }
  return text;
}

}  // namespace onnxfit
