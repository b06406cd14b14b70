// What a node becomes: a few launches and library calls, on its own tensors and on scratch memory.
#pragma once

#include <variant>

#include "backends/cuda/device.h"
#include "runtime/backend.h"

namespace onnxfit::cuda {

/// An address that is settled when the node runs: `offset` bytes into the tensor in a slot of its spec.
struct Word {
  static constexpr int kScratch = -1;
  /// Not an address at all, but the number `offset`.
  static constexpr int kNumber = -2;

  int slot = kNumber;
  int64_t offset = 0;
};

/// A tensor as a kernel addresses it.
struct Strided {
  Word start;
  DType dtype = DType::F32;
  Shape shape;
  Ints strides;
  int64_t phase = 0;  ///< How many bytes the slot's own address lies after a multiple of kAlignment.

  /// A tensor without memory, whose int64 elements are `dot(index, strides)`.
  static Strided positions(const Shape& shape, const Ints& strides);

  int64_t rank() const { return std::ssize(shape); }
  int64_t size() const { return elementCount(shape); }
  /// The largest power of two, up to kAlignment, that its address is known to be a multiple of.
  int64_t alignment() const;

  /// The new shape must need no copy.
  Strided reshaped(const Shape& to) const;
  Strided transposed(const Ints& order) const;
  Strided sliced(const Ints& first, const Ints& steps, const Shape& counts) const;
  /// The part of this shape that starts at the origin.
  Strided corner(const Shape& counts) const;
  /// A row-major tensor as [before the axis, along it, after it].
  Strided around(int64_t axis) const;
};

struct Launch {
  std::string text;  ///< A @ stands for the kernel's name.
  int64_t blocks;
  int threads;
  std::vector<Word> words;
  /// The kernel takes several lists of words, each with blocks of its own, so that launches can be joined.
  bool isJoinable;
  const Function* function = nullptr;  ///< Once it has been requested from the cache.
};

struct Call {
  LibraryCall* library;
  std::vector<Word> tensors;
  Word scratch;
};

struct Routine {
  /// The bytes of one slot that a launch uses.
  struct Access {
    int slot;
    int64_t begin;
    int64_t end;
    bool writes;
  };

  /// Scratch memory, with the axes in this order, or else row-major.
  Strided temporary(DType dtype, const Shape& shape, const std::optional<Ints>& order = {});
  void call(LibraryCall& library, const std::vector<Strided>& tensors);
  void note(const Strided& tensor, bool writes);

  std::vector<std::variant<Launch, Call>> steps;
  std::vector<Access> accesses;
  int64_t scratchBytes = 0;
};

/// The operands and then the results.
std::vector<Strided> tensorsOf(const KernelSpec& spec);

}  // namespace onnxfit::cuda
