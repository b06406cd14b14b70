#include "backends/cuda/routine.h"

#include <numeric>

#include "base/error.h"

namespace onnxfit::cuda {

Strided Strided::positions(const Shape& shape, const Ints& strides) { return {{}, DType::I64, shape, strides}; }

int64_t Strided::alignment() const { return std::gcd(phase + start.offset, kAlignment); }

Strided Strided::reshaped(const Shape& to) const {
  if (size() == 0) return {start, dtype, to, rowMajorStrides(to), phase};
  const View view = reshapedView({.strides = strides}, shape, to);
  if (view.blockedShape) fail("strides {} of {} do not fit {}", toString(strides), toString(shape), toString(to));
  return {start, dtype, to, view.strides, phase};
}

Strided Strided::transposed(const Ints& order) const {
  return {start, dtype, permuted(shape, order), permuted(strides, order), phase};
}

Strided Strided::sliced(const Ints& first, const Ints& steps, const Shape& counts) const {
  Strided part = corner(counts);
  part.start.offset += dot(first, strides) * byteSize(dtype);
  for (size_t axis = 0; axis < steps.size(); ++axis) part.strides[axis] *= counts[axis] > 1 ? steps[axis] : 0;
  return part;
}

Strided Strided::corner(const Shape& counts) const { return {start, dtype, counts, strides, phase}; }

Strided Strided::around(int64_t axis) const {
  return reshaped({elementCount(shape, 0, axis), shape[axis], elementCount(shape, axis + 1, rank())});
}

Strided Routine::temporary(DType dtype, const Shape& shape, const std::optional<Ints>& order) {
  const Word start{Word::kScratch, scratchBytes};
  scratchBytes += roundUp(elementCount(shape) * byteSize(dtype), kScratchAlignment);
  return {start, dtype, shape, order ? stridesInOrder(shape, *order) : rowMajorStrides(shape)};
}

void Routine::call(LibraryCall& library, const std::vector<Strided>& tensors) {
  Call call{&library, {}, temporary(DType::U8, {library.scratchBytes()}).start};
  for (const Strided& tensor : tensors) call.tensors.push_back(tensor.start);
  steps.emplace_back(std::move(call));
}

void Routine::note(const Strided& tensor, bool writes) {
  if (tensor.start.slot < 0) return;
  const int64_t width = byteSize(tensor.dtype);
  Access access{tensor.start.slot, tensor.start.offset, tensor.start.offset + width, writes};
  for (int64_t axis = 0; axis < tensor.rank(); ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * width;
    (reach < 0 ? access.begin : access.end) += reach;
  }
  accesses.push_back(access);
}

std::vector<Strided> tensorsOf(const KernelSpec& spec) {
  std::vector<Strided> tensors;
  for (const Values& values : {spec.node.operands, spec.node.results()}) {
    for (Value value : values) {
      const int slot = static_cast<int>(tensors.size());
      tensors.push_back({{slot}, value.dtype(), value.shape(), spec.strides[slot], spec.offsets[slot]});
    }
  }
  return tensors;
}

}  // namespace onnxfit::cuda
