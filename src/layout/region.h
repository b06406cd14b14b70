#pragma once

#include "base/shape.h"

namespace onnxfit {

/// The elements from `start` up to `end` along every axis.
struct Box {
  Ints start;
  Ints end;

  static Box whole(const Shape& shape) { return {Ints(shape.size(), 0), shape}; }

  int64_t rank() const { return std::ssize(start); }
  Shape shape() const;
  int64_t size() const { return elementCount(shape()); }
  Box shifted(int64_t axis, int64_t distance) const;
  bool contains(const Box& other) const { return (*this & other).size() == other.size(); }

  Box operator&(const Box& other) const;
  bool operator==(const Box&) const = default;
};

/// "[0:4, 2:6]"
std::string toString(const Box& box);

/// A set of a tensor's elements, as boxes that are not empty and do not overlap.
class Region {
 public:
  Region() = default;
  explicit Region(const Box& box);

  const std::vector<Box>& boxes() const { return boxes_; }
  int64_t size() const;

  Region operator&(const Region& other) const;
  Region operator-(const Region& other) const;
  Region operator|(const Region& other) const;

 private:
  std::vector<Box> boxes_;
};

}  // namespace onnxfit
