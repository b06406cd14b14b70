#include "comm/roll_call.h"

#include <algorithm>
#include <array>

namespace onnxfit {

RollCall::RollCall(Transport& transport) : transport_(transport) {
  constexpr std::array<int64_t, 1> kPieces = {sizeof(News)};
  const int64_t rank = transport.rank();
  const int64_t size = transport.size();
  for (int64_t distance = 1; distance < size; distance *= 2) {
    Round& round = rounds_.emplace_back();
    round.tell = transport.open(Direction::Send, (rank + distance) % size, kPieces);
    round.hear = transport.open(Direction::Receive, (rank + size - distance) % size, kPieces);
  }
}

void RollCall::start(uint64_t tag, uint64_t fingerprint, bool failed, int64_t vote) {
  known_ = {fingerprint, fingerprint, failed ? transport_.rank() : transport_.size(), vote};
  tag_ = tag;
  round_ = 0;
  postRound();
}

bool RollCall::advance() {
  while (round_ < rounds_.size()) {
    if (!rounds_[round_].hear->isDone() || !rounds_[round_].tell->isDone()) return false;
    known_ = {std::min(known_.leastFingerprint, heard_.leastFingerprint),
              std::max(known_.greatestFingerprint, heard_.greatestFingerprint),
              std::min(known_.firstFailed, heard_.firstFailed), std::max(known_.greatestVote, heard_.greatestVote)};
    ++round_;
    postRound();
  }
  return true;
}

void RollCall::postRound() {
  if (round_ == rounds_.size()) return;
  // Every round has other peers, so one tag serves them all.
  rounds_[round_].hear->post(tag_, &heardPiece_);
  rounds_[round_].tell->post(tag_, &knownPiece_);
}

}  // namespace onnxfit
