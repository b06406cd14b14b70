#include "comm/communicator.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "comm/direct_transfer.h"
#include "comm/library_transfer.h"
#include "comm/roll_call.h"
#include "comm/watchdog.h"
#include "ir/builder.h"

namespace onnxfit {
namespace {

// The fingerprints of the communicator's own check-ins.
constexpr uint64_t kEndOfWork = 0x656e64;
constexpr uint64_t kStartOfWatch = 0x7761746368;
constexpr uint64_t kVote = 0x766f7465;
constexpr uint64_t kGatherText = 0x74657874;
constexpr uint64_t kGatherVectors = 0x766563746f72;
constexpr uint64_t kGatherChunks = 0x6368756e6b;

/// An error travels as a letter for its kind, and then its message.
enum ErrorKind : char { kUserError = 'u', kOutOfMemory = 'm', kOtherError = 'e' };

std::string encodeError(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const UserError& fault) {
    return char{kUserError} + std::string(fault.what());
  } catch (const std::bad_alloc&) {
    return {kOutOfMemory};
  } catch (const std::exception& fault) {
    return char{kOtherError} + std::string(fault.what());
  } catch (...) {
    return char{kOtherError} + std::string("an exception of unknown type");
  }
}

[[noreturn]] void throwEncoded(std::string_view error, std::string_view place) {
  if (error[0] == kOutOfMemory) throw std::bad_alloc();
  if (error[0] == kUserError) reject("{}{}", place, error.substr(1));
  fail("{}{}", place, error.substr(1));
}

std::unique_ptr<Transfer> prepareGather(const Communicator& communicator, const TensorType& own,
                                        const TensorType& whole, const Grouping& grouping) {
  Graph graph;
  return communicator.prepare(
      graph.add(Op::AllGather, {input(graph, "own", own)}, Collective{Op::AllGather, grouping}.attributes(), {whole}));
}

}  // namespace

Communicator::Communicator(std::unique_ptr<Transport> transport)
    : transport_(std::move(transport)), rollCall_(std::make_unique<RollCall>(*transport_)), transfersWith_(size()) {}

Communicator::~Communicator() = default;

int64_t Communicator::rank() const { return transport_->rank(); }
int64_t Communicator::size() const { return transport_->size(); }

template <class Condition>
void Communicator::waitUntil(const Condition& isDone) {
  for (progress(); !isDone(); progress()) transport_->pause();
}

std::unique_ptr<Transfer> Communicator::prepare(const Node& collective) const {
  std::unique_ptr<Transfer> transfer =
      goesToLibrary(collective) ? makeLibraryTransfer(collective, *transport_) : nullptr;
  return transfer ? std::move(transfer) : std::make_unique<DirectTransfer>(collective, *transport_);
}

void Communicator::start(Transfer& transfer, std::byte* const* tensors, std::byte* staging) {
  transfer.start(transfersWith_, tensors, staging);
  Transfer** end = &oldestInFlight_;
  while (*end != nullptr) end = &(*end)->nextInFlight;
  *end = &transfer;
  progress();
}

void Communicator::progress() {
  try {
    for (Transfer** link = &oldestInFlight_; *link != nullptr;) {
      Transfer& transfer = **link;
      transfer.advance();
      if (transfer.isDone()) {
        *link = std::exchange(transfer.nextInFlight, nullptr);
      } else {
        link = &transfer.nextInFlight;
      }
    }
  } catch (...) {
    oldestInFlight_ = nullptr;  // The transport has broken for good, and the transfers' owner is about to unwind.
    throw;
  }
}

void Communicator::finish(Transfer& transfer) {
  waitUntil([&] { return transfer.isDone(); });
}

int64_t Communicator::checkIn(uint64_t fingerprint, int64_t vote) {
  if (size() == 1) return vote;
  agree(fingerprint, nullptr, vote);
  return rollCall_->news().greatestVote;
}

void Communicator::together(const std::function<void()>& work) {
  if (size() == 1) return work();
  failureAgreed_ = false;
  std::exception_ptr error;
  try {
    work();
  } catch (...) {
    if (failureAgreed_) throw;
    error = std::current_exception();
  }
  agree(kEndOfWork, error);
}

std::string Communicator::attempt(const std::function<void()>& work) {
  try {
    together(work);
    return "";
  } catch (const Error& error) {
    failureAgreed_ = false;
    return error.what();
  }
}

