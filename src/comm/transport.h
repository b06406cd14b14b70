// What the collectives need of the place where replicas run: messages, and perhaps collectives of its own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "ir/collective.h"

namespace onnxfit {

/// One end of a message between two replicas. Its content lies in pieces, whose sizes are fixed and the same at both
/// ends. It can be posted again once it is done, and must not be destroyed before.
class Message {
 public:
  virtual ~Message() = default;

  /// Begins to send or receive, and does not wait. It meets the peer's end that has the same tag. `pieces` has an
  /// address for each piece, and must last until the message is done.
  virtual void post(uint64_t tag, std::byte* const* pieces) = 0;
  /// Advances the message, and tells whether its pieces are the caller's again. Both ends must keep polling.
  virtual bool isDone() = 0;
};

/// A sum or a gathering by MPI's own algorithms, in place. Members must post theirs in the same order.
class LibraryCollective {
 public:
  virtual ~LibraryCollective() = default;
  /// Waits for the other members, the first time that their group is used.
  virtual void connect() = 0;
  /// The buffer has a block for each member, or one for an AllReduce. A ReduceScatter leaves its result in the first.
  virtual void post(std::byte* buffer) = 0;
  virtual bool isDone() = 0;
};

enum class Direction : uint8_t { Send, Receive };

/// What a message is for. Each kind is counted on its own.
enum class Traffic : uint8_t { RollCall, Scatter, Gather, Heartbeat };
constexpr uint64_t tagFor(Traffic kind, uint64_t count) { return 4 * count + static_cast<uint64_t>(kind); }

class Transport {
 public:
  virtual ~Transport() = default;

  virtual int64_t rank() const = 0;
  virtual int64_t size() const = 0;

  /// Allocates all that the message will need, so that posting it allocates nothing. No piece may be empty.
  virtual std::unique_ptr<Message> open(Direction direction, int64_t peer, std::span<const int64_t> pieceBytes) = 0;
  /// For blocks of `count` elements. Null if it has no such collective.
  virtual std::unique_ptr<LibraryCollective> openCollective(const Collective& /*collective*/, DType /*dtype*/,
                                                            int64_t /*count*/) {
    return nullptr;
  }
  /// Yields the core until a message may have progressed, or for a fraction of a second. Poll all messages first.
  virtual void pause() = 0;

  /// Whether a second thread may use messages of its own meanwhile.
  virtual bool isThreadSafe() const { return true; }
  /// Makes every message throw `reason` from now on, unless a peer that wakes up could still reach their memory.
  virtual void abandon(const std::string& /*reason*/) {}
};

}  // namespace onnxfit
