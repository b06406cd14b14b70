// Pack and Unpack. Groups of small codes make a number each, and the bits of those numbers fill storage words.
#include <bit>

#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

/// How many codes make a number, and in what radix.
struct CodeGroup {
  explicit CodeGroup(const OnnxNode& node) {
    if (node.has("bits")) {
      bits = node.integer("bits");
      if (bits < 1 || bits > 8) reject("bits must be from 1 to 8, not {}", bits);
      radix = int64_t{1} << bits;
      return;
    }
    radix = node.integer("radix");
    size = node.integer("group_size");
    if (radix < 2 || radix > 256 || size < 1) reject("it needs a radix from 2 to 256, and a positive group_size");
    int64_t numbers = 1;
    for (int64_t i = 0; i < size; ++i, numbers *= radix) {
      if (numbers > INT64_MAX / radix) reject("{} codes of radix {} do not fit in 63 bits", size, radix);
    }
    bits = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(numbers - 1)));
  }

  int64_t radix = 0;
  int64_t size = 1;
  int64_t bits = 0;  ///< Of each number.
};

Value placeValues(Graph& graph, int64_t radix, int64_t count) {
  Ints values = {1};
  while (std::ssize(values) < count) values.push_back(values.back() * radix);
  return constant(graph, values);
}

/// Cuts each row of a matrix to a length, or fills it up with zeros.
Value withRowLength(Value x, int64_t length) {
  return length <= x.dim(1) ? sliceAxis(x, 1, 0, length) : pad(x, {0, 0}, {1, 1}, {x.dim(0), length});
}

/// Replaces each number in a matrix with `count` digits, the least significant first.
Value toDigits(Value numbers, int64_t radix, int64_t count) {
  const Value shifted = unsqueeze(numbers, 2) / placeValues(numbers.graph(), radix, count);
  return flatten(elementwise(Op::Rem, shifted, static_cast<double>(radix)), 1);
}

/// The inverse of `toDigits`. The last number of a row may lack its highest digits.
Value fromDigits(Value digits, int64_t radix, int64_t count) {
  const int64_t numbers = ceilDiv(digits.dim(1), count);
  const Value groups = reshape(withRowLength(digits, numbers * count), {digits.dim(0), numbers, count});
  return squeeze(sum(groups * placeValues(digits.graph(), radix, count), {2}), 2);
}

int64_t bitsOfWord(DType dtype) {
  if (dtype != DType::U8 && dtype != DType::U32) reject("words must be uint8 or uint32, not {}", nameOf(dtype));
  return 8 * byteSize(dtype);
}

/// Applies `convert` to an int64 matrix whose rows are the input's lines along the node's axis.
template <class Convert>
Value packAlongAxis(const OnnxNode& node, DType dtype, Convert convert) {
  const int64_t axis = node.axis(-1);
  const int64_t last = node.input(0).rank() - 1;
  const Value x = moveAxis(node.input(0), axis, last);
  const Value rows = cast(convert(cast(flatten(x, last), DType::I64)), dtype);
  return moveAxis(reshape(rows, replaced(x.shape(), last, rows.dim(1))), last, axis);
}

Value pack(const OnnxNode& node) {
  const CodeGroup group(node);
  const DType word = node.has("output_type") ? node.dtype("output_type") : DType::U8;
  return packAlongAxis(node, word, [&](Value codes) {
    return fromDigits(toDigits(fromDigits(codes, group.radix, group.size), 2, group.bits), 2, bitsOfWord(word));
  });
}

Value unpack(const OnnxNode& node) {
  const CodeGroup group(node);
  const int64_t wordBits = bitsOfWord(node.input(0).dtype());
  const int64_t count = elementCount({node.knownScalar(1).integer(0)});
  const int64_t usedBits = ceilDiv(count, group.size) * group.bits;
  return packAlongAxis(node, DType::U8, [&](Value words) {
    if (words.dim(1) != ceilDiv(usedBits, wordBits)) {
      reject("{} codes take {} words, but there are {}", count, ceilDiv(usedBits, wordBits), words.dim(1));
    }
    const Value numbers = fromDigits(withRowLength(toDigits(words, 2, wordBits), usedBits), 2, group.bits);
    return withRowLength(toDigits(numbers, group.radix, group.size), count);
  });
}

}  // namespace

Operators packingOperators() {
  return {
      {"Pack", pack, "-"},
      {"Unpack", unpack, "-"},
  };
}

}  // namespace onnxfit::onnx
