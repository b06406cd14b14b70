#include "data/npy.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/error.h"
#include "base/file.h"

namespace onnxfit {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

[[noreturn]] void rejectDamagedArray() { reject("it is cut short or damaged. Save it again with numpy.savez."); }

std::string typeCode(DType dtype) {
  const char kind = dtype == DType::Bool ? 'b' : isFloat(dtype) ? 'f' : isSignedInteger(dtype) ? 'i' : 'u';
  return fmt::format("{}{}", kind, byteSize(dtype));
}

std::optional<DType> dtypeWithCode(std::string_view code) {
  for (int i = 0; i <= static_cast<int>(DType::F64); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (dtype != DType::BF16 && typeCode(dtype) == code) return dtype;
  }
  return std::nullopt;
}

/// The header from the start of this key's value on.
std::string_view valueOf(std::string_view header, std::string_view key) {
  const size_t start = header.find_first_not_of(": ", header.find(':', header.find(key)));
  if (start == std::string_view::npos) rejectDamagedArray();
  return header.substr(start);
}

Shape parseShape(std::string_view text) {
  if (!text.starts_with('(') || text.find(')') == std::string_view::npos) rejectDamagedArray();
  Shape shape;
  for (size_t at = 1; text[at = text.find_first_not_of(", L", at)] != ')';) {
    const auto [end, error] = std::from_chars(&text[at], text.data() + text.size(), shape.emplace_back());
    if (error != std::errc()) rejectDamagedArray();
    at = end - text.data();
  }
  return shape;
}

Tensor withBytesSwapped(const Tensor& array) {
  Tensor swapped(array.type());
  const int64_t width = byteSize(array.dtype());
  for (int64_t at = 0; at < array.size() * width; at += width) {
    std::reverse_copy(array.data() + at, array.data() + at + width, swapped.data() + at);
  }
  return swapped;
}

void appendUtf8(std::string& text, uint32_t point) {
  constexpr uint32_t kReplacement = 0xfffd;
  if (point > 0x10ffff || (point >= 0xd800 && point < 0xe000)) point = kReplacement;
  const int followers = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  const uint32_t lead = followers == 0 ? 0 : 0xff80U >> followers;
  text += static_cast<char>(lead | point >> 6 * followers);
  for (int i = followers - 1; i >= 0; --i) text += static_cast<char>(0x80 | (point >> 6 * i & 0x3f));
}

/// The strings of the dtype "<U" or ">U" + length, which are that many code points each, padded with zeros.
std::vector<std::string> parseTexts(std::string_view code, Bytes elements) {
  constexpr size_t kMostBytes = 8 << 20;
  size_t length = 0;
  if (code.starts_with("<U") || code.starts_with(">U"))
    std::from_chars(code.data() + 2, code.data() + code.size(), length);
  if (length == 0 || elements.size() > kMostBytes) return {};
  std::vector<std::string> texts(elements.size() / sizeof(uint32_t) / length);
  for (size_t i = 0; i < texts.size() * length; ++i) {
    uint32_t point = 0;
    std::memcpy(&point, &elements[i * sizeof(point)], sizeof(point));
    if (code[0] == '>') point = __builtin_bswap32(point);
    if (point != 0) appendUtf8(texts[i / length], point);
  }
  return texts;
}

}  // namespace

std::variant<Tensor, UnsupportedArray> parseNpy(const Tensor& file) {
  const std::string_view text = asText(file.bytes());
  if (text.size() < 12 || !text.starts_with(kMagic)) rejectDamagedArray();
  const int64_t headerStart = file.integer(6) == 1 ? 10 : 12;
  int64_t headerSize = 0;
  for (int64_t i = headerStart - 1; i >= 8; --i) headerSize = headerSize << 8 | file.integer(i);
  if (headerSize > file.size() - headerStart) rejectDamagedArray();
  const std::string_view header = text.substr(headerStart, headerSize);

  std::string_view code = valueOf(header, "descr").substr(1);
  code = code.substr(0, code.find_first_of("'\""));
  const std::optional<DType> dtype = code.empty() ? std::nullopt : dtypeWithCode(code.substr(1));
  if (!dtype) {
    UnsupportedArray other{fmt::format("its dtype \"{}\" is not a plain number. Save it as integers or floats.", code),
                           parseTexts(code, file.bytes().subspan(headerStart + headerSize))};
    if (!other.texts.empty() && !valueOf(header, "fortran_order").starts_with("True"))
      other.shape = parseShape(valueOf(header, "shape"));
    return other;
  }
  const TensorType type{*dtype, parseShape(valueOf(header, "shape"))};
  if (type.bytes() != file.size() - headerStart - headerSize) rejectDamagedArray();

  Tensor array(type, file.data() + headerStart + headerSize, std::make_shared<Tensor>(file));
  if (code[0] == '>') array = withBytesSwapped(array);
  if (valueOf(header, "fortran_order").starts_with("True")) {
    Ints reversed = range(0, type.rank());
    std::ranges::reverse(reversed);
    array = array.strided(type.shape, stridesInOrder(type.shape, reversed));
  }
  return array;
}

std::string npyHeader(const TensorType& type) {
  std::string shape;
  for (int64_t size : type.shape) shape += fmt::format("{},", size);
  std::string literal =
      fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({})}}", typeCode(type.dtype), shape);
  literal.resize(roundUp(std::ssize(literal) + 11, 64) - 11, ' ');
  literal += '\n';
  const std::string lead = {1, 0, static_cast<char>(literal.size() & 0xff), static_cast<char>(literal.size() >> 8)};
  return std::string(kMagic) + lead + literal;
}

}  // namespace onnxfit
