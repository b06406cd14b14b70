#include "ir/collective.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace onnxfit {
namespace {

constexpr std::array<std::string_view, 9> kReductionNames = {"add", "mean", "multiply",       "min",  "max",
                                                             "and", "or",   "sum_of_squares", "local"};

}  // namespace

bool Grouping::isPossible() const {
  return stride >= 1 && size >= 1 && replicas >= size && replicas % size == 0 && replicas / size % stride == 0;
}

Grouping Grouping::complement() const {
  if (stride != 1 && stride * size != replicas) fail("groups of {} at stride {} have no complement", size, stride);
  return {replicas, stride == 1 ? size : 1, replicas / size};
}

std::string_view nameOf(Reduction reduction) { return kReductionNames.at(static_cast<size_t>(reduction)); }

Chunk chunkOf(int64_t elements, int64_t members, int64_t member) {
  const int64_t most = ceilDiv(elements, members);
  const int64_t first = std::min(member * most, elements);
  return {first, std::min(most, elements - first)};
}

Collective Collective::of(const Node& node) {
  const Ints& numbers = node.attributes.ints("grouping");
  const auto* name = std::ranges::find(kReductionNames, node.attributes.text("reduction"));
  if (numbers.size() != 3 || name == kReductionNames.end()) fail("{} has malformed attributes", nameOf(node.op));
  return {node.op, {numbers[0], numbers[1], numbers[2]}, static_cast<Reduction>(name - kReductionNames.begin())};
}

Attributes Collective::attributes() const {
  return {{"grouping", Ints{grouping.replicas, grouping.stride, grouping.size}},
          {"reduction", std::string(nameOf(reduction))}};
}

Value allReduce(Value x, const Grouping& grouping) {
  return x.graph().add(Op::AllReduce, {x}, Collective{Op::AllReduce, grouping}.attributes()).result();
}

size_t tensorCount(const Node& collective) { return std::max(collective.operands.size(), collective.types.size()); }

const TensorType& wholeType(const Node& collective, size_t position) {
  const bool isResult = collective.op == Op::AllGather || collective.op == Op::Receive;
  return isResult ? collective.types[position] : collective.operands[position].type();
}

int64_t wholeBytes(const Node& collective) {
  int64_t bytes = 0;
  for (size_t i = 0; i < tensorCount(collective); ++i) bytes += wholeType(collective, i).bytes();
  return bytes;
}

bool suitsLibrary(const Collective& collective, DType dtype) {
  using enum DType;
  const bool isWide = dtype == F32 || dtype == F64 || dtype == I32 || dtype == I64;
  return collective.grouping.size > 1 &&
         (collective.op == Op::AllGather || (collective.reduction == Reduction::Add && isWide));
}

int64_t stagingBytes(const Node& collective) {
  if (isPointToPoint(collective.op)) return 0;
  const int64_t members = Collective::of(collective).grouping.size;
  int64_t chunks = 0;
  for (size_t i = 0; i < tensorCount(collective); ++i)
    chunks += ceilDiv(wholeType(collective, i).size(), members) * byteSize(wholeType(collective, i).dtype);
  const int64_t whole = wholeBytes(collective);
  const bool takesOneRound = collective.op == Op::AllReduce && whole <= kLargestOneRoundBytes;
  const int64_t direct = collective.op == Op::AllGather ? 0 : (members - 1) * (takesOneRound ? whole : chunks);
  return goesToLibrary(collective) ? std::max(direct, members * chunks) : direct;
}

}  // namespace onnxfit
