#include "rows/pack.h"

#include <algorithm>

#include "ir/attention.h"
#include "ir/builder.h"
#include "ir/rewrite.h"

namespace onnxfit {
namespace {

/// How a value is wanted, or held. Its digits are those of the whole value.
struct Form {
  struct Cut {
    Digit position;
    Chunk window;
    bool operator==(const Cut&) const = default;
  };

  bool operator==(const Form&) const = default;
  bool isWhole() const { return !list && cuts.empty(); }

  std::optional<int> list;  ///< If it is packed, along `axes`.
  RowAxes axes;
  std::vector<Cut> cuts;  ///< If it is trimmed: the outermost first.
};

/// Bounds the stack in a chain of views.
constexpr int kDeepestView = 32;

class Packer {
 public:
  Packer(const RowDemand& demand, const RowLayout& layout, int64_t examples)
      : demand_(demand),
        layout_(layout),
        examples_(examples),
        held_(demand.graph.valueCount()),
        viewDepth_(demand.nodes.size()) {}

  Graph run() {
    for (size_t id = 0; id < demand_.nodes.size(); ++id) add(*demand_.graph.nodes()[id]);
    for (const auto& [name, value] : demand_.graph.outputs) result_.outputs.push_back({name, fetch(value, {})});
    for (const auto& [name, value] : demand_.graph.updates) result_.updates.push_back({name, fetch(value, {})});
    return withoutDeadNodes(std::move(result_));
  }

 private:
  struct Held {
    Form form;
    Value value;
  };

  Form trimmed(const std::vector<RowAxes>& all) const {
    Form form;
    for (const RowAxes& axes : all) {
      if (layout_.windows.contains(axes.grid())) form.cuts.push_back({axes.position, layout_.windowOf(axes.grid())});
    }
    std::ranges::sort(form.cuts, std::greater(), &Form::Cut::position);
    return form;
  }

  Form trimmed(const Demands& demands) const {
    std::vector<RowAxes> all;
    for (const Demand& demand : demands) all.push_back(demand.axes);
    return trimmed(all);
  }

  /// A list that would save too little leaves its values trimmed.
  Form packed(const Demands& demands) const {
    const bool isListed = demands.size() == 1 && layout_.capacities.contains(layout_.lists[demands[0].set]);
    return isListed ? Form{layout_.lists[demands[0].set], demands[0].axes} : trimmed(demands);
  }

  const Shape& gridOf(int list) const { return demand_.sets[list].grid; }
  Shape packedGrid(int list) const { return {layout_.groups, layout_.capacities.at(list)}; }
  Shape trimmedGrid(int list) const { return {gridOf(list)[0], layout_.windowOf(gridOf(list)).count}; }

  Shape shapeOf(Value x, const Form& form) const {
    if (form.list) return form.axes.resize(x.shape(), packedGrid(*form.list));
    Shape shape = x.shape();
    for (const auto& [position, window] : form.cuts) shape = RowAxes{{}, position}.resize(shape, {1, window.count});
    return shape;
  }

  Value indexOf(RowIndex index, int list) {
    const Shape grid = index >= RowIndex::Places ? trimmedGrid(list) : packedGrid(list);
    return input(result_, nameOf(index, list), {DType::I64, {elementCount(grid)}});
  }

  /// The attributes of a lookup that stays within each replica. Data and indices are either packed, or by example.
  Attributes localLookup(bool isDataPacked, bool areIndicesPacked) const {
    Attributes attributes = {{"axis", int64_t{0}}};
    const auto units = [&](bool isPacked) { return isPacked ? layout_.groups : examples_; };
    if (layout_.groups > 1) attributes.set("local", Ints{units(isDataPacked), units(areIndicesPacked)});
    return attributes;
  }

  void add(const Node& node) {
    // Views and random numbers are made in whatever form they are read.
    if (isView(node.op)) viewDepth_[node.id] = viewDepth_[node.operands[0].node().id] + 1;
    if (node.op == Op::Random || (isView(node.op) && viewDepth_[node.id] < kDeepestView)) return;
    viewDepth_[node.id] = 0;
    const NodeRows& rows = demand_.nodes[node.id];
    Storage storage = isView(node.op) ? Storage::Whole : rows.storage;
    if (storage == Storage::Packed && node.op == Op::Attention) {
      if (packed(rows.result).list && packed(rows.operands[1]).list) return addAttention(node, rows);
      storage = Storage::Whole;
    }
    if (storage == Storage::Whole && addPooling(node)) return;

    const auto formFor = [&](const Demands& demands) {
      return storage == Storage::Packed ? packed(demands) : storage == Storage::Trimmed ? trimmed(demands) : Form();
    };
    Values operands;
    for (const Value operand : node.operands)
      operands.push_back(fetch(operand, formFor(rows.operands[operands.size()])));
    const Form form = formFor(rows.result);
    for (const Value result : compute(node, operands, form).results())
      held_[node.firstValueId + result.index()] = {{form, result}};
  }

