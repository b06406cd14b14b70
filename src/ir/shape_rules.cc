// The primitive table: each primitive's name, arity and shape rule.
#include "ir/shape_rules.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "ir/attention.h"
#include "ir/collective.h"
#include "ir/loop.h"

namespace onnxfit {
namespace {

/// A node about to be made.
struct Candidate {
  Op op;
  const Values& operands;
  const Attributes& attributes;
  const Types& declared;

  Value operator[](size_t position) const { return operands[position]; }

  void require(bool condition, std::string_view expectation) const {
    if (condition) return;
    std::string found;
    for (Value operand : operands) found += (found.empty() ? "" : ", ") + toString(operand.type());
    if (isDeclared(op) && !declared.empty()) found += " -> " + toString(declared[0]);
    reject("{} needs {}, but got {}", nameOf(op), expectation, found);
  }

  /// The declared result, which has the first operand's dtype.
  const TensorType& result() const {
    require(declared[0].dtype == operands[0].dtype(), "a result of its operand's dtype");
    return declared[0];
  }

  int64_t axis() const {
    const int64_t axis = attributes.integer("axis");
    require(axis >= 0 && axis < operands[0].rank(), "an axis of its operand");
    return axis;
  }

  void requireTypes(size_t first, const Types& expected) const {
    for (size_t i = 0; i < expected.size(); ++i) {
      if (operands[first + i].type() == expected[i]) continue;
      require(false, fmt::format("operand {} of type {}", first + i, toString(expected[i])));
    }
  }
};

TensorType withDim(const TensorType& type, int64_t axis, int64_t size) {
  return {type.dtype, replaced(type.shape, axis, size)};
}

Types asDeclared(const Candidate& c) { return {c.declared[0]}; }
Types allAsDeclared(const Candidate& c) { return c.declared; }
Types constant(const Candidate& c) { return {c.attributes.tensor("value").type()}; }

Types alike(const Candidate& c) {
  for (Value operand : c.operands) c.require(operand.type() == c[0].type(), "operands of one type");
  return {c[0].type()};
}

Types floating(const Candidate& c) {
  c.require(isFloat(c[0].dtype()), "floating-point operands");
  return alike(c);
}

Types bitwise(const Candidate& c) {
  c.require(!isFloat(c[0].dtype()), "bool or integer operands");
  return alike(c);
}

Types comparison(const Candidate& c) { return {{DType::Bool, alike(c)[0].shape}}; }

Types select(const Candidate& c) {
  c.requireTypes(0, {{DType::Bool, c[1].shape()}, c[2].type()});
  return {c[1].type()};
}

Types cast(const Candidate& c) { return {{c.declared[0].dtype, c[0].shape()}}; }

Types reshape(const Candidate& c) {
  c.require(c.result().size() == c[0].size(), "the same number of elements before and after");
  return {c.result()};
}

Types transpose(const Candidate& c) {
  const Ints& order = c.attributes.ints("order");
  c.require(std::ssize(order) == c[0].rank() && isPermutation(order), "a permutation of the axes");
  return {{c[0].dtype(), permuted(c[0].shape(), order)}};
}

Types broadcast(const Candidate& c) {
  c.require(c.result().rank() == c[0].rank() && broadcastShapes(c[0].shape(), c.result().shape) == c.result().shape,
            "axes that stay, or stretch from size 1");
  return {c.result()};
}

void requireInside(const Candidate& c, const Shape& part, const Shape& whole) {
  const Ints& start = c.attributes.ints("start");
  const Ints& step = c.attributes.ints("step");
  c.require(part.size() == whole.size() && start.size() == whole.size() && step.size() == whole.size(), "one rank");
  for (size_t axis = 0; axis < whole.size(); ++axis) {
    const int64_t last = start[axis] + (part[axis] - 1) * step[axis];
    c.require(step[axis] != 0 &&
                  (part[axis] == 0 || (std::min(start[axis], last) >= 0 && std::max(start[axis], last) < whole[axis])),
              "a range inside the tensor");
  }
}

Types slice(const Candidate& c) {
  requireInside(c, c.result().shape, c[0].shape());
  return {c.result()};
}

Types pad(const Candidate& c) {
  requireInside(c, c[0].shape(), c.result().shape);
  return {c.result()};
}

Types concat(const Candidate& c) {
  c.require(!c.operands.empty(), "an operand");
  const int64_t axis = c.axis();
  int64_t total = 0;
  for (Value part : c.operands) {
    c.require(part.rank() == c[0].rank() && withDim(part.type(), axis, 0) == withDim(c[0].type(), axis, 0),
              "operands that differ only along its axis");
    total = elementCount({total + part.dim(axis)});
  }
  return {withDim(c[0].type(), axis, total)};
}

Types gather(const Candidate& c) {
  c.require(c[1].dtype() == DType::I64, "int64 indices");
  const Shape& data = c[0].shape();
  const int64_t axis = c.axis();
  return {{c[0].dtype(), joined(joined(sublist(data, 0, axis), c[1].shape()), sublist(data, axis + 1, c[0].rank()))}};
}

Types scatterAdd(const Candidate& c) {
  c.requireTypes(2, gather(c));
  return {c[0].type()};
}

Types scatter(const Candidate& c) {
  const std::string& combine = c.attributes.text("combine");
  c.require(combine == "last" || combine == "mul" || combine == "max" || combine == "min", "a known way to combine");
  return scatterAdd(c);
}

Types checkIndex(const Candidate& c) {
  c.require(c[0].dtype() == DType::I64, "int64 indices");
  return {c[0].type()};
}

Types unique(const Candidate& c) { return {{DType::I64, {c.attributes.integer("capacity")}}, checkIndex(c)[0]}; }

Types reduce(const Candidate& c) {
  TensorType type = c[0].type();
  for (int64_t axis : c.attributes.ints("axes")) {
    c.require(axis >= 0 && axis < type.rank(), "axes of its operand");
    type.shape[axis] = 1;
  }
  return {type};
}

Types argMax(const Candidate& c) {
  c.require(c[0].dim(c.axis()) > 0, "something to choose from");
  return {{DType::I64, replaced(c[0].shape(), c.axis(), 1)}};
}

Types argSort(const Candidate& c) {
  c.axis();
  return {{DType::I64, c[0].shape()}};
}

Types cumSum(const Candidate& c) {
  c.axis();
  return {c[0].type()};
}

Types matMul(const Candidate& c) {
  const int64_t rank = c[0].rank();
  c.require(rank >= 2 && c[1].rank() == rank && c[0].dtype() == c[1].dtype() && c[0].dim(-1) == c[1].dim(-2) &&
                sublist(c[0].shape(), 0, rank - 2) == sublist(c[1].shape(), 0, rank - 2),
            "[..., M, K] and [..., K, N] of one dtype");
  // A product of bfloat16 factors is float32, because bfloat16 has too few digits for the sums.
  return {{c[0].dtype() == DType::BF16 ? DType::F32 : c[0].dtype(), replaced(c[0].shape(), rank - 1, c[1].dim(-1))}};
}

void requireWindows(const Candidate& c, const TensorType& x, const TensorType& y) {
  c.require(x.rank() >= 3 && y.rank() == x.rank() && x.dtype == y.dtype && x.shape[0] == y.shape[0],
            "tensors of the form [N, C, spatial...]");
  for (const char* name : {"strides", "dilations", "padding"}) {
    const Ints& values = c.attributes.ints(name);
    c.require(std::ssize(values) == x.rank() - 2, fmt::format("{} for each spatial axis", name));
    c.require(std::ranges::min(values) >= (name == std::string_view("padding") ? 0 : 1), "positive steps");
  }
}

Types convolution(const Candidate& c) {
  const TensorType& x = c.op == Op::ConvInputGrad ? c.result() : c[0].type();
  const TensorType& w = c.op == Op::ConvWeightGrad ? c.result() : c[1].type();
  const TensorType& y = c.op == Op::Conv ? c.result() : c[c.op == Op::ConvInputGrad ? 0 : 1].type();
  requireWindows(c, x, y);
  const int64_t groups = c.attributes.integer("groups");
  c.require(groups >= 1 && w.rank() == x.rank() && w.dtype == x.dtype && w.shape[0] == y.shape[1] &&
                w.shape[0] % groups == 0 && x.shape[1] % groups == 0 && w.shape[1] == x.shape[1] / groups,
            "weights [out channels, in channels / groups, window...] that fit the input");
  return {c.result()};
}

Types pool(const Candidate& c) {
  requireWindows(c, c[0].type(), c.result());
  c.require(c[0].dim(1) == c.result().shape[1] && std::ssize(c.attributes.ints("window")) == c[0].rank() - 2,
            "the same channels, and a window for each spatial axis");
  if (c.op == Op::MaxPool) return {c.result(), {DType::I32, c.result().shape}};
  return {c.result()};
}

Types maxPoolGrad(const Candidate& c) {
  c.requireTypes(1, {{DType::I32, c[0].shape()}});
  c.require(sublist(c[0].shape(), 0, 2) == sublist(c.result().shape, 0, 2), "the same batch and channels");
  return {c.result()};
}

Types random(const Candidate& c) {
  const Shape& shape = c.declared[0].shape;
  c.require(c.operands.size() == 1 || (c.operands.size() == 2 && !shape.empty()),
            "a key, and perhaps its rows' starts");
  c.requireTypes(0, {{DType::I64, {2}}});
  if (c.operands.size() == 2) c.requireTypes(1, {{DType::I64, sublist(shape, 0, std::ssize(shape) - 1)}});
  return {{DType::F32, shape}};
}

Types collective(const Candidate& c) {
  const Ints& numbers = c.attributes.ints("grouping");
  c.require(numbers.size() == 3 && Grouping{numbers[0], numbers[1], numbers[2]}.isPossible(), "a possible grouping");
  c.require(!c.operands.empty() && (c.op == Op::AllReduce || c.declared.size() == c.operands.size()),
            "a result for each operand");
  Types results;
  for (size_t i = 0; i < c.operands.size(); ++i) {
    results.push_back(c.op == Op::AllReduce ? c[i].type() : c.declared[i]);
    c.require(c[i].dtype() == c[0].dtype() && results[i].dtype == c[0].dtype(), "tensors of one dtype");
  }
  return results;
}

Types send(const Candidate& c) {
  c.require(!c.operands.empty(), "something to send");
  return {{DType::Bool, {0}}};
}

Types receive(const Candidate& c) {
  c.require(!c.declared.empty(), "something to receive");
  return c.declared;
}

Types softmax(const Candidate& c) {
  c.require(c[0].rank() >= 1, "an axis");
  return floating(c);
}

/// The type of one number for each row of the first operand, a matrix.
TensorType perRow(const Candidate& c) {
  c.require(c[0].rank() == 2 && isFloat(c[0].dtype()), "a floating-point matrix");
  return withDim(c[0].type(), 1, 1);
}

Types crossEntropy(const Candidate& c) {
  const TensorType row = perRow(c);
  c.requireTypes(1, {{DType::I64, row.shape}});
  return {row, row};
}

Types crossEntropyGrad(const Candidate& c) {
  c.requireTypes(2, crossEntropy(c));
  return {c[0].type()};
}

Types ctc(const Candidate& c) {
  c.require(isFloat(c[0].dtype()) && c[0].rank() == 3 && c[0].dim(2) > 0, "floats for each frame and symbol");
  c.requireTypes(1, {{DType::I64, {c[0].dim(0), c[0].dim(2) - 1}}, {DType::I64, {c[0].dim(0), 1}}});
  return {{c[0].dtype(), {c[0].dim(0), 1}}, c[0].type()};
}

Types layerNorm(const Candidate& c) {
  const TensorType row = perRow(c);
  const TensorType column = withDim(c[0].type(), 0, 1);
  if (c.op == Op::LayerNorm) {
    c.requireTypes(1, {column, column});
    return {c[0].type(), row, row};
  }
  c.requireTypes(1, {column, row, row, c[0].type()});
  return {c[0].type(), column, column};
}

Types batchNorm(const Candidate& c) {
  c.require(c[0].rank() >= 2 && isFloat(c[0].dtype()), "a floating-point tensor [N, C, ...]");
  const TensorType channel{c[0].dtype(), replaced(Shape(c[0].rank(), 1), 1, c[0].dim(1))};
  c.requireTypes(1, {channel, channel});
  return {c[0].type(), channel, channel};
}

/// The types of attention's terms: its last operands, or the outputs of its {body}.
Types attentionTerms(const Candidate& c) {
  Types terms;
  for (size_t i = firstAttentionTerm(c.op); i < c.operands.size(); ++i) terms.push_back(c[i].type());
  if (!c.attributes.has("body")) return terms;
  const Graph& body = c.attributes.graph("body");
  Types inputs;
  for (const Node* node : body.nodes()) {
    if (node->op == Op::Input) inputs.push_back(node->types[0]);
  }
  c.require(terms == inputs, "an operand for each input of its body");
  terms.clear();
  for (Value output : body.roots()) terms.push_back(output.type());
  return terms;
}

Types attention(const Candidate& c) {
  c.require(c.operands.size() > firstAttentionTerm(c.op), "a bias");
  for (const size_t i : {0, 1, 2}) c.require(c[i].rank() == 4 && isFloat(c[i].dtype()), "floats of rank 4");
  const TensorType& q = c[0].type();
  for (const size_t i : {1, 2}) {
    const int64_t heads = c[i].dim(1);
    c.require(heads == q.shape[1] || (heads > 0 && q.shape[1] % heads == 0), "query heads in equal groups");
    c.requireTypes(i, {{q.dtype, {q.shape[0], heads, c[1].dim(2), i == 1 ? q.shape[3] : c[2].dim(3)}}});
  }
  const Types terms = attentionTerms(c);
  TensorType scores = withDim(q, 3, c[1].dim(2));
  if (isPackedAttention(c.op)) {
    const Value queries = c[countAttentionTensors(c.op)];
    const Value keys = c[countAttentionTensors(c.op) + 1];
    c.require(queries.rank() == 2 && keys.rank() == 2, "matrices of places");
    c.requireTypes(countAttentionTensors(c.op),
                   {{DType::I64, queries.shape()}, withDim(queries.type(), 1, keys.dim(1))});
    scores.shape = {queries.dim(0), q.shape[1], queries.dim(1), keys.dim(1)};
  }
  const size_t fewest = c.attributes.has("boost") ? 2 : 1;
  Types expected(std::clamp(terms.size(), fewest, fewest + 1), {DType::Bool, scores.shape});
  expected[0] = scores;
  c.require(terms == expected, "a bias and boolean masks of the scores' shape");
  return {withDim(q, 3, c[2].dim(3)), withDim(q, 3, 1), withDim(q, 3, 1)};
}

Types attentionGrad(const Candidate& c) {
  const Types forward = attention(c);
  c.requireTypes(3, forward);
  c.requireTypes(6, {forward[0]});
  return {c[0].type(), withDim(c[1].type(), 1, c[0].dim(1)), withDim(c[2].type(), 1, c[0].dim(1))};
}

Types bagSum(const Candidate& c) {
  c.require(c.operands.size() == 4 || c.operands.size() == 5, "four operands, or five with weights");
  c.require(c[0].rank() == 2 && c[2].rank() == 2, "two matrices");
  const TensorType indices{DType::I64, {c[1].size()}};
  c.requireTypes(1, {indices, withDim(c[0].type(), 0, c[2].dim(0)), indices});
  if (c.operands.size() == 5) c.requireTypes(4, {{c[0].dtype(), indices.shape}});
  return {c[0].type()};
}

Types dequantise(const Candidate& c) {
  const int64_t bits = c.attributes.integer("bits");
  c.require(c[0].rank() > 0 && isInteger(c[0].dtype()) && byteSize(c[0].dtype()) == 1 && bits > 1 && 8 % bits == 0,
            "an axis of bytes");
  const TensorType result = {DType::F32, replaced(c[0].shape(), c[0].rank() - 1, c[0].dim(-1) * 8 / bits)};
  c.requireTypes(1, {result, result});
  return {result};
}

Types gatherAlong(const Candidate& c) {
  c.require(c[0].rank() > 0 && c[1].rank() == c[0].rank(), "operands of one rank");
  const TensorType result = withDim(c[0].type(), c[0].rank() - 1, c[1].dim(-1));
  c.requireTypes(1, {{DType::I64, result.shape}});
  return {result};
}

Types gatherConcat(const Candidate& c) {
  c.require(!c.operands.empty() && c.operands.size() % 2 == 0, "pairs of operands");
  int64_t columns = 0;
  for (size_t i = 0; i < c.operands.size(); i += 2) {
    c.require(c[i].rank() == 2 && c[i].dtype() == c[0].dtype(), "matrices of one dtype");
    c.requireTypes(i + 1, {{DType::I64, {c[1].size()}}});
    columns += c[i].dim(1);
  }
  return {{c[0].dtype(), {c[1].size(), columns}}};
}

Types fused(const Candidate& c) {
  const Graph& body = c.attributes.graph("body");
  Types inputs;
  for (const Node* node : body.nodes()) {
    if (node->op == Op::Input) inputs.push_back(node->types[0]);
  }
  if (c.op == Op::ScatterFused) {
    c.require(!inputs.empty() && c.operands.size() >= 2 && c[1].rank() == 2 && c[1].dim(1) > 0 &&
                  inputs[0].size() % c[1].dim(1) == 0,
              "updates that are rows of its body's first input");
    inputs[0].shape = c[1].shape();
    inputs.insert(inputs.begin(), {DType::I64, {c[1].dim(0)}});
  }
  c.require(inputs.size() == c.operands.size(), "an operand for each input of its body");
  c.requireTypes(0, inputs);
  Types results;
  for (const NamedValue& output : body.outputs) results.push_back(output.value.type());
  return results;
}

Types scanResults(const Candidate& c) {
  const Graph& body = c.attributes.graph("body");
  const int64_t carried = c.attributes.integer("carried");
  const int64_t invariants = carried + c.attributes.integer("scanned");
  const int64_t turns = c.attributes.integer("turns");
  c.require(turns > 0 && invariants <= std::ssize(c.operands) && carried <= std::ssize(body.outputs),
            "a turn, and as many operands as it carries and scans");
  const auto stacked = [&](const TensorType& type) { return TensorType{type.dtype, joined({turns}, type.shape)}; };
  for (const Node* node : body.nodes()) {
    if (node->op != Op::Input) continue;
    const auto position = static_cast<int64_t>(Scan::positionOf(*node));
    c.require(position < std::ssize(c.operands), "an operand for each input of its body");
    c.requireTypes(position, {position >= carried && position < invariants ? stacked(node->types[0]) : node->types[0]});
  }
  Types results;
  for (const Value output : body.roots()) {
    const bool isCarried = std::ssize(results) < carried;
    if (isCarried) c.requireTypes(results.size(), {output.type()});
    results.push_back(isCarried ? output.type() : stacked(output.type()));
  }
  return results;
}

struct Primitive {
  Op op;
  std::string_view name;
  int arity;
  Types (*rule)(const Candidate&);
  bool declared = false;
};

constexpr int kAny = -1;
constexpr bool kDeclared = true;

constexpr std::array<Primitive, kOpCount> kPrimitives = {{
    {Op::Input, "input", 0, asDeclared, kDeclared},
    {Op::State, "state", 0, asDeclared, kDeclared},
    {Op::Constant, "constant", 0, constant},
    {Op::Neg, "neg", 1, alike},
    {Op::Abs, "abs", 1, alike},
    {Op::Exp, "exp", 1, floating},
    {Op::Log, "log", 1, floating},
    {Op::Log1p, "log1p", 1, floating},
    {Op::Sqrt, "sqrt", 1, floating},
    {Op::Tanh, "tanh", 1, floating},
    {Op::Sigmoid, "sigmoid", 1, floating},
    {Op::Erf, "erf", 1, floating},
    {Op::Sin, "sin", 1, floating},
    {Op::Cos, "cos", 1, floating},
    {Op::Floor, "floor", 1, floating},
    {Op::Round, "round", 1, floating},
    {Op::Add, "add", 2, alike},
    {Op::Sub, "sub", 2, alike},
    {Op::Mul, "mul", 2, alike},
    {Op::Div, "div", 2, alike},
    {Op::Rem, "rem", 2, alike},
    {Op::Pow, "pow", 2, alike},
    {Op::Max, "max", 2, alike},
    {Op::Min, "min", 2, alike},
    {Op::And, "and", 2, bitwise},
    {Op::Or, "or", 2, bitwise},
    {Op::Xor, "xor", 2, bitwise},
    {Op::Equal, "equal", 2, comparison},
    {Op::Less, "less", 2, comparison},
    {Op::LessEqual, "less_equal", 2, comparison},
    {Op::Select, "select", 3, select},
    {Op::Cast, "cast", 1, cast, kDeclared},
    {Op::StochasticRound, "stochastic_round", 2, floating},
    {Op::Gelu, "gelu", 1, floating},
    {Op::GeluGrad, "gelu_grad", 2, floating},
    {Op::Reshape, "reshape", 1, reshape, kDeclared},
    {Op::Transpose, "transpose", 1, transpose},
    {Op::Broadcast, "broadcast", 1, broadcast, kDeclared},
    {Op::Slice, "slice", 1, slice, kDeclared},
    {Op::Copy, "copy", 1, alike},
    {Op::Pad, "pad", 1, pad, kDeclared},
    {Op::Concat, "concat", kAny, concat},
    {Op::Gather, "gather", 2, gather},
    {Op::ScatterAdd, "scatter_add", 3, scatterAdd},
    {Op::Scatter, "scatter", 3, scatter},
    {Op::CheckIndex, "check_index", 1, checkIndex},
    {Op::Unique, "unique", 1, unique},
    {Op::ReduceSum, "reduce_sum", 1, reduce},
    {Op::ReduceMax, "reduce_max", 1, reduce},
    {Op::ReduceMin, "reduce_min", 1, reduce},
    {Op::ReduceProd, "reduce_prod", 1, reduce},
    {Op::ArgMax, "arg_max", 1, argMax},
    {Op::ArgSort, "arg_sort", 1, argSort},
    {Op::CumSum, "cum_sum", 1, cumSum},
    {Op::MatMul, "matmul", 2, matMul},
    {Op::Conv, "conv", 2, convolution, kDeclared},
    {Op::ConvInputGrad, "conv_input_grad", 2, convolution, kDeclared},
    {Op::ConvWeightGrad, "conv_weight_grad", 2, convolution, kDeclared},
    {Op::MaxPool, "max_pool", 1, pool, kDeclared},
    {Op::MaxPoolGrad, "max_pool_grad", 2, maxPoolGrad, kDeclared},
    {Op::SumPool, "sum_pool", 1, pool, kDeclared},
    {Op::SumPoolGrad, "sum_pool_grad", 1, pool, kDeclared},
    {Op::Random, "random", kAny, random, kDeclared},
    {Op::Ctc, "ctc", 3, ctc},
    {Op::Custom, "custom", kAny, allAsDeclared, kDeclared},
    {Op::CustomGrad, "custom_grad", kAny, allAsDeclared, kDeclared},
    {Op::AllReduce, "all_reduce", kAny, collective},
    {Op::ReduceScatter, "reduce_scatter", kAny, collective, kDeclared},
    {Op::AllGather, "all_gather", kAny, collective, kDeclared},
    {Op::Send, "send", kAny, send},
    {Op::Receive, "receive", 0, receive, kDeclared},
    {Op::Place, "place", 1, alike},
    {Op::StraightThrough, "straight_through", 2, alike},
    {Op::Softmax, "softmax", 1, softmax},
    {Op::SoftmaxGrad, "softmax_grad", 2, softmax},
    {Op::CrossEntropy, "cross_entropy", 2, crossEntropy},
    {Op::CrossEntropyGrad, "cross_entropy_grad", 4, crossEntropyGrad},
    {Op::LayerNorm, "layer_norm", 3, layerNorm},
    {Op::LayerNormGrad, "layer_norm_grad", 5, layerNorm},
    {Op::BatchNorm, "batch_norm", 3, batchNorm},
    {Op::Attention, "attention", kAny, attention},
    {Op::AttentionGrad, "attention_grad", kAny, attentionGrad},
    {Op::PackedAttention, "packed_attention", kAny, attention},
    {Op::PackedAttentionGrad, "packed_attention_grad", kAny, attentionGrad},
    {Op::BagSum, "bag_sum", kAny, bagSum},
    {Op::Dequantise, "dequantise", 3, dequantise},
    {Op::GatherAlong, "gather_along", 2, gatherAlong},
    {Op::GatherConcat, "gather_concat", kAny, gatherConcat},
    {Op::ScatterFused, "scatter_fused", kAny, fused},
    {Op::Scan, "scan", kAny, scanResults},
    {Op::Fused, "fused", kAny, fused},
}};

constexpr bool isInEnumerationOrder() {
  for (int i = 0; i < kOpCount; ++i) {
    if (kPrimitives[i].op != static_cast<Op>(i)) return false;
  }
  return true;
}
static_assert(isInEnumerationOrder());

const Primitive& primitiveOf(Op op) { return kPrimitives[static_cast<size_t>(op)]; }

}  // namespace

std::string_view nameOf(Op op) { return primitiveOf(op).name; }

std::optional<Op> opNamed(std::string_view name) {
  const auto* found = std::ranges::find(kPrimitives, name, &Primitive::name);
  return found == kPrimitives.end() ? std::nullopt : std::optional(found->op);
}

bool isDeclared(Op op) { return primitiveOf(op).declared; }

Types inferTypes(Op op, const Values& operands, const Attributes& attributes, const Types& declared) {
  const Primitive& primitive = primitiveOf(op);
  const Candidate candidate{op, operands, attributes, declared};
  candidate.require(primitive.arity == kAny || primitive.arity == std::ssize(operands), "another number of operands");
  candidate.require(!primitive.declared || !declared.empty(), "a declared result type");
  Types types = primitive.rule(candidate);
  for (const TensorType& type : types) elementCount(type.shape);  // Rejects an impossible shape.
  return types;
}

}  // namespace onnxfit
