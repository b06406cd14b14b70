#include "onnx/wire.h"

#include <algorithm>
#include <cstring>
#include <protozero/buffer_string.hpp>
#include <protozero/pbf_reader.hpp>

#include "base/error.h"

namespace onnxfit::onnx {
namespace {

using WireType = protozero::pbf_wire_type;

[[noreturn]] void rejectDamage() {
  reject("this is not a whole ONNX file: it is cut short, damaged or of another kind. Copy or download it again.");
}

bool is(const Field& field, WireType type) { return field.wireType == static_cast<uint32_t>(type); }

Bytes between(const char* begin, const char* end) { return asBytes(std::string_view(begin, end)); }

}  // namespace

Fields& Fields::operator++() try {
  isAtEnd_ = rest_.empty();
  if (isAtEnd_) return *this;
  protozero::pbf_reader reader(asText(rest_).data(), rest_.size());
  reader.next();
  field_ = {.number = reader.tag(), .wireType = static_cast<uint32_t>(reader.wire_type())};
  const char* afterTag = reader.data().data();
  if (is(field_, WireType::varint)) {
    field_.varint = reader.get_uint64();
  } else if (is(field_, WireType::length_delimited)) {
    const protozero::data_view view = reader.get_view();
    field_.payload = between(view.data(), view.data() + view.size());
  } else {
    reader.skip();
    field_.payload = between(afterTag, reader.data().data());
  }
  field_.whole = between(asText(rest_).data(), reader.data().data());
  rest_ = rest_.subspan(field_.whole.size());
  return *this;
} catch (const protozero::exception&) {
  rejectDamage();
}

int64_t Field::integer() const {
  if (!is(*this, WireType::varint)) rejectDamage();
  return static_cast<int64_t>(varint);
}

Bytes Field::message() const {
  if (!is(*this, WireType::length_delimited)) rejectDamage();
  return payload;
}

void Field::appendIntegers(Ints& values) const try {
  if (is(*this, WireType::varint)) return values.push_back(integer());
  const char* next = asText(message()).data();
  for (const char* end = next + payload.size(); next != end;) {
    values.push_back(static_cast<int64_t>(protozero::decode_varint(&next, end)));
  }
} catch (const protozero::exception&) {
  rejectDamage();
}

void Field::appendFloats(std::vector<double>& values) const {
  if (is(*this, WireType::varint) || payload.size() % sizeof(float) != 0) rejectDamage();
  for (size_t offset = 0; offset < payload.size(); offset += sizeof(float)) {
    float value = 0;
    std::memcpy(&value, &payload[offset], sizeof(float));
    values.push_back(value);
  }
}

void Message::append(std::string_view bytes) {
  if (pieces_.empty() || !pieces_.back().borrowed.empty()) pieces_.emplace_back();
  pieces_.back().owned += bytes;
  size_ += bytes.size();
}

void Message::borrow(Bytes bytes) {
  constexpr size_t kWorthAWrite = 4096;
  if (bytes.size() < kWorthAWrite) return append(asText(bytes));
  pieces_.push_back({{}, bytes});
  size_ += bytes.size();
}

void Message::appendVarint(uint64_t value) {
  std::string bytes;
  protozero::add_varint_to_buffer(&bytes, value);
  append(bytes);
}

void Message::beginPayload(uint32_t number, size_t size) {
  appendVarint(number << 3 | static_cast<uint32_t>(WireType::length_delimited));
  appendVarint(size);
}

Message& Message::integer(uint32_t number, int64_t value) {
  appendVarint(number << 3 | static_cast<uint32_t>(WireType::varint));
  appendVarint(value);
  return *this;
}

Message& Message::real(uint32_t number, float value) {
  appendVarint(number << 3 | static_cast<uint32_t>(protozero::pbf_wire_type::fixed32));
  append(asText(std::as_bytes(std::span(&value, 1))));
  return *this;
}

Message& Message::text(uint32_t number, std::string_view value) {
  beginPayload(number, value.size());
  append(value);
  return *this;
}

Message& Message::tensorData(uint32_t number, const Tensor& value) {
  beginPayload(number, value.bytes().size());
  borrow(value.bytes());
  return *this;
}

Message& Message::message(uint32_t number, const Message& value) {
  beginPayload(number, value.size());
  for (const Piece& piece : value.pieces_) {
    append(piece.owned);
    borrow(piece.borrowed);
  }
  return *this;
}

Message& Message::fieldsFrom(Bytes source, std::initializer_list<uint32_t> except) {
  for (const Field& field : fieldsOf(source)) {
    if (std::ranges::count(except, field.number) == 0) borrow(field.whole);
  }
  return *this;
}

void Message::writeTo(const Sink& write) const {
  for (const Piece& piece : pieces_) {
    write(asBytes(piece.owned));
    write(piece.borrowed);
  }
}

}  // namespace onnxfit::onnx