  const Node& compute(const Node& node, const Values& operands, const Form& form) {
    Types types = node.types;
    types[0].shape = shapeOf(node.result(), form);
    result_.setOrigin(node.origin);
    return result_.add(node.op, operands, node.attributes, types);
  }

  void addAttention(const Node& node, const NodeRows& rows) {
    Values operands;
    for (size_t i = 0; i < node.operands.size(); ++i)
      operands.push_back(fetch(node.operands[i], packed(rows.operands[i])));
    const int queries = layout_.lists[rows.result[0].set];
    const int keys = layout_.lists[rows.operands[1][0].set];
    result_.setOrigin(node.origin);
    operands.insert(operands.begin() + countAttentionTensors(node.op),
                    {reshape(indexOf(RowIndex::Owners, queries), gridOf(queries)),
                     reshape(indexOf(RowIndex::Places, keys), gridOf(keys))});
    Attributes attributes = node.attributes;
    if (keys == layout_.sharedList) attributes.set("shared", int64_t{1});
    if (layout_.groups > 1) attributes.set("local", Ints{layout_.groups, examples_});
    held_[node.firstValueId] = {{packed(rows.result), apply(Op::PackedAttention, operands, attributes)}};
  }

  /// A sum over the positions adds up the packed rows, since the others would be zeros.
  bool addPooling(const Node& node) {
    if (node.op != Op::ReduceSum || held_[node.operands[0].id()].empty()) return false;
    const Value x = node.operands[0];
    const auto [form, rows] = held_[x.id()][0];
    const Ints& axes = node.attributes.ints("axes");
    if (!form.list || form.list == layout_.sharedList || axes.size() != 1 ||
        Digit::ofAxis(x.shape(), axes[0]) != form.axes.position)
      return false;
    result_.setOrigin(node.origin);
    const Value terms = asRows(rows, form.axes.resized(packedGrid(*form.list)));
    const Value zeros = full(result_, {x.dtype(), {form.axes.sequence.size, terms.dim(1)}}, 0);
    const Value sums =
        apply(Op::ScatterAdd, {zeros, indexOf(RowIndex::Summands, *form.list), terms}, localLookup(false, true));
    held_[node.firstValueId] = {
        {{}, fromRows(sums, form.axes.resized({form.axes.sequence.size, 1}), node.types[0].shape)}};
    return true;
  }

  Value fetch(Value x, const Form& wanted) {
    if (const auto found = std::ranges::find(held_[x.id()], wanted, &Held::form); found != held_[x.id()].end())
      return found->value;
    const bool isLazy = x.op() == Op::Random || viewDepth_[x.node().id] > 0;
    Value value = !isLazy ? Value() : x.op() == Op::Random ? draw(x.node(), wanted) : view(x.node(), wanted);
    if (!value) value = convert(x, isLazy ? Held{{}, fetch(x, {})} : Held(held_[x.id()][0]), wanted);
    held_[x.id()].push_back({wanted, value});
    return value;
  }

  /// Null unless the view can be taken of its operand's rows.
  Value view(const Node& node, const Form& wanted) {
    const Value x = node.operands[0];
    Form form = wanted;
    if (wanted.list) {
      const auto axes = followRows(node, wanted.axes);
      if (!axes) return {};
      form.axes = (*axes)[0];
      if (form.axes.grid() != wanted.axes.grid()) return repeat(node, form.axes, wanted);
    }
    for (Form::Cut& cut : form.cuts) {
      const auto axes = followRows(node, {{}, cut.position});
      if (!axes) return {};
      cut.position = (*axes)[0].position;
    }
    std::erase_if(form.cuts, [](const Form::Cut& cut) { return cut.position.isAbsent(); });
    std::ranges::sort(form.cuts, std::greater(), &Form::Cut::position);
    if (const Value taken = wanted.isWhole() && node.op == Op::Slice ? takePositions(node) : Value()) return taken;
    const Value operand = fetch(x, form);
    result_.setOrigin(node.origin);
    return node.op == Op::Reshape ? reshape(operand, shapeOf(node.result(), wanted))
                                  : compute(node, {operand}, wanted).result();
  }

