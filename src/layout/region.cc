#include "layout/region.h"

#include <algorithm>

namespace onnxfit {
namespace {

/// Peels off what lies before and after the hole, one axis at a time.
void addWithout(Box box, const Box& other, std::vector<Box>& boxes) {
  const Box hole = box & other;
  if (hole.size() == 0) return boxes.push_back(box);
  for (int64_t axis = 0; axis < box.rank(); ++axis) {
    if (box.start[axis] < hole.start[axis]) boxes.push_back({box.start, replaced(box.end, axis, hole.start[axis])});
    if (hole.end[axis] < box.end[axis]) boxes.push_back({replaced(box.start, axis, hole.end[axis]), box.end});
    box.start[axis] = hole.start[axis];
    box.end[axis] = hole.end[axis];
  }
}

}  // namespace

Shape Box::shape() const {
  Shape shape;
  for (int64_t axis = 0; axis < rank(); ++axis) shape.push_back(std::max<int64_t>(end[axis] - start[axis], 0));
  return shape;
}

Box Box::shifted(int64_t axis, int64_t distance) const {
  return {replaced(start, axis, start[axis] + distance), replaced(end, axis, end[axis] + distance)};
}

Box Box::operator&(const Box& other) const {
  Box common;
  for (int64_t axis = 0; axis < rank(); ++axis) {
    common.start.push_back(std::max(start[axis], other.start[axis]));
    common.end.push_back(std::min(end[axis], other.end[axis]));
  }
  return common;
}

std::string toString(const Box& box) {
  std::string text;
  for (int64_t axis = 0; axis < box.rank(); ++axis) {
    text += (axis == 0 ? "" : ", ") + std::to_string(box.start[axis]) + ":" + std::to_string(box.end[axis]);
  }
  return "[" + text + "]";
}

Region::Region(const Box& box) {
  if (box.size() > 0) boxes_.push_back(box);
}

int64_t Region::size() const {
  int64_t size = 0;
  for (const Box& box : boxes_) size += box.size();
  return size;
}

Region Region::operator&(const Region& other) const {
  Region common;
  for (const Box& own : boxes_) {
    for (const Box& theirs : other.boxes_) {
      if (const Box box = own & theirs; box.size() > 0) common.boxes_.push_back(box);
    }
  }
  return common;
}

Region Region::operator-(const Region& other) const {
  Region rest = *this;
  for (const Box& hole : other.boxes_) {
    std::vector<Box> remaining;
    for (const Box& box : rest.boxes_) addWithout(box, hole, remaining);
    rest.boxes_ = std::move(remaining);
  }
  return rest;
}

Region Region::operator|(const Region& other) const {
  Region both = other - *this;
  both.boxes_.insert(both.boxes_.begin(), boxes_.begin(), boxes_.end());
  return both;
}

}  // namespace onnxfit
