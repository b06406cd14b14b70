// Attention in bfloat16, as the graphs that cuDNN recognises as its fused kernels.
//
// cuDNN sees only copies in scratch memory: row-major, with a key for every head, and padded to whole tiles. The bias
// is taken relative to the largest of its row, which changes no weight, so that it is small enough for bfloat16.
// Dropout's mask is ours, so that it is the same as on the CPU. The bias, the mask and cuDNN's deterministic backward
// pass each take two bytes for every score, so a large node goes in parts.
#include <algorithm>
#include <limits>
#include <utility>

#include "backends/cuda/lowering.h"
#include "base/error.h"
#include "ir/attention.h"

namespace onnxfit::cuda {
namespace {

using Kind = OperationGraph::Kind;
using Place = OperationGraph::Tensor::Place;

constexpr int64_t kTile = 128;
constexpr int64_t kWidestHead = 128;
/// A bias that hides a key, and is far from overflowing in the kernel's running softmax.
constexpr const char* kHidden = "-1e6f";
/// In float32, a bias this large swallows the product. A row that is masked entirely then weighs all its keys alike.
constexpr const char* kSwallows = "1e8f";

constexpr int64_t kBytesPerScore = 6;

/// The examples, heads and queries of a part: whole examples if they fit, or else whole heads.
Shape partOf(const Node& node, int64_t mostBytes) {
  const Value q = node.operands[0];
  const int64_t rows = mostBytes / (kBytesPerScore * roundUp(node.operands[1].dim(2), kTile));
  const int64_t heads = rows / roundUp(q.dim(2), kTile);
  if (heads == 0) return {1, 1, std::max(rows / kTile * kTile, kTile)};
  if (heads >= q.dim(1)) return {ceilDiv(q.dim(0), ceilDiv(q.dim(0), heads / q.dim(1))), q.dim(1), q.dim(2)};
  // A part has whole groups of the heads that share their keys, or lies within one.
  const int64_t group = q.dim(1) / node.operands[1].dim(1);
  int64_t count = heads;
  while (q.dim(1) % count != 0 || (count % group != 0 && group % count != 0)) --count;
  return {1, count, q.dim(2)};
}

/// What cuDNN sees of a part, if all heads share their bias.
struct Shapes {
  Shapes(const Node& node, const Shape& part)
      : scale(node.attributes.real("scale")),
        boost(node.attributes.has("boost") ? node.attributes.real("boost") : 0),
        isCausal(node.attributes.has("causal") && part[2] == node.operands[0].dim(2)) {
    const auto heads = [&](int64_t rows, int64_t columns) {
      return Shape{part[0], part[1], roundUp(rows, kTile), columns};
    };
    const int64_t keyCount = node.operands[1].dim(2);
    queries = heads(part[2], node.operands[0].dim(3));
    keys = heads(keyCount, queries[3]);
    values = heads(keyCount, node.operands[2].dim(3));
    results = heads(part[2], values[3]);
    rows = heads(part[2], 1);
    scores = heads(part[2], keys[2]);
    bias = replaced(scores, 1, 1);
  }

  double scale;
  double boost;   ///< 0 without dropout.
  bool isCausal;  ///< Then cuDNN skips the tiles above the diagonal.
  Shape queries, keys, values, results, rows, scores, bias;
};

class GraphWriter {
 public:
  int stored(DType dtype, const Shape& shape) { return add({Place::Memory, dtype, shape, rowMajorStrides(shape)}); }
  int storedTransposed(const Shape& shape) {
    return add(flipped({Place::Memory, DType::BF16, shape, rowMajorStrides(shape)}));
  }
  int number(double value) {
    return add({Place::Number, DType::F32, {1, 1, 1, 1}, {1, 1, 1, 1}, static_cast<float>(value)});
  }

  int into(int result, Kind kind, const std::vector<int>& operands) {
    graph.operations.push_back({kind, operands, result});
    return result;
  }
  int apply(Kind kind, const std::vector<int>& operands, const Shape& shape, DType dtype = DType::F32) {
    return into(add({Place::Virtual, dtype, shape, rowMajorStrides(shape)}), kind, operands);
  }
  int transposed(int x) {
    OperationGraph::Tensor result = flipped(graph.tensors[x]);
    result.place = Place::Virtual;
    result.dtype = DType::BF16;
    return into(add(result), Kind::Transpose, {x});
  }

