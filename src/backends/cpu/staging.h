#pragma once

#include "backends/cpu/simd/loops.h"
#include "runtime/backend.h"

namespace onnxfit::cpu {

/// The one node in a Fused body whose other nodes only widen operands from bfloat16 or round results to it. Returns
/// `node` itself if there is no such node.
const Node& withoutCasts(const Node& node);

/// The slot of `withoutCasts(node)` that one of the node's own slots stands for.
size_t innerSlot(const Node& node, size_t slot);

/// What a kernel with the rule `kForm` needs of a node's slot, if a Staging stands between them.
template <Form (*kForm)(const Node&, size_t)>
Form stagedForm(const Node& node, size_t slot) {
  const Form form = kForm(withoutCasts(node), innerSlot(node, slot));
  const size_t operands = node.operands.size();
  const DType dtype = slot < operands ? node.operands[slot].dtype() : node.types[slot - operands].dtype;
  return form == Form::Any && dtype == DType::BF16 ? Form::ContiguousRows : form;
}

/// Lets a float32 kernel that works on one part at a time, such as a row or a head, take and give bfloat16. Each part
/// is converted while it is in the cache. For a node without casts it does nothing.
class Staging {
 public:
  /// A part is the last `partRank` axes of a tensor: one or two, of which the last is contiguous. The first operand's
  /// other axes number the parts. Along those, a shorter tensor shares each of its parts among neighbours.
  Staging(const KernelSpec& spec, int64_t partRank, int threads);

  /// The spec to compile the kernel for. A tensor that is only bfloat16 has all its parts at one address.
  const KernelSpec& spec() const { return inner_; }
  /// Scratch memory in addition to the kernel's own.
  int64_t scratchBytes() const { return threads_ * bytesPerThread_; }

  /// The arguments for the kernel's work outside the parts, in which it must touch no converted tensor.
  KernelArguments shared(const KernelArguments& given) const { return {given.tensors, given.scratch + scratchBytes()}; }

  /// Calls `body` with the arguments for one part.
  template <class Body>
  void withPart(const KernelArguments& given, int64_t part, int thread, const Body& body) const {
    if (conversions_.empty()) return body(given);
    const KernelArguments arguments = argumentsFor(given, thread);
    convert(given, arguments, part, /*ofResults=*/false);
    body(arguments);
    convert(given, arguments, part, /*ofResults=*/true);
  }

 private:
  struct Conversion {
    size_t narrowSlot;  ///< Among the given arguments.
    size_t wideSlot;    ///< Among the kernel's arguments.
    Shape shape;
    Ints narrowStrides;
    int64_t bufferOffset = -1;  ///< In a thread's scratch. None if the kernel writes a float32 result of its own.
  };

  KernelArguments argumentsFor(const KernelArguments& given, int thread) const;
  void convert(const KernelArguments& given, const KernelArguments& own, int64_t part, bool ofResults) const;

  KernelSpec inner_;
  Shape parts_;
  int threads_;
  std::vector<Conversion> conversions_;
  int64_t bytesPerThread_ = 0;  // A table of addresses, and then the buffers.
  Loop widen_ = findLoop({Op::Cast, DType::BF16, DType::F32});
  Loop round_ = findLoop({Op::Cast, DType::F32, DType::BF16});
};

}  // namespace onnxfit::cpu