void Communicator::watched(const Timeout& timeout, const std::function<void()>& work) {
  if (size() == 1 || !transport_->isThreadSafe()) return together(work);
  together([&] {
    // Each watchdog needs its neighbours' heartbeats, so none may start unless all do.
    checkIn(kStartOfWatch);
    const Watchdog watchdog(*transport_, timeout);
    together(work);
  });
}

int64_t Communicator::greatest(int64_t own) { return checkIn(kVote, own); }

void Communicator::agree(uint64_t fingerprint, const std::exception_ptr& error, int64_t vote) {
  rollCall_->start(tagFor(Traffic::RollCall, rollCalls_++), fingerprint, error != nullptr, vote);
  waitUntil([&] { return rollCall_->advance(); });
  const RollCall::News news = rollCall_->news();
  failureAgreed_ = news.firstFailed < size() || news.leastFingerprint != news.greatestFingerprint;
  if (!failureAgreed_) return;
  if (news.firstFailed == size()) {
    reject("the replicas are about to do different things. Give each the same model, data and options");
  }

  const bool isOwn = news.firstFailed == rank();
  const std::string chosen = exchangeText(isOwn ? encodeError(error) : "")[news.firstFailed];
  if (isOwn) std::rethrow_exception(error);
  // Rank 0's error gets no prefix, so a fault that all replicas share reads as it would on one replica.
  throwEncoded(chosen, news.firstFailed != 0 ? fmt::format("rank {}: ", news.firstFailed) : "");
}

std::vector<std::string> Communicator::gatherText(const std::string& own) {
  checkIn(kGatherText);
  return exchangeText(own);
}

Tensor Communicator::gatherChunks(const Tensor& own, const TensorType& whole, const Grouping& grouping) {
  const std::unique_ptr<Transfer> gather = prepareGather(*this, own.type(), whole, grouping);
  Tensor result(whole);
  checkIn(kGatherChunks + whole.bytes());
  exchange(*gather, own, result);
  return result;
}

std::vector<Tensor> Communicator::gatherVectors(const Tensor& own, const Ints& lengths,
                                                std::optional<int64_t> receiver) {
  const auto receives = [&](int64_t who) { return receiver.value_or(who) == who; };
  std::vector<Tensor> vectors(receives(rank()) ? size() : 0, own);
  Graph graph;
  std::vector<std::pair<std::unique_ptr<Transfer>, std::byte*>> transfers;
  const auto add = [&](const Node& node, const Tensor& tensor) {
    transfers.emplace_back(prepare(node), const_cast<std::byte*>(tensor.data()));
  };
  for (int64_t peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    // Between two ranks, the lower one's vector goes first.
    for (const int64_t sender : {std::min(peer, rank()), std::max(peer, rank())}) {
      if (sender == rank() && receives(peer)) {
        add(graph.add(Op::Send, {input(graph, "own", own.type())}, {{"peer", peer}}), own);
      } else if (sender == peer && receives(rank())) {
        vectors[peer] = Tensor({own.dtype(), {lengths[peer]}});
        add(graph.add(Op::Receive, {}, {{"peer", peer}}, {vectors[peer].type()}), vectors[peer]);
      }
    }
  }
  checkIn(kGatherVectors + dot(lengths, range(1, size() + 1)));
  for (const auto& [transfer, address] : transfers)
    start(*transfer, std::array<std::byte*, 2>{address}.data(), nullptr);
  for (const auto& [transfer, address] : transfers) finish(*transfer);
  return vectors;
}

std::vector<std::string> Communicator::exchangeText(const std::string& own) {
  const auto gatherRows = [&](const Tensor& row) {
    Tensor rows({row.dtype(), {size(), row.size()}});
    exchange(*prepareGather(*this, row.type(), rows.type(), Grouping::all(size())), row, rows);
    return rows;
  };
  const Ints lengths = gatherRows(Tensor::ofInts({DType::I64, {}}, {std::ssize(own)})).integers();
  Tensor padded({DType::U8, {std::ranges::max(lengths)}});
  copyBytes(std::as_bytes(std::span(own)), padded.data());
  const Tensor rows = gatherRows(padded);

  std::vector<std::string> texts;
  for (int64_t replica = 0; replica < size(); ++replica) {
    texts.emplace_back(reinterpret_cast<const char*>(rows.data()) + replica * padded.size(), lengths[replica]);
  }
  return texts;
}

void Communicator::exchange(Transfer& gather, const Tensor& own, Tensor& whole) {
  const std::array<std::byte*, 2> tensors = {const_cast<std::byte*>(own.data()), whole.data()};
  start(gather, tensors.data(), nullptr);
  finish(gather);
}

}  // namespace onnxfit