  /// A packed Broadcast whose operand has only these digits.
  Value repeat(const Node& node, const RowAxes& axes, const Form& wanted) {
    const Value x = node.operands[0];
    const Shape& whole = node.types[0].shape;
    const Shape shape = shapeOf(node.result(), wanted);
    if (axes == RowAxes()) return broadcast(fetch(x, {}), shape);
    // The digit that it lacks must be an axis of its own, which the operand then gains.
    const bool lacksSequence = axes.sequence.isAbsent();
    const Digit lacking = lacksSequence ? wanted.axes.sequence : wanted.axes.position;
    const int64_t axis = lacking.axisIn(whole).value();
    if (Digit::ofAxis(whole, axis) != lacking) return {};
    const int list = wanted.list.value();
    const Shape trimmedSizes = trimmedGrid(list);
    const Form form = lacksSequence && layout_.windows.contains(gridOf(list))
                          ? Form{.cuts = {{axes.position, layout_.windowOf(gridOf(list))}}}
                          : Form();
    const Value table = asRows(fetch(x, form), axes.resized(trimmedSizes));
    result_.setOrigin(node.origin);
    const Value rows = lacksSequence
                           ? gather(table, indexOf(RowIndex::Positions, list), 0)
                           : apply(Op::Gather, {table, indexOf(RowIndex::Sequences, list)}, localLookup(false, true));
    const Shape both = replaced(x.shape(), axis, whole[axis]);
    const Digit gained = Digit::ofAxis(both, axis);
    const auto widened = [&](Digit own) {
      return own.stride < gained.stride ? own : Digit{own.stride * gained.size, own.size};
    };
    const RowAxes digits =
        lacksSequence ? RowAxes{gained, widened(axes.position)} : RowAxes{widened(axes.sequence), gained};
    return broadcast(fromRows(rows, digits.resized(packedGrid(list)), digits.resize(both, packedGrid(list))), shape);
  }

  /// A slice of a few positions, straight from the packed rows. Null for any other.
  Value takePositions(const Node& slice) {
    const Demands& needs = demand_.nodes[slice.id].operands[0];
    const Form form = packed(needs);
    if (!form.list || !demand_.nodes[slice.id].result.empty() ||
        demand_.nodes[slice.operands[0].node().id].storage != Storage::Packed)
      return {};
    const Value x = slice.operands[0];
    const int64_t axis = form.axes.position.axisIn(x.shape()).value();
    const int64_t count = slice.types[0].shape[axis];
    if (replaced(x.shape(), axis, count) != slice.types[0].shape || slice.attributes.ints("step") != Ints(x.rank(), 1))
      return {};
    const int list = *form.list;
    const Value rows = asRows(fetch(x, form), form.axes.resized(packedGrid(list)));
    result_.setOrigin(slice.origin);
    const int64_t first = slice.attributes.ints("start")[axis] - layout_.windowOf(gridOf(list)).first;
    const Value places = flat(sliceAxis(reshape(indexOf(RowIndex::Places, list), trimmedGrid(list)), 1, first, count));
    return fromRows(apply(Op::Gather, {rows, places}, localLookup(true, false)),
                    form.axes.resized({gridOf(list)[0], count}), slice.types[0].shape);
  }

  /// The same random numbers that the whole value has in these rows. Null if they do not lie in runs.
  Value draw(const Node& node, const Form& wanted) {
    const Value key = fetch(node.operands[0], {});
    const Value x = node.result();
    if (wanted.isWhole()) return compute(node, {key}, wanted).result();
    const auto numbersFrom = [&](Value starts, int64_t width) {
      result_.setOrigin(node.origin);
      return apply(Op::Random, {key, starts}, node.attributes, {{DType::F32, joined(starts.shape(), {width})}});
    };
    if (wanted.list) {
      const auto [sequence, position] = wanted.axes;
      const int64_t width = x.size() / (sequence.size * position.size);
      if (std::min(position.stride, sequence.isAbsent() ? width : sequence.stride) != width) return {};
      const Value positions =
          indexOf(RowIndex::Positions, *wanted.list) + static_cast<double>(layout_.windowOf(wanted.axes.grid()).first);
      const Value starts = indexOf(RowIndex::Sequences, *wanted.list) * static_cast<double>(sequence.stride) +
                           positions * static_cast<double>(position.stride);
      return fromRows(numbersFrom(starts, width), wanted.axes.resized(packedGrid(*wanted.list)), shapeOf(x, wanted));
    }
    const int64_t width = x.dim(-1);
    const Shape leading = sublist(x.shape(), 0, x.rank() - 1);
    Value starts = reshape(iota(result_, {x.size() / width}, 0), leading) * static_cast<double>(width);
    for (const auto& [position, window] : wanted.cuts) {
      if (position.stride < width && position != Digit::ofAxis(x.shape(), x.rank() - 1)) return {};
      starts = position.stride < width ? starts + static_cast<double>(window.first)
                                       : cutOff(starts, {position.stride / width, position.size}, window);
    }
    return numbersFrom(starts, shapeOf(x, wanted).back());
  }

