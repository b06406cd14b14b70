#pragma once

#include "backends/cuda/routine.h"

namespace onnxfit::cuda {

inline constexpr int kThreads = 256;
/// The size of a joinable kernel's parameter, which is as much as every driver takes.
inline constexpr size_t kJoinedWords = 512;

/// The type in which the prelude stores a dtype, and the one in which it computes.
std::string_view storedType(DType dtype);
std::string_view computedType(DType dtype);
DType computedDType(DType dtype);

/// Writes one kernel. It gives names to tensors and numbers, so that the code that uses them is plain CUDA C++.
/// That code also has `block`, the type `Index`, which holds any of those numbers and offsets, and `fault`, the address
/// of the back end's Fault. Once that is set, no kernel does anything.
class KernelText {
 public:
  explicit KernelText(Routine& routine) : routine_(routine) {}

  /// `name(i, j, ...)` is the element at that index. With a `pack`, the last axis lies in aligned packs of so many.
  KernelText& read(std::string_view name, const Strided& tensor, int64_t pack = 1) {
    return accessor(name, tensor, false, pack);
  }
  KernelText& write(std::string_view name, const Strided& tensor) { return accessor(name, tensor, true, 1); }
  /// `name` points at the first element.
  KernelText& pointer(std::string_view name, const Strided& tensor, bool writes);
  KernelText& constant(std::string_view name, int64_t value);
  /// Unlike a constant, an argument is not in the text, so kernels that differ only in arguments compile once.
  KernelText& argument(std::string_view name, int64_t value);
  /// Makes `T` the type in which this dtype is computed.
  KernelText& computeIn(DType dtype);
  /// Makes `Index` hold this number too.
  KernelText& reach(int64_t value);
  KernelText& code(std::string_view lines);

  void launch(int64_t blocks, int threads, bool isJoinable = false);
  /// Runs `lines` on a thread for each index of a shape, whose axes have these names. The last varies fastest.
  void forEach(const std::vector<std::string_view>& names, const Shape& shape, std::string_view lines);

 private:
  KernelText& accessor(std::string_view name, const Strided& tensor, bool writes, int64_t pack);
  std::string nextWord(Word word);

  Routine& routine_;
  std::string text_;
  std::vector<Word> words_;
  int64_t largest_ = 0;
};

/// Declares the index of each axis of a shape, given the flat one.
std::string unravel(std::string_view flat, const std::vector<std::string>& names, const Shape& shape);

}  // namespace onnxfit::cuda
