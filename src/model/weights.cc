#include "model/weights.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "base/glob.h"
#include "base/measures.h"
#include "base/random.h"
#include "model/fixed_zeros.h"
#include "model/tensor_uses.h"
#include "onnx/importer.h"
#include "onnx/inlining.h"
#include "onnx/packed.h"

namespace onnxfit {
namespace {

using Role = StoredTensor::Role;

constexpr const char* kAdded = "added for this run";

void addAliases(StoredTensor& tensor, const TensorUses& uses) {
  if (!isAnonymous(tensor.name)) return;
  for (const TensorUses::Use& use : uses.finalUses(uses.directUses(tensor.name))) {
    for (const std::string& alias : {sourceName(use, tensor.value), use.node->name}) {
      if (!alias.empty() && std::ranges::count(tensor.aliases, alias) == 0) tensor.aliases.push_back(alias);
    }
  }
}

StoredTensor describe(const TensorUses& uses, const std::string& name, const Tensor& value) {
  auto [kind, reason] = uses.judge(name, value, uses.directUses(name));
  const Role role = kind == TensorKind::Parameter   ? Role::Trained
                    : kind == TensorKind::Statistic ? Role::Statistic
                                                    : Role::Constant;
  StoredTensor tensor{.name = name, .value = value, .role = role, .reason = std::move(reason)};
  if (kind != TensorKind::Constant) addAliases(tensor, uses);
  return tensor;
}

/// Quantisers also round masks and the scaling of inputs, so levels are judged by their real values, as floats are. A
/// layer's large weight is spared that.
Verdict judgeLevels(const TensorUses& uses, const std::string& name, const QuantisedUse& use) {
  constexpr int64_t kLargestJudged = 1 << 12;
  if (!use.grid) return {TensorKind::Fixed, "quantised values, not all read by the same stored scales"};
  if (use.isWeight && elementCount(use.grid->shape) > kLargestJudged && !uses.directUses(name).empty())
    return {TensorKind::Parameter, "quantised weight"};
  Verdict verdict = uses.judge(name, use.grid->decode(), uses.directUses(name));
  if (use.isWeight && verdict.reason.starts_with("setting")) verdict = {TensorKind::Parameter, "weight"};
  return {verdict.kind, "quantised " + verdict.reason};
}

/// As States, these are held once for all executables, and are never folded to floats. `everyUse` has all readers,
/// since a shadow must serve each.
std::optional<StoredTensor> describeIfQuantised(const TensorUses& uses, const TensorUses& everyUse,
                                                const std::string& name, const onnx::TensorRecord& record) {
  const std::optional<TensorType> unpacked = onnx::fourBitType(record);
  if (!unpacked && !record.unsupported.empty()) return std::nullopt;
  const QuantisedUse use = findQuantisedUse(everyUse, name, record);
  if (use.kind == QuantisedUse::Kind::None) return std::nullopt;
  StoredTensor tensor{
      .name = name, .value = record.value, .role = Role::Frozen, .isQuantised = true, .unpacked = unpacked};
  if (use.kind == QuantisedUse::Kind::Scale || (!unpacked && record.value.rank() == 0)) {
    tensor.reason =
        use.kind != QuantisedUse::Kind::Scale ? "quantised scalar" : "scale or zero point of quantised values";
    if (!unpacked && record.value.size() <= 1) tensor.role = Role::Constant;
    return tensor;
  }
  auto [kind, reason] = judgeLevels(uses, name, use);
  tensor.reason = std::move(reason);
  tensor.isStuck = !use.grid && use.isWeight && !uses.directUses(name).empty();
  if (kind != TensorKind::Parameter) return tensor;
  tensor.role = Role::Trained;
  tensor.grid = use.grid;
  addAliases(tensor, uses);
  return tensor;
}

/// Rounding makes zeros too, but about as many as of each level beside them.
bool hasPrunedLevels(const Grid& grid) {
  constexpr int64_t kSample = 4096;
  const int64_t size = elementCount(grid.shape);
  if (grid.shape.size() < 2 || size < kSample / 16 || grid.zeros.bits > 0 || !isUniform(grid.zeros.data)) return false;
  int64_t zeros = 0;
  int64_t neighbours = 0;
  for (int64_t i = 0; i < kSample; ++i) {
    const double level = std::abs(grid.levels.at(static_cast<int64_t>(mixBits(i) % size)) - grid.zeros.at(0));
    zeros += level == 0 ? 1 : 0;
    neighbours += level == 1 ? 1 : 0;
  }
  return 4 * zeros > kSample && zeros > 4 * neighbours && zeros < kSample;
}

/// Ties `copy` to `original` if the exporter must have made one from the other. Two tensors that both have names from
/// the source are separate parameters, however equal.
bool tryTie(StoredTensor& original, StoredTensor& copy) {
  const bool isSame = isAnonymous(copy.name) && copy.value == original.value;
  if (!isSame && (copy.value == original.value || !isTransposeOf(original.value, copy.value))) return false;
  copy.tiedTo = original.name;
  copy.isTransposedCopy = !isSame;
  copy.reason = fmt::format("{}copy of \"{}\", trained as one with it", isSame ? "" : "transposed ", original.name);
  original.aliases.push_back(copy.name);
  std::ranges::copy(copy.aliases, back_inserter(original.aliases));
  return true;
}

void findTies(StoredTensors& tensors, const onnx::Model& model) {
  // Transposing keeps a matrix's size and its first and last elements.
  std::map<std::tuple<int64_t, uint64_t, uint64_t>, std::vector<StoredTensor*>> lookAlikes;
  const auto bitsOf = [](double number) { return std::bit_cast<uint64_t>(number); };  // NaN has no order.
  for (StoredTensor& tensor : tensors) {
    const Tensor& value = tensor.value;
    if (tensor.role != Role::Trained || tensor.isQuantised || isUniform(value)) continue;
    lookAlikes[{value.size(), bitsOf(value.real(0)), bitsOf(value.real(value.size() - 1))}].push_back(&tensor);
    if (value.type().bytes() > 1 << 20) model.releasePages();
  }
  for (auto& [key, group] : lookAlikes) {
    // A lookup table stays the original, because lookups want its rows contiguous.
    std::ranges::stable_sort(group, {}, [](const StoredTensor* tensor) {
      return std::pair(isAnonymous(tensor->name), !tensor->reason.ends_with("Gather"));
    });
    for (size_t copy = 1; copy < group.size(); ++copy) {
      for (size_t original = 0; original < copy; ++original) {
        if (group[original]->tiedTo.empty() && tryTie(*group[original], *group[copy])) break;
      }
    }
  }
}

void setRole(StoredTensor& tensor, Role role, const std::string& reason) {
  if (tensor.role != role && tensor.tiedTo.empty()) tensor.reason = reason;
  tensor.role = role;
}

bool isWeight(const StoredTensor& tensor) {
  return (!tensor.isQuantised || tensor.grid) && (tensor.role == Role::Trained || tensor.role == Role::Frozen);
}

StoredTensors describeAll(const onnx::Model& model, const onnx::Model& inlined, onnx::Names outputs,
                          const TensorUses& uses) {
  const onnx::Names own = model.graph.outputNames();
  std::optional<TensorUses> everyUse;
  const bool hasLevels = std::ranges::any_of(model.graph.initializers, [](const onnx::TensorRecord& record) {
    return byteSize(record.value.dtype()) == 1 && record.value.size() > 1;
  });
  if (hasLevels && outputs != own) {
    outputs.insert(outputs.end(), own.begin(), own.end());
    everyUse.emplace(inlined, outputs);
  }
  StoredTensors tensors;
  const auto add = [&](const std::string& name, const onnx::TensorRecord& record) {
    if (std::optional<StoredTensor> quantised = describeIfQuantised(uses, everyUse ? *everyUse : uses, name, record)) {
      tensors.push_back(*std::move(quantised));
    } else if (record.unsupported.empty() && isFloat(record.value.dtype())) {
      tensors.push_back(describe(uses, name, record.value));
    }
    // Judging samples a tensor all over, which would bring the whole file into memory.
    if (record.value.type().bytes() > 1 << 20) model.releasePages();
  };
  for (const onnx::TensorRecord& initializer : model.graph.initializers) add(initializer.name, initializer);
  for (const onnx::NodeRecord& node : model.graph.nodes) {
    const onnx::AttributeRecord* value = node.qualifiedType() == "Constant" ? node.attribute("value") : nullptr;
    if (value != nullptr && value->tensor && node.outputs.size() == 1) add(node.outputs[0], *value->tensor);
  }
  findTies(tensors, model);
  return tensors;
}

void selectZeros(StoredTensors& tensors, const onnx::Names& globs) {
  for (const std::string& glob : globs) requireMatch(tensors, "--train-zeros", glob);
  for (StoredTensor& tensor : tensors) {
    if (tensor.matchesAny(globs)) {
      tensor.isPruned = false;
      tensor.padding = {};
    }
    if (tensor.role != Role::Trained || !tensor.isState()) continue;
    if (tensor.isPruned) tensor.reason += ", pruned: its zeros stay zero";
    if (tensor.padding.size() > 0) tensor.reason += ", padded: the converter's zeros stay zero";
  }
}

}  // namespace

bool isTransposeOf(const Tensor& a, const Tensor& b) {
  if (a.rank() != 2 || a.dtype() != b.dtype() || b.shape() != Shape{a.shape()[1], a.shape()[0]}) return false;
  // In blocks, so that neither tensor is read a cache line per element.
  constexpr int64_t kBlock = 64;
  const int64_t rows = a.shape()[0];
  const int64_t columns = a.shape()[1];
  for (int64_t first = 0; first < rows; first += kBlock) {
    const int64_t count = std::min(kBlock, rows - first);
    if (a.strided({count, columns}, {columns, 1}, first * columns) != b.strided({count, columns}, {1, rows}, first)) {
      return false;
    }
  }
  return true;
}

bool StoredTensor::matches(const std::string& glob) const {
  return matchesGlob(glob, name) ||
         std::ranges::any_of(aliases, [&](const std::string& alias) { return matchesGlob(glob, alias); });
}

bool StoredTensor::matchesAny(const onnx::Names& globs) const {
  return std::ranges::any_of(globs, [&](const std::string& glob) { return matches(glob); });
}

StoredTensors findWeights(const onnx::Model& model, const onnx::Names& outputs) {
  const onnx::Model inlined = onnx::withCallsInlined(model);
  const TensorUses uses(inlined, outputs);
  StoredTensors tensors = describeAll(model, inlined, outputs, uses);
  // PyTorch's recurrent layers have both of ONNX's biases.
  const bool mayBePadded = !isFromPyTorch(model);
  for (StoredTensor& tensor : tensors) {
    if (tensor.role != Role::Trained) continue;
    if (tensor.grid) continue;
    const std::vector<TensorUses::Use> readers = uses.finalUses(uses.directUses(tensor.name));
    tensor.isPruned = isPruned(tensor.value, readers);
    if (mayBePadded) tensor.padding = findBiasPadding(tensor.value, readers);
    model.releasePages();
  }
  return tensors;
}

const StoredTensor& originalOf(const StoredTensor& tensor, const StoredTensors& tensors) {
  return tensor.tiedTo.empty() ? tensor : *std::ranges::find(tensors, tensor.tiedTo, &StoredTensor::name);
}

StoredTensors frozenWeights(const onnx::Model& model, const onnx::Names& outputs) {
  const onnx::Model inlined = onnx::withCallsInlined(model);
  StoredTensors tensors = describeAll(model, inlined, outputs, TensorUses(inlined, outputs));
  for (StoredTensor& tensor : tensors) {
    if (tensor.role != Role::Constant) tensor.role = Role::Frozen;
  }
  return tensors;
}

TensorType stateType(const StoredTensor& tensor) {
  constexpr int64_t kSmallestNarrow = 1 << 14;
  if (tensor.hasShadow()) return {DType::F32, tensor.grid.value().shape};
  const Tensor& value = tensor.value;
  const bool staysNarrow = tensor.role == Role::Frozen && value.rank() == 2 && value.size() >= kSmallestNarrow;
  return {staysNarrow ? value.dtype() : onnx::computeType(value.dtype()), value.shape()};
}

int64_t StoredTensor::bits() const {
  if (!grid) return isStuck ? 8 * byteSize(value.dtype()) : 0;
  return grid->levels.bits > 0 ? grid->levels.bits : 8 * byteSize(value.dtype());
}

Tensor StoredTensor::asInFile(const Tensor& state) const {
  return hasShadow() ? grid.value().encode(state) : state.converted(value.dtype());
}

Tensor StoredTensor::asState(const Tensor& stored) const {
  if (!hasShadow()) return stored.converted(stateType(*this).dtype);
  Grid filled = grid.value();
  filled.levels.data = stored;
  return filled.decode();
}

void requireMatch(const StoredTensors& tensors, const std::string& flag, const std::string& glob) {
  if (std::ranges::none_of(tensors, [&](const StoredTensor& tensor) { return tensor.matches(glob); })) {
    reject("{} \"{}\" matches no tensor of the model. `onnxfit inspect` lists their names.", spellOptions(flag), glob);
  }
}

void selectWeights(StoredTensors& tensors, const WeightOptions& options, const onnx::Names& added, bool freezesModel) {
  for (StoredTensor& tensor : tensors) {
    if ((freezesModel || !options.train.empty()) && isWeight(tensor))
      setRole(tensor, Role::Frozen, "not matched by --train");
  }
  for (const std::string& glob : options.train) {
    requireMatch(tensors, "--train", glob);
    // A glob that is aimed at weights does not sweep up the masks and epsilons beside them.
    const bool findsWeights = std::ranges::any_of(
        tensors, [&](const StoredTensor& tensor) { return isWeight(tensor) && tensor.matches(glob); });
    for (StoredTensor& tensor : tensors) {
      if (tensor.isQuantised && !tensor.grid) continue;
      if (tensor.matches(glob) && (isWeight(tensor) || !findsWeights || tensor.name == glob)) {
        setRole(tensor, Role::Trained, "matched by --train");
      }
    }
  }
  for (const std::string& glob : options.freeze) {
    requireMatch(tensors, "--freeze", glob);
    for (StoredTensor& tensor : tensors) {
      if (tensor.role != Role::Constant && tensor.matches(glob)) setRole(tensor, Role::Frozen, "matched by --freeze");
    }
  }
  for (StoredTensor& tensor : tensors) {
    const bool isAdded = tensor.role != Role::Statistic && std::ranges::count(added, tensor.name) > 0;
    if (isAdded) setRole(tensor, Role::Trained, kAdded);
    if (!tensor.tiedTo.empty()) tensor.role = std::ranges::find(tensors, tensor.tiedTo, &StoredTensor::name)->role;
    if (!tensor.hasShadow()) continue;
    Grid& grid = tensor.grid.value();
    grid.range = grid.findRange();
    tensor.isPruned = hasPrunedLevels(grid);
  }
  selectZeros(tensors, options.train_zeros);
}

std::string flagsToTrain(const StoredTensors& tensors, const WeightOptions& options, bool freezesModel,
                         const std::function<bool(const std::string&)>& didTrain) {
  onnx::Names flags;
  bool addsAny = false;
  for (const StoredTensor& tensor : tensors) {
    const bool trains = tensor.role == Role::Trained;
    if (!tensor.tiedTo.empty() || tensor.role == Role::Statistic || trains == didTrain(tensor.name)) continue;
    if (trains ? tensor.reason == kAdded : tensor.matchesAny(options.freeze)) return "";
    flags.push_back(trains ? formatMessage("--freeze '{}'", tensor.name) : formatMessage("--train '{}'", tensor.name));
    addsAny |= !trains;
  }
  // The first --train would freeze all other weights.
  if (addsAny && options.train.empty() && !freezesModel) flags.insert(flags.begin(), formatMessage("--train '*'"));
  return fmt::format("{}", fmt::join(flags, " "));
}

}  // namespace onnxfit
