// Operators that work across replicas, named as in Graphcore's PopART, and our own forms for several tensors.
#include "ir/collective.h"
#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

constexpr std::string_view kReplicaGrouping = "__collectiveReplicaGrouping";
constexpr std::string_view kCommGroup = "__collectiveCommGroup";
constexpr std::string_view kOperator = "__collectiveOperator";

/// [replicas, stride, size]
Grouping readReplicaGrouping(const Ints& numbers, int64_t replicas) {
  if (numbers.size() != 3) reject("{} must be [replicas, stride, size], not {}", kReplicaGrouping, toString(numbers));
  const Grouping grouping = {numbers[0], numbers[1], numbers[2]};
  if (!grouping.isPossible()) {
    reject("{} is {}, but stride and size must be positive, and their product must divide the replicas",
           kReplicaGrouping, toString(numbers));
  }
  if (grouping.replicas != replicas) {
    reject("it is written for {0} replicas, not {1}. Use --replicas {0}", grouping.replicas, replicas);
  }
  return grouping;
}

/// [kind, size]
Grouping readCommGroup(const Ints& numbers, int64_t replicas) {
  enum Kind { kAll, kConsecutive, kOrthogonal };
  if (numbers.size() != 2 || numbers[0] < kAll || numbers[0] > kOrthogonal) {
    reject("{} must be [kind, size] with kind 0 (all), 1 (consecutive) or 2 (orthogonal), not {}", kCommGroup,
           toString(numbers));
  }
  if (numbers[0] == kAll) return Grouping::all(replicas);
  const int64_t size = numbers[1];
  if (size < 1) reject("{} is {}, but a group's size must be positive", kCommGroup, toString(numbers));
  if (replicas % size != 0) {
    reject("groups of {0} do not divide {1} replicas. Use --replicas {0}, or a multiple of it", size, replicas);
  }
  return {replicas, numbers[0] == kConsecutive ? 1 : replicas / size, size};
}

Grouping groupingOf(const OnnxNode& node) {
  const int64_t replicas = node.settings().replicas;
  if (node.has(kReplicaGrouping) && node.has(kCommGroup)) {
    reject("it has both {} and {}. Keep one of them", kReplicaGrouping, kCommGroup);
  }
  if (node.has(kReplicaGrouping)) return readReplicaGrouping(node.attribute(kReplicaGrouping).ints, replicas);
  return node.has(kCommGroup) ? readCommGroup(node.attribute(kCommGroup).ints, replicas) : Grouping::all(replicas);
}

Reduction reductionOf(const OnnxNode& node) {
  const int64_t number = node.integer(kOperator, 0);
  if (number < 0 || number > static_cast<int64_t>(Reduction::Local)) {
    reject(
        "{} is {}, but must be 0 (add), 1 (mean), 2 (multiply), 3 (min), 4 (max), 5 (and), 6 (or), 7 (sum of "
        "squares) or 8 (local)",
        kOperator, number);
  }
  return static_cast<Reduction>(number);
}

Value allReduce(const OnnxNode& node, Value x) {
  return apply(Op::AllReduce, {x}, Collective{Op::AllReduce, groupingOf(node), reductionOf(node)}.attributes());
}

Value reduceScatter(const OnnxNode& node, Value x) {
  const Collective collective = {Op::ReduceScatter, groupingOf(node), reductionOf(node)};
  return apply(collective.op, {x}, collective.attributes(),
               {{x.dtype(), {ceilDiv(x.size(), collective.grouping.size)}}});
}

/// The result is flat, whatever the operand's shape.
Value allGather(const OnnxNode& node, Value x) {
  const Collective collective = {Op::AllGather, groupingOf(node)};
  const int64_t elements = elementCount({collective.grouping.size, x.size()});
  return apply(collective.op, {x}, collective.attributes(), {{x.dtype(), {elements}}});
}

