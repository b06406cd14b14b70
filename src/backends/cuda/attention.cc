// Attention in bfloat16, as the graphs that cuDNN recognises as its fused kernels.
//
// cuDNN sees only copies in scratch memory: row-major, with a key for every head, and padded to whole tiles. The bias
// is taken relative to the largest of its row, which changes no weight, so that it is small enough for bfloat16.
#include <algorithm>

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

/// The shapes that cuDNN sees, if all heads share their bias.
struct Shapes {
  explicit Shapes(const Node& node) {
    const Value q = node.operands[0];
    const auto heads = [&](int64_t rows, int64_t columns) {
      return Shape{q.dim(0), q.dim(1), roundUp(rows, kTile), columns};
    };
    const int64_t keyCount = node.operands[1].dim(2);
    queries = heads(q.dim(2), q.dim(3));
    keys = heads(keyCount, q.dim(3));
    values = heads(keyCount, node.operands[2].dim(3));
    results = heads(q.dim(2), values[3]);
    rows = heads(q.dim(2), 1);
    scores = heads(q.dim(2), keys[2]);
    bias = replaced(scores, 1, 1);
  }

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
  return w.apply(Kind::Add, {scaled, bias}, s.scores);
}

/// q, k, v, bias -> y, logSumExp
OperationGraph forwardGraph(const Shapes& s, double scale) {
  GraphWriter w;
  const int q = w.stored(DType::BF16, s.queries);
  const int kT = w.storedTransposed(s.keys);
  const int v = w.stored(DType::BF16, s.values);
  const int bias = w.stored(DType::BF16, s.bias);
  const int y = w.stored(DType::BF16, s.results);
  const int logSumExp = w.stored(DType::F32, s.rows);

  const int scores = scoresOf(w, s, q, kT, bias, w.number(scale));
  const int largest = w.apply(Kind::ReduceMax, {scores}, s.rows);
  const int powers = w.apply(Kind::Exp, {w.apply(Kind::Sub, {scores, largest}, s.scores)}, s.scores);
  const int total = w.apply(Kind::ReduceSum, {powers}, s.rows);
  w.into(logSumExp, Kind::Add, {largest, w.apply(Kind::Log, {total}, s.rows)});
  w.into(y, Kind::MatMul, {w.apply(Kind::Div, {powers, total}, s.scores, DType::BF16), v});
  return w.graph;
}

/// q, k, v, bias, y, logSumExp, dy -> the rows' sums of dy y, dq, dk, dv. With no float32 accumulator for dq, cuDNN
/// takes its deterministic path.
OperationGraph backwardGraph(const Shapes& s, double scale) {
  GraphWriter w;
  const int q = w.stored(DType::BF16, s.queries);
  const int kT = w.storedTransposed(s.keys);
  const int vT = w.storedTransposed(s.values);
  const int bias = w.stored(DType::BF16, s.bias);
  const int y = w.stored(DType::BF16, s.results);
  const int logSumExp = w.stored(DType::F32, s.rows);
  const int dy = w.stored(DType::BF16, s.results);
  const int along = w.stored(DType::F32, s.rows);
  const int dq = w.stored(DType::BF16, s.queries);
  const int dk = w.stored(DType::BF16, s.keys);
  const int dv = w.stored(DType::BF16, s.values);
  const int factor = w.number(scale);

  // The pattern has a factor for dropout here, even without any.
  w.into(along, Kind::Mul, {w.apply(Kind::ReduceSum, {w.apply(Kind::Mul, {dy, y}, s.results)}, s.rows), w.number(1)});
  const int scores = scoresOf(w, s, q, kT, bias, factor);
  const int weights = w.apply(Kind::Exp, {w.apply(Kind::Sub, {scores, logSumExp}, s.scores)}, s.scores);
  w.into(dv, Kind::MatMul, {w.transposed(weights), dy});
  const int centred = w.apply(Kind::Sub, {w.apply(Kind::MatMul, {dy, vT}, s.scores), along}, s.scores);
  const int dProduct = w.apply(Kind::Mul, {w.apply(Kind::Mul, {centred, weights}, s.scores), factor}, s.scores);
  w.into(dk, Kind::MatMul, {w.transposed(dProduct), q});
  w.into(dq, Kind::MatMul, {dProduct, w.transposed(kT)});
  return w.graph;
}

