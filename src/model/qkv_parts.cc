#include "model/qkv_parts.h"

#include <algorithm>
#include <numeric>

namespace onnxfit {
namespace {

using onnx::Definition;
using onnx::NameIndex;
using onnx::NodeRecord;
using Nodes = std::vector<const NodeRecord*>;

/// Stands for any sizes that the data decides, as in a Reshape's target.
constexpr int64_t kUnknown = -1;

/// The integers of a shape, an index or a bound, as far as the file has them.
Ints integersOf(const Definition& tensor, int depth = 4) {
  constexpr int64_t kMost = 16;
  if (tensor.stored != nullptr && tensor.stored->value.size() <= kMost) return tensor.stored->value.integers();
  if (tensor.is({"Constant"}) && tensor.node->attributes.size() == 1) return tensor.node->attributes[0].ints;
  if (depth > 0 && tensor.is({"Identity", "Cast", "Unsqueeze", "Reshape"}))
    return integersOf(tensor.operand(0), depth - 1);
  if (depth == 0 || !tensor.is({"Concat"}) || std::ssize(tensor.node->inputs) > kMost) return {kUnknown};
  Ints all;
  for (size_t i = 0; i < tensor.node->inputs.size(); ++i) all = joined(all, integersOf(tensor.operand(i), depth - 1));
  return all;
}

/// A list that older opsets keep in an attribute and newer ones in an input. Empty if the node has neither.
Ints listOf(const NameIndex& scope, const NodeRecord& node, std::string_view attribute, size_t position) {
  if (const onnx::AttributeRecord* found = node.attribute(attribute)) return found->ints;
  const bool isGiven = position < node.inputs.size() && !node.inputs[position].empty();
  return isGiven ? integersOf(scope.find(node.inputs[position])) : Ints();
}

/// Three pieces of a tensor, side by side along one axis.
struct Cut {
  onnx::Names pieces;
  int64_t axis = 0;
  Ints starts;  ///< Empty for thirds.
};

std::optional<Cut> cutBySplit(const NameIndex& scope, const NodeRecord& split) {
  const Ints sizes = listOf(scope, split, "split", 1);
  if (split.outputs.size() != 3 || (!sizes.empty() && sizes.size() != 3)) return std::nullopt;
  if (std::ranges::any_of(sizes, [](int64_t size) { return size < 1 || size > INT32_MAX; })) return std::nullopt;
  return Cut{split.outputs, split.integer("axis", 0), sizes.empty() ? Ints() : Ints{0, sizes[0], sizes[0] + sizes[1]}};
}

/// By three Slice or Gather nodes.
std::optional<Cut> cutByPicks(const NameIndex& scope, const Nodes& picks) {
  std::map<int64_t, std::string> pieces;
  std::set<int64_t> axes;
  for (const NodeRecord* pick : picks) {
    if (!pick->is({"Slice", "Gather"})) return std::nullopt;
    const Ints start = listOf(scope, *pick, "starts", 1);
    const Ints axis = pick->type == "Slice" ? listOf(scope, *pick, "axes", 3) : Ints{pick->integer("axis", 0)};
    const Ints step = listOf(scope, *pick, "steps", 4);
    if (start.size() != 1 || axis.size() != 1 || (!step.empty() && step != Ints{1})) return std::nullopt;
    pieces[start[0]] = pick->outputs.at(0);
    axes.insert(axis[0]);
  }
  if (pieces.size() != 3 || axes.size() != 1 || pieces.begin()->first != 0) return std::nullopt;
  Cut cut{.axis = *axes.begin()};
  for (const auto& [start, piece] : pieces) {
    cut.starts.push_back(start);
    cut.pieces.push_back(piece);
  }
  return cut;
}

/// How a layer's result has been rearranged.
struct Arrangement {
  void follow(const NameIndex& scope, const NodeRecord& node) {
    const onnx::AttributeRecord* perm = node.attribute("perm");
    if (node.type == "Reshape") {
      shape = listOf(scope, node, "shape", 1);
      order = range(0, std::ssize(shape));
    } else if (perm != nullptr && std::ranges::is_permutation(perm->ints, order)) {
      order = permuted(order, perm->ints);
    } else if (node.is({"Transpose", "Squeeze", "Unsqueeze"})) {
      order.clear();
    }
  }

  /// The axis of `shape` that a cut goes along. Failing all else, that is the last of size 3.
  int64_t axisOf(const Cut& cut, int64_t width) const {
    const int64_t rank = std::ssize(shape);
    if (rank == 0 || shape.back() == width) return rank - 1;
    if (!order.empty() && cut.axis >= -rank && cut.axis < rank) return order[(cut.axis + rank) % rank];
    return shape.rend() - std::find(shape.rbegin(), shape.rend(), 3) - 1;
  }