Value combineParts(const Values& terms, Reduction reduction) {
  const bool isLogical = reduction == Reduction::And || reduction == Reduction::Or;
  const Op op = reduction == Reduction::Multiply                             ? Op::Mul
                : reduction == Reduction::Min || reduction == Reduction::And ? Op::Min
                : reduction == Reduction::Max || reduction == Reduction::Or  ? Op::Max
                                                                             : Op::Add;
  Value all;
  for (Value term : terms) {
    if (isLogical) term = cast(cast(term, DType::Bool), DType::I32);
    if (reduction == Reduction::SumOfSquares) term = square(term);
    all = all ? elementwise(op, all, term) : term;
  }
  return reduction == Reduction::Mean ? all / static_cast<double>(terms.size()) : cast(all, terms[0].dtype());
}

Value refusingGradient(Value x, std::string_view reduction) {
  const std::string reason = fmt::format(R"(the operator "{}" has no gradient. Only "add" has one)", reduction);
  return apply(Op::StraightThrough, {x, x}, {{"refusal", reason}});
}

/// A second input only names the tensors that share a layout, which we work out for ourselves.
template <Value (*kLower)(const OnnxNode&, Value)>
Value single(const OnnxNode& node) {
  node.ignoreInputs({1});
  return kLower(node, node.input(0));
}

/// Each tensor gets a node of its own. The merging pass joins again those that can travel together.
template <Value (*kLower)(const OnnxNode&, Value)>
Values multi(const OnnxNode& node) {
  if (node.outputCount() != node.inputCount()) {
    reject("it needs an output for each input, but has {} for {}", node.outputCount(), node.inputCount());
  }
  Values results;
  for (Value x : node.inputs()) results.push_back(kLower(node, x));
  return results;
}

/// An all-reduce between the devices of one replica, so all its tensors are in this graph. "identicalInputs" skips the
/// forward sum, and "identicalGradInputs" the backward one.
Values allReduceWithinReplica(const OnnxNode& node) {
  const Values inputs = node.inputs();
  if (inputs.empty() || node.outputCount() != node.inputCount()) {
    reject("it needs an output for each input, but has {} for {}", node.outputCount(), node.inputCount());
  }
  if (node.has("ipus") && node.attribute("ipus").ints.size() != inputs.size()) {
    reject("\"ipus\" names {} devices for {} inputs", node.attribute("ipus").ints.size(), inputs.size());
  }
  for (Value x : inputs) {
    if (x.type() == inputs[0].type()) continue;
    reject("its inputs must have one shape and dtype, but are {} and {}", toString(inputs[0].type()),
           toString(x.type()));
  }
  const Reduction reduction = reductionOf(node);
  const Value all = combineParts(inputs, reduction);
  Values results;
  for (Value own : inputs) {
    const Value value = node.integer("identicalInputs", 0) != 0 ? own : all;
    const Value carrier = node.integer("identicalGradInputs", 0) != 0 ? own : all;
    if (reduction != Reduction::Add) {
      results.push_back(refusingGradient(reduction == Reduction::Local ? own : value, nameOf(reduction)));
    } else {
      results.push_back(value == carrier ? value : straightThrough(value, carrier));
    }
  }
  return results;
}

/// The sum of squares, as a float32 scalar.
Value lambSquare(const OnnxNode& node) {
  const Value x = node.input(0);
  return cast(total(square(isFloat(x.dtype()) ? x : cast(x, DType::F32))), DType::F32);
}

}  // namespace

Operators replicatedOperators() {
  return {
      {"ai.graphcore.AllReduce", allReduceWithinReplica, "p"},
      {"ai.graphcore.LambSquare", lambSquare},
      {"ai.graphcore.ReplicatedAllGather", single<allGather>, "p-"},
      {"ai.graphcore.ReplicatedAllReduce", single<allReduce>, "p-"},
      {"ai.graphcore.ReplicatedAllReduceInplace", single<allReduce>, "p-"},
      {"ai.graphcore.ReplicatedReduceScatter", single<reduceScatter>, "p-"},
      {"ai.onnxfit.MultiAllGather", multi<allGather>, "p"},
      {"ai.onnxfit.MultiAllReduce", multi<allReduce>, "p"},
      {"ai.onnxfit.MultiReduceScatter", multi<reduceScatter>, "p"},
  };
}

}  // namespace onnxfit::onnx
