// What the collective primitives share: who takes part, how values combine, and who gets which elements.
#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// A division of the replicas into groups of `size`, whose members are `stride` apart.
struct Grouping {
  int64_t replicas = 1;
  int64_t stride = 1;
  int64_t size = 1;

  static Grouping all(int64_t replicas) { return {replicas, 1, replicas}; }

  bool isPossible() const;
  /// A replica's place in its own group.
  int64_t memberOf(int64_t replica) const { return replica / stride % size; }
  /// The replica that has this place in the group of `replica`.
  int64_t peerOf(int64_t replica, int64_t member) const { return replica + (member - memberOf(replica)) * stride; }
  /// Groups the replicas that have the same place in their groups. Only for stride 1, or for such a complement.
  Grouping complement() const;

  auto operator<=>(const Grouping&) const = default;
};

/// In the order of the numbers that files give them.
enum class Reduction : uint8_t { Add, Mean, Multiply, Min, Max, And, Or, SumOfSquares, Local };

std::string_view nameOf(Reduction reduction);

/// A stretch of a flattened tensor.
struct Chunk {
  int64_t first = 0;
  int64_t count = 0;

  bool operator==(const Chunk&) const = default;
};

/// Members take ceil(elements / members) elements each, in order, so the last ones may have fewer, or none.
Chunk chunkOf(int64_t elements, int64_t members, int64_t member);
/// A stretch of a flattened tensor, sharing its memory.
inline Tensor chunkOf(const Tensor& tensor, Chunk chunk) {
  return {{tensor.dtype(), {chunk.count}},
          tensor.data() + chunk.first * byteSize(tensor.dtype()),
          std::make_shared<Tensor>(tensor)};
}

/// An AllReduce, ReduceScatter or AllGather, without its tensors.
struct Collective {
  Op op;
  Grouping grouping;
  Reduction reduction = Reduction::Add;  ///< Add, for AllGather.

  static Collective of(const Node& node);
  Attributes attributes() const;
  bool operator==(const Collective&) const = default;
};

/// Adds up `x` within each group.
Value allReduce(Value x, const Grouping& grouping);

/// How many tensors a collective moves.
size_t tensorCount(const Node& collective);
/// The type of a collective's tensor on the side where it is whole: the result of AllGather and Receive, or else the
/// operand.
const TensorType& wholeType(const Node& collective, size_t position);
/// The bytes of all the collective's whole tensors.
int64_t wholeBytes(const Node& collective);

/// An AllReduce up to this size goes to every member in one round. A larger one is scattered and then gathered.
inline constexpr int64_t kLargestOneRoundBytes = 4096;

/// Whether MPI and NCCL have this collective: any AllGather, or a sum of 32- or 64-bit numbers.
bool suitsLibrary(const Collective& collective, DType dtype);
/// Whether it is left to them, where the ranks have one of them.
inline bool goesToLibrary(const Node& collective) { return collective.attributes.has("library"); }

/// The working memory that a collective holds from its start to its finish: for what the other members send, or for
/// its tensors as a library takes them.
int64_t stagingBytes(const Node& collective);

}  // namespace onnxfit
