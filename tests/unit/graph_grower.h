#pragma once

#include <algorithm>

#include "autodiff/gradients.h"
#include "ir/composites.h"
#include "support.h"

namespace onnxfit::test {

/// Grows a graph of views, arithmetic, sums and matmuls, in which any value may be used many times.
class GraphGrower {
 public:
  GraphGrower(TestGraph& t, uint64_t seed) : t_(t), random_(seed) {
    const Shape shape = {between(random_, 1, 6), between(random_, 1, 20), 2 * between(random_, 1, 20)};
    values_ = {t.in(shape), state(t.graph, "a", {DType::F32, shape}), state(t.graph, "b", {DType::F32, shape})};
  }
  virtual ~GraphGrower() = default;

  void grow() {
    for (int i = 0; i < 14; ++i) values_.push_back(next(pick()));
    const Value loss = total(square(values_.back())) + total(square(pick()));
    t_.out(loss);
    t_.out(pick());
    const Values grads = gradients(loss, {values_[1], values_[2]});
    t_.graph.updates.push_back({"a", grads[0] ? values_[1] - 0.01 * grads[0] : values_[2]});
    t_.graph.updates.push_back({"b", grads[1] ? grads[1] + like(values_[2]) : like(values_[2])});
  }

 protected:
  /// Starts with no values. The axes before `firstAxis` are never cut or moved.
  GraphGrower(TestGraph& t, const Random& random, int64_t firstAxis) : t_(t), random_(random), firstAxis_(firstAxis) {}

  virtual Value leaf(const Shape& shape, DType dtype) { return t_.in(shape, dtype); }

  Value pick() {
    return values_[std::max(between(random_, 0, std::ssize(values_) - 1),
                            between(random_, 0, std::ssize(values_) - 1))];
  }

  Value like(Value x) {
    for (int attempt = 0; attempt < 8; ++attempt) {
      if (const Value other = pick(); other.shape() == x.shape()) return other;
    }
    return leaf(x.shape(), DType::F32);
  }

  Value next(Value x) {
    const int64_t axis = between(random_, firstAxis_, x.rank() - 1);
    const int64_t size = x.dim(axis);
    switch (between(random_, 0, 11)) {
      case 0: return moveAxis(x, axis, between(random_, firstAxis_, x.rank() - 1));
      case 1: return x.rank() > 2 ? flatten(x, std::max<int64_t>(axis, 1)) : unsqueeze(x, axis);
      case 2: return sliceAxis(x, axis, size - 1, ceilDiv(size, 2), -2);
      case 3: return concat({x, like(x)}, axis);
      case 4: return x + mean(square(x), {axis});
      case 5: return x * leaf(replaced(x.shape(), axis, 1), DType::F32);
      case 6: return tanh(matmul(x, leaf({x.dim(-1), between(random_, 1, 20)}, DType::F32)) * 0.2);
      case 7: return softmax(x, axis);
      case 8: return tanh(x) * like(x);
      case 9: return select(leaf(x.shape(), DType::Bool), x, like(x));
      case 10: return sum(square(x), {axis}) / static_cast<double>(size);
      default: return x + 0.5 * like(x);
    }
  }

  TestGraph& t_;
  Random random_;
  Values values_;
  int64_t firstAxis_ = 0;
};

}  // namespace onnxfit::test
