#pragma once

#include <vector>

#include "comm/transport.h"

namespace onnxfit {

/// Tells every replica the status of all, in ceil(log2 N) rounds. In round r, each passes all that it has heard to the
/// replica 2^r places on. Some reports arrive twice, so News can hold only minima and maxima.
class RollCall {
 public:
  struct News {
    uint64_t leastFingerprint;
    uint64_t greatestFingerprint;
    int64_t firstFailed;  ///< A rank, or the number of replicas if there is none.
    int64_t greatestVote;
  };

  explicit RollCall(Transport& transport);

  void start(uint64_t tag, uint64_t fingerprint, bool failed, int64_t vote);
  /// Advances as far as it can without waiting, and tells whether all replicas have been heard.
  bool advance();
  const News& news() const { return known_; }

 private:
  struct Round {
    std::unique_ptr<Message> tell;
    std::unique_ptr<Message> hear;
  };

  void postRound();

  Transport& transport_;
  std::vector<Round> rounds_;
  size_t round_ = 0;
  uint64_t tag_ = 0;
  News known_{};
  News heard_{};
  std::byte* knownPiece_ = reinterpret_cast<std::byte*>(&known_);
  std::byte* heardPiece_ = reinterpret_cast<std::byte*>(&heard_);
};

}  // namespace onnxfit
