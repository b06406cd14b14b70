// Edits an ONNX file field by field. Most edits of its bytes would only break the lengths of the messages around them.
#include <cstring>
#include <limits>
#include <random>

#include "onnx/fields.h"
#include "onnx/lowering.h"
#include "onnx/wire.h"
#include "support.h"

extern "C" size_t LLVMFuzzerMutate(char* data, size_t size, size_t capacity);

namespace onnxfit::fuzz {
namespace {

using namespace onnx;

enum class Kind {
  Leaf,
  Model,
  Graph,
  Function,
  Node,
  Attribute,
  Tensor,
  Value,
  Type,
  TensorType,
  Shape,
  Dimension,
  Pair
};

Kind kindOf(Kind parent, uint32_t number) {
  static const std::map<std::pair<Kind, uint32_t>, Kind> kinds = {
      {{Kind::Model, ModelField::kGraph}, Kind::Graph},
      {{Kind::Model, ModelField::kOpset}, Kind::Pair},
      {{Kind::Model, ModelField::kFunction}, Kind::Function},
      {{Kind::Graph, GraphField::kNode}, Kind::Node},
      {{Kind::Graph, GraphField::kInitializer}, Kind::Tensor},
      {{Kind::Graph, GraphField::kInput}, Kind::Value},
      {{Kind::Graph, GraphField::kOutput}, Kind::Value},
      {{Kind::Function, FunctionField::kNode}, Kind::Node},
      {{Kind::Function, FunctionField::kDefault}, Kind::Attribute},
      {{Kind::Node, NodeField::kAttribute}, Kind::Attribute},
      {{Kind::Attribute, AttributeField::kTensor}, Kind::Tensor},
      {{Kind::Attribute, AttributeField::kGraph}, Kind::Graph},
      {{Kind::Tensor, TensorField::kExternal}, Kind::Pair},
      {{Kind::Value, ValueField::kType}, Kind::Type},
      {{Kind::Type, TypeField::kTensor}, Kind::TensorType},
      {{Kind::TensorType, TensorTypeField::kShape}, Kind::Shape},
      {{Kind::Shape, ShapeField::kDimension}, Kind::Dimension},
  };
  const auto found = kinds.find({parent, number});
  return found == kinds.end() ? Kind::Leaf : found->second;
}

struct Tree {
  enum Form { kVarint = 0, kBytes = 2, kFloat = 5 };

  Kind kind;
  uint32_t number = 0;
  uint32_t form = kBytes;
  int64_t varint = 0;
  std::string bytes;
  std::vector<Tree> fields;
};

void parse(Bytes message, Tree& tree) {
  for (const Field& field : fieldsOf(message)) {
    const Kind kind = field.wireType == Tree::kBytes ? kindOf(tree.kind, field.number) : Kind::Leaf;
    Tree child{kind, field.number, field.wireType, static_cast<int64_t>(field.varint)};
    if (kind == Kind::Leaf) child.bytes = asText(field.payload);
    if (kind != Kind::Leaf) parse(field.payload, child);
    tree.fields.push_back(std::move(child));
  }
}

std::string encode(const Tree& tree) {
  std::string bytes;
  const auto addVarint = [&](uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    bytes += static_cast<char>(value);
  };
  for (const Tree& field : tree.fields) {
    const std::string payload = field.kind == Kind::Leaf ? field.bytes : encode(field);
    addVarint(field.number << 3 | field.form);
    if (field.form == Tree::kVarint) addVarint(field.varint);
    if (field.form == Tree::kBytes) addVarint(payload.size());
    bytes += payload;
  }
  return bytes;
}

struct Place {
  Tree* parent;
  size_t index;

  Tree& field() const { return parent->fields[index]; }
  bool is(Kind kind, uint32_t number) const { return parent->kind == kind && field().number == number; }
  bool isSize() const { return is(Kind::Dimension, DimensionField::kSize) || is(Kind::Tensor, TensorField::kDims); }
  bool isDType() const {
    return is(Kind::TensorType, TensorTypeField::kDType) || is(Kind::Tensor, TensorField::kDType);
  }
  bool isName() const {
    return is(Kind::Node, NodeField::kInput) || is(Kind::Node, NodeField::kOutput) ||
           is(Kind::Value, ValueField::kName);
  }
};

void listPlaces(Tree& tree, std::vector<Place>& places) {
  for (size_t i = 0; i < tree.fields.size(); ++i) {
    places.push_back({&tree, i});
    listPlaces(tree.fields[i], places);
  }
}

/// Gives each small tensor the bytes that its type needs.
void mendTensors(Tree& tree) {
  for (Tree& field : tree.fields) mendTensors(field);
  if (tree.kind != Kind::Tensor) return;
  double bytes = 1;
  for (const Tree& field : tree.fields) {
    const int64_t width = byteSize(dtypeOfCode(field.varint).value_or(DType::U8));
    if (field.number == TensorField::kDims) bytes *= static_cast<double>(field.varint);
    if (field.number == TensorField::kDType) bytes *= static_cast<double>(width);
  }
  for (Tree& field : tree.fields) {
    if (field.number != TensorField::kRaw || field.form != Tree::kBytes || !(bytes >= 0 && bytes <= 1024)) continue;
    field.bytes.resize(static_cast<size_t>(bytes));
  }
}

class Mutator {
 public:
  Mutator(std::string_view file, unsigned seed) : random_(seed) { parse(asBytes(file), model_); }