  Shape shape;  ///< The last Reshape's target.
  Ints order;   ///< Of those axes by now. Empty if that is not known.
};

/// Parts in the ratio of `sizes`, which fill each of `groups` runs.
QkvParts inRatio(const std::string& roles, const Ints& sizes, int64_t width, int64_t groups = 1) {
  const auto fits = [&](int64_t size) { return size > 0 && size <= width; };
  if (roles.size() != 3 || sizes.size() != 3 || !std::ranges::all_of(sizes, fits)) return {};
  const int64_t total = std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
  if (width % groups != 0 || width / groups % total != 0) return {};
  const int64_t unit = width / groups / total;
  QkvParts parts;
  for (int64_t i = 0, first = 0; i < 3; first += sizes[i++] * unit)
    parts.push_back({roles[i], first, sizes[i] * unit, groups});
  std::ranges::sort(parts, {}, [](const QkvPart& part) { return std::string_view("qkv").find(part.role); });
  return parts;
}

QkvParts partsOfCut(const Cut& cut, const std::string& roles, const Arrangement& arrangement, int64_t width) {
  const Shape& shape = arrangement.shape;
  const int64_t axis = arrangement.axisOf(cut, width);
  if (axis < 0 || shape[axis] < 3 || shape[axis] > width) return {};
  if (!cut.starts.empty() && cut.starts[2] >= shape[axis]) return {};
  // The columns of one run. If the data decides some, the run is the whole unless a count of heads comes before it.
  int64_t run = 1;
  for (int64_t i = axis; i < std::ssize(shape) && run > 0; ++i)
    run = shape[i] > 0 && shape[i] <= width / run ? run * shape[i] : 0;
  if (run == 0 && (axis == 0 || shape[axis - 1] <= 0)) run = width;
  if (run == 0 || width % run != 0) return {};
  const Ints& at = cut.starts;
  return inRatio(roles, at.empty() ? Ints(3, 1) : Ints{at[1], at[2] - at[1], shape[axis] - at[2]}, width, width / run);
}

/// For an attention node that takes all three in its first input.
QkvParts partsOfPackedInput(const NodeRecord& node, int64_t width) {
  if (node.inputs.size() > 1 && !node.inputs[1].empty()) return {};
  const int64_t heads = node.integer("num_heads", 0);
  const int64_t shared = node.integer("kv_num_heads", 0);
  if (node.type == "GroupQueryAttention") return inRatio("qkv", {heads, shared, shared}, width);
  return heads > 0 ? inRatio("qkv", {1, 1, 1}, width, heads) : QkvParts();
}

}  // namespace

QkvFinder::QkvFinder(const NameIndex& scope) : scope_(scope) {
  for (const NodeRecord& node : scope.graph().nodes) {
    if (node.is({"Shape", "Size"}) || node.outputs.empty()) continue;
    for (size_t position = 0; position < node.inputs.size(); ++position) {
      if (!node.inputs[position].empty()) readers_[node.inputs[position]].push_back({&node, position});
    }
  }
}

const std::vector<QkvFinder::Reader>& QkvFinder::readersOf(const std::string& name) const {
  static const std::vector<Reader> kNone;
  const auto found = readers_.find(name);
  return found == readers_.end() ? kNone : found->second;
}

// Norms, rotation and a cache may lie on the way.
QkvFinder::Reader QkvFinder::firstProductAfter(const std::string& name) const {
  constexpr size_t kMostTensors = 64;
  onnx::Names queue = {name};
  for (size_t next = 0; next < std::min(queue.size(), kMostTensors); ++next) {
    for (const Reader& reader : readersOf(queue[next])) {
      const NodeRecord& node = *reader.node;
      if (node.is({"MatMul", "FusedMatMul", "Einsum"}) || node.type.ends_with("Attention")) return reader;
      for (const std::string& output : node.outputs) {
        if (std::ranges::count(queue, output) == 0) queue.push_back(output);
      }
    }
  }
  return {};
}

// The queries and the keys meet in one product. Any other cut in three, such as a GRU's gates, gives no roles.
std::string QkvFinder::rolesOf(const onnx::Names& pieces) const {
  std::vector<Reader> products;
  for (const std::string& piece : pieces) products.push_back(firstProductAfter(piece));
  std::string roles;
  for (const Reader& product : products) {
    if (product.node == nullptr || product.position > 2) return "";
    roles += std::ranges::count(products, product.node, &Reader::node) > 1 ? "qkv"[product.position] : 'v';
  }
  return std::ranges::is_permutation(roles, std::string_view("qkv")) ? roles : "";
}

QkvParts QkvFinder::partsOf(const NodeRecord& layer, int64_t outputWidth) const {
  if (layer.type == "Attention") {
    const onnx::AttributeRecord* sizes = layer.attribute("qkv_hidden_sizes");
    return inRatio("qkv", sizes != nullptr ? sizes->ints : Ints(3, 1), outputWidth);
  }
  constexpr int kMostMoves = 12;
  Arrangement arrangement{.shape = {outputWidth}};
  const NodeRecord* last = &layer;
  for (int moves = 0; moves < kMostMoves; ++moves) {
    Nodes next;
    for (const Reader& reader : readersOf(last->outputs[0])) next.push_back(reader.node);
    if (next.size() != 1 || next[0]->type == "Split") {
      const std::optional<Cut> cut = next.size() == 1 ? cutBySplit(scope_, *next[0]) : cutByPicks(scope_, next);
      return cut ? partsOfCut(*cut, rolesOf(cut->pieces), arrangement, outputWidth) : QkvParts();
    }
    last = next[0];
    if (last->is({"GroupQueryAttention", "MultiHeadAttention"})) return partsOfPackedInput(*last, outputWidth);
    if (!last->is({"Add", "Clip", "Cast", "Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze"})) break;
    arrangement.follow(scope_, *last);
  }
  return {};
}

onnx::Names namesOfPart(const std::string& fusedName, char role) {
  size_t at = std::string::npos;
  size_t length = 0;
  for (const std::string_view word : {"qkv_proj", "query_key_value", "c_attn", "in_proj", "qkv"}) {
    if (at != std::string::npos) break;
    at = fusedName.rfind(word);
    length = word.size();
  }
  const std::string letter(1, role);
  const std::string whole = role == 'q' ? "query" : role == 'k' ? "key" : "value";
  onnx::Names names;
  for (const std::string& word : {letter + "_proj", letter + "_lin", whole}) {
    names.push_back(at == std::string::npos ? fusedName + "." + word
                                            : std::string(fusedName).replace(at, length, word));
  }
  return names;
}

}  // namespace onnxfit