  OperationGraph graph{.mostScratchBytes = INT64_MAX};

 private:
  static OperationGraph::Tensor flipped(OperationGraph::Tensor tensor) {
    std::swap(tensor.shape[2], tensor.shape[3]);
    std::swap(tensor.strides[2], tensor.strides[3]);
    return tensor;
  }

  int add(OperationGraph::Tensor tensor) {
    graph.tensors.push_back(std::move(tensor));
    return static_cast<int>(graph.tensors.size()) - 1;
  }
};

int scoresOf(GraphWriter& w, const Shapes& s, int q, int kT, int bias, int scale) {
  const int scaled = w.apply(Kind::Mul, {w.apply(Kind::MatMul, {q, kT}, s.scores), scale}, s.scores);
  const int biased = w.apply(Kind::Add, {scaled, bias}, s.scores);
  if (!s.isCausal) return biased;
  const int row = w.apply(Kind::RowIndex, {biased}, s.scores, DType::I32);
  const int column = w.apply(Kind::ColumnIndex, {biased}, s.scores, DType::I32);
  const int sees = w.apply(Kind::GreaterEqual, {row, column}, s.scores, DType::Bool);
  return w.apply(Kind::Select, {biased, w.number(-std::numeric_limits<double>::infinity()), sees}, s.scores);
}

/// q, k, v, bias, any mask -> y, logSumExp
OperationGraph forwardGraph(const Shapes& s) {
  GraphWriter w;
  const int q = w.stored(DType::BF16, s.queries);
  const int kT = w.storedTransposed(s.keys);
  const int v = w.stored(DType::BF16, s.values);
  const int bias = w.stored(DType::BF16, s.bias);
  const int mask = s.boost != 0 ? w.stored(DType::BF16, s.scores) : -1;
  const int y = w.stored(DType::BF16, s.results);
  const int logSumExp = w.stored(DType::F32, s.rows);

  const int scores = scoresOf(w, s, q, kT, bias, w.number(s.scale));
  const int largest = w.apply(Kind::ReduceMax, {scores}, s.rows);
  const int powers = w.apply(Kind::Exp, {w.apply(Kind::Sub, {scores, largest}, s.scores)}, s.scores);
  const int total = w.apply(Kind::ReduceSum, {powers}, s.rows);
  w.into(logSumExp, Kind::Add, {largest, w.apply(Kind::Log, {total}, s.rows)});
  int weights = w.apply(Kind::Div, {powers, total}, s.scores, mask < 0 ? DType::BF16 : DType::F32);
  if (mask >= 0)
    weights =
        w.apply(Kind::Mul, {w.apply(Kind::Mul, {weights, mask}, s.scores), w.number(s.boost)}, s.scores, DType::BF16);
  w.into(y, Kind::MatMul, {weights, v});
  return w.graph;
}

/// q, k, v, bias, any mask, y, logSumExp, dy -> the rows' sums of dy y, dq, dk, dv. With no float32 accumulator for dq,
/// cuDNN takes its deterministic path.
OperationGraph backwardGraph(const Shapes& s) {
  GraphWriter w;
  const int q = w.stored(DType::BF16, s.queries);
  const int kT = w.storedTransposed(s.keys);
  const int vT = w.storedTransposed(s.values);
  const int bias = w.stored(DType::BF16, s.bias);
  const int mask = s.boost != 0 ? w.stored(DType::BF16, s.scores) : -1;
  const int y = w.stored(DType::BF16, s.results);
  const int logSumExp = w.stored(DType::F32, s.rows);
  const int dy = w.stored(DType::BF16, s.results);
  const int along = w.stored(DType::F32, s.rows);
  const int dq = w.stored(DType::BF16, s.queries);
  const int dk = w.stored(DType::BF16, s.keys);
  const int dv = w.stored(DType::BF16, s.values);
  const int factor = w.number(s.scale);

  const int boost = mask >= 0 ? w.number(s.boost) : -1;
  const auto times = [&](int x, int other) { return other < 0 ? x : w.apply(Kind::Mul, {x, other}, s.scores); };

  // The pattern has a factor for dropout here, even without any.
  const int sums = w.apply(Kind::ReduceSum, {w.apply(Kind::Mul, {dy, y}, s.results)}, s.rows);
  w.into(along, Kind::Mul, {sums, w.number(mask >= 0 ? 1 / s.boost : 1)});
  const int scores = scoresOf(w, s, q, kT, bias, factor);
  const int weights = w.apply(Kind::Exp, {w.apply(Kind::Sub, {scores, logSumExp}, s.scores)}, s.scores);
  w.into(dv, Kind::MatMul, {w.transposed(times(times(weights, mask), boost)), dy});
  const int centred = w.apply(Kind::Sub, {times(w.apply(Kind::MatMul, {dy, vT}, s.scores), mask), along}, s.scores);
  const int dProduct = times(times(times(centred, weights), boost), factor);
  w.into(dk, Kind::MatMul, {w.transposed(dProduct), q});
  w.into(dq, Kind::MatMul, {dProduct, w.transposed(kT)});
  return w.graph;
}

LibraryCall* planFor(const Node& node, const Shapes& shapes, LibraryPlans& plans) {
  return plans.plan(node.op == Op::Attention ? forwardGraph(shapes) : backwardGraph(shapes));
}

/// A tensor without memory whose elements are all this number, which is then no part of a kernel's text.
Strided asArgument(int64_t number, const Shape& shape) {
  return {{Word::kNumber, number * byteSize(DType::I64)}, DType::I64, shape, Ints(shape.size())};
}

/// The node's site with dropout's key replaced: a body's operands then all have the shape of the scores. Behind them
/// come the first example, each score's position, the halves of the stream and the size of an example.
Site withDrawsSpeltOut(Site site) {
  if (!site.node.attributes.has("body")) return site;
  const Shape scores = replaced(site.in[0].shape, 3, site.in[1].shape[2]);
  const std::vector<const Node*>& body = site.node.attributes.graph("body").nodes();
  const auto random = std::ranges::find(body, Op::Random, &Node::op);
  if (random == body.end()) return site;
  const size_t slot =
      firstAttentionTerm(site.node.op) + std::stoul((*random)->operands[0].node().attributes.text("name"));
  const Strided key = site.in[slot];
  const auto word = [&](int64_t i) {
    return Strided{key.sliced({i}, {1}, {1}).start, key.dtype, scores, Ints(4), key.phase};
  };
  site.in[slot] = word(0);
  site.in.insert(site.in.end(), {word(1), Strided::positions(scores, rowMajorStrides(scores)),
                                 asArgument((*random)->attributes.integer("stream") >> 32, scores),
                                 asArgument((*random)->attributes.integer("stream") & 0xffffffff, scores),
                                 asArgument((*random)->attributes.integer("per_example"), scores)});
  return site;
}

/// The part of a site that has `counts` examples, heads and queries from `first` on.
Site slicedSite(Site site, const Ints& first, const Shape& counts) {
  const int64_t heads = site.in[0].shape[1];
  const auto slice = [&](Strided& x, bool isOfKeys) {
    const int64_t group = heads / x.shape[1];
    x = x.sliced({first[0], first[1] / group, isOfKeys ? 0 : first[2], 0}, Ints(4, 1),
                 {counts[0], ceilDiv(counts[1], group), isOfKeys ? x.shape[2] : counts[2], x.shape[3]});
  };
  for (size_t i = 0; i < site.in.size(); ++i) slice(site.in[i], i == 1 || i == 2);
  for (size_t i = 0; i < site.out.size(); ++i) slice(site.out[i], i > 0 && site.node.op == Op::AttentionGrad);
  return site;
}

class Lowerer {
 public:
  explicit Lowerer(const Site& site) : site_(site), routine_(site.routine), shapes_(site.node, site.in[0].shape) {
    shapes_.bias[1] = loopOverTerm(0).shape[1];
    stageFactors();
  }

