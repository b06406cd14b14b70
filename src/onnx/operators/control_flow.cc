// If, Loop and Scan. A loop becomes a Scan node if all its turns are alike, and is unrolled if not.
#include <algorithm>

#include "base/limits.h"
#include "onnx/expect.h"
#include "onnx/operators/families.h"
#include "onnx/predication.h"
#include "onnx/unrolling.h"

namespace onnxfit::onnx {
namespace {

/// A loop that data may end early runs all its turns every time, which is worth it only if they are few.
constexpr int64_t kMostGuardedTurns = 256;

Value asCondition(Value x) {
  if (x.dtype() != DType::Bool || x.size() != 1) reject("a condition must be one bool, but is {}", toString(x.type()));
  return reshape(x, {});
}

bool holds(const OnnxNode& node, Value condition) { return node.known(condition).integer(0) != 0; }

void checkBodyOutputs(const OnnxNode& node, std::string_view name, size_t least) {
  const size_t count = node.subgraph(name).outputs.size();
  if (count < least) reject("\"{}\" must have {} outputs, but has {}", name, least, count);
}

std::optional<Items> bothBranches(const OnnxNode& node, Value condition) {
  const std::optional<Items> ifTrue = node.trySubgraph("then_branch");
  const std::optional<Items> ifFalse = ifTrue ? node.trySubgraph("else_branch") : std::nullopt;
  if (!ifTrue || !ifFalse) return std::nullopt;
  const Items sources = node.usedItems();
  const Items taken = guarded(node, condition, sources, *ifTrue);
  return selectItems(condition, taken, guarded(node, logicalNot(condition), sources, *ifFalse));
}

Items ifOperator(const OnnxNode& node) {
  for (const char* branch : {"then_branch", "else_branch"}) checkBodyOutputs(node, branch, node.outputCount());
  const Value condition = asCondition(node.input(0));
  if (!node.isConstant(condition)) {
    if (const std::optional<Items> results = bothBranches(node, condition)) return *results;
  }
  return node.lowerSubgraph(holds(node, condition) ? "then_branch" : "else_branch");
}

/// For each of the body's outputs from `first` on, its value at every turn.
class ScanOutputs {
 public:
  ScanOutputs(const OnnxNode& node, size_t first)
      : node_(node), first_(first), turns_(node.subgraph("body").outputs.size() - first) {}

  size_t size() const { return turns_.size(); }

  /// Moves them out of one turn's results.
  void take(Items& results) {
    for (size_t i = 0; i < size(); ++i) turns_[i].push_back(results[first_ + i].asTensor());
    results.resize(first_);
  }

  /// With turns along axis 0. If there was none, the types are those that the body would give for `arguments`.
  Values stacked(const Items& arguments) const {
    const bool isEmpty = size() > 0 && turns_[0].empty();
    const std::optional<Items> trial = isEmpty ? node_.trySubgraph("body", arguments) : std::nullopt;
    Values outputs;
    for (size_t i = 0; i < size(); ++i) {
      if (!isEmpty) {
        outputs.push_back(stack(turns_[i], 0));
        continue;
      }
      const TensorType type = trial ? (*trial)[first_ + i].asTensor().type() : declaredType(i);
      outputs.push_back(full(node_.graph(), {type.dtype, joined({0}, type.shape)}, 0));
    }
    return outputs;
  }

 private:
  TensorType declaredType(size_t position) const {
    const ValueRecord& output = node_.subgraph("body").outputs[first_ + position];
    TensorType type = {computeType(output.dtype.value_or(DType::F32)), {}};
    for (const Dimension& dim : output.shape.value_or(std::vector<Dimension>())) {
      type.shape.push_back(dim.size.value_or(0));
    }
    return type;
  }

