#include "backends/cuda/collectives.h"

#include "backends/cuda/kernel_text.h"
#include "backends/cuda/loop.h"
#include "base/error.h"
#include "ir/collective.h"

namespace onnxfit::cuda {
namespace {

constexpr bool kSent = true;
constexpr bool kReceived = false;

Strided partOf(const Strided& tensor, Chunk chunk) {
  return {{tensor.start.slot, tensor.start.offset + chunk.first * byteSize(tensor.dtype)},
          tensor.dtype,
          {chunk.count},
          {1},
          tensor.phase};
}

void post(std::vector<CollectivePlan::Message>& messages, bool isSent, int64_t peer, const Strided& part) {
  if (part.size() > 0) messages.push_back({isSent, peer, part.start, part.size() * byteSize(part.dtype)});
}

std::string combination(Reduction reduction, int64_t members, DType dtype) {
  const bool isLogical = reduction == Reduction::And || reduction == Reduction::Or;
  const bool isLeast = reduction == Reduction::Min || reduction == Reduction::And;
  const bool isGreatest = reduction == Reduction::Max || reduction == Reduction::Or;
  const char* combine = isLeast ? "min" : isGreatest ? "max" : reduction == Reduction::Multiply ? "mul" : "add";
  std::string text = fmt::format("using T = {};\nT total;\n", computedType(dtype));
  for (int64_t member = 0; member < members; ++member) {
    std::string term = fmt::format("x{}", member);
    if (isLogical) term = fmt::format("T({} != 0)", term);
    if (reduction == Reduction::SumOfSquares) term = fmt::format("do_mul({0}, {0})", term);
    text +=
        member == 0 ? fmt::format("total = {};\n", term) : fmt::format("total = do_{}(total, {});\n", combine, term);
  }
  return reduction == Reduction::Mean ? text + fmt::format("total = do_div<T>(total, {});", members) : text;
}

class Planner {
 public:
  Planner(const Node& node, int64_t rank)
      : collective_(Collective::of(node)),
        rank_(rank),
        own_(collective_.grouping.memberOf(rank)),
        staged_{static_cast<int>(2 * node.operands.size())} {}

  void add(const Strided& operand, const Strided& result) {
    Routine& routine = plan.routines.emplace_back();
    if (collective_.op == Op::AllGather) {
      const Strided target = chunk(result, own_);
      copy(routine, target, partOf(operand, {0, target.size()}));
      return gather(result);
    }
    if (collective_.op == Op::ReduceScatter) {
      const int64_t count = chunk(operand, own_).size();
      reduce(routine, operand, partOf(result, {0, count}));
      return fill(routine, partOf(result, {count, result.size() - count}), "0");
    }
    if (collective_.reduction == Reduction::Local) return copy(routine, result, operand);
    reduce(routine, operand, chunk(result, own_));
    gather(result);
  }

  void addCall(const Strided& operand, const Strided& result) {
    Routine& routine = plan.routines.emplace_back();
    const Strided& whole = collective_.op == Op::AllGather ? result : operand;
    const int64_t count = collective_.op == Op::AllReduce ? whole.size() : ceilDiv(whole.size(), members());
    if (count == 0) return;
    CollectivePlan::Call& call = plan.calls.emplace_back(CollectivePlan::Call{operand.start, result.start, count});
    if (collective_.op == Op::AllReduce) return;
    const int64_t own = chunk(whole, own_).size();
    if (collective_.op == Op::ReduceScatter) fill(routine, partOf(result, {own, result.size() - own}), "0");
    if (count * members() == whole.size()) return;
    // The last chunks are short, so the call works in place on a padded copy.
    const Strided padded{staged_, whole.dtype, {count * members()}, {1}};
    staged_.offset += padded.size() * byteSize(padded.dtype);
    const Strided real = partOf(padded, {0, whole.size()});
    const Strided ownChunk = partOf(padded, {own_ * count, own});
    if (collective_.op == Op::AllGather) {
      call = {ownChunk.start, padded.start, count};
      copy(routine, ownChunk, partOf(operand, {0, own}));
      return copy(plan.unpadding, partOf(result, {0, real.size()}), real);
    }
    call = {padded.start, ownChunk.start, count};
    copy(routine, real, partOf(operand, {0, real.size()}));
    fill(routine, partOf(padded, {real.size(), padded.size() - real.size()}), "0");
    copy(plan.unpadding, partOf(result, {0, own}), ownChunk);
  }

  CollectivePlan plan;

 private:
  int64_t members() const { return collective_.grouping.size; }
  int64_t peer(int64_t member) const { return collective_.grouping.peerOf(rank_, member); }
  Strided chunk(const Strided& whole, int64_t member) const {
    return partOf(whole, chunkOf(whole.size(), members(), member));
  }

  void reduce(Routine& routine, const Strided& operand, const Strided& target) {
    if (collective_.reduction == Reduction::Local) return copy(routine, target, chunk(operand, own_));
    Loop loop{.shape = target.shape,
              .body = combination(collective_.reduction, members(), target.dtype),
              .writes = {{target, "total"}}};
    for (int64_t member = 0; member < members(); ++member) {
      loop.reads.push_back(member == own_ ? chunk(operand, own_) : Strided{staged_, target.dtype, target.shape, {1}});
      if (member == own_) continue;
      post(plan.before, kSent, peer(member), chunk(operand, member));
      post(plan.before, kReceived, peer(member), loop.reads.back());
      staged_.offset += target.size() * byteSize(target.dtype);
    }
    addLoop(routine, loop);
  }

  void gather(const Strided& result) {
    for (int64_t member = 0; member < members(); ++member) {
      if (member == own_) continue;
      post(plan.after, kSent, peer(member), chunk(result, own_));
      post(plan.after, kReceived, peer(member), chunk(result, member));
    }
  }

  Collective collective_;
  int64_t rank_;
  int64_t own_;
  Word staged_;  // The first free byte.
};

}  // namespace

CollectivePlan planCollective(const KernelSpec& spec, int64_t rank) {
  const Node& node = spec.node;
  const std::vector<Strided> tensors = tensorsOf(spec);
  if (isPointToPoint(node.op)) {
    CollectivePlan plan;
    for (size_t i = 0; i < tensorCount(node); ++i) {
      post(plan.before, node.op == Op::Send, node.attributes.integer("peer"), tensors[i]);
    }
    return plan;
  }
  Planner planner(node, rank);
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const Strided& result = tensors[spec.resultSlot(i)];
    goesToLibrary(node) ? planner.addCall(tensors[i], result) : planner.add(tensors[i], result);
  }
  return std::move(planner.plan);
}

}  // namespace onnxfit::cuda