  void forward() {
    const Strided y = scratch(shapes_.results);
    const Strided logSumExp = routine_.temporary(DType::F32, shapes_.rows);
    call({y, logSumExp});
    const std::vector<Strided>& out = site_.out;
    const bool isGuarded = site_.node.attributes.integer("guarded") != 0;
    addLoop(routine_, {.shape = out[0].shape,
                       .reads = {y.corner(out[0].shape), shift_},
                       .writes = {{out[0], isGuarded ? "x1 == -infinity() ? 0 : x0" : "x0 + (x1 - x1)"}}});
    // rowMax and rowSum may be any numbers that make exp(score - rowMax) / rowSum the weights. Here rowSum makes up for
    // the rounding of rowMax.
    addLoop(routine_, {.shape = out[1].shape,
                       .reads = {logSumExp.corner(out[1].shape), shift_},
                       .body = "const f32 largest = x1 + x0;",
                       .writes = {{out[1], "largest"}, {out[2], "exp(x0 - (largest - x1))"}}});
  }

  /// With `adds`, earlier queries have left their share of the keys' and values' gradients.
  void backward(bool adds) {
    const std::vector<Strided>& in = site_.in;
    const auto unlessHidden = [](std::string_view value) { return fmt::format("x1 == -infinity() ? 0 : {}", value); };
    const Strided y = stage(scratch(shapes_.results), {in[3], shift_}, "x0");
    const Strided logSumExp =
        stage(routine_.temporary(DType::F32, shapes_.rows), {in[4], shift_, in[5]}, unlessHidden("x0 - x1 + log(x2)"));
    const Strided dy = stage(scratch(shapes_.results), {in[6], shift_}, unlessHidden("x0"));
    const std::vector<Strided> gradients = {scratch(shapes_.queries), scratch(shapes_.keys), scratch(shapes_.values)};
    call({y, logSumExp, dy, routine_.temporary(DType::F32, shapes_.rows), gradients[0], gradients[1], gradients[2]});
    for (size_t i = 0; i < gradients.size(); ++i) {
      const Strided& to = site_.out[i];
      Loop loop{.shape = to.shape,
                .reads = {gradients[i].corner(to.shape)},
                .writes = {{to, adds && i > 0 ? "x0 + x1" : "x0"}}};
      if (adds && i > 0) loop.reads.push_back(to);
      addLoop(routine_, loop);
    }
  }

