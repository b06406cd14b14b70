#include "comm/direct_transfer.h"

#include <algorithm>

#include "base/error.h"
#include "comm/combine.h"

namespace onnxfit {

/// Works out where one member's pieces lie.
class DirectTransfer::Planner {
 public:
  Planner(const Node& node, Transport& transport)
      : node_(node),
        transport_(transport),
        collective_(Collective::of(node)),
        members_(collective_.grouping.size),
        self_(collective_.grouping.memberOf(transport.rank())),
        tensors_(node.operands.size()),
        reduces_(node.op != Op::AllGather && collective_.reduction != Reduction::Local),
        keepsWhole_(node.op == Op::AllReduce && (!reduces_ || wholeBytes(node) <= kLargestOneRoundBytes)) {
    if (collective_.grouping.replicas != transport.size()) {
      fail("{} was compiled for {} replicas, but {} run", nameOf(node.op), collective_.grouping.replicas,
           transport.size());
    }
    for (const Piece& own : shares(kOperands, self_)) stagedBytes_ += own.bytes;
  }

  Routes scatter() const {
    if (!reduces_) return {};
    return routes([&](int64_t member) { return shares(kOperands, member); },
                  [&](int64_t member) { return staged(member); });
  }

  std::vector<Combination> combinations() const {
    std::vector<Combination> all;
    for (const Piece& result : shares(kResults, self_)) {
      const int64_t room = node_.types[all.size()].bytes();
      all.push_back({{}, result, node_.op == Op::ReduceScatter ? room - result.bytes : 0});
    }
    for (int64_t member = 0; member < members_; ++member) {
      if (!reduces_ && member != self_) continue;
      const Pieces terms = member == self_ ? shares(kOperands, self_) : staged(member);
      for (size_t i = 0; i < tensors_; ++i) all[i].terms.push_back(terms[i]);
    }
    return all;
  }

  Routes gather() const {
    if (node_.op == Op::ReduceScatter || keepsWhole_) return {};
    return routes([&](int64_t /*member*/) { return shares(kResults, self_); },
                  [&](int64_t member) { return shares(kResults, member); });
  }

 private:
  enum Side { kOperands, kResults };

  int64_t rankOf(int64_t member) const { return collective_.grouping.peerOf(transport_.rank(), member); }

  /// The part of each tensor that a member combines.
  Pieces shares(Side side, int64_t member) const {
    const bool holdsOnlyChunk = node_.op == (side == kOperands ? Op::AllGather : Op::ReduceScatter);
    Pieces pieces;
    for (size_t i = 0; i < tensors_; ++i) {
      const TensorType& type = side == kOperands ? node_.operands[i].type() : node_.types[i];
      const int64_t elements = wholeType(node_, i).size();
      const Chunk chunk = keepsWhole_ ? Chunk{0, elements} : chunkOf(elements, members_, member);
      if (type.size() < chunk.count)
        fail("{}: {} cannot hold {} elements", nameOf(node_.op), toString(type), chunk.count);
      const int64_t width = byteSize(type.dtype);
      pieces.push_back(
          {side == kOperands ? i : tensors_ + i, holdsOnlyChunk ? 0 : chunk.first * width, chunk.count * width});
    }
    return pieces;
  }

  /// Where another member's terms arrive.
  Pieces staged(int64_t member) const {
    Pieces pieces = shares(kOperands, self_);
    int64_t offset = (member < self_ ? member : member - 1) * stagedBytes_;
    for (Piece& piece : pieces) {
      piece = {2 * tensors_, offset, piece.bytes};
      offset += piece.bytes;
    }
    return pieces;
  }

  /// Each member begins with its neighbours, so that the members do not all send to the same peer first.
  template <class Sent, class Received>
  Routes routes(const Sent& sentTo, const Received& receivedFrom) const {
    Routes all;
    for (int64_t distance = 1; distance < members_; ++distance) {
      const int64_t from = (self_ + members_ - distance) % members_;
      const int64_t to = (self_ + distance) % members_;
      addRoute(all, transport_, Direction::Receive, rankOf(from), receivedFrom(from));
      addRoute(all, transport_, Direction::Send, rankOf(to), sentTo(to));
    }
    return all;
  }

