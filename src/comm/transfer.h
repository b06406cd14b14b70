// The algorithm of every collective, as up to three phases:
//
//   scatter   each member sends each other one that member's chunk of every operand, into its staging memory
//   combine   each member reduces what it now holds, in the order of the members, into its results
//   gather    each member sends each other one its own chunk of every result
//
// An element is reduced by the same steps whoever does it, so the bits depend neither on merging nor on the transport.
#pragma once

#include "comm/transport.h"
#include "ir/collective.h"

namespace onnxfit {

class Transfer {
 public:
  /// The tags that one run takes.
  static constexpr uint64_t kTags = 2;

  Transfer(const Node& node, Transport& transport);

  void start(uint64_t firstTag, std::byte* const* tensors, std::byte* staging);
  /// Goes on as far as it can without waiting.
  void advance();
  bool isDone() const { return phase_ == Phase::Done; }

  Transfer* nextInFlight = nullptr;

 private:
  enum class Phase : uint8_t { Scatter, Gather, Done };

  /// Bytes in one of the buffers: the operands, then the results, then the staging memory.
  struct Piece {
    size_t buffer;
    int64_t offset;
    int64_t bytes;
  };
  using Pieces = std::vector<Piece>;

  struct Route {
    Pieces pieces;
    std::vector<std::byte*> addresses;
    std::unique_ptr<Message> message;
  };
  using Routes = std::vector<Route>;

  /// The combine phase of one tensor.
  struct Combination {
    Pieces terms;
    Piece result;
    int64_t paddingBytes;
  };

  class Planner;

  std::byte* addressOf(const Piece& piece) const { return buffers_[piece.buffer] + piece.offset; }
  void post(Routes& routes, uint64_t tag);
  void combineAll();

  Reduction reduction_;
  DType dtype_;
  Routes scatter_;
  std::vector<Combination> combinations_;
  Routes gather_;

  Phase phase_ = Phase::Done;
  uint64_t firstTag_ = 0;
  std::vector<std::byte*> buffers_;
  std::vector<std::byte*> terms_;
};

}  // namespace onnxfit
