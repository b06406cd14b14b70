#include "backends/cuda/kernel_text.h"

#include <algorithm>

#include "base/error.h"

namespace onnxfit::cuda {

std::string_view storedType(DType dtype) { return dtype == DType::Bool ? "b8" : shortNameOf(dtype); }

std::string_view computedType(DType dtype) { return storedType(computedDType(dtype)); }

DType computedDType(DType dtype) {
  if (isFloat(dtype)) return dtype == DType::F64 ? DType::F64 : DType::F32;
  return isUnsignedInteger(dtype) ? DType::U64 : DType::I64;
}

std::string unravel(std::string_view flat, const std::vector<std::string>& names, const Shape& shape) {
  std::string text;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    text +=
        fmt::format("const Index {} = {} / {}", names[axis], flat, elementCount(shape, axis + 1, std::ssize(shape)));
    text += axis == 0 ? ";\n" : fmt::format(" % {};\n", shape[axis]);
  }
  return text;
}

std::string KernelText::nextWord(Word word) {
  words_.push_back(word);
  return fmt::format("words[{}]", words_.size());
}

KernelText& KernelText::pointer(std::string_view name, const Strided& tensor, bool writes) {
  routine_.note(tensor, writes);
  int64_t extent = 0;
  for (int64_t axis = 0; axis < tensor.rank(); ++axis) extent += tensor.shape[axis] * std::abs(tensor.strides[axis]);
  return reach(extent).code(fmt::format("const auto {} = global<{}{}>({});", name, writes ? "" : "const ",
                                        storedType(tensor.dtype), nextWord(tensor.start)));
}

KernelText& KernelText::accessor(std::string_view name, const Strided& tensor, bool writes, int64_t pack) {
  std::string parameters;
  std::string offset = "0";
  for (int64_t axis = 0; axis < tensor.rank(); ++axis) {
    parameters += fmt::format("{}Index i{}", axis == 0 ? "" : ", ", axis);
    if (tensor.shape[axis] > 1) offset += fmt::format(" + i{} * {}", axis, tensor.strides[axis]);
  }
  pointer(fmt::format("{}_", name), tensor, writes);
  if (pack == 1)
    return code(fmt::format("const auto {0} = [=]({1}) -> auto& {{ return {0}_[{2}]; }};", name, parameters, offset));
  return code(
      fmt::format("const auto {0} = [=]({1}) {{ const Index lane = i{3} & {4} - 1;\n"
                  "const auto all = *(const Pack<{5}, {4}>*)({0}_ + ({2} - lane)); return all.at[lane]; }};",
                  name, parameters, offset, tensor.rank() - 1, pack, storedType(tensor.dtype)));
}

KernelText& KernelText::constant(std::string_view name, int64_t value) {
  return reach(value).code(fmt::format("constexpr Index {} = {};", name, value));
}

KernelText& KernelText::argument(std::string_view name, int64_t value) {
  return code(fmt::format("const i64 {} = {};", name, nextWord({Word::kNumber, value})));
}

KernelText& KernelText::computeIn(DType dtype) { return code(fmt::format("using T = {};", computedType(dtype))); }

KernelText& KernelText::reach(int64_t value) {
  largest_ = std::max(largest_, std::abs(value));
  return *this;
}

KernelText& KernelText::code(std::string_view lines) {
  text_.append(lines).append("\n");
  return *this;
}

// The parameter has the address of the fault, and then a list of words for each launch that was joined. A list starts
// with the number of its blocks.
void KernelText::launch(int64_t blocks, int threads, bool isJoinable) {
  if (blocks == 0) return;
  const size_t listLength = words_.size() + 1;
  if (listLength >= kJoinedWords) fail("a kernel cannot take {} tensors", words_.size());
  // Sums of a few such numbers must fit too. Narrow indices make divisions several times as fast.
  const bool isNarrow = std::max(largest_, blocks * threads) < (int64_t{1} << 29);
  std::string text = fmt::format(
      "extern \"C\" __global__ void __launch_bounds__({}) @(const __grid_constant__ Words<{}> all) {{\n"
      "using Index = {};\n"
      "i64* const fault = global<i64>(all.at[0]);\n"
      "if (*fault != 0) return;\n"
      "const i64* words = all.at + 1;\n"
      "Index block = blockIdx.x;\n",
      threads, isJoinable ? kJoinedWords : listLength + 1, isNarrow ? "i32" : "i64");
  if (isJoinable) text += fmt::format("for (; block >= words[0]; words += {}) block -= words[0];\n", listLength);
  routine_.steps.emplace_back(Launch{text + text_ + "}\n", blocks, threads, words_, isJoinable});
}

void KernelText::forEach(const std::vector<std::string_view>& names, const Shape& shape, std::string_view lines) {
  const int64_t count = elementCount(shape);
  if (count == 0) return;
  code(fmt::format("const Index thread = block * {} + threadIdx.x;\nif (thread >= {}) return;", kThreads, count));
  code(unravel("thread", {names.begin(), names.end()}, shape)).code(lines).launch(ceilDiv(count, kThreads), kThreads);
}

}  // namespace onnxfit::cuda
