#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace onnxfit {

/// One collective node, ready to be run again and again.
class Transfer {
 public:
  virtual ~Transfer() = default;

  /// May wait for the other members, which must connect their transfers in the same order.
  virtual void connect() {}
  /// Two ranks start the transfers that they share in the same order, so the count of such transfers identifies a
  /// message. `counts` has that count for each peer.
  virtual void start(std::span<uint64_t> counts, std::byte* const* tensors, std::byte* staging) = 0;
  /// Advances as far as it can without waiting.
  virtual void advance() = 0;
  virtual bool isDone() const = 0;

  Transfer* nextInFlight = nullptr;
};

}  // namespace onnxfit
