// RNN, GRU and LSTM: one product with the inputs of all time steps, and then a loop.
#include "onnx/expansion.h"
#include "onnx/expect.h"
#include "onnx/levels.h"
#include "onnx/operators/families.h"
#include "onnx/operators/named_activation.h"
#include "onnx/unrolling.h"

namespace onnxfit::onnx {
namespace {

Value asFactor(const OnnxNode& node, Value x) { return node.has(kRoundsOperands) ? roundDynamically(node, x) : x; }

/// What one direction of a layer needs at every step.
struct Cell {
  const OnnxNode& node;
  int64_t hidden;
  Value recurrence;  ///< [hidden, gates * hidden]
  Value lateBias;    ///< [hidden]: the part of GRU's bias that goes through the reset gate.
  Value peepholes;   ///< [3 * hidden]
  std::vector<Activation> activations;

  /// The columns of `count` gates.
  Value gate(Value x, int64_t first, int64_t count = 1) const {
    return sliceAxis(x, x.rank() - 1, first * hidden, count * hidden);
  }

  Value activate(size_t which, Value x) const {
    const double clip = node.real("clip", 0);
    return activations[which](node.has("clip") ? minimum(maximum(x, -clip), clip) : x);
  }
};

// Each step takes x W + bias and the state, whose first tensor is the hidden one, and returns the new state.

Values rnnStep(const Cell& cell, Value x, const Values& state) {
  return {cell.activate(0, x + matmul(state[0], cell.recurrence))};
}

Values gruStep(const Cell& cell, Value x, const Values& state) {
  const Value h = state[0];
  const bool linearFirst = cell.node.flag("linear_before_reset");
  const Value product = matmul(h, cell.gate(cell.recurrence, 0, linearFirst ? 3 : 2));
  const Value update = cell.activate(0, cell.gate(x, 0) + cell.gate(product, 0));
  const Value reset = cell.activate(0, cell.gate(x, 1) + cell.gate(product, 1));
  const Value remembered =
      linearFirst ? reset * (cell.gate(product, 2) + cell.lateBias) : matmul(reset * h, cell.gate(cell.recurrence, 2));
  return {(1.0 - update) * cell.activate(1, cell.gate(x, 2) + remembered) + update * h};
}

Values lstmStep(const Cell& cell, Value x, const Values& state) {
  const Value gates = x + matmul(asFactor(cell.node, state[0]), cell.recurrence);
  const auto opened = [&](int64_t which, Value c) {
    const Value sum = cell.gate(gates, which);
    return cell.activate(0, cell.peepholes ? sum + cell.gate(cell.peepholes, which) * c : sum);
  };
  const Value in = opened(0, state[1]);
  const Value forget = cell.node.flag("input_forget") ? 1.0 - in : opened(2, state[1]);
  const Value c = forget * state[1] + in * cell.activate(1, cell.gate(gates, 3));
  // As in ONNX Runtime, the clip holds for the gates and not for the cell.
  return {opened(1, c) * cell.activations[2](c), c};
}

struct Kind {
  Values (*step)(const Cell&, Value, const Values&);
  int64_t gates;
  size_t states;
  Names activations;
};

class Layer {
 public:
  Layer(const OnnxNode& node, Kind kind)
      : node_(node),
        kind_(std::move(kind)),
        direction_(node.text("direction", "forward")),
        directions_(direction_ == "bidirectional" ? 2 : 1),
        batchFirst_(node.flag("layout")),
        x_(swapIfBatchFirst(withRank(node.input(0), 3, "X"))),
        hidden_(withRank(node.input(2), 3, "R").dim(2)) {
    if (directions_ == 1 && direction_ != "forward" && direction_ != "reverse") {
      reject("direction \"{}\" is none of forward, reverse and bidirectional", direction_);
    }
    if (node.integer("hidden_size", hidden_) != hidden_) {
      reject("hidden_size is {}, but R has shape {}", node.integer("hidden_size"), toString(node.input(2).shape()));
    }
    if (!(node.real("clip", 1) > 0)) reject("clip must be positive");
    if (x_.dim(0) == 0) reject("X has no time steps");
    if (node.hasInput(4)) {
      lengths_ = unsqueeze(indicesBelow(withShape(node.input(4), {x_.dim(1)}, "sequence_lens"), x_.dim(0) + 1), 1);
    }
  }

  Values lower() const {
    node_.ignore({"output_sequence"});  // Before opset 7, whether the first result may be left out.
    ActivationReader reader(node_);
    std::vector<Values> outputs(1 + kind_.states);
    for (int64_t direction = 0; direction < directions_; ++direction) {
      const Values results = run(direction, activations(direction, reader));
      for (size_t i = 0; i < outputs.size(); ++i) outputs[i].push_back(results[i]);
    }
    const Value y = stack(outputs[0], 1);
    Values results = {batchFirst_ ? moveAxis(y, 2, 0) : y};
    for (size_t i = 1; i < outputs.size(); ++i) results.push_back(swapIfBatchFirst(stack(outputs[i], 0)));
    return results;
  }

