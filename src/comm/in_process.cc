// A sender leaves the addresses of its pieces in the receiver's mailbox, and the receiver copies from them. So each
// byte moves once, and into the cache of the core that wants it.
#include "comm/in_process.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <utility>

namespace onnxfit {
namespace {

struct Offer {
  uint64_t tag = 0;
  std::byte* const* pieces = nullptr;
  std::atomic<bool> copied = true;  // True before the offer is first posted.
  Offer* next = nullptr;
};

class Mailbox {
 public:
  void makeRoom(int64_t senders) { offersBySender_.resize(senders); }

  void leave(int64_t sender, Offer& offer) {
    {
      const std::lock_guard lock(mutex_);
      offer.next = std::exchange(offersBySender_[sender], &offer);
    }
    ring();
  }

  Offer* take(int64_t sender, uint64_t tag) {
    const std::lock_guard lock(mutex_);
    for (Offer** link = &offersBySender_[sender]; *link != nullptr; link = &(*link)->next) {
      if ((*link)->tag == tag) return std::exchange(*link, (*link)->next);
    }
    return nullptr;
  }

  void ring() {
    {
      const std::lock_guard lock(mutex_);
      rung_ = true;
    }
    bell_.notify_one();
  }

  /// Returns at once if the bell has rung since the last wait. It never spins, because replicas may outnumber the
  /// cores. It wakes now and then, which shows the watchdog that the thread has not stalled.
  void waitForRing() {
    std::unique_lock lock(mutex_);
    bell_.wait_for(lock, std::chrono::milliseconds(100), [&] { return rung_; });
    rung_ = false;
  }

 private:
  std::mutex mutex_;
  std::condition_variable bell_;
  bool rung_ = false;
  std::vector<Offer*> offersBySender_;
};

using Mailboxes = std::shared_ptr<std::vector<Mailbox>>;

class Outgoing final : public Message {
 public:
  Outgoing(int64_t sender, Mailbox& receiver) : sender_(sender), receiver_(receiver) {}

  void post(uint64_t tag, std::byte* const* pieces) override {
    offer_.tag = tag;
    offer_.pieces = pieces;
    offer_.copied = false;
    receiver_.leave(sender_, offer_);
  }

  bool isDone() override { return offer_.copied; }

 private:
  int64_t sender_;
  Mailbox& receiver_;
  Offer offer_;
};

class Incoming final : public Message {
 public:
  Incoming(int64_t sender, Mailbox& senderBox, Mailbox& ownBox, std::span<const int64_t> pieceBytes)
      : sender_(sender), senderBox_(senderBox), ownBox_(ownBox), pieceBytes_(pieceBytes.begin(), pieceBytes.end()) {}

  void post(uint64_t tag, std::byte* const* pieces) override {
    tag_ = tag;
    awaited_ = pieces;
  }

  bool isDone() override {
    if (awaited_ == nullptr) return true;
    Offer* offer = ownBox_.take(sender_, tag_);
    if (offer == nullptr) return false;
    for (size_t i = 0; i < pieceBytes_.size(); ++i) std::memcpy(awaited_[i], offer->pieces[i], pieceBytes_[i]);
    awaited_ = nullptr;
    offer->copied = true;
    senderBox_.ring();
    return true;
  }

 private:
  int64_t sender_;
  Mailbox& senderBox_;
  Mailbox& ownBox_;
  std::vector<int64_t> pieceBytes_;
  uint64_t tag_ = 0;
  std::byte* const* awaited_ = nullptr;
};

class InProcessTransport final : public Transport {
 public:
  InProcessTransport(int64_t rank, Mailboxes boxes) : rank_(rank), boxes_(std::move(boxes)) {}

  int64_t rank() const override { return rank_; }
  int64_t size() const override { return std::ssize(*boxes_); }

  std::unique_ptr<Message> open(Direction direction, int64_t peer, std::span<const int64_t> pieceBytes) override {
    if (direction == Direction::Send) return std::make_unique<Outgoing>(rank_, boxes_->at(peer));
    return std::make_unique<Incoming>(peer, boxes_->at(peer), boxes_->at(rank_), pieceBytes);
  }

  void pause() override { (*boxes_)[rank_].waitForRing(); }

 private:
  int64_t rank_;
  Mailboxes boxes_;
};

}  // namespace

std::vector<std::unique_ptr<Transport>> connectInProcess(int64_t replicas) {
  const auto boxes = std::make_shared<std::vector<Mailbox>>(replicas);
  std::vector<std::unique_ptr<Transport>> transports;
  for (int64_t rank = 0; rank < replicas; ++rank) {
    (*boxes)[rank].makeRoom(replicas);
    transports.push_back(std::make_unique<InProcessTransport>(rank, boxes));
  }
  return transports;
}

}  // namespace onnxfit