LibraryCall* planFor(const Node& node, const Shapes& shapes, LibraryPlans& plans) {
  const double scale = node.attributes.real("scale");
  return plans.plan(node.op == Op::Attention ? forwardGraph(shapes, scale) : backwardGraph(shapes, scale));
}

class Lowerer {
 public:
  explicit Lowerer(const Site& site) : site_(site), routine_(site.routine), shapes_(site.node) {
    shapes_.bias[1] = loopOverBias().shape[1];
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

  void backward() {
    const std::vector<Strided>& in = site_.in;
    const auto unlessHidden = [](std::string_view value) { return fmt::format("x1 == -infinity() ? 0 : {}", value); };
    const Strided y = stage(scratch(shapes_.results), {in[3], shift_}, "x0");
    const Strided logSumExp =
        stage(routine_.temporary(DType::F32, shapes_.rows), {in[4], shift_, in[5]}, unlessHidden("x0 - x1 + log(x2)"));
    const Strided dy = stage(scratch(shapes_.results), {in[6], shift_}, unlessHidden("x0"));
    const std::vector<Strided> gradients = {scratch(shapes_.queries), scratch(shapes_.keys), scratch(shapes_.values)};
    call({y, logSumExp, dy, routine_.temporary(DType::F32, shapes_.rows), gradients[0], gradients[1], gradients[2]});
    for (size_t i = 0; i < gradients.size(); ++i) copy(routine_, site_.out[i], gradients[i].corner(site_.out[i].shape));
  }

 private:
  Strided scratch(const Shape& shape) { return routine_.temporary(DType::BF16, shape); }

  /// A loop that computes `bias`, once for all heads if they share it.
  Loop loopOverBias() const {
    const Attributes& attributes = site_.node.attributes;
    Loop loop{.reads = {site_.in.begin() + static_cast<int64_t>(firstAttentionTerm(site_.node.op)), site_.in.end()},
              .body = "const f32 bias = x0;"};
    if (attributes.has("body")) {
      const Graph& body = attributes.graph("body");
      loop.body = statementsOf(body) + fmt::format("const f32 bias = v{};", body.outputs[0].value.node().id);
    }
    loop.shape = replaced(site_.in[0].shape, 3, site_.in[1].shape[2]);
    if (std::ranges::all_of(loop.reads, [](const Strided& x) { return x.strides[1] == 0; })) loop.shape[1] = 1;
    for (Strided& read : loop.reads) read = read.corner(loop.shape);
    return loop;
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
    Loop loop = loopOverBias();
    shift_ = routine_.temporary(DType::F32, replaced(loop.shape, 3, 1));
    addLoop(routine_, {loop.shape, loop.reads, loop.body, {}, {{shift_, "bias"}}, {3}, Op::Max});

    Strided padded = scratch(shapes_.bias);
    if (padded.shape != loop.shape) fill(routine_, padded, kHidden);
    const std::string shift = fmt::format("x{}", loop.reads.size());
    loop.reads.push_back(shift_);
    loop.writes = {
        {padded.corner(loop.shape), fmt::format("{0} == -infinity() ? {1} : do_max(bias - {0}, {1})", shift, kHidden)}};
    addLoop(routine_, loop);
    return padded;
  }

  void stageFactors() {
    const Strided bias = stageBias();
    tensors_ = {
        stage(scratch(shapes_.queries), {site_.in[0], shift_}, fmt::format("fabs(x1) > {} ? 0 : x0", kSwallows)),
        stageKeys(site_.in[1], shapes_.keys), stageKeys(site_.in[2], shapes_.values), bias};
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

bool hasAttentionPlan(const Node& node, LibraryPlans& plans) {
  const bool hasBiasAlone = node.operands.size() == firstAttentionTerm(node.op) + 1 && !node.attributes.has("body");
  const auto fits = [](Value x) { return x.size() > 0 && x.dim(3) % 8 == 0 && x.dim(3) <= kWidestHead; };
  return hasBiasAlone && fits(node.operands[0]) && fits(node.operands[2]) &&
         planFor(node, Shapes(node), plans) != nullptr;
}

void lowerAttention(const Site& site) {
  Lowerer lowerer(site);
  site.node.op == Op::Attention ? lowerer.forward() : lowerer.backward();
}

}  // namespace onnxfit::cuda