  const Node& node_;
  Transport& transport_;
  Collective collective_;
  int64_t members_;
  int64_t self_;
  size_t tensors_;
  bool reduces_;
  bool keepsWhole_;          ///< Each member combines all elements, which saves the gather phase.
  int64_t stagedBytes_ = 0;  ///< From each other member.
};

void DirectTransfer::addRoute(Routes& routes, Transport& transport, Direction direction, int64_t peer, Pieces pieces) {
  std::erase_if(pieces, [](const Piece& piece) { return piece.bytes == 0; });
  if (pieces.empty()) return;
  Ints sizes(pieces.size());
  std::ranges::transform(pieces, sizes.begin(), &Piece::bytes);
  routes.push_back(
      {std::move(pieces), std::vector<std::byte*>(sizes.size()), transport.open(direction, peer, sizes), peer});
}

DirectTransfer::DirectTransfer(const Node& node, Transport& transport)
    : dtype_(node.types[0].dtype), buffers_(node.operands.size() + node.types.size() + 1) {
  if (isPointToPoint(node.op)) {
    peers_ = {node.attributes.integer("peer")};
    Pieces pieces;
    for (size_t i = 0; i < tensorCount(node); ++i) pieces.push_back({i, 0, wholeType(node, i).bytes()});
    addRoute(scatter_, transport, node.op == Op::Send ? Direction::Send : Direction::Receive, peers_[0], pieces);
    return;
  }
  const auto [op, grouping, reduction] = Collective::of(node);
  if (op != Op::AllGather) reduction_ = reduction;
  for (int64_t member = 0; member < grouping.size; ++member)
    peers_.push_back(grouping.peerOf(transport.rank(), member));
  const Planner planner(node, transport);
  scatter_ = planner.scatter();
  combinations_ = planner.combinations();
  gather_ = planner.gather();
  terms_.resize(combinations_[0].terms.size());
}

void DirectTransfer::start(std::span<uint64_t> counts, std::byte* const* tensors, std::byte* staging) {
  std::copy_n(tensors, buffers_.size() - 1, buffers_.begin());
  buffers_.back() = staging;
  for (Route& route : scatter_) route.tag = tagFor(Traffic::Scatter, counts[route.peer]);
  for (Route& route : gather_) route.tag = tagFor(Traffic::Gather, counts[route.peer]);
  for (int64_t peer : peers_) ++counts[peer];
  phase_ = Phase::Scatter;
  post(scatter_);
}

void DirectTransfer::advance() {
  const auto allDone = [](const Routes& routes) {
    // Polling is what advances a message, so every route must be polled: no short circuit.
    return std::ranges::count_if(routes, [](const Route& route) { return !route.message->isDone(); }) == 0;
  };
  // The sends must be done too, because a result may overwrite its operand.
  if (phase_ == Phase::Scatter && allDone(scatter_)) {
    combineAll();
    phase_ = Phase::Gather;
    post(gather_);
  }
  if (phase_ == Phase::Gather && allDone(gather_)) phase_ = Phase::Done;
}

void DirectTransfer::post(Routes& routes) {
  for (Route& route : routes) {
    std::ranges::transform(route.pieces, route.addresses.begin(), [&](const Piece& each) { return addressOf(each); });
    route.message->post(route.tag, route.addresses.data());
  }
}

void DirectTransfer::combineAll() {
  for (const auto& [terms, result, paddingBytes] : combinations_) {
    std::ranges::transform(terms, terms_.begin(), [&](const Piece& each) { return addressOf(each); });
    combine(reduction_, dtype_, terms_, addressOf(result), result.bytes / byteSize(dtype_));
    std::fill_n(addressOf(result) + result.bytes, paddingBytes, std::byte{0});
  }
}

}  // namespace onnxfit
