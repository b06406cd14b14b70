#include "engine/diagnosis.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "autodiff/gradients.h"
#include "base/error.h"
#include "ir/builder.h"

namespace onnxfit {
namespace {

/// The worst that a tensor holds. Masks hold -inf on purpose.
enum class Flaw { None, MinusInfinity, Infinity, NaN };

const char* nameOf(Flaw flaw) { return flaw == Flaw::NaN ? "NaN" : flaw == Flaw::Infinity ? "infinity" : "-infinity"; }

/// A sum that shows the flaw of `x`, however the replicas divide it.
Value probe(Value x) {
  const Value isFinite = less(abs(x), std::numeric_limits<double>::infinity());
  return total(cast(select(isFinite, 0.0, select(less(x, 0.0), 1.0, x)), DType::F32));
}

Flaw flawFrom(double probed) {
  if (std::isfinite(probed)) return probed > 0 ? Flaw::MinusInfinity : Flaw::None;
  return std::isnan(probed) ? Flaw::NaN : Flaw::Infinity;
}

/// Whether -inf is a fair operand, so that the node itself is to blame for what comes of it.
bool takesMasks(Op op) {
  return op == Op::Softmax || isAttention(op) || op == Op::CrossEntropy || op == Op::CrossEntropyGrad;
}

/// What is left of a graph's value once the graph has been compiled and run.
struct Witness {
  Op op;
  std::string origin;  ///< Of a leaf, its name.
  std::vector<int> operands;
  bool isBackward = false;
  bool followsWeights = false;
  bool isProbed = false;  ///< Otherwise it has the flaws of its operands.
  Flaw flaw = Flaw::None;
};

/// The earlier in the graph, the nearer to the cause.
struct Finding {
  static constexpr int kNone = std::numeric_limits<int>::max();

  int position = kNone;
  std::string text;
};

class Diagnosis {
 public:
  Diagnosis(Rank& rank, const StepFault& fault) : rank_(rank), fault_(fault), data_(*fault.examples.data) {}

  /// What the first of the ranks' findings says, if there is any.
  std::string examine(Batch batch) {
    const auto executable =
        rank_.compileOnce({GraphSpec::Kind::Step}, batch, std::bind_front(&Diagnosis::addProbes, this));
    const NamedTensors outputs = (*executable)(batch.inputs(fault_.random));
    for (size_t id = 0; id < witnesses_.size(); ++id) {
      Witness& witness = witnesses_[id];
      if (witness.isProbed) witness.flaw = flawFrom(outputs.at(std::to_string(id)).real(0));
      for (const int operand : witness.isProbed ? std::vector<int>() : witness.operands) {
        witness.flaw = std::max(witness.flaw, witnesses_[operand].flaw);
      }
    }
    const Finding own = find();
    const auto all = rank_.communicator().gatherText(fmt::format("{:010}{}", own.position, own.text));
    return std::ranges::min(all).substr(10);
  }

 private:
  void addProbes(Graph& graph) {
    const Value loss = graph.outputs.at(0).value;
    roots_ = {loss.id()};
    for (const NamedValue& statistic : graph.updates) roots_.push_back(statistic.value.id());
    graph.updates.clear();
    const int forwardValues = graph.valueCount();
    const Values weights = trainedStatesOf(graph);
    if (std::isfinite(fault_.totals.lossSum)) {
      graph.setOrigin("the loss");
      for (const Value gradient : gradients(loss / std::max(fault_.totals.count, 1.0), weights)) {
        if (gradient) roots_.push_back(gradient.id());
      }
    }

    witnesses_.assign(graph.valueCount(), {});
    for (const Value weight : weights) witnesses_[weight.id()].followsWeights = true;
    for (const Node* node : std::vector(graph.nodes())) {
      for (const Value value : node->results()) {
        if (isFloat(value.dtype()) && value.size() > 0) addProbe(value, value.id() >= forwardValues);
      }
    }
  }

  Values trainedStatesOf(const Graph& graph) const {
    Values states;
    for (const Node* node : graph.nodes()) {
      if (node->op != Op::State) continue;
      if (rank_.plan().states.at(node->attributes.text("name")).kind == StateKind::TrainedWeight) {
        states.push_back(node->result());
      }
    }
    return states;
  }

  void addProbe(Value value, bool isBackward) {
    const Node& node = value.node();
    Witness& witness = witnesses_[value.id()];
    witness.op = node.op;
    witness.origin = node.op == Op::Input || node.op == Op::State ? node.attributes.text("name") : node.origin;
    witness.isBackward = isBackward;
    for (const Value operand : node.operands) {
      witness.operands.push_back(operand.id());
      witness.followsWeights |= witnesses_[operand.id()].followsWeights;
    }
    // A table's gradient would take as much memory again as the table.
    const bool onlyMoves = (isView(node.op) && node.op != Op::Slice) || (isBackward && node.op == Op::ScatterAdd);
    witness.isProbed = !onlyMoves;
    if (witness.isProbed) value.graph().outputs.push_back({std::to_string(value.id()), probe(value)});
  }