  bool oneIn(size_t count) { return below(count) == 0; }

  void mutate() {
    const std::vector<Place> places = placesIn(model_);
    const Place place = places[below(places.size())];
    std::vector<Tree>& siblings = place.parent->fields;
    if (place.field().kind == Kind::Leaf && !oneIn(4)) return change(place, places);
    if (place.field().kind == Kind::Leaf || place.field().kind == Kind::Dimension || oneIn(3)) {
      oneIn(2) ? siblings.erase(siblings.begin() + place.index) : siblings.insert(siblings.end(), Tree(place.field()));
    }
  }

  /// Copies a field of the other model into a message of the same kind.
  void takeFrom(Mutator other) {
    const std::vector<Place> theirs = placesIn(other.model_);
    const Place source = theirs[below(theirs.size())];
    std::vector<Place> ours = placesIn(model_);
    std::erase_if(ours, [&](const Place& place) { return place.parent->kind != source.parent->kind; });
    if (ours.empty()) return;
    const Place place = ours[below(ours.size())];
    place.field().number == source.field().number ? void(place.field() = source.field())
                                                  : place.parent->fields.push_back(source.field());
  }

  size_t writeTo(char* data, size_t capacity) {
    if (!oneIn(16)) mendTensors(model_);
    return encode(model_).copy(data, capacity);
  }

 private:
  static std::vector<Place> placesIn(Tree& model) {
    std::vector<Place> places;
    listPlaces(model, places);
    if (places.empty()) reject("it has no fields");
    return places;
  }

  size_t below(size_t count) { return random_() % count; }

  /// Small, or near a power of two.
  int64_t someInteger() {
    if (!oneIn(4)) return static_cast<int64_t>(below(oneIn(4) ? 30 : 7)) - 2;
    const uint64_t magnitude = (uint64_t{1} << (oneIn(3) ? (oneIn(2) ? 31 : 63) : below(64))) - below(2);
    return static_cast<int64_t>(oneIn(4) ? -magnitude : magnitude);
  }

  float someFloat() {
    using Limits = std::numeric_limits<float>;
    constexpr std::array kEdges = {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity(), Limits::max(),
                                   Limits::denorm_min()};
    if (oneIn(4)) return kEdges[below(kEdges.size())];
    const auto number = static_cast<float>(someInteger());
    return oneIn(2) || number == 0 ? number : 1 / number;
  }

  template <class Number>
  void overwriteOne(std::string& elements, Number number) {
    const size_t count = elements.size() / sizeof(Number);
    if (count > 0) std::memcpy(&elements[below(count) * sizeof(Number)], &number, sizeof(Number));
  }

  /// Equal sizes, or equal dtypes, often have to stay equal.
  void changeInteger(const Place& place, const std::vector<Place>& places) {
    const int64_t before = place.field().varint;
    const int64_t after = place.field().varint = place.isDType() ? static_cast<int64_t>(below(24)) : someInteger();
    if (oneIn(3)) return;
    for (const Place& other : places) {
      const bool isAlike = (place.isSize() && other.isSize()) || (place.isDType() && other.isDType());
      if (isAlike && other.field().varint == before) other.field().varint = after;
    }
  }

  void changeOperator(const Place& place) {
    const std::string_view name = allOperators()[below(allOperators().size())].name;
    const size_t dot = name.rfind('.');
    place.field().bytes = name.substr(dot + 1);
    std::erase_if(place.parent->fields, [](const Tree& field) { return field.number == NodeField::kDomain; });
    if (dot == std::string_view::npos) return;
    place.parent->fields.push_back(
        {.kind = Kind::Leaf, .number = NodeField::kDomain, .bytes = std::string(name, 0, dot)});
  }

  void change(const Place& place, std::vector<Place> places) {
    std::string& bytes = place.field().bytes;
    if (place.field().form == Tree::kVarint) return changeInteger(place, places);
    if (place.field().form != Tree::kBytes) return overwriteOne(bytes, someFloat());
    if (place.is(Kind::Tensor, TensorField::kRaw)) {
      return oneIn(2) ? overwriteOne(bytes, someInteger()) : overwriteOne(bytes, someFloat());
    }
    if (place.is(Kind::Node, NodeField::kType)) return changeOperator(place);
    if (place.isName()) {
      std::erase_if(places, [](const Place& other) { return !other.isName() || other.field().form != Tree::kBytes; });
      bytes = oneIn(8) ? "" : places[below(places.size())].field().bytes;
      return;
    }
    const size_t size = bytes.size();
    bytes.resize(size + 16);
    bytes.resize(LLVMFuzzerMutate(bytes.data(), size, bytes.size()));
  }

  std::mt19937_64 random_;
  Tree model_{Kind::Model};
};

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t capacity, unsigned seed) try {
  Mutator mutator({data, size}, seed);
  if (mutator.oneIn(16)) return LLVMFuzzerMutate(data, size, capacity);
  do mutator.mutate();
  while (mutator.oneIn(2));
  return mutator.writeTo(data, capacity);
} catch (const UserError&) {
  return LLVMFuzzerMutate(data, size, capacity);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const char* first, size_t firstSize, const char* second, size_t secondSize,
                                            char* result, size_t capacity, unsigned seed) try {
  Mutator mutator({first, firstSize}, seed);
  mutator.takeFrom(Mutator({second, secondSize}, seed));
  return mutator.writeTo(result, capacity);
} catch (const UserError&) {
  return 0;
}

}  // namespace onnxfit::fuzz
