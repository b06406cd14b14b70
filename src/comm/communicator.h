#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>

#include "comm/timeout.h"
#include "comm/transfer.h"
#include "ir/collective.h"

namespace onnxfit {

class RollCall;
class Transport;

/// One replica's link to the others. Every replica must make the same calls in the same order, from one thread.
class Communicator {
 public:
  explicit Communicator(std::unique_ptr<Transport> transport);
  ~Communicator();

  int64_t rank() const;
  int64_t size() const;

  /// The result must be connected before its first start.
  std::unique_ptr<Transfer> prepare(const Node& collective) const;
  /// Begins a collective without waiting. `tensors` has the addresses of the node's row-major operands, then of its
  /// results, and `staging` has `stagingBytes(node)`. All must stay untouched until `finish`. An AllReduce may work in
  /// place. `start`, `progress` and `finish` allocate nothing.
  void start(Transfer& transfer, std::byte* const* tensors, std::byte* staging);
  /// Advances the collectives in flight as far as it can without waiting.
  void progress();
  void finish(Transfer& transfer);

  /// Waits for every replica. If one has failed instead of coming here, throws its error, and if their fingerprints
  /// differ, throws too. Collectives may only start after this, with nothing between that can throw. Returns the
  /// greatest of their votes.
  int64_t checkIn(uint64_t fingerprint, int64_t vote = 0);
  /// Runs `work`. If that throws on any replica, every replica throws the first one's error, here or from its next
  /// `checkIn`. Calls may nest.
  void together(const std::function<void()>& work);
  /// Like `together`, but the replicas go on after an Error. Returns the error's message, or an empty string.
  std::string attempt(const std::function<void()>& work);
  /// Like `together`, with a watchdog on each replica to detect stalls. Calls must not nest.
  void watched(const Timeout& timeout, const std::function<void()>& work);

  /// Checks in, and returns the greatest of the replicas' numbers.
  int64_t greatest(int64_t own);
  /// Checks in, and returns every replica's text, by rank.
  std::vector<std::string> gatherText(const std::string& own);
  /// Checks in, and assembles a tensor of type `whole` from each member's chunk of it.
  Tensor gatherChunks(const Tensor& own, const TensorType& whole, const Grouping& grouping);
  /// Gathers every rank's vector on `receiver` alone, or on all ranks if there is none. All must know the `lengths`.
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
  /// Every replica already knows of the error that is now being thrown.
  bool failureAgreed_ = false;
};

}  // namespace onnxfit