 private:
  Value swapIfBatchFirst(Value x) const { return batchFirst_ ? moveAxis(x, 0, 1) : x; }

  /// One direction's part of an input, whose shape is `shape` for each direction.
  Value part(Value x, int64_t direction, const Shape& shape, std::string_view name) const {
    return squeeze(sliceAxis(withShape(x, joined({directions_}, shape), name), 0, direction, 1), 0);
  }

  std::vector<Activation> activations(int64_t direction, ActivationReader& reader) const {
    const size_t count = kind_.activations.size();
    const bool given = node_.has("activations");
    const Names& names = given ? node_.attribute("activations").texts : kind_.activations;
    // RNN's default names two even for one direction, and some exporters write it out.
    if (given && names.size() != count * directions_ && !(count == 1 && names.size() == 2)) {
      reject("it needs {} activations, but has {}", count * directions_, names.size());
    }
    std::vector<Activation> functions;
    for (size_t i = 0; i < count; ++i) functions.push_back(reader.next(names[(given ? direction * count : 0) + i]));
    return functions;
  }

  Values initialState(int64_t direction) const {
    const Shape shape = {x_.dim(1), hidden_};
    Values state(kind_.states, full(node_.graph(), {x_.dtype(), shape}, 0));
    for (size_t i = 0; i < state.size(); ++i) {
      if (!node_.hasInput(5 + i)) continue;
      state[i] = part(swapIfBatchFirst(node_.input(5 + i)), direction, shape, i == 0 ? "initial_h" : "initial_c");
    }
    return state;
  }

  /// x W + bias for all time steps at once. Sets the cell's late bias.
  Value project(int64_t direction, Cell& cell) const {
    const int64_t width = kind_.gates * hidden_;
    const Value product =
        matmul(asFactor(node_, x_), transposeMatrix(part(node_.input(1), direction, {width, x_.dim(2)}, "W")));
    cell.lateBias = full(node_.graph(), {x_.dtype(), {}}, 0);
    if (!node_.hasInput(3)) return product;
    const Value biases = part(node_.input(3), direction, {2 * width}, "B");
    Value recurrent = sliceAxis(biases, 0, width, width);
    if (kind_.step == gruStep && node_.flag("linear_before_reset")) {
      cell.lateBias = cell.gate(recurrent, 2);
      recurrent = pad(cell.gate(recurrent, 0, 2), {0}, {1}, {width});
    }
    return product + (sliceAxis(biases, 0, 0, width) + recurrent);
  }

  /// The hidden state at every time, and then the final state.
  Values run(int64_t direction, std::vector<Activation> functions) const {
    const Value recurrence = part(node_.input(2), direction, {kind_.gates * hidden_, hidden_}, "R");
    Cell cell = {node_, hidden_, transposeMatrix(recurrence), {}, {}, std::move(functions)};
    if (kind_.step == lstmStep && node_.hasInput(7))
      cell.peepholes = part(node_.input(7), direction, {3 * hidden_}, "P");
    const int64_t steps = x_.dim(0);
    ScanValues inputs = {initialState(direction), {project(direction, cell)}};
    if (lengths_) inputs.scanned.push_back(less(iota(node_.graph(), {steps, 1, 1}, 0), unsqueeze(lengths_, 0)));
    const auto turn = [&](const ScanValues& given) {
      ScanValues next = {kind_.step(cell, given.scanned[0], given.carried)};
      next.scanned = {lengths_ ? select(given.scanned[1], next.carried[0], 0.0) : next.carried[0]};
      for (size_t i = 0; lengths_ && i < kind_.states; ++i)
        next.carried[i] = select(given.scanned[1], next.carried[i], given.carried[i]);
      return next;
    };
    const ScanSpec spec = {steps, direction == 1 || direction_ == "reverse"};
    std::optional<ScanValues> outputs = node_.tryScan(inputs, spec, turn);
    if (!outputs) outputs = unrollScan(inputs, spec, turn);
    // As in ONNX Runtime, an example of length 0 ends in zeros.
    for (const Value last : outputs->carried)
      outputs->scanned.push_back(lengths_ ? select(less(0.0, lengths_), last, 0.0) : last);
    return outputs->scanned;
  }

  const OnnxNode& node_;
  Kind kind_;
  std::string direction_;
  int64_t directions_;
  bool batchFirst_;
  Value x_;  ///< [time, batch, features]
  int64_t hidden_;
  Value lengths_;  ///< [batch, 1]
};

Values rnn(const OnnxNode& node) { return Layer(node, {rnnStep, 1, 1, {"Tanh"}}).lower(); }
Values gru(const OnnxNode& node) { return Layer(node, {gruStep, 3, 1, {"Sigmoid", "Tanh"}}).lower(); }
Values lstm(const OnnxNode& node) { return Layer(node, {lstmStep, 4, 2, {"Sigmoid", "Tanh", "Tanh"}}).lower(); }

}  // namespace

Operators recurrentOperators() {
  return {
      {"GRU", gru, "dwww-d"},
      {"LSTM", lstm, "dwww-ddw"},
      {"RNN", rnn, "dwww-d"},
  };
}

}  // namespace onnxfit::onnx