 private:
  Strided scratch(const Shape& shape) { return routine_.temporary(DType::BF16, shape); }

  /// A loop that computes the bias, or for 1 dropout's mask, as `term`: once for all heads if they share it.
  Loop loopOverTerm(size_t position) const {
    const Attributes& attributes = site_.node.attributes;
    Loop loop{.reads = {site_.in.begin() + static_cast<int64_t>(firstAttentionTerm(site_.node.op)), site_.in.end()},
              .body = fmt::format("const f32 term = x{};", position)};
    loop.shape = replaced(site_.in[0].shape, 3, site_.in[1].shape[2]);
    std::vector<bool> isRead(loop.reads.size());
    isRead[position % isRead.size()] = !attributes.has("body");
    if (attributes.has("body")) {
      const Graph& body = attributes.graph("body");
      const std::vector<bool> isNeeded = findAncestors(body, {body.outputs[position].value});
      loop.body = statementsOf(body) + fmt::format("const f32 term = v{};", body.outputs[position].value.node().id);
      for (const Node* node : body.nodes()) {
        if (node->op == Op::Input) isRead[std::stoul(node->attributes.text("name"))] = isNeeded[node->id];
        if (node->op != Op::Random) continue;
        const size_t more = isRead.size() - 5;
        for (size_t i = more; i < isRead.size(); ++i) isRead[i] = isNeeded[node->id];
        loop.body = fmt::format("const f32 draw = uniformAt(x{}, u64(x{}) << 32 | x{}, u64(x{}) * x{} + x{});\n",
                                node->operands[0].node().attributes.text("name"), more + 2, more + 3, more, more + 4,
                                more + 1) +
                    loop.body;
      }
    }
    for (size_t i = 0; i < isRead.size(); ++i) {
      if (!isRead[i]) loop.reads[i] = asArgument(0, loop.shape);
    }
    if (position == 0 && std::ranges::all_of(loop.reads, [](const Strided& x) { return x.strides[1] == 0; }))
      loop.shape[1] = 1;
    for (Strided& read : loop.reads) read = read.corner(loop.shape);
    return loop;
  }

  Strided stageMask() {
    Loop loop = loopOverTerm(1);
    Strided padded = scratch(shapes_.scores);
    if (padded.shape != loop.shape) fill(routine_, padded, "0");
    loop.writes = {{padded.corner(loop.shape), "term"}};
    addLoop(routine_, loop);
    return padded;
  }

  /// Writes a value of the reads into the corner of `padded`, and zeros around it.
  Strided stage(const Strided& padded, const std::vector<Strided>& reads, const std::string& value) {
    const Shape& shape = reads[0].shape;
    if (padded.shape != shape) fill(routine_, padded, "0");
    addLoop(routine_, {.shape = shape, .reads = reads, .writes = {{padded.corner(shape), value}}});
    return padded;
  }