  const OnnxNode& node_;
  size_t first_;
  std::vector<Values> turns_;
};

bool isPlainTensor(const Item& item) {
  return item.tensor && item.strings == Item::Strings::No && !item.twin.levels && !item.twin.shadow;
}

Items asItems(const Values& first, const Values& second) {
  Items items;
  for (const Values* values : {&first, &second}) {
    for (const Value value : *values) items.push_back({value});
  }
  return items;
}

/// A body's results from `first` on, of which `carried` go to the next turn.
std::optional<ScanValues> asTurn(const std::optional<Items>& results, size_t first, size_t carried) {
  if (!results || !std::ranges::all_of(*results, isPlainTensor)) return std::nullopt;
  ScanValues next;
  for (size_t i = first; i < results->size(); ++i)
    (i < first + carried ? next.carried : next.scanned).push_back((*results)[i].tensor);
  return next;
}

Items asItems(const ScanValues& values) { return asItems(values.carried, values.scanned); }

/// A Loop that is sure to run all its turns.
std::optional<ScanValues> countedLoop(const OnnxNode& node, int64_t turns, const Items& state) {
  const auto alwaysHolds = [&](Value condition) {
    return node.isConstant(condition) && holds(node, asCondition(condition));
  };
  std::optional<ScanValues> inputs = asTurn(state, 1, state.size());
  if (!inputs || turns < 1 || turns > kMostTurns || !alwaysHolds(state[0].tensor)) return std::nullopt;
  inputs->scanned = {iota(node.graph(), {turns}, 0)};
  return node.tryScan(*inputs, {turns}, [&](const ScanValues& given) -> std::optional<ScanValues> {
    const std::optional<Items> results =
        node.trySubgraph("body", asItems({given.scanned[0], state[0].tensor}, given.carried));
    const std::optional<ScanValues> next = asTurn(results, 1, given.carried.size());
    return next && (!node.hasInput(1) || alwaysHolds(results.value()[0].tensor)) ? next : std::nullopt;
  });
}

/// A loop's body takes the turn's number and the state, which is the condition and then the carried values.
Items loopArguments(const OnnxNode& node, int64_t turn, Items state) {
  state[0] = {full(node.graph(), state[0].asTensor().type(), 1)};
  state.insert(state.begin(), {full(node.graph(), {DType::I64, {}}, static_cast<double>(turn))});
  return state;
}

/// The state after a turn that counts only if `running` holds at run time.
std::optional<Items> guardedTurn(const OnnxNode& node, Value running, int64_t turn, const Items& state) {
  const std::optional<Items> next = node.trySubgraph("body", loopArguments(node, turn, state), turn);
  if (!next) return std::nullopt;
  Items sources = node.usedItems();
  sources.insert(sources.end(), state.begin(), state.end());
  return selectItems(running, guarded(node, running, sources, *next), state);
}

Items loop(const OnnxNode& node) {
  if (!node.hasInput(0) && !node.hasInput(1)) reject("with neither a trip count nor a condition it never ends");
  const int64_t turns = node.hasInput(0) ? node.knownScalar(0).integer(0) : kMostTurns + 1;
  const Item always = {full(node.graph(), {DType::Bool, {}}, 1)};
  Items state = {node.hasInput(1) ? node.item(1) : always};
  for (size_t i = 2; i < node.inputCount(); ++i) state.push_back(node.item(i));
  checkBodyOutputs(node, "body", std::max(state.size(), node.outputCount() + 1));
  if (const std::optional<ScanValues> results = countedLoop(node, turns, state)) return asItems(*results);
  ScanOutputs scanned(node, state.size());
  // The length of a scan output is the number of turns, so that must be known.
  const bool canGuard = scanned.size() == 0 && turns <= kMostGuardedTurns;

  for (int64_t turn = 0; turn < turns; ++turn) {
    const Value running = asCondition(state[0].asTensor());
    if (canGuard && !node.isConstant(running)) {
      if (const std::optional<Items> next = guardedTurn(node, running, turn, state)) {
        state = *next;
        continue;
      }
    }
    if (!holds(node, running)) break;
    checkTurns(turn + 1);
    state = node.lowerSubgraph("body", loopArguments(node, turn, state), turn);
    scanned.take(state);
    if (!node.hasInput(1)) state[0] = always;
  }
  Items results(state.begin() + 1, state.end());
  for (Value output : scanned.stacked(loopArguments(node, 0, state))) results.push_back({output});
  return results;
}

/// An attribute with one number for each of `count` scanned tensors.
Ints perTensor(const OnnxNode& node, std::string_view name, size_t count) {
  Ints values = node.ints(name, Ints(count, 0));
  if (values.size() != count) reject("attribute \"{}\" must have {} entries, but has {}", name, count, values.size());
  return values;
}

Values inDirections(const OnnxNode& node, std::string_view name, Values tensors) {
  const Ints directions = perTensor(node, name, tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (directions[i] != 0 && directions[i] != 1) reject("attribute \"{}\" must hold only 0 and 1", name);
    if (directions[i] == 1 && tensors[i].dim(0) > 1) tensors[i] = reverse(tensors[i], 0);
  }
  return tensors;
}

/// Scans forwards along axis 0.
ScanValues scanForwards(const OnnxNode& node, const ScanValues& inputs, int64_t firstTurn) {
  const int64_t length = inputs.scanned[0].dim(0);
  for (const Value x : inputs.scanned) {
    if (x.dim(0) != length) reject("its scanned inputs differ in length: {} and {}", length, x.dim(0));
  }
  checkBodyOutputs(node, "body", std::max(inputs.carried.size(), node.outputCount()));
  const auto turn = [&](const ScanValues& given) {
    return asTurn(node.trySubgraph("body", asItems(given), firstTurn), 0, given.carried.size());
  };
  if (const std::optional<ScanValues> outputs = node.tryScan(inputs, {length}, turn)) return *outputs;

  std::vector<Values> slices;
  for (Value x : inputs.scanned) {
    slices.push_back(length > 0 ? unstack(x, 0)
                                : Values{full(node.graph(), {x.dtype(), sublist(x.shape(), 1, x.rank())}, 0)});
  }
  Items state;
  for (Value value : inputs.carried) state.push_back({value});
  const auto arguments = [&](int64_t time) {
    Items items = state;
    for (const Values& each : slices) items.push_back({each[time]});
    return items;
  };
  ScanOutputs scanned(node, state.size());
  for (int64_t time = 0; time < length; ++time) {
    state = node.lowerSubgraph("body", arguments(time), firstTurn + time);
    scanned.take(state);
  }
  ScanValues outputs = {{}, scanned.stacked(arguments(0))};
  for (const Item& item : state) outputs.carried.push_back(item.asTensor());
  return outputs;
}

ScanValues scanInputs(const OnnxNode& node, int64_t first) {
  const auto end = static_cast<int64_t>(node.inputCount());
  const int64_t count = node.integer("num_scan_inputs");
  if (count < 1 || count > end - first) reject("num_scan_inputs is {}, but it has {} inputs", count, end - first);
  ScanValues inputs;
  for (int64_t i = first; i < end; ++i) (i < end - count ? inputs.carried : inputs.scanned).push_back(node.input(i));
  return inputs;
}

/// In opset 8, every tensor has a batch axis in front, and each example has a length of its own.
Values batchedScan(const OnnxNode& node) {
  const ScanValues inputs = scanInputs(node, 1);
  const int64_t batch = inputs.scanned[0].dim(0);
  const int64_t longest = inputs.scanned[0].dim(1);
  if (batch == 0) reject("the batch is empty");
  checkTurns(batch * std::max<int64_t>(longest, 1));
  const Ints lengths = node.hasInput(0) ? node.known(withShape(node.input(0), {batch}, "sequence_lens")).integers()
                                        : Ints(batch, longest);
  std::vector<Values> outputs(node.subgraph("body").outputs.size());
  for (int64_t example = 0; example < batch; ++example) {
    const int64_t length = lengths[example];
    if (length < 0 || length > longest) reject("sequence length {} is outside [0, {}]", length, longest);
    const auto ofExample = [&](Value x) {
      return squeeze(
          sliceAxis(withShape(x, replaced(x.shape(), wrapAxis(0, x.rank()), batch), "an input"), 0, example, 1), 0);
    };
    ScanValues one;
    for (Value x : inputs.carried) one.carried.push_back(ofExample(x));
    for (Value x : inputs.scanned) {
      if (x.dim(1) != longest) reject("its scanned inputs differ in length: {} and {}", longest, x.dim(1));
      one.scanned.push_back(sliceAxis(ofExample(x), 0, 0, length));
    }
    one = scanForwards(node, {one.carried, inDirections(node, "directions", one.scanned)}, example * longest);
    size_t next = 0;
    for (Value y : one.carried) outputs[next++].push_back(y);
    for (Value y : one.scanned) {
      outputs[next++].push_back(pad(y, Ints(y.rank(), 0), Ints(y.rank(), 1), replaced(y.shape(), 0, longest)));
    }
  }
  Values results;
  for (const Values& examples : outputs) results.push_back(stack(examples, 0));
  return results;
}

Values scan(const OnnxNode& node) {
  if (node.opset() < 9) return batchedScan(node);
  auto [state, scanned] = scanInputs(node, 0);
  const Ints inputAxes = perTensor(node, "scan_input_axes", scanned.size());
  for (size_t i = 0; i < scanned.size(); ++i) {
    scanned[i] = moveAxis(scanned[i], wrapAxis(inputAxes[i], scanned[i].rank()), 0);
  }
  const ScanValues outputs = scanForwards(node, {state, inDirections(node, "scan_input_directions", scanned)}, 0);
  Values results = outputs.carried;
  scanned = inDirections(node, "scan_output_directions", outputs.scanned);
  const Ints outputAxes = perTensor(node, "scan_output_axes", scanned.size());
  for (size_t i = 0; i < scanned.size(); ++i) {
    results.push_back(moveAxis(scanned[i], 0, wrapAxis(outputAxes[i], scanned[i].rank())));
  }
  return results;
}

}  // namespace

Operators controlFlowOperators() {
  return {
      {"If", ifOperator, "-"},
      {"Loop", loop, "--d"},
      {"Scan", scan, "d"},
  };
}

}  // namespace onnxfit::onnx