  /// Goes back from what the step needed, so that a flaw that came to nothing is never blamed.
  Finding find() const {
    const auto root = std::ranges::find_if(roots_, [&](int id) { return witnesses_[id].flaw != Flaw::None; });
    // If only now the loss has one, that comes of the updates that the step did make.
    if (root == roots_.end() || (root == roots_.begin() && std::isfinite(fault_.totals.lossSum))) return {};
    int reader = *root;
    int source = *root;
    while (const std::optional<int> earlier = worstOperandOf(witnesses_[source])) {
      if (witnesses_[source].isProbed) reader = source;
      source = *earlier;
    }
    const std::string text = describe(witnesses_[source], witnesses_[reader]);
    return text.empty() ? Finding() : Finding{source, text};
  }

  std::optional<int> worstOperandOf(const Witness& witness) const {
    if (witness.operands.empty()) return std::nullopt;
    const int worst = std::ranges::max(
        witness.operands, {}, [&](int id) { return std::pair(witnesses_[id].flaw, witnesses_[id].followsWeights); });
    const Flaw harmless = takesMasks(witness.op) ? Flaw::MinusInfinity : Flaw::None;
    return witnesses_[worst].flaw > harmless ? std::optional(worst) : std::nullopt;
  }

  static std::string nodeOf(const Witness& witness) {
    return (witness.isBackward ? "the gradient of " : "") + witness.origin;
  }

  std::string describe(const Witness& source, const Witness& reader) const {
    if (!isLeaf(source.op)) {
      return fmt::format("{} produced {}. {}", nodeOf(source), nameOf(source.flaw),
                         fault_.step > 1
                             ? formatMessage("If the loss had been rising, try a lower --lr, or --clip-norm.")
                             : "Check what the data makes of that node's inputs.");
    }
    const std::string reading = fmt::format("{} read {} from", nodeOf(reader), nameOf(source.flaw));
    if (source.op == Op::Constant) return reading + " a constant. Check the model's file.";
    if (source.op == Op::State)
      return fmt::format("{} the weight \"{}\". Check the model's file.", reading, source.origin);
    // The other Inputs hold what other micro-batches have computed.
    if (!data_.arrays().contains(source.origin)) return "";
    return fmt::format("{} {}: array \"{}\"{}. Correct or remove it.", reading, data_.path(), source.origin,
                       firstExampleWith(source));
  }

  std::string firstExampleWith(const Witness& input) const {
    if (!data_.hasRowPerExample(input.origin)) return "";
    const auto isFlaw = [&](double x) { return !std::isfinite(x) && flawFrom(x < 0 ? 1 : x) == input.flaw; };
    for (const int64_t example : fault_.examples.examples) {
      if (std::ranges::any_of(data_.rows(input.origin, Ints{example}).reals(), isFlaw)) {
        return fmt::format(", example {}", example);
      }
    }
    return "";
  }

  Rank& rank_;
  const StepFault& fault_;
  const Dataset& data_;
  std::vector<Witness> witnesses_;  // By value id.
  std::vector<int> roots_;          // The loss, the statistics, and the gradients.
};

std::string findCause(Rank& rank, const StepFault& fault) {
  Diagnosis diagnosis(rank, fault);
  for (const Chunk run : rank.plan().batching.runsOf(fault.examples.size())) {
    const Batch whole = fault.batchOf(run);
    for (const Batch& batch : whole.microBatches.empty() ? std::vector{whole} : whole.microBatches) {
      std::string cause = diagnosis.examine(batch);
      if (!cause.empty()) return cause;
    }
  }
  return "";
}

}  // namespace

void rejectFault(Rank& rank, const StepFault& fault) {
  std::string cause;
  // The probes may not fit in memory, and then the fault is still what has to be reported.
  rank.communicator().attempt([&] { cause = findCause(rank, fault); });
  const std::string cure =
      rank.plan().options.skip_nonfinite ? "" : formatMessage(" --skip-nonfinite would skip such steps.");
  if (!std::isfinite(fault.totals.lossSum)) {
    reject("step {}: the loss is not finite{}{}", fault.step,
           cause.empty() ? formatMessage(". Try a lower --lr, or --clip-norm.") : ": " + cause, cure);
  }
  if (!cause.empty()) reject("step {}: a gradient or a running statistic is not finite: {}{}", fault.step, cause, cure);
  if (!std::isfinite(fault.totals.gradientNorm.value_or(0))) {
    reject("step {}: the norm of the gradients is not finite. Try a lower --lr.{}", fault.step, cure);
  }
  reject("step {}: the gradient or the update of \"{}\" is infinite or NaN. Try a lower --lr, or --clip-norm.",
         fault.step, fault.weight);
}

}  // namespace onnxfit
