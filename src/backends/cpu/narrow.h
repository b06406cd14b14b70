#pragma once

#include <array>

#include "backends/cpu/simd/loops.h"
#include "backends/cpu/simd/widen.h"
#include "runtime/backend.h"

namespace onnxfit::cpu {

/// The result of a Dequantise, or of a Cast from a 16-bit float, of which any stretch can be computed.
class NarrowTensor {
 public:
  /// `slots` are the places of the node's operands among a kernel's.
  NarrowTensor(const Node& node, const std::vector<Ints>& strides, const std::vector<size_t>& slots);

  /// Writes `runs` stretches of the flattened result one after another. They start `distance` apart.
  void widen(float* to, std::byte* const* tensors, int64_t first, int64_t count, int64_t runs = 1,
             int64_t distance = 0) const;

 private:
  struct Stream {
    size_t slot;
    Ints strides;
  };

  /// The same columns of some rows.
  struct Stretch {
    const std::array<int64_t, 3>& offsets;  ///< Of the first row, by stream.
    const std::array<int64_t, 2>& ahead;    ///< How much further to prefetch the elements and the scales.
    int64_t start;
    int64_t length;
    int64_t rows;
  };

  void cast(float* to, std::byte* const* tensors, const Stretch& stretch) const;
  void dequantise(float* to, std::byte* const* tensors, const Stretch& stretch) const;

  Shape shape_;
  std::vector<Stream> streams_;
  int64_t bits_ = 0;  ///< Of a level.
  WidenLevels widenLevels_ = nullptr;
  Loop widenFloats_ = nullptr;
  std::vector<float> codes_;
};

/// The right factor of a product, which is a NarrowTensor as a matrix, perhaps transposed.
struct NarrowFactor {
  NarrowTensor tensor;
  int64_t storedColumns;
  bool isTransposed;
  size_t extraOperands;  ///< Ahead of the product's own.
};

std::unique_ptr<Kernel> makeMatMul(const KernelSpec& product, int threads, std::optional<NarrowFactor> b);

}  // namespace onnxfit::cpu