  /// Keeps a window of the values of one digit.
  static Value cutOff(Value x, Digit position, Chunk window) {
    const Shape shape = RowAxes{{}, position}.resize(x.shape(), {1, window.count});
    const int64_t axis = position.axisIn(x.shape()).value();
    if (position == Digit::ofAxis(x.shape(), axis)) return sliceAxis(x, axis, window.first, window.count);
    const Shape apart = {x.size() / (position.stride * position.size), position.size, position.stride};
    return reshape(sliceAxis(reshape(x, apart), 1, window.first, window.count), shape);
  }

  /// The inverse, with zeros.
  static Value fillUp(Value x, Digit position, Chunk window) {
    const Shape shape = RowAxes{{}, {position.stride, window.count}}.resize(x.shape(), {1, position.size});
    const Shape apart = {x.size() / (position.stride * window.count), window.count, position.stride};
    return reshape(pad(reshape(x, apart), {0, window.first, 0}, {1, 1, 1}, replaced(apart, 1, position.size)), shape);
  }

  Value convert(Value x, const Held& held, const Form& wanted) {
    const auto& [form, value] = held;
    if (wanted.list) {
      const int list = *wanted.list;
      const bool isFromList = form.list && form.axes == wanted.axes;
      const Value source = isFromList ? value : fetch(x, trimmed({wanted.axes}));
      result_.setOrigin(x.node().origin);
      const Value rows = asRows(source, wanted.axes.resized(isFromList ? packedGrid(*form.list) : trimmedGrid(list)));
      const Value indices = isFromList ? placesAmong(list, *form.list) : indexOf(RowIndex::Rows, list);
      return fromRows(apply(Op::Gather, {rows, indices}, localLookup(isFromList, true)),
                      wanted.axes.resized(packedGrid(list)), shapeOf(x, wanted));
    }
    result_.setOrigin(x.node().origin);
    if (form.list) {
      const Form unpacked = trimmed({form.axes});
      if (wanted != unpacked) return convert(x, {unpacked, fetch(x, unpacked)}, wanted);
      const Value rows = asRows(value, form.axes.resized(packedGrid(*form.list)));
      return fromRows(apply(Op::Gather, {rows, indexOf(RowIndex::Places, *form.list)}, localLookup(true, false)),
                      form.axes.resized(trimmedGrid(*form.list)), shapeOf(x, wanted));
    }
    return retrim(value, form.cuts, wanted.cuts);
  }

  /// Where the rows of one list are in another. One that is missing counts for nothing, and may be any real row.
  Value placesAmong(int list, int other) {
    const Value places = gather(indexOf(RowIndex::Places, other), indexOf(RowIndex::Rows, list), 0);
    const Value firsts = iota(result_, packedGrid(list), 0) * static_cast<double>(layout_.capacities.at(other));
    return flat(maximum(reshape(places, packedGrid(list)), firsts));
  }

  static Value retrim(Value x, std::vector<Form::Cut> cuts, const std::vector<Form::Cut>& wanted) {
    // A digit's stride shrinks with the cuts within it.
    const auto present = [&](Digit digit) {
      Digit now = digit;
      for (const auto& [position, window] : cuts) {
        if (position.stride < digit.stride) now.stride = now.stride / position.size * window.count;
      }
      return now;
    };
    for (const Form::Cut& cut : wanted) {
      if (std::ranges::count(cuts, cut) > 0) continue;
      x = cutOff(x, present(cut.position), cut.window);
      cuts.push_back(cut);
    }
    for (const Form::Cut& cut : std::vector(cuts)) {
      if (std::ranges::count(wanted, cut) > 0) continue;
      x = fillUp(x, present(cut.position), cut.window);
      std::erase(cuts, cut);
    }
    return x;
  }

  const RowDemand& demand_;
  const RowLayout& layout_;
  int64_t examples_;
  std::vector<std::vector<Held>> held_;  // By value id. Unless the value is lazy, the first is what its node gave.
  std::vector<int> viewDepth_;           // By node id.
  Graph result_;
};

}  // namespace

Graph packRows(const RowDemand& demand, const RowLayout& layout, int64_t examples) {
  return Packer(demand, layout, examples).run();
}

}  // namespace onnxfit
