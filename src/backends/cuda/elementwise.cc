// The nodes that are loops and nothing else: fused groups, copies and random numbers.
#include <algorithm>

#include "backends/cuda/kernel_text.h"
#include "backends/cuda/lowering.h"
#include "base/error.h"
#include "ir/rewrite.h"

namespace onnxfit::cuda {
namespace {

std::string variableOf(Value value) { return fmt::format("v{}", value.node().id); }

std::string castOf(Value x, DType dtype) {
  if (!isFloat(x.dtype()) || !isInteger(dtype)) return variableOf(x);
  const DType range = dtype == DType::I32 || dtype == DType::U64 ? dtype : DType::I64;
  return fmt::format("saturate<{}>({})", storedType(range), variableOf(x));
}

std::string expressionOf(const Node& node) {
  const Values& in = node.operands;
  if (node.op == Op::Random) return "draw";
  if (!isElementwise(node.op)) reject("{}: --device cuda cannot compute {} in a group", node.origin, nameOf(node.op));
  if (node.op == Op::Cast) return castOf(in[0], node.types[0].dtype);
  if (node.op == Op::Select)
    return fmt::format("{} ? {} : {}", variableOf(in[0]), variableOf(in[1]), variableOf(in[2]));
  const std::string form = node.attributes.has("tanh") ? fmt::format("<{}>", node.attributes.integer("tanh") != 0) : "";
  return fmt::format("do_{}{}({}{})", nameOf(node.op), form, variableOf(in[0]),
                     in.size() == 2 ? ", " + variableOf(in[1]) : "");
}

void lowerConcat(const Site& site) {
  const Strided& whole = site.out[0];
  const int64_t axis = site.node.attributes.integer("axis");
  Ints first(whole.rank());
  for (const Strided& part : site.in) {
    copy(site.routine, whole.sliced(first, Ints(whole.rank(), 1), part.shape), part);
    first[axis] += part.shape[axis];
  }
}

}  // namespace

std::optional<Shape> loopShapeOf(const Node& node) {
  if (isElementwise(node.op) || node.op == Op::ReduceSum) return node.operands[0].shape();
  if (node.op != Op::Fused) return std::nullopt;
  const std::vector<const Node*>& body = node.attributes.graph("body").nodes();
  const bool isGroup = std::ranges::all_of(body, [](const Node* each) {
    const bool readsSum = std::ranges::count(each->operands, Op::ReduceSum, &Value::op) > 0;
    return !readsSum && (each->op == Op::Input || each->op == Op::ReduceSum || isElementwise(each->op));
  });
  return isGroup ? std::optional(node.operands[0].shape()) : std::nullopt;
}

// Each value is rounded to its dtype, and kept in the type in which that is computed.
std::string statementsOf(const Graph& body) {
  std::string text;
  int inputs = 0;
  for (const Node* node : body.nodes()) {
    if (node->op == Op::ReduceSum) continue;
    const DType dtype = node->types[0].dtype;
    text += fmt::format("const {} {} = {}({});\n", computedType(dtype), variableOf(node->result()), storedType(dtype),
                        node->op == Op::Input ? fmt::format("x{}", inputs++) : expressionOf(*node));
  }
  return text;
}

void lowerGroup(const Site& site) {
  const Graph alone = site.node.op == Op::Fused ? Graph() : isolate(site.node);
  const Graph& body = site.node.op == Op::Fused ? site.node.attributes.graph("body") : alone;
  Loop loop{.shape = site.in[0].shape, .reads = site.in, .body = statementsOf(body)};
  for (size_t i = 0; i < body.outputs.size(); ++i) {
    const Value value = body.outputs[i].value;
    if (value.op() == Op::ReduceSum) {
      loop.axes = value.node().attributes.ints("axes");
      loop.totals.push_back({site.out[i], variableOf(value.operand(0))});
    } else {
      loop.writes.push_back({site.out[i], variableOf(value)});
    }
  }
  addLoop(site.routine, loop);
}

void lowerMovement(const Site& site) {
  if (site.node.op == Op::Concat) return lowerConcat(site);
  Strided target = site.out[0];
  if (site.node.op == Op::Pad) {
    fill(site.routine, target, "0");
    target = target.sliced(site.node.attributes.ints("start"), site.node.attributes.ints("step"), site.in[0].shape);
  }
  copy(site.routine, target, site.in[0]);
}

void lowerRandom(const Site& site) {
  const Strided numbers = site.out[0].reshaped({site.out[0].size()});
  const Attributes& attributes = site.node.attributes;
  const bool hasStarts = site.in.size() > 1;
  KernelText kernel(site.routine);
  kernel.read("key", site.in[0])
      .write("numbers", numbers)
      .argument("stream", attributes.integer("stream"))
      .argument("perExample", attributes.integer("per_example"));
  if (hasStarts)
    kernel.read("starts", site.in[1].reshaped({site.in[1].size()})).argument("width", site.out[0].shape.back());
  kernel.forEach({"i"}, numbers.shape,
                 fmt::format(R"(
        numbers(i) = uniformAt(key(0), stream, u64(key(1)) * perExample + {});)",
                             hasStarts ? "starts(i / width) + i % width" : "i"));
}

}  // namespace onnxfit::cuda