  Strided stageKeys(const Strided& keys, const Shape& shape) {
    Strided padded = scratch(shape);
    if (shape[2] != keys.shape[2]) fill(routine_, padded, "0");
    const auto inGroups = [&](const Strided& x) {
      return x.reshaped({x.shape[0], keys.shape[1], x.shape[1] / keys.shape[1], x.shape[2], x.shape[3]});
    };
    copy(routine_, inGroups(padded.corner(replaced(shape, 2, keys.shape[2]))), inGroups(keys));
    return padded;
  }

  Strided stageBias() {
    Loop loop = loopOverTerm(0);
    shift_ = routine_.temporary(DType::F32, replaced(loop.shape, 3, 1));
    addLoop(routine_, {loop.shape, loop.reads, loop.body, {}, {{shift_, "term"}}, {3}, Op::Max});

    Strided padded = scratch(shapes_.bias);
    if (padded.shape != loop.shape) fill(routine_, padded, kHidden);
    const std::string shift = fmt::format("x{}", loop.reads.size());
    loop.reads.push_back(shift_);
    loop.writes = {
        {padded.corner(loop.shape), fmt::format("{0} == -infinity() ? {1} : do_max(term - {0}, {1})", shift, kHidden)}};
    addLoop(routine_, loop);
    return padded;
  }

  void stageFactors() {
    const Strided bias = stageBias();
    tensors_ = {
        stage(scratch(shapes_.queries), {site_.in[0], shift_}, fmt::format("fabs(x1) > {} ? 0 : x0", kSwallows)),
        stageKeys(site_.in[1], shapes_.keys), stageKeys(site_.in[2], shapes_.values), bias};
    if (shapes_.boost != 0) tensors_.push_back(stageMask());
  }

  void call(const std::vector<Strided>& others) {
    LibraryCall* library = planFor(site_.node, shapes_, site_.context.plans);
    if (library == nullptr) fail("{}: cuDNN has no kernel for this attention after all", site_.node.origin);
    tensors_.insert(tensors_.end(), others.begin(), others.end());
    routine_.call(*library, tensors_);
  }

  const Site& site_;
  Routine& routine_;
  Shapes shapes_;
  Strided shift_;                 // The largest bias of each row.
  std::vector<Strided> tensors_;  // Of the call.
};

}  // namespace

bool hasAttentionPlan(const Node& node, Context& context) {
  const size_t terms = node.attributes.has("boost") ? 2 : 1;
  const bool hasBiasAlone = node.operands.size() == firstAttentionTerm(node.op) + terms && !node.attributes.has("body");
  const auto fits = [](Value x) { return x.size() > 0 && x.dim(3) % 8 == 0 && x.dim(3) <= kWidestHead; };
  return hasBiasAlone && fits(node.operands[0]) && fits(node.operands[2]) &&
         planFor(node, Shapes(node, partOf(node, context.mostAttentionBytes)), context.plans) != nullptr;
}

void lowerAttention(const Site& given) {
  Site site = withDrawsSpeltOut(given);
  Routine& routine = site.routine;
  const Shape whole = sublist(site.in[0].shape, 0, 3);
  const Shape most = partOf(site.node, site.context.mostAttentionBytes);
  const bool sumsInParts = site.node.op == Op::AttentionGrad && most[2] < whole[2];
  for (size_t i = 1; sumsInParts && i < 3; ++i) site.out[i] = routine.temporary(DType::F32, site.out[i].shape);
  const int64_t held = routine.scratchBytes;
  int64_t peak = held;
  for (Ints first(3); first[0] < whole[0];) {
    Shape counts;
    for (size_t axis = 0; axis < 3; ++axis) counts.push_back(std::min(most[axis], whole[axis] - first[axis]));
    const Site part = slicedSite(site, first, counts);
    Lowerer lowerer(part);
    site.node.op == Op::Attention ? lowerer.forward() : lowerer.backward(first[2] > 0);
    peak = std::max(peak, std::exchange(routine.scratchBytes, held));
    for (int axis = 2; (first[axis] += most[axis]) >= whole[axis] && axis > 0; --axis) first[axis] = 0;
  }
  routine.scratchBytes = peak;
  for (size_t i = 1; sumsInParts && i < 3; ++i) copy(routine, given.out[i], site.out[i]);
}

}  // namespace onnxfit::cuda
