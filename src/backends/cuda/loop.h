// The kernel that most nodes become: one pass over tensors of one shape, perhaps with reductions at its end.
#pragma once

#include "backends/cuda/routine.h"

namespace onnxfit::cuda {

/// The tensors have the loop's rank, and broadcast from their axes of size 1.
struct Loop {
  struct Result {
    Strided tensor;
    std::string value;
  };

  Shape shape;
  /// The body and the values know their elements as x0, x1, ..., in the types in which those are computed.
  std::vector<Strided> reads;
  std::string body;
  std::vector<Result> writes;  ///< Each may lie on a read that has the same strides.

  /// Each has its values combined over `axes`, in an order that depends on nothing but shapes and strides.
  std::vector<Result> totals;
  Ints axes;
  Op combine = Op::Add;
};

void addLoop(Routine& routine, const Loop& loop);

/// Converts too, as long as that is not from a float to an integer.
void copy(Routine& routine, const Strided& to, const Strided& from);
void fill(Routine& routine, const Strided& to, const std::string& value);
/// The tensor itself if it has this dtype and order of axes, or else a temporary that has them.
Strided conforming(Routine& routine, const Strided& tensor, DType dtype, const Ints& order);
/// Whether two tensors start at the same address.
bool coincide(const Strided& a, const Strided& b);

}  // namespace onnxfit::cuda
