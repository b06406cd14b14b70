#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>

#include "comm/timeout.h"
#include "ir/collective.h"

namespace onnxfit {

class RollCall;
class Transport;

/// One collective node, ready to be run again and again.
class Transfer;
struct TransferDeleter {
  void operator()(Transfer* transfer) const;
};
using TransferPtr = std::unique_ptr<Transfer, TransferDeleter>;

/// One replica's way to the others. Every replica must make the same calls in the same order, from one thread.
class Communicator {
 public:
  explicit Communicator(std::unique_ptr<Transport> transport);
  ~Communicator();

  int64_t rank() const;
  int64_t size() const;

  TransferPtr prepare(const Node& collective) const;
  /// Begins a collective, and returns without waiting. `tensors` has the addresses of the node's row-major operands,
  /// then of its results, and `staging` has `stagingBytes(node)`. All must stay untouched until `finish`. A result of
  /// AllReduce may lie on its own operand. None of these three allocates.
  void start(Transfer& transfer, std::byte* const* tensors, std::byte* staging);
  /// Moves the begun collectives on, as far as that needs no waiting.
  void progress();
  void finish(Transfer& transfer);

  /// Waits for every replica. If one has failed instead of coming here, throws its error, and if their fingerprints
  /// differ, throws too. Collectives may only start after this, with nothing between that can throw.
  void checkIn(uint64_t fingerprint);
  /// Runs `work`. If that throws on any replica, every replica throws the first one's error, here or from its next
  /// `checkIn`. Calls may nest.
  void together(const std::function<void()>& work);
  /// The same, but the replicas go on after an Error. Returns its message, or else nothing.
  std::string attempt(const std::function<void()>& work);
  /// `together`, while the replicas watch each other for stalls. Calls must not nest.
  void watched(const Timeout& timeout, const std::function<void()>& work);

  /// Checks in, and returns the greatest of the replicas' numbers.
  int64_t greatest(int64_t own);
  /// Every replica's text, by rank. Checks in first, like the next one.
  std::vector<std::string> gatherText(const std::string& own);
  /// A tensor of this type, from each member's chunk of it.
  Tensor gatherChunks(const Tensor& own, const TensorType& whole, const Grouping& grouping);
  /// Every rank's vector, whose lengths all know, on one `receiver` or else on all. The others get none.
  std::vector<Tensor> gatherVectors(const Tensor& own, const Ints& lengths, std::optional<int64_t> receiver);

 private:
  /// Calls `progress` until `isDone()`.
  template <class Condition>
  void waitUntil(const Condition& isDone);
  /// Checks in, perhaps with the error that this replica has met.
  void agree(uint64_t fingerprint, const std::exception_ptr& error, int64_t vote = 0);
  /// `gatherText` and `gatherChunks`, for replicas that have checked in.
  std::vector<std::string> exchangeText(const std::string& own);
  void exchange(Transfer& gather, const Tensor& own, Tensor& whole);

  std::unique_ptr<Transport> transport_;
  std::unique_ptr<RollCall> rollCall_;
  Transfer* oldestInFlight_ = nullptr;
  uint64_t rollCalls_ = 0;
  std::vector<uint64_t> transfersWith_;  // By peer.
  /// The error now on its way up is known to every replica.
  bool failureAgreed_ = false;
};

}  // namespace onnxfit
