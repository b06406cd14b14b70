// The direct exchange: any collective from messages, in up to three phases.
//
//   scatter   each member sends each other one that member's chunk of every operand, into its staging memory
//   combine   each member reduces what it now holds, in the order of the members, into its results
//   gather    each member sends each other one its own chunk of every result
//
// A Send and its Receive have only the first. An element is reduced by the same steps whoever does it, so the bits
// depend neither on merging nor on the transport.
#pragma once

#include "comm/transfer.h"
#include "comm/transport.h"
#include "ir/collective.h"

namespace onnxfit {

class DirectTransfer final : public Transfer {
 public:
  DirectTransfer(const Node& node, Transport& transport);

  void start(std::span<uint64_t> counts, std::byte* const* tensors, std::byte* staging) override;
  void advance() override;
  bool isDone() const override { return phase_ == Phase::Done; }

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
    int64_t peer;
    uint64_t tag = 0;
  };
  using Routes = std::vector<Route>;

  /// The combine phase of one tensor.
  struct Combination {
    Pieces terms;
    Piece result;
    int64_t paddingBytes;
  };

  class Planner;

  static void addRoute(Routes& routes, Transport& transport, Direction direction, int64_t peer, Pieces pieces);
  std::byte* addressOf(const Piece& piece) const { return buffers_[piece.buffer] + piece.offset; }
  void post(Routes& routes);
  void combineAll();

  Reduction reduction_ = Reduction::Local;
  DType dtype_;
  Ints peers_;
  Routes scatter_;
  std::vector<Combination> combinations_;
  Routes gather_;

  Phase phase_ = Phase::Done;
  std::vector<std::byte*> buffers_;
  std::vector<std::byte*> terms_;
};

}  // namespace onnxfit
