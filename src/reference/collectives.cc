#include "reference/collectives.h"

#include "ir/collective.h"
#include "reference/families.h"

namespace onnxfit::reference {
namespace {

Op combinerOf(Reduction reduction) {
  switch (reduction) {
    case Reduction::Multiply: return Op::Mul;
    case Reduction::Min:
    case Reduction::And: return Op::Min;
    case Reduction::Max:
    case Reduction::Or: return Op::Max;
    default: return Op::Add;
  }
}

/// What a member's operand puts into the reduction, in the dtype that is accumulated.
Tensor termOf(const Tensor& x, Reduction reduction, const TensorType& wide) {
  if (reduction == Reduction::And || reduction == Reduction::Or) return x.converted(DType::Bool);
  if (reduction != Reduction::SumOfSquares) return x;
  Accumulators squares(wide, Op::Mul);
  for (int64_t i = 0; i < 2 * x.size(); ++i) squares.add(i / 2, x, i / 2);
  return squares.result();
}

Tensor reduceMembers(const Tensors& members, Reduction reduction) {
  const TensorType& type = members[0].type();
  const DType wideInteger = isSignedInteger(type.dtype) ? DType::I64 : DType::U64;
  const TensorType wide = {isFloat(type.dtype) ? DType::F64 : wideInteger, type.shape};
  Accumulators accumulators(wide, combinerOf(reduction));
  for (const Tensor& x : members) {
    const Tensor term = termOf(x, reduction, wide);
    for (int64_t i = 0; i < term.size(); ++i) accumulators.add(i, term, i);
  }
  Tensor result = accumulators.result();
  const int64_t count = std::ssize(members);
  for (int64_t i = 0; reduction == Reduction::Mean && i < result.size(); ++i) {
    if (isFloat(wide.dtype)) {
      result.setReal(i, result.real(i) / static_cast<double>(count));
    } else {
      result.setInteger(i, applyToIntegers(Op::Div, result.integer(i), count, wide.dtype == DType::U64));
    }
  }
  return result.converted(type.dtype);
}

void copyElements(Tensor& to, int64_t toFirst, const Tensor& from, int64_t fromFirst, int64_t count) {
  to.setStrided(from.strided({count}, {1}, fromFirst), {1}, toFirst);
}

Tensor evaluateOne(const Collective& collective, const Tensors& members, int64_t member, const TensorType& type) {
  const int64_t count = collective.grouping.size;
  Tensor result(type);
  if (collective.op == Op::AllGather) {
    for (int64_t each = 0; each < count; ++each) {
      const Chunk chunk = chunkOf(result.size(), count, each);
      copyElements(result, chunk.first, members[each], 0, chunk.count);
    }
    return result;
  }
  Tensor whole =
      collective.reduction == Reduction::Local ? members[member] : reduceMembers(members, collective.reduction);
  if (collective.op == Op::AllReduce) return whole;
  const Chunk chunk = chunkOf(whole.size(), count, member);
  copyElements(result, 0, whole, chunk.first, chunk.count);
  return result;
}

}  // namespace

Tensors evaluateCollective(const Node& node, const std::vector<Tensors>& operandsByMember, int64_t member) {
  Tensors results;
  for (const TensorType& type : node.types) {
    Tensors members;
    for (const Tensors& operands : operandsByMember) members.push_back(operands[results.size()]);
    results.push_back(evaluateOne(Collective::of(node), members, member, type));
  }
  return results;
}

}  // namespace onnxfit::reference
